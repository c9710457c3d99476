"""Saved models with FP4 routed experts, and plain PyTorch in place of vLLM's kernels for them.

Each folder's "exact" holds the experts as the format's own package dequantises them.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from on_cpu import stand_ins
from quantised import expert_matrices, save_beside_exact
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as triton
from vllm.model_executor.layers.quantization.utils import marlin_utils

OTHERS = ["self_attn", "shared_experts", "lm_head"]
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


def _numbers(pairs: torch.Tensor) -> torch.Tensor:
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


def _nvfp4(tensors: dict[str, Any], format: str, up_factor: int) -> dict[str, Any]:
    """With global scales that are powers of two, bf16 rounds no weight."""
    stored = {name: t for name, t in tensors.items() if ".experts." not in name}
    for name, matrix in expert_matrices(tensors).items():
        rows, columns = matrix.shape
        pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = torch.randint(3, 12, (rows, columns // 16)).float()
        factor = 2.0 ** -(8 + int(name.split(".")[-2]) % 2) * (up_factor if "up_" in name else 1)
        matrix.copy_(_numbers(pairs) * scales.repeat_interleave(16, 1) * factor)
        second = torch.tensor(factor if format == "modelopt" else [1 / factor])
        own = pairs, scales.to(torch.float8_e4m3fn), second, torch.full_like(second, 3)
        stored |= {f"{name}.{part}": t for part, t in zip(NVFP4_NAMES[format], own)}
    return stored


def quantise(source: Path, folder: Path, format: str, seed: int = 0, up_factor: int = 1) -> Path:
    tensors = load_file(shutil.copytree(source, folder / "exact") / "model.safetensors")
    torch.manual_seed(seed)
    stored = _mxfp4(tensors) if format == "mxfp4" else _nvfp4(tensors, format, up_factor)
    return save_beside_exact(folder, stored, tensors, CONFIGS[format])


def from_triton(weight: Any, precision: Any) -> torch.Tensor:
    """The weights [E, N, K], from the tensors that vLLM's own code laid out."""
    pairs, scales = (
        t.storage.layout.unswizzle_data(t.storage.data).mT for t in (weight, precision.weight_scale)
    )
    return _numbers(pairs) * (scales.float() - 127).exp2().repeat_interleave(32, -1)


def _triton(*, hidden_states, w1, w2, gating_output, topk, quant_config, expert_map, **_):
    best, ids = gating_output.float().topk(topk)
    kernel = SimpleNamespace(w1_bias=quant_config.w1_bias, w2_bias=quant_config.w2_bias)
    kernel.activation = lambda _, output, both: stand_ins.interleaved(output, both)
    w1, w2 = from_triton(w1, quant_config.w1_precision), from_triton(w2, quant_config.w2_precision)
    call = {"w1": w1, "w2": w2, "topk_weights": best.softmax(1), "topk_ids": ids}
    call |= {"expert_map": expert_map, "activation": None, "apply_router_weight_on_input": False}
    output = torch.empty_like(hidden_states)
    stand_ins.Experts.apply(kernel, output=output, hidden_states=hidden_states, **call)
    return output


def from_marlin(words: torch.Tensor, scales: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """NVFP4 weights [E, N, K]. vLLM has shuffled the scales, cut them to a half's upper bits, and
    put 2^7 into them and 2^119 into the global ones."""
    experts, groups, rows = scales.shape
    halves = (scales.view(torch.uint8).to(torch.int16) << 7).view(torch.half)
    order = torch.tensor(marlin_utils.get_scale_perms()[0])
    steps = halves.view(-1, 4)[:, [0, 2, 1, 3]].view(-1, len(order))[:, order.argsort()]
    steps = steps.view(experts, groups, rows).mT.repeat_interleave(16, -1)
    pairs = words.view(torch.uint8).view(experts, rows, -1)
    return _numbers(pairs) * steps * (factors.float() * 2.0**-126).view(-1, 1, 1)


def _marlin(self, *, w1, w2, **rest):
    w1 = from_marlin(w1, self.w1_scale, self.g1_alphas)
    stand_ins.Experts.apply(self, w1=w1, w2=from_marlin(w2, self.w2_scale, self.g2_alphas), **rest)


def stand_in(monkeypatch: Any) -> None:
    """vLLM then chooses as it does on Hopper: Triton's kernel for gpt-oss, and Marlin for NVFP4."""

    def repack(b_q_weight, size_k, **_):
        return b_q_weight.T.contiguous().view(size_k // 16, -1)

    monkeypatch.setattr(triton, "_triton_kernel_moe_supports_current_device", lambda: True)
    monkeypatch.setattr(triton, "triton_kernel_moe_forward", _triton)
    monkeypatch.setattr(stand_ins.MarlinExperts, "apply", _marlin)
    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", repack)
