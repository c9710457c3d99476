"""Saved models with FP4 routed experts.

Each folder's "exact" holds the experts as the format's own package dequantises them.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from quantised import expert_matrices, linear_matrices, save_beside_exact
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

LINEARS = ["self_attn", "shared_expert"]
OTHERS = [*LINEARS, "lm_head"]
FP4 = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
GROUP = {"targets": ["Linear"], "weights": FP4, "input_activations": FP4 | {"dynamic": "local"}}
CONFIGS = {
    "mxfp4": {"quant_method": "mxfp4"},
    "modelopt": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": [f"*{name}*" for name in OTHERS],
    },
    "compressed": {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "config_groups": {"group_0": GROUP},
        "ignore": [f"re:.*{name}" for name in OTHERS],
    },
}
NVFP4_NAMES = {
    "modelopt": ("weight", "weight_scale", "weight_scale_2", "input_scale"),
    "compressed": ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"),
}


def numbers_of(pairs: torch.Tensor) -> torch.Tensor:
    rows, count = pairs.shape[:-1].numel(), 2 * pairs.shape[-1]
    flat = unpack_fp4_from_uint8(pairs.reshape(rows, -1), rows, count, torch.float32)
    return flat.view(*pairs.shape[:-1], count)


def _mxfp4(tensors: dict[str, Any]) -> dict[str, Any]:
    stored = {name: t for name, t in tensors.items() if not name.endswith("_proj")}
    for name in sorted(tensors.keys() - stored.keys()):
        experts, columns, rows = tensors[name].shape
        shape = experts, rows, columns // 32
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8)
        tensors[name] = convert_moe_packed_tensors(blocks, scales)
    for name in stored:
        if name.endswith("proj_bias"):
            stored[name].normal_(0, 0.25)
    return stored


def _nvfp4(tensors: dict[str, Any], format: str, up_factor: int, linears: bool) -> dict[str, Any]:
    """With global scales that are powers of two, bf16 rounds no weight."""
    stored = {name: t for name, t in tensors.items() if ".experts." not in name}
    matrices = expert_matrices(tensors) | linear_matrices(tensors, *LINEARS * linears)
    for name, matrix in matrices.items():
        stored.pop(f"{name}.weight", None)
        rows, columns = matrix.shape
        pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = torch.randint(3, 12, (rows, columns // 16)).float()
        is_odd = ord(name.split(".")[-2][-1]) % 2  # by its expert's number, or its module's name
        factor = 2.0 ** -(8 + is_odd) * (up_factor if "up_" in name else 1)
        matrix.copy_(numbers_of(pairs) * scales.repeat_interleave(16, 1) * factor)
        second = torch.tensor(factor if format == "modelopt" else [1 / factor])
        own = pairs, scales.to(torch.float8_e4m3fn), second, torch.full_like(second, 3)
        stored |= {f"{name}.{part}": t for part, t in zip(NVFP4_NAMES[format], own)}
    return stored


def quantise(
    source: Path,
    folder: Path,
    format: str,
    seed: int = 0,
    up_factor: int = 1,
    linears: bool = False,
) -> Path:
    """NVFP4 can also have the attention's and the shared expert's linear layers."""
    tensors = load_file(shutil.copytree(source, folder / "exact") / "model.safetensors")
    torch.manual_seed(seed)
    stored = _mxfp4(tensors) if format == "mxfp4" else _nvfp4(tensors, format, up_factor, linears)
    config = CONFIGS[format]
    if linears:
        config = config | {"ignore": config["ignore"][len(LINEARS) :]}
    return save_beside_exact(folder, stored, tensors, config)
