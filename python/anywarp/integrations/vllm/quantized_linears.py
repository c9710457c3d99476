"""vLLM's quantised linear layers.

An FP8 one stays as vLLM sets it up, and anywarp runs a few tokens on the same memory, or in the
batch-invariant mode all. Another one is packed, and is then anywarp's at every size.
"""

from __future__ import annotations

import copy
import functools
import re
import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase

from anywarp import _native
from anywarp._ops import NO_NORM
from anywarp._parts import flatten
from anywarp._quantized import QuantizedWeight
from anywarp._tables import FP8
from anywarp._torch import is_compiling
from anywarp.integrations import fused, probing
from anywarp.integrations.vllm import engine, forms, fp4, fp8, operators, packed
from anywarp.integrations.vllm.decisions import (
    UnsupportedError,
    attempt,
    leave,
    refuse_any,
    why_other_arguments,
)

KNOWN = re.compile(r"(Fp8|AutoGPTQ|AutoAWQ\w*|CompressedTensors|ModelOpt\w*)LinearMethod")
# Of an FP8 trial's tokens, times any input scale. Their numbers outlast every rounding to FP8.
TOKEN_SIZES = (0.25, 4.0, 32.0, 256.0)


def _kernel_of(layer: Any) -> Any:
    owner = getattr(layer, "scheme", None) or layer.quant_method
    return getattr(owner, "fp8_linear", None) or getattr(owner, "kernel", None)


def _run(weight: QuantizedWeight, x: Tensor, bias: Tensor | None) -> Any:
    if not is_compiling() and fused.takes_batch(x):
        y = _native.linear(x, weight, bias, None, 0, True, *NO_NORM, False)
        if y is not None:
            return y
    parts = weight._values, weight._scales, weight._code
    (y,) = torch.ops.anywarp.vllm_quantized_linear(flatten(x), *parts, bias, *NO_NORM)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


class Method(LinearMethodBase):  # type: ignore[misc]
    """Comes before one of vLLM's methods among a class's bases."""

    form: forms.Form | None = None  # to be packed from
    taken: QuantizedWeight | None = None
    _held: forms.Held | None = None
    _is_decided = False
    _config: Any
    _name: str
    _layer: weakref.ref[Any]
    _dtype: torch.dtype
    _fp8_shape: torch.Size | None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._held is not None:
            self._held.reload(layer)
            return
        is_new, self._is_decided = not self._is_decided, True
        reason = attempt(self._why_not_packed, layer) if is_new and self.form else None
        if self._held is not None:
            self._held.move_in(layer)
            self._take(layer, self._held.matrices[0])
            return
        if reason and self.form:
            self.form.give_room_back(layer, "")
        super().process_weights_after_loading(layer)
        if is_new and (reason := reason or attempt(self._why_not_in_place, layer)):
            leave(self._name, reason)

    def _take(self, layer: Any, weight: QuantizedWeight) -> None:
        self.taken = weight
        layer.requires_unquantized_input = True
        engine.take(self._config, self._name, f"{(self.form or fp8.Form).kind} linear layers")

    def _check_engine(self, layer: Any) -> None:
        backend, device = self._config.kernel_config.linear_backend, next(layer.parameters()).device
        if reason := engine.why_not_here(self._config, device, self._dtype):
            raise UnsupportedError(reason)
        refuse_any({f"--linear-backend is {backend}": backend != "auto"})

    def _why_not_packed(self, layer: Any) -> str | None:
        form = self.form
        assert form is not None
        self._check_engine(layer)
        is_uneven = layer.input_size_per_partition % form.multiple
        refuse_any(
            {
                f"its rows are not whole multiples of {form.multiple} numbers": is_uneven,
                "its model reads its weights": getattr(layer, "_retain_weight_for_gather", False),
            }
        )
        forms.check_loaded(self._config, form, layer, forms.LINEAR)
        sample = forms.sample_of(form, layer)
        held = form.hold(sample, forms.LINEAR)
        held.move_in(sample)
        x = probing.probe_tokens(forms.first_rows(held.matrices[0], self._dtype))
        ours = _run(held.matrices[0], x, sample.bias)
        sample = forms.sample_of(form, layer)
        sample.quant_method.process_weights_after_loading(sample)
        reason = probing.why_different(ours, sample.quant_method.apply(sample, x, sample.bias))
        if reason is None:
            self._held = form.hold(layer, forms.LINEAR)
        return reason

    def _why_not_in_place(self, layer: Any) -> str | None:
        if self._fp8_shape is None:
            return engine.why_quantized(getattr(layer, "scheme", None) or self)
        self._check_engine(layer)
        values, kernel = layer.weight.data, _kernel_of(layer)
        values = values if values.is_contiguous() else values.T.data
        is_as_loaded = (values.shape, values.dtype) == (self._fp8_shape, torch.float8_e4m3fn)
        refuse_any(
            {
                f"{type(kernel).__name__} holds it in a layout of its own": not is_as_loaded,
                f"its rows are not whole multiples of {FP8.block_columns} numbers": (
                    values.shape[-1] % FP8.block_columns
                ),
            }
        )
        weight = fp8.in_place(values, fp8.scales_of(layer, ""))
        # vLLM leaves this step to the compiler, which does not look into our operator.
        rounding = kernel.quant_fp8
        planned, rounding._forward_method = rounding._forward_method, rounding.forward_cuda
        if reason := attempt(self._why_different, layer, weight):
            rounding._forward_method = planned
            return reason
        operators.FOR_MANY_TOKENS[values.data_ptr()] = self
        self._take(layer, weight)
        return None

    def _why_different(self, layer: Any, weight: QuantizedWeight) -> str | None:
        like = torch.ones(1, weight.shape[1], dtype=torch.float32, device=weight.device)
        x = probing.probe_tokens(like, len(TOKEN_SIZES)).sign()
        x *= like.new_tensor(TOKEN_SIZES)[:, None]
        if (scale := getattr(layer, "input_scale", None)) is not None:
            x *= scale.data
        x, bias = x.to(self._dtype), getattr(layer, "bias", None)
        tolerance = probing.TOLERANCES[torch.bfloat16]  # Hopper's FP8 sums are no more exact
        return probing.why_different(_run(weight, x, bias), self.theirs(x, bias), tolerance)

    def theirs(self, x: Tensor, bias: Tensor | None) -> Any:
        return super().apply(self._layer(), x, bias)

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
        weight = self.taken
        if weight is not None and self._held is not None:
            return _run(weight, x, bias)
        # A compiled graph serves every count of tokens, so there the operator chooses.
        if (
            weight is not None
            and isinstance(x, Tensor)
            and all(t is None or t.dtype == self._dtype for t in (x, bias))
            and (is_compiling() or fused.takes_batch(x))
        ):
            return _run(weight, x, bias)
        return super().apply(layer, x, bias)


