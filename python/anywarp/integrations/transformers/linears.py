"""`nn.Linear` and transformers' `Conv1D` on `anywarp.linear`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from anywarp import _native
from anywarp._ops import NO_NORM
from anywarp._parts import Weight, WeightParts
from anywarp._products import linear
from anywarp._torch import is_compiling
from anywarp.integrations.transformers.formats import (
    is_fp8,
    weight_of,
    why_not_blocks,
    why_not_fp8,
    why_not_weights,
)
from anywarp.integrations.transformers.holding import Holder
from anywarp.integrations.transformers.origins import is_own
from anywarp.integrations.transformers.refusals import (
    has_other_forward,
    needs_gradients,
    why_not_tensors,
)
from anywarp.integrations.transformers.skipping import why_not_class
from anywarp.integrations.transformers.swapped import Swapped

CONV1D = ("transformers.pytorch_utils", "Conv1D")
LOAD = "use anywarp.load_model"


def run_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
    """None for tensors that only PyTorch can take."""
    # The extension declines all but plain calls, in less time than the checks below take.
    if not is_compiling():
        y: Tensor | None = _native.linear(x, weight, bias, None, 0, False, *NO_NORM, False)
        if y is not None:
            return y
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if why_not_weights(tensors, ("input", "weight", "bias")):
        return None
    return linear(x, weight, bias)  # type: ignore[no-any-return]


def _is_left(module: Swapped, x: Tensor) -> bool:
    kind = module.original_class
    return needs_gradients(x, module) or not is_own(kind, kind.forward)


class Linear(Swapped):
    def forward(self, input: Tensor) -> Tensor:
        module: Any = self
        y = None if _is_left(self, input) else run_linear(input, module.weight, module.bias)
        return super().forward(input) if y is None else y


class FP8Linear(Swapped):
    def forward(self, input: Tensor) -> Tensor:
        module: Any = self
        weight = weight_of(self, "weight")
        is_left = weight is None or _is_left(self, input)
        y = None if is_left else run_linear(input, weight, module.bias)
        return super().forward(input) if y is None else y


class RoundedLinear(Holder):
    """An `nn.Linear` that `load_model` found quantised."""

    def forward(self, input: Tensor) -> Tensor:
        module: Any = self
        weight = weight_of(self, "weight")
        y = None if _is_left(self, input) else run_linear(input, weight, module.bias)
        return nn.functional.linear(input, module.weight.clone(), module.bias) if y is None else y


class Conv1D(Swapped):
    """GPT-2's linear layer, whose weight is [K, N]."""

    def forward(self, x: Tensor) -> Tensor:
        module: Any = self
        y = None if _is_left(self, x) else run_linear(x, module.weight.t(), module.bias)
        return super().forward(x) if y is None else y


def replacement(module: Any) -> type[Swapped] | str | None:
    """Our class for the module, or the reason to leave it, or None if it is no linear layer."""
    kind = type(module)
    if (kind.__module__, kind.__name__) == CONV1D:
        ours: type[Swapped] = Conv1D
    elif isinstance(module, nn.Linear) and "quantization_scheme" in vars(module):
        return f"compressed-tensors holds its weights: {LOAD}"
    elif kind is nn.Linear:
        ours = Linear
    elif is_fp8(module, "FP8Linear"):
        ours = FP8Linear
    elif isinstance(module, nn.Linear):
        return f"{kind.__name__} is a subclass of nn.Linear, and may compute something else"
    elif "qweight" in module._buffers or "qweight" in module._parameters:
        return f"{kind.__name__} keeps GPTQ or AWQ weights in the layout of its own kernel: {LOAD}"
    else:
        return None
    if has_other_forward(module):
        return "its forward is overridden, or its weights are offloaded"
    if reason := why_not_class(kind):
        return reason
    if ours is FP8Linear:
        weight = weight_of(module, "weight")
        if isinstance(weight, WeightParts):
            return why_not_blocks(module, "weight") or why_not_fp8(weight, "weight") or ours
    tensors = [module.weight] if module.bias is None else [module.weight, module.bias]
    return why_not_tensors(tensors, ("weight", "bias")) or ours
