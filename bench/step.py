#!/usr/bin/env python3
"""Times the sequence of `anywarp bench step` in bf16 or fp16 on PyTorch, with cuBLAS and
`_grouped_mm`; on vLLM's fused_experts, where that is installed; and on anywarp's Python package.

Attention, norms and the delta rule are left out. The peers run the router's product but are given
their routes, so their softmax and top-k are left out too. All run on the same tensors, in CUDA
graphs that take turns. Exit status: 0 success, 1 failure or disagreement, 2 wrong usage.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from layers import Layer, grouped_mm_layer, vllm_layer
from package import add_library_option, import_anywarp
from peers import (
    DTYPES,
    OURS,
    SCHEMA_VERSION,
    TOLERANCES,
    Entry,
    peer_columns,
    peer_headings,
    whole_number,
    whole_numbers,
    worst_difference,
)
from timing import Recording, median_times

LEFT_OUT = "Attention, norms and the delta rule are left out, as are the peers' softmax and top-k"
FULL_ATTENTION_INTERVAL = 4
COMPARED_TOKENS = 4  # of each output; few, since two sums may break a router's tie differently
Operation = Callable[[], Tensor]


class Sizes(NamedTuple):
    """Of one shard."""

    hidden: int
    linear_in: int
    full_in: int
    attended: int
    width: int
    experts: int
    top_k: int
    vocabulary: int


TINY = Sizes(64, 96, 80, 32, 32, 8, 2, 128)


def qwen_sizes(shards: int) -> Sizes:
    """Shards that outnumber the two key-value heads hold copies of them."""
    full_in = 8192 // shards + 512 * max(1, 2 // shards)
    return Sizes(
        2048, 12288 // shards, full_in, 4096 // shards, 512 // shards, 256, 8, 248320 // shards
    )


class Block(NamedTuple):
    router: Tensor
    gate_up: Tensor
    down: Tensor
    shared_gate_up: Tensor
    shared_down: Tensor
    shared_gate: Tensor
    top_k: int


def make_weights(
    sizes: Sizes, layers: int, dtype: torch.dtype, device: torch.device
) -> Iterator[Tensor | Block]:
    def weight(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(0, shape[-1] ** -0.5)

    hidden, width, experts = sizes.hidden, sizes.width, sizes.experts
    for layer in range(1, layers + 1):
        yield weight(sizes.linear_in if layer % FULL_ATTENTION_INTERVAL else sizes.full_in, hidden)
        yield weight(hidden, sizes.attended)
        yield Block(
            weight(experts, hidden),
            weight(experts, 2 * width, hidden),
            weight(experts, hidden, width),
            weight(2 * width, hidden),
            weight(hidden, width),
            weight(1, hidden),
            sizes.top_k,
        )
    yield weight(sizes.vocabulary, hidden)


def our_operation(anywarp: ModuleType, weights: Tensor | Block, x: Tensor) -> Operation:
    if not isinstance(weights, Block):
        return partial(anywarp.linear, x, weights)
    gate_proj, up_proj = weights.shared_gate_up.chunk(2)
    block = anywarp.MoE(
        weights.router,
        weights.gate_up,
        weights.down,
        weights.top_k,
        shared_gate_proj=gate_proj,
        shared_up_proj=up_proj,
        shared_down_proj=weights.shared_down,
        shared_gate=weights.shared_gate,
    )
    return partial(block, x)


def peer_operation(experts: Layer, weights: Tensor | Block, x: Tensor) -> Operation:
    if not isinstance(weights, Block):
        return partial(linear, x, weights)
    largest, ids = linear(x.float(), weights.router.float()).topk(weights.top_k)
    routes = largest.softmax(dim=1), ids.to(torch.int32)

    def block() -> Tensor:
        linear(x, weights.router)
        gate, up = linear(x, weights.shared_gate_up).chunk(2, dim=1)
        shared = linear(silu(gate).mul_(up), weights.shared_down)
        y = experts(x, weights.gate_up, weights.down, *routes)
        return y.addcmul_(shared, linear(x, weights.shared_gate).sigmoid_())

    return block


def make_input(weights: Tensor | Block, tokens: int) -> Tensor:
    matrix = weights.router if isinstance(weights, Block) else weights
    return matrix.new_empty(tokens, matrix.shape[1]).normal_()


def run_all(operations: Sequence[Operation]) -> Tensor:
    for operation in operations:
        y = operation()
    return y


def compare(steps: dict[str, list[Operation]], replays: int) -> dict[str, Entry]:
    outputs = [[run()[:COMPARED_TOKENS].clone() for run in step] for step in steps.values()]
    times = median_times(
        recordings := [Recording(partial(run_all, step), [()]) for step in steps.values()], replays
    )
    entries = {}
    for name, own, recording, us in zip(steps, outputs, recordings, times):
        pairs = [*zip(own, outputs[0]), (recording.y[:COMPARED_TOKENS], outputs[0][-1])]
        # torch's max keeps a NaN, which Python's may drop.
        worst = float(torch.tensor([worst_difference(y, ours) for y, ours in pairs]).max())
        agrees = worst <= TOLERANCES[own[0].dtype]
        entries[name] = Entry(
            us, recording.captured, worst if math.isfinite(worst) else None, agrees
        )
    return entries


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=whole_numbers, default=[], help="to decode a token for")
    parser.add_argument("--prefill", type=whole_numbers, default=[], help="prompts' lengths")
    parser.add_argument("--shards", type=int, choices=[1, 2, 4, 8], default=1, help="run one of")
    parser.add_argument("--layers", type=whole_number, default=40)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script")
    parser.add_argument("--dtype", choices=["bf16", "fp16"], default="bf16")
    parser.add_argument("--replays", type=whole_number, default=9, help="to take the median of")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: a GPU if there is one")
    add_library_option(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser.parse_args()


def measure(
    makers: dict[str, Callable[[Tensor | Block, Tensor], Operation]],
    device: torch.device,
    options: argparse.Namespace,
) -> Iterator[tuple[str, int, dict[str, Entry]]]:
    torch.manual_seed(1)
    sizes = TINY if options.tiny else qwen_sizes(options.shards)
    weights = list(make_weights(sizes, options.layers, DTYPES[options.dtype], device))
    batches = [("decode", n) for n in options.sequences] + [("prefill", n) for n in options.prefill]
    usual = [("decode", 1), ("decode", 4), ("decode", 16), ("decode", 64), ("prefill", 4096)]
    for work, tokens in batches or (usual if device.type == "cuda" else usual[:1]):
        inputs = [make_input(own, tokens) for own in weights[:-1]]
        inputs.append(make_input(weights[-1], tokens if work == "decode" else 1))
        steps = {name: list(map(make, weights, inputs)) for name, make in makers.items()}
        yield work, tokens, compare(steps, options.replays)


def report(anywarp: ModuleType, device: torch.device, options: argparse.Namespace) -> bool:
    makers: dict[str, Callable[[Tensor | Block, Tensor], Operation]] = {
        OURS: partial(our_operation, anywarp),
        "torch": partial(peer_operation, grouped_mm_layer),
    }
    if device.type == "cuda" and (vllm := vllm_layer()):
        makers["vllm"] = partial(peer_operation, vllm)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    model = "a toy" if options.tiny else "qwen3.6-35b-a3b"
    if not options.json:
        print(f"{name}, PyTorch {torch.__version__}, {options.dtype}")
        print(f"1/{options.shards} of {model}, in {options.layers} layers. {LEFT_OUT}.")
        print("" if "vllm" in makers else "vLLM is left out: it needs a GPU and its package.\n")
        print(f"{'work':<8} {'tokens':>6}{peer_headings(list(makers)[1:])}")
    rows = []
    agree = True
    for work, tokens, entries in measure(makers, device, options):
        agree &= all(entry.agrees for entry in entries.values())
        layers = {peer: asdict(entry) for peer, entry in entries.items()}
        rows.append({"work": work, "tokens": tokens, "layers": layers})
        if not options.json:
            print(f"{work:<8} {tokens:>6}{peer_columns(entries)}", flush=True)
    if options.json:
        document = {
            "schema": SCHEMA_VERSION,
            "suite": "step",
            "device": name,
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "model": model,
            **{key: getattr(options, key) for key in ("dtype", "layers", "shards")},
            "left_out": LEFT_OUT,
            "results": rows,
        }
        print(json.dumps(document, indent=2))
    return agree


@torch.no_grad()
def main() -> int:
    options = parse_options()
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "gpu" and not on_gpu:
        sys.exit("step: PyTorch finds no GPU")
    anywarp = import_anywarp(options.library)
    try:
        return 0 if report(anywarp, torch.device("cuda:0" if on_gpu else "cpu"), options) else 1
    except RuntimeError as error:
        sys.exit(f"step: {error}")


if __name__ == "__main__":
    sys.exit(main())
