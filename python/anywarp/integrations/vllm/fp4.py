"""vLLM's FP4 routed experts: gpt-oss's MXFP4, and ModelOpt's and compressed-tensors' NVFP4."""

from __future__ import annotations

from typing import Any

import torch

from anywarp._quantized import QuantizedWeight
from anywarp.integrations import fused
from anywarp.integrations.vllm import packed
from anywarp.integrations.vllm.decisions import refuse_any

# Dummy weights get scales of 2^-9 to 2^-7: in E8M0, or as 1 to 4 in E4M3 times a global scale.
DUMMY_EXPONENTS = (118, 121)
DUMMY_E4M3 = (0x38, 0x48)
DUMMY_GLOBAL_SCALE = 2.0**-9


class _Form(packed.Form):
    multiple = fused.STREAMED_COLUMNS
    parts = ("weight", "weight_scale")
    dummy_scales: tuple[int, int]

    def __init__(self, method: Any) -> None:
        dtype = method.moe.in_dtype
        slower = f"anywarp's Hopper kernels take {self.kind} in bf16, not {dtype}"
        refuse_any({slower: dtype != torch.bfloat16})

    def _on_host(self, layer: Any, matrix: str) -> list[torch.Tensor]:
        return [p.data.cpu() for p in packed.parameters_of(layer, matrix, self.parts).values()]

    def randomize(self, layer: Any, matrix: str, generator: torch.Generator) -> None:
        super().randomize(layer, matrix, generator)
        scales = getattr(layer, f"{matrix}_weight_scale").data.view(torch.uint8)
        scales.random_(*self.dummy_scales, generator=generator)


class _GptOss(_Form):
    kind = "MXFP4"
    extras = ("bias",)
    is_gpt_oss = True
    dummy_scales = DUMMY_EXPONENTS

    def pack(self, layer: Any, matrix: str) -> QuantizedWeight:
        return QuantizedWeight.from_fp4(*self._on_host(layer, matrix), interleaved=matrix == "w13")


class _ModelOpt(_Form):
    """On Hopper vLLM leaves the activations in 16 bits too, and reads no input scale."""

    kind = "NVFP4"
    extras = ("weight_scale_2", "input_scale")
    dummy_scales = DUMMY_E4M3
    power = 1  # that the stored global scale is raised to

    def _global_scales(self, layer: Any, matrix: str) -> torch.Tensor:
        stored: torch.Tensor = getattr(layer, f"{matrix}_{self.extras[0]}").data
        return stored

    def pack(self, layer: Any, matrix: str) -> QuantizedWeight:
        numbers, scales = self._on_host(layer, matrix)
        factors = self._global_scales(layer, matrix).cpu() ** self.power
        return QuantizedWeight.from_fp4(numbers, scales, factors)

    def check_loaded(self, layer: Any) -> None:
        both = self._global_scales(layer, "w13")
        differ = not torch.allclose(both[:, 0], both[:, -1], atol=0)
        refuse_any({"gate and up differ in their global scales, and vLLM reads only one": differ})

    def randomize(self, layer: Any, matrix: str, generator: torch.Generator) -> None:
        super().randomize(layer, matrix, generator)
        self._global_scales(layer, matrix).fill_(DUMMY_GLOBAL_SCALE**self.power)


class _Compressed(_ModelOpt):
    parts = ("weight_packed", "weight_scale")
    extras = ("weight_global_scale", "input_global_scale")
    power = -1


FORMS = {
    "GptOssMxfp4MoEMethod": _GptOss,
    "ModelOptNvFp4FusedMoE": _ModelOpt,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _Compressed,
}
