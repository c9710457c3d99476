"""vLLM's FP4 weights: gpt-oss's MXFP4, and ModelOpt's and compressed-tensors' NVFP4."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from anywarp._packed.matrices import MOST_THREADS, ROW_TILE
from anywarp._quantized import QuantizedWeight
from anywarp.integrations import fused
from anywarp.integrations.vllm import packed
from anywarp.integrations.vllm.decisions import refuse_any

# Random weights get scales of 2^-9 to 2^-7: in E8M0, or as 1 to 4 in E4M3 times a global scale.
RANDOM_EXPONENTS = (118, 121)
RANDOM_E4M3 = (0x38, 0x48)
RANDOM_GLOBAL_SCALE = 2.0**-9


class _Form(packed.Form):
    multiple = fused.STREAMED_COLUMNS
    parts = ("weight", "weight_scale")
    has_rows_first = True
    random_scales: tuple[int, int]

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        slower = f"anywarp's Hopper kernels take {self.kind} in bf16, not {dtype}"
        refuse_any({slower: dtype != torch.bfloat16})

    def randomize(self, layer: Any, matrix: str, generator: torch.Generator) -> None:
        super().randomize(layer, matrix, generator)
        scales = getattr(layer, f"{matrix}weight_scale").data.view(torch.uint8)
        scales.random_(*self.random_scales, generator=generator)


class _GptOss(_Form):
    kind = "MXFP4"
    extras = ("bias",)
    is_gpt_oss = True
    random_scales = RANDOM_EXPONENTS

    def pack(self, matrix: str, *stored: Tensor) -> QuantizedWeight:
        return QuantizedWeight.from_fp4(*stored, interleaved=matrix == "w13_")


class _ModelOpt(_Form):
    """On Hopper vLLM leaves the activations in 16 bits too, and reads no input scale."""

    kind = "NVFP4"
    extras = ("weight_scale_2", "input_scale")
    random_scales = RANDOM_E4M3
    power = 1  # that the stored global scale is raised to

    def _global_scales(self, layer: Any, matrix: str) -> Tensor:
        stored: Tensor = getattr(layer, f"{matrix}{self.extras[0]}").data
        return stored

    def stored(self, layer: Any, matrix: str) -> list[Tensor]:
        (numbers, scales), factors = (
            super().stored(layer, matrix),
            self._global_scales(layer, matrix),
        )
        return [numbers, scales, factors if matrix else factors.max().expand(len(numbers))]

    def pack(self, matrix: str, *stored: Tensor) -> QuantizedWeight:
        numbers, scales, factors = stored
        if matrix:
            return QuantizedWeight.from_fp4(numbers, scales, factors**self.power)
        # As a stack, for which there are several threads.
        runs = math.gcd(len(numbers) // ROW_TILE, MOST_THREADS), -1
        stacks = numbers.unflatten(0, runs), scales.unflatten(0, runs)
        weight = QuantizedWeight.from_fp4(*stacks, global_scale=factors[0] ** self.power)
        return weight._with(weight._values.flatten(0, 1), None)

    def check_loaded(self, layer: Any, matrix: str) -> None:
        factors = self._global_scales(layer, matrix)
        parts = factors.reshape(len(factors) if matrix else 1, -1)
        differ = not torch.allclose(parts, parts[:, :1], atol=0)
        refuse_any({"its parts differ in their global scales, and vLLM reads only one": differ})

    def randomize(self, layer: Any, matrix: str, generator: torch.Generator) -> None:
        super().randomize(layer, matrix, generator)
        self._global_scales(layer, matrix).fill_(RANDOM_GLOBAL_SCALE**self.power)


class _Compressed(_ModelOpt):
    parts = ("weight_packed", "weight_scale")
    extras = ("weight_global_scale", "input_global_scale")
    power = -1


def nvfp4_form(linear: Any) -> packed.Form:
    return (_Compressed if hasattr(linear, "weight_packed") else _ModelOpt)(linear.params_dtype)


FORMS = {
    "GptOssMxfp4MoEMethod": lambda method: _GptOss(method.moe.in_dtype),
    "ModelOptNvFp4FusedMoE": lambda method: _ModelOpt(method.moe.in_dtype),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda method: _Compressed(method.moe.in_dtype),
}
