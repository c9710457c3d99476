#!/usr/bin/env python3
"""Times the whole MoE block of DeepSeek-V3 (one of 8 shards), GLM-4.5-Air, gpt-oss-20b and Llama 4
Scout, each with its own routing and activation, beside its floor and on a GPU beside vLLM's.

All run on the same random weights, which are not marked constant, in CUDA graphs that take turns.
Each result is first compared with plain fp32. The floor's rates are measured by the command beside
the library. Exit status: 0 success, 1 failure or a wrong result, 2 wrong usage.
"""

from __future__ import annotations

import argparse
import bisect
import importlib.util
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layers import Layer
from options import DTYPES, add_race_options, choose_device, whole_numbers
from package import add_library_option, import_anywarp
from results import (
    OURS,
    TOLERANCES,
    Entry,
    device_name,
    peer_columns,
    peer_headings,
    print_document,
    worst_difference,
)
from served_blocks import MODELS, Block, Model
from timing import Recording, median_times
from workload import AMPLE_BYTES, MOST_CALLS

DEFAULT_TOKENS = {"cuda": [4**power for power in range(8)], "cpu": [1, 16]}
CHECKED_TOKENS = 32
MOST_SETS = 4
Makers = dict[str, Callable[[Block], Layer]]


class Floor:
    """The kernel that only reads is no part of the package, so the command times it."""

    def __init__(self, device: torch.device, options: argparse.Namespace) -> None:
        def bench(*arguments: str) -> Any:
            command = [str(options.library.resolve().with_name("anywarp")), "bench", "moe"]
            command += ["--json", f"--device={'gpu' if device.type == 'cuda' else 'cpu'}"]
            command += [f"--replays={options.replays}", *arguments]
            run = subprocess.run(command, stdout=subprocess.PIPE, check=False)
            if run.returncode != 0:
                raise RuntimeError(f"{command[0]} did not measure the floor")
            return json.loads(run.stdout)

        self.reads = [(row["bytes"], row["us"]) for row in bench("--reads")["results"]]
        least = bench("--shape=64,64,4,1", "--tokens=1", f"--dtype={options.dtype}")
        self.tflops: float | None = least["arithmetic_tflops"]  # None without cuBLAS

    def times(self, moved: float, flops: float) -> dict[str, Any]:
        """A read takes a fixed time and one for each byte, so it lies on a line between two."""
        after = min(max(bisect.bisect(self.reads, (moved,)), 1), len(self.reads) - 1)
        (size, us), (next_size, next_us) = self.reads[after - 1 : after + 1]
        read = us + max(moved - size, 0) * (next_us - us) / (next_size - size)
        arithmetic = self.tflops and 1e-6 * flops / self.tflops
        return {
            "read_us": read,
            "arithmetic_us": arithmetic,
            "floor_us": max(read, arithmetic or 0),
        }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="repeatable; default: all")
    parser.add_argument("--tokens", type=whole_numbers, help="with commas between them")
    parser.add_argument("--dtype", choices=["bf16", "fp16"], default="bf16")
    parser.add_argument("--no-peers", action="store_true", help="time only anywarp")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script")
    add_race_options(parser)
    add_library_option(parser)
    return parser.parse_args()


def make_blocks(model: Model, dtype: torch.dtype, device: torch.device) -> list[Block]:
    """Even one-token calls read three times L2 before a block's turn comes again."""
    first = Block(model, dtype, device)
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    count = min(math.ceil(3 * cache / first.bytes_moved(1, model.top_k)), MOST_SETS)
    return [first, *(Block(model, dtype, device) for _ in range(1, count))]


def make_inputs(blocks: Sequence[Block], tokens: int) -> list[Tensor]:
    """Those of each call. The calls take the blocks in whole turns."""
    model, like = blocks[0].model, blocks[0].w1
    used = model.experts * (1 - (1 - model.top_k / model.experts) ** tokens)
    count = min(AMPLE_BYTES[like.device.type] / blocks[0].bytes_moved(tokens, used), MOST_CALLS)
    count = math.ceil(count / len(blocks)) * len(blocks)
    return [like.new_empty(tokens, model.hidden).normal_() for _ in range(count)]


def clear_rows(block: Block, x: Tensor) -> Tensor:
    """Rows to check, from the first to the last. It draws them again until none has a near tie."""
    rows = torch.linspace(0, len(x) - 1, min(len(x), CHECKED_TOKENS)).round().long().to(x.device)
    while len(tied := rows[~block.routes(x[rows])[2]]) > 0:
        x[tied] = torch.randn_like(x[tied])
    return rows


