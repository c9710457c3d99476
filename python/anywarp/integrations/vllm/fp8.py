"""vLLM's FP8 weights, with a scale for each block, channel or tensor. They are used in place.

Experts allow FP8 activations where vLLM's own kernel would round them, and with its static scales
where those suit anywarp's kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anywarp._checks import FLOATS, is_usable_scale
from anywarp._quantized import QuantizedWeight
from anywarp._tables import FP8, FP8_CHANNEL, scales_shape
from anywarp.integrations.vllm import forms
from anywarp.integrations.vllm.decisions import refuse_any

SCALES = ("weight_scale_inv", "weight_scale")
# Of a sample. With it, FP8's range holds the trial's activations.
INPUT_SCALE = 4.0
# vLLM's back ends that keep 16-bit activations, or may.
WEIGHT_ONLY = ("MARLIN", "HUMMING", "CPU")
DEVIATION, MOST = 32.0, 127  # of its numbers, which int8 holds too


def in_place(values: Tensor, scales: Tensor) -> QuantizedWeight:
    """A tensor's scale becomes that of all its blocks without a copy, which could go stale."""
    stack, blocks = list(values.shape[:-2]), scales_shape(FP8, values)
    scales = scales[..., None] if scales.shape == values.shape[:-1] else scales
    shape = list(scales.shape)
    is_by_tensor = shape in (stack, [*stack, 1]) or (bool(stack) and shape == [*stack, 2])
    is_known = is_by_tensor or shape in (blocks, scales_shape(FP8_CHANNEL, values))
    refuse_any(
        {
            f"its FP8 scales are {scales.dtype}": scales.dtype not in FLOATS,
            f"its FP8 blocks are not {FP8.block_rows} x {FP8.block_columns}": not is_known,
        }
    )
    if not is_by_tensor:
        return QuantizedWeight.from_fp8(values, scales)
    each = scales.view(*stack, -1, 1, 1)  # for the matrix, or for gate and up
    whole = QuantizedWeight.from_fp8(values, each[..., 0, :, :].expand(blocks).data)
    if each.shape[-3] == 1:
        return whole
    return whole._with(values, each.expand(*stack, 2, blocks[-2] // 2, blocks[-1]).data)


def scales_of(layer: Any, matrix: str) -> Tensor:
    scales: Tensor = next(iter(forms.parameters_of(layer, matrix, SCALES).values())).data
    return scales


def _input_scales(layer: Any) -> list[Tensor]:
    """Each matrix takes the largest of its experts', as in vLLM."""
    return [getattr(layer, f"{m}input_scale").data.float().max() for m in forms.EXPERTS]


class _Static(forms.Held):
    def reload(self, layer: Any) -> None:
        for weight, scale in zip(self.matrices, _input_scales(layer)):
            own: Any = weight.fp8_activations
            own.copy_(scale)


class Form(forms.Form):
    kind = "FP8"
    multiple = FP8.block_columns
    rounds_tokens = True

    def __init__(self, allows_fp8_activations: bool = False) -> None:
        self._allows = allows_fp8_activations

    def weight(self, values: Tensor, scales: Tensor) -> QuantizedWeight:
        return in_place(values, scales)

    def hold(self, layer: Any, matrices: Sequence[str]) -> forms.Held:
        values = {matrix: getattr(layer, f"{matrix}weight").data for matrix in matrices}
        weights = [self.weight(v, scales_of(layer, m)) for m, v in values.items()]
        if not self._allows:
            return forms.Held(weights)
        if all(forms.parameters_of(layer, matrix, ("input_scale",)) for matrix in matrices):
            scales = _input_scales(layer)
            # vLLM rounds x times the route's weight, whose scale would clip x itself.
            is_of_x = not layer.apply_router_weight_on_input
            if is_of_x and all(is_usable_scale(scale.item()) for scale in scales):
                return _Static([w.with_fp8_activations(s) for w, s in zip(weights, scales)])
            scaling = "per_128"
        else:
            # Where vLLM has one dynamic scale for a whole batch, each token's is finer.
            has_blocks = getattr(layer.quant_method, "block_quant", False)
            scaling = "per_128" if has_blocks else "per_token"
        return forms.Held([weight.with_fp8_activations(scaling) for weight in weights])

    def randomize(self, layer: Any, matrix: str, generator: torch.Generator) -> None:
        """Rows of about unit norm. With scales of 1 and 2, vLLM gives gate and up one exactly."""
        values, scales = getattr(layer, f"{matrix}weight").data, scales_of(layer, matrix)
        for expert in values:
            drawn = torch.empty_like(expert, dtype=torch.bfloat16)
            expert.copy_(drawn.normal_(0, DEVIATION, generator=generator).clamp_(-MOST, MOST))
        scales.random_(1, 3, generator=generator)
        scales /= DEVIATION * (2.5 * values.shape[-1]) ** 0.5
        for static in forms.parameters_of(layer, matrix, ("input_scale",)).values():
            static.data.fill_(INPUT_SCALE)

    def choose_kernel(self, method: Any) -> None:
        """Triton's, since others take minutes to compile, or round the weights again."""
        from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

        method.fp8_backend, method.experts_cls = type(method.fp8_backend).TRITON, TritonExperts


FORMS = dict.fromkeys(
    ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod", "ModelOptFp8MoEMethod"),
    lambda method: Form(method.fp8_backend.name not in WEIGHT_ONLY),
)
