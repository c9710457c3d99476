"""vLLM's unquantised linear layers and head. anywarp runs a few tokens, or if invariant all."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear, vocab_parallel_embedding

from anywarp import _native
from anywarp._ops import NO_NORM
from anywarp._parts import Weight, flatten
from anywarp._torch import is_compiling
from anywarp.integrations import fused, probing
from anywarp.integrations.vllm import engine, fusion, quantized_linears
from anywarp.integrations.vllm.decisions import (
    attempt,
    first_that_holds,
    leave,
    why_other_arguments,
)

MOST_SIBLINGS = 4  # each one copies those before it
# The last layers that were taken, if they are of one module and may read one input.
_siblings: list[weakref.ref[Any]] = []


def weight_of(layer: Any) -> Weight | None:
    """None if it is quantised, and stays vLLM's."""
    method = layer.quant_method
    if isinstance(method, quantized_linears.Method):
        return method.taken
    return layer.weight if isinstance(method, linear.UnquantizedLinearMethod) else None


def _is_movable(layer: Any) -> bool:
    """Memory that PyTorch cannot resize is another process's, which may write to it."""
    is_projection = isinstance(layer, linear.ColumnParallelLinear) and layer.bias is None
    return is_projection and bool(layer.weight.untyped_storage().resizable())


def _place_beside_siblings(layer: Any) -> None:
    """Only the compiled graph shows which layers read one input, and by then it is too late to
    move a weight. A wrong guess costs only this copy."""

    def family(member: Any) -> tuple[Any, ...]:
        weight = member.weight
        place = member.prefix.rpartition(".")[0]
        return place, id(member.quant_method.config), weight.shape[1], weight.dtype

    if not _is_movable(layer) or not layer.prefix:  # some models give their layers no names
        return
    earlier = [m for ref in _siblings if (m := ref()) is not None and family(m) == family(layer)]
    earlier = earlier if len(earlier) < MOST_SIBLINGS else []
    _siblings[:] = [weakref.ref(member) for member in (*earlier, layer)]
    fused.place_side_by_side([member.weight for member in (*earlier, layer)])


def _run(weight: Tensor, x: Tensor, bias: Tensor | None) -> Any:
    # The head runs outside the graph in every step, and at one sequence the host sets the pace.
    y = None if is_compiling() else _native.linear(x, weight, bias, None, 0, True, *NO_NORM, False)
    if y is not None:
        return y
    (y,) = torch.ops.anywarp.vllm_linears(flatten(x), [weight], bias, *NO_NORM)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _method_like(theirs: type, kind: str) -> type:
    class Method(theirs):  # type: ignore[misc]
        def __init__(self, original: Any, name: str) -> None:
            self.__dict__ = dict(vars(original))
            self.config = get_current_vllm_config()
            self._name = name
            self._is_decided = self._is_taken = False

        def process_weights_after_loading(self, layer: Any) -> None:
            super().process_weights_after_loading(layer)
            if self._is_decided or layer.weight.dim() != 2:  # a reload, or a convolution's weights
                return
            self._is_decided = True
            if reason := attempt(self._why_not, layer):
                leave(self._name, reason)
                return
            self._is_taken = True
            engine.take(self.config, self._name, kind)
            if fusion.is_installed(self.config) and (why := attempt(_place_beside_siblings, layer)):
                leave(f"the merging of {self._name}", why)

        def _why_not(self, layer: Any) -> str | None:
            weight, bias = layer.weight, layer.bias
            backend = self.config.kernel_config.linear_backend
            own = {
                f"--linear-backend is {backend}": backend != "auto",
                f"its rows are not whole multiples of {fused.STREAMED_COLUMNS} numbers": (
                    not fused.streams(weight)
                ),
            }
            reason = engine.why_not_here(self.config, weight.device, weight.dtype)
            if reason := reason or first_that_holds(own):
                return reason
            x = probing.probe_tokens(weight)
            return probing.why_different(_run(weight, x, bias), super().apply(layer, x, bias))

        def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
            # A compiled graph serves every count of tokens, so there the operator chooses.
            if (
                self._is_taken
                and all(t is None or t.dtype == layer.weight.dtype for t in (x, bias))
                and (is_compiling() or fused.takes_batch(x))
            ):
                return _run(layer.weight, x, bias)
            return super().apply(layer, x, bias)

    # vLLM tells some methods by their classes' names.
    Method.__name__ = Method.__qualname__ = theirs.__name__
    return Method


_METHODS = {
    theirs: _method_like(theirs, kind)
    for theirs, kind in (
        (linear.UnquantizedLinearMethod, "linear layers"),
        (vocab_parallel_embedding.UnquantizedEmbeddingMethod, "the head"),
    )
}


def _swap_method(layer: Any) -> None:
    engine.follow_invariance()
    name, method = getattr(layer, "prefix", None) or "the head", layer.quant_method
    if type(method) in _METHODS:
        layer.quant_method = _METHODS[type(method)](method, name)
        engine.add_fusion(layer.quant_method.config, layer.weight.device, layer.weight.dtype)
    elif reason := quantized_linears.adopt(layer, name):
        leave(name, reason)


def _layer_like(theirs: type) -> type:
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        is_theirs = engine.steps_aside(self, theirs)
        theirs.__init__(self, *args, **kwargs)  # type: ignore[misc]
        if not is_theirs and (reason := attempt(_swap_method, self)):
            leave(f"a {theirs.__name__}", reason)

    return type(theirs.__name__, (theirs,), {"__init__": init, "__module__": __name__})


_LAYERS = [
    _layer_like(theirs)
    for theirs in (
        linear.ReplicatedLinear,
        linear.ColumnParallelLinear,
        linear.MergedColumnParallelLinear,
        linear.QKVParallelLinear,
        linear.RowParallelLinear,
        vocab_parallel_embedding.ParallelLMHead,
    )
]


def install() -> str | None:
    for theirs in _METHODS:
        if reason := why_other_arguments(theirs.apply, "self", "layer", "x", "bias"):
            return reason
    reasons = [engine.register(ours) for ours in _LAYERS]
    return next(filter(None, reasons), None)
