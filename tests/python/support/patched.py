"""What the tests of `anywarp.patch` share."""

import copy
import gc
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from anywarp.integrations import fused
from anywarp.integrations.transformers import experts, linears, mixed
from families import RAGGED, Shape, blocks_of, logits_and_ids, make_model, unit_roundoff

SUMMING = 256 * unit_roundoff(torch.float32)

Record = tuple[Any, torch.Tensor, torch.Tensor]  # a block, its input and its output, as [T, H]


def model_and_reference(
    family: str,
    shape: Shape = RAGGED,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **changes: Any,
) -> tuple[Any, Any]:
    torch.manual_seed(0)
    if family == "qwen3_5_moe_text":
        changes.setdefault("layer_types", ["linear_attention", "full_attention"])
    model = make_model(family, shape, dtype, **changes).to(device)
    model.set_experts_implementation("eager")
    return model, copy.deepcopy(model)


def make_prompt(device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.randint(32, (2, 7), generator=torch.Generator().manual_seed(0)).to(device)


def tracer(traces: list[str]) -> Any:
    """A back end for torch.compile that notes each graph's code, and compiles nothing."""

    def backend(graph: torch.fx.GraphModule, _: Any) -> Any:
        traces.append(graph.code)
        return graph.forward

    return backend


def pickled(model: Any) -> Any:
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@contextmanager
def without_collector() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def recorded_blocks(model: Any) -> Iterator[list[Record]]:
    records: list[Record] = []

    def record(block: Any, inputs: tuple[torch.Tensor], y: torch.Tensor) -> None:
        records.append((block, inputs[0].flatten(0, 1), y.flatten(0, 1)))

    with ExitStack() as hooks:
        for block in blocks_of(model):
            hooks.enter_context(block.register_forward_hook(record))
        yield records


def assert_no_ties(records: list[Record]) -> None:
    for block, x, _ in records:
        logits, ids = logits_and_ids(block, x)
        last_in, first_out = logits.topk(ids.shape[1] + 1).values[:, -2:].unbind(dim=1)
        assert (last_in - first_out > SUMMING).all(), "a tie even in fp32: choose other tokens"


@contextmanager
def fused_calls() -> Iterator[Counter[str]]:
    """Counts the calls that reach anywarp: a model left to transformers would agree too."""
    calls: Counter[str] = Counter()
    places = [
        ("moe", fused, "block"),
        ("moe", mixed, "block"),
        ("experts", experts, "run_experts"),
        ("linear", linears, "run_linear"),
    ]

    def counted(key: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            y = function(*args, **kwargs)
            calls[key] += y is not None
            return y

        return call

    with ExitStack() as spies:
        for key, module, name in places:
            spies.enter_context(
                mock.patch.object(module, name, counted(key, getattr(module, name)))
            )
        yield calls
