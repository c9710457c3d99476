"""Saved models whose experts and attention are in FP8, in the publishers' layouts."""

import shutil
from pathlib import Path
from typing import Any

import torch
from quantised import expert_matrices, linear_matrices, save_beside_exact
from safetensors.torch import load_file

BLOCK = [128, 128]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}


def _compressed(weights: dict[str, Any], **tokens: Any) -> dict[str, Any]:
    fp8 = {"num_bits": 8, "type": "float"}
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": fp8 | tokens}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


X_SCALE, DOWN_SCALE = 0.125, 0.25  # the largest static ones of the routed experts' inputs
SHARED_SCALE = 0.5
BY_GROUP = {"strategy": "group", "group_size": 128, "dynamic": True}
# What shares a scale, and the config.
FORMATS = {
    "block": ("block", FP8),
    "ue8m0": ("block", FP8 | {"scale_fmt": "ue8m0"}),
    "tensor": ("tensor", {"quant_method": "fp8", "activation_scheme": "static"}),
    "dynamic": ("channel", _compressed({"strategy": "channel"}, strategy="token", dynamic=True)),
    "compressed block": (
        "block",
        _compressed({"strategy": "block", "block_structure": BLOCK}, **BY_GROUP),
    ),
    "compressed tensor": ("tensor", _compressed({"strategy": "tensor"}, strategy="tensor")),
    "modelopt": (
        "tensor",
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
    ),
}


def quantise(source: Path, folder: Path, format: str, seed: int = 0, shared: bool = True) -> Path:
    """With scales of three bits, bf16 and fp16 round no weight. vLLM gives a linear layer's parts
    one scale, which rounds none either if theirs are powers of two. Without `shared`, the shared
    expert stays 16-bit."""
    unit, config = FORMATS[format]
    tensors = load_file(shutil.copytree(source, folder / "exact") / "model.safetensors")
    stored = {name: t for name, t in tensors.items() if ".experts." not in name}
    linears = linear_matrices(tensors, "self_attn", *["shared_expert"] * shared)
    if not shared:
        key = "ignore" if "ignore" in config else "ignored_layers"
        config = config | {key: ["lm_head", *linear_matrices(tensors, "shared_expert")]}
    # Llama 4's stacks are transposed.
    upright = {n: t.mT if "feed_forward.experts" in n else t for n, t in tensors.items()}
    torch.manual_seed(seed)
    for name, matrix in (expert_matrices(upright) | linears).items():
        rows, columns = {"block": BLOCK, "channel": (1, matrix.shape[1])}.get(unit, matrix.shape)
        shape = matrix.shape[0] // rows, matrix.shape[1] // columns
        are_powers = format == "ue8m0" or (unit == "tensor" and name in linears)
        scales = (
            2 ** torch.randint(2, 4, shape) if are_powers else torch.randint(4, 9, shape)
        ) / 4096
        numbers = (torch.randn(matrix.shape) * 40).to(torch.float8_e4m3fn)
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        matrix.copy_(numbers.float() * spread)
        stored[f"{name}.weight"] = numbers
        if unit == "tensor":
            static = DOWN_SCALE if "down" in name else X_SCALE
            static = SHARED_SCALE if "shared_expert" in name else static
            static /= 2 if ".experts.0." in name else 1
            stored[f"{name}.input_scale"], scales = torch.tensor(static), scales.view(())
        ending = "_inv" if "weight_block_size" in config else ""
        dtype = torch.float8_e8m0fnu if format == "ue8m0" else torch.float32
        stored[f"{name}.weight_scale{ending}"] = scales.to(dtype)
    return save_beside_exact(folder, stored, tensors, config)