def race(
    layers: dict[str, list[Layer]], blocks: Sequence[Block], inputs: list[Tensor], replays: int
) -> dict[str, Entry]:
    rows = clear_rows(blocks[-1], inputs[-1])
    expected = blocks[-1].reference(inputs[-1][rows])
    recordings, differences = [], []
    for own in layers.values():
        calls: Any = [(own[call % len(own)], x) for call, x in enumerate(inputs)]
        for layer, x in calls[: len(own)]:  # nothing may compile while a graph is captured
            layer(x)
        recordings.append(recording := Recording(lambda layer, x: layer(x), calls))
        is_finite = bool(recording.y.isfinite().all())
        differences.append(worst_difference(recording.y[rows], expected) if is_finite else None)
    times = median_times((recording.microseconds_a_call for recording in recordings), replays)
    tolerance = TOLERANCES[inputs[0].dtype]
    return {
        name: Entry(us, recording.captured, worst, worst is not None and worst <= tolerance)
        for name, recording, worst, us in zip(layers, recordings, differences, times)
    }


def measure(
    name: str, makers: Makers, floor: Floor, device: torch.device, options: argparse.Namespace
) -> Iterator[tuple[dict[str, Any], dict[str, Entry]]]:
    torch.manual_seed(1)
    model = MODELS[name].tiny() if options.tiny else MODELS[name]
    blocks = make_blocks(model, DTYPES[options.dtype], device)
    layers = {library: list(map(make, blocks)) for library, make in makers.items()}
    for tokens in options.tokens or DEFAULT_TOKENS[device.type]:
        inputs = make_inputs(blocks, tokens)
        entries = race(layers, blocks, inputs, options.replays)
        used = statistics.fmean(
            len(blocks[call % len(blocks)].routes(x)[1].unique()) for call, x in enumerate(inputs)
        )
        moved, flops = blocks[0].bytes_moved(tokens, used), 2 * tokens * model.products
        work = {"tokens": tokens, "experts_used": used, "bytes": round(moved), "flops": flops}
        yield (
            {"model": name, "shape": model._asdict(), **work, **floor.times(moved, flops)},
            entries,
        )


def as_line(row: dict[str, Any], entries: dict[str, Entry]) -> str:
    ours, floor = entries[OURS], row["floor_us"]
    line = f"{row['model']:<16} {row['tokens']:>6} {row['experts_used']:>7.1f} {floor:>11.2f}"
    line += f" {ours.us / floor:>6.3f}{peer_columns(entries)}"
    return (
        line
        if ours.agrees
        else f"{line}  WRONG: {OURS} differs by {ours.difference or math.nan:.2g}"
    )


def report(makers: Makers, device: torch.device, options: argparse.Namespace) -> bool:
    floor = Floor(device, options)  # while the memory is still free
    if not options.json:
        sizes = ", toy sizes" if options.tiny else ""
        print(f"{device_name(device)}, PyTorch {torch.__version__}, {options.dtype}{sizes}")
        if "vllm" not in makers and not options.no_peers:
            print("vLLM is left out: it needs a GPU and its package.")
        if floor.tflops is None:
            print("The floor counts reads alone, since the command found no cuBLAS.")
        heading = f"{'model':<16} {'tokens':>6} {'experts':>7} {'floor us':>11} {'ratio':>6}"
        print(f"\n{heading}{peer_headings(list(makers)[1:])}")
    results, agree = [], True
    for name in options.model or MODELS:
        for row, entries in measure(name, makers, floor, device, options):
            agree = agree and all(entry.agrees for entry in entries.values())
            layers = {n: {**asdict(e), "ratio": e.us / row["floor_us"]} for n, e in entries.items()}
            results.append({**row, "layers": layers})
            if not options.json:
                print(as_line(row, entries), flush=True)
    if options.json:
        print_document("served", device, {"dtype": options.dtype, "results": results})
    return agree


@torch.no_grad()
def main() -> int:
    options = parse_options()
    device = choose_device(options.device)
    makers: Makers = {OURS: partial(Block.on_anywarp, anywarp=import_anywarp(options.library))}
    if device.type == "cuda" and not options.no_peers and importlib.util.find_spec("vllm"):
        from stock.served_block import VllmBlock

        makers["vllm"] = VllmBlock
    try:
        return 0 if report(makers, device, options) else 1
    except (OSError, RuntimeError) as error:
        sys.exit(f"served: {error}")


if __name__ == "__main__":
    sys.exit(main())