@functools.cache
def _method_like(theirs: type) -> type:
    # vLLM tells some methods by their classes' names.
    return type(theirs.__name__, (Method, theirs), {"__module__": __name__})


def adopt(layer: Any, name: str) -> str | None:
    """As the layer is built. It is tried once it is loaded, unless this gives a reason."""
    theirs: Any = type(layer.quant_method)
    if not (KNOWN.fullmatch(theirs.__name__) and theirs.__module__.startswith("vllm.")):
        return engine.why_quantized(getattr(layer, "scheme", None) or layer.quant_method)
    if reason := why_other_arguments(theirs.apply, "self", "layer", "x", "bias"):
        return reason
    method, config = copy.copy(layer.quant_method), get_current_vllm_config()
    method.__class__ = _method_like(theirs)
    method._config, method._name, method._layer = config, name, weakref.ref(layer)
    method._dtype, weight = layer.params_dtype, getattr(layer, "weight", None)
    is_fp8 = getattr(weight, "dtype", None) == torch.float8_e4m3fn
    method._fp8_shape = layer.weight.shape if is_fp8 else None
    # In a prefill Machete, which vLLM has for int4, is faster than anywarp. Marlin is not.
    if "MarlinNvFp4" in type(_kernel_of(layer)).__name__:
        method.form = fp4.nvfp4_form(layer)
        method._check_engine(layer)
        method.form.make_room(layer, "")
    layer.quant_method = method
    engine.add_fusion(config, next(layer.parameters()).device, layer.params_dtype)
    return None


def join(shared: Any, form: forms.Form) -> None:
    """Has a shared expert packed as the routed ones are, so that the block can be one call."""
    for layer in shared.children() if isinstance(form, packed.Form) else ():
        method = getattr(layer, "quant_method", None)
        is_open = isinstance(method, Method) and method._fp8_shape is None and method.form is None
        if is_open and hasattr(layer, form.parts[0]):
            layer.quant_method.form = form
