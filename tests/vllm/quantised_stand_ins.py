"""Plain PyTorch in place of vLLM's kernels for FP4, FP8, W8A8 and quantised linear layers."""

from types import SimpleNamespace
from typing import Any

import fp4_models
import torch
from on_cpu import Platform, stand_ins
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe import utils
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as triton
from vllm.model_executor.layers.quantization.utils import fp8_utils, marlin_utils

FP8_MOST = 448


def from_triton(weight: Any, precision: Any) -> torch.Tensor:
    """The weights [E, N, K], from the tensors that vLLM's own code laid out."""
    pairs, scales = (
        t.storage.layout.unswizzle_data(t.storage.data).mT for t in (weight, precision.weight_scale)
    )
    return fp4_models.numbers_of(pairs) * (scales.float() - 127).exp2().repeat_interleave(32, -1)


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
    return fp4_models.numbers_of(pairs) * steps * (factors.float() * 2.0**-126).view(-1, 1, 1)


def _marlin(self, *, w1, w2, **rest):
    w1 = from_marlin(w1, self.w1_scale, self.g1_alphas)
    stand_ins.Experts.apply(self, w1=w1, w2=from_marlin(w2, self.w2_scale, self.g2_alphas), **rest)


def _repack(b_q_weight, size_k, **_):
    return b_q_weight.T.contiguous().view(size_k // 16, -1)


def _int4_linear(self, layer, x, bias=None):
    words, scales, zeros, *_ = self._get_weight_params(layer)
    bits, columns = self.config.weight_type.size_bits, x.shape[-1]
    words = stand_ins.repacked_gptq(words.view(1, scales.shape[1], -1).mT, columns, None, bits)
    zeros = zeros[None] if self.config.zero_points else None
    (weight,) = stand_ins.from_marlin(words, scales[None], zeros, is_int8=bits == 8)
    return _with_bias(x, weight, bias)


def _nvfp4_linear(_self, layer, x, bias=None):
    (weight,) = from_marlin(layer.weight, layer.weight_scale[None], layer.weight_global_scale)
    return _with_bias(x, weight, bias)


def _with_bias(x, weight, bias):
    """Marlin's is in the order of a row's scales."""
    order = torch.tensor(marlin_utils.get_scale_perms()[1]).argsort()
    bias = 0 if bias is None else bias.view(-1, len(order))[:, order].flatten()
    return (x.float() @ weight.T + bias).to(x.dtype)


def _rounded(x, scales):
    return (x.float() / _spread(scales, x)).clamp(-FP8_MOST, FP8_MOST).to(torch.float8_e4m3fn)


def _spread(scales, like):
    """Each number's scale, in a matrix."""
    scales = scales if scales.dim() == 2 else scales.view(1, 1)
    rows, columns = (size // count for size, count in zip(like.shape, scales.shape))
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def _widened(values, scales):
    return values.float() * _spread(scales, values)


def _round_groups(x, group_size, **_):
    scales = x.float().abs().unflatten(1, (-1, group_size)).amax(2).clamp(min=1e-10) / FP8_MOST
    return _rounded(x, scales), scales


def _round(x, scale=None, use_per_token_if_dynamic=False, **_):
    if scale is None and use_per_token_if_dynamic:
        return _round_groups(x, x.shape[1])
    scale = x.float().abs().max().clamp(min=1e-10) / FP8_MOST if scale is None else scale
    return _rounded(x, scale), scale


def _round_to_int8(x):
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / 127
    return (x / scales).round().to(torch.int8), scales


def _scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    scale_b = scale_b.view(1, -1) if scale_b.numel() == b.shape[1] else scale_b
    y = _widened(a, scale_a) @ _widened(b, scale_b)
    return (y if bias is None else y + bias).to(out_dtype)


def _fp8_experts(self, *, hidden_states, w1, w2, a1q_scale, a2_scale, **rest):
    """vLLM has rounded the tokens. As in its kernel, so is the activation's result. For W8A8,
    vLLM 0.26 rounds neither."""

    def activation(name, output, both):
        self.activation(name, output, both)
        if len(output) and self.quant_dtype:
            how = self.quant_dtype, self.per_act_token_quant, self.block_shape
            output.copy_(_widened(*utils.moe_kernel_quantize_input(output, a2_scale, *how)))

    kernel = SimpleNamespace(w1_bias=None, w2_bias=None, activation=activation)
    stacks = (w1, self.w1_scale), (w2, self.w2_scale)
    w1, w2 = (torch.stack(list(map(_widened, *stack))) for stack in stacks)
    x = _widened(hidden_states, a1q_scale) if self.quant_dtype else hidden_states
    stand_ins.Experts.apply(kernel, hidden_states=x, w1=w1, w2=w2, **rest)


def _prefer(monkeypatch: Any, table: str, start: str) -> type:
    """That kernel of vLLM's for CUDA, which it then finds able."""
    choices = getattr(kernels, f"_POSSIBLE_{table}")
    cuda = choices[type(Platform._enum).CUDA]
    kernel: type = next(k for k in cuda if k.__name__.startswith(start))
    monkeypatch.setitem(choices, Platform._enum, [kernel])
    for check in ("is_supported", "can_implement"):
        monkeypatch.setattr(kernel, check, lambda *_: (True, None), raising=False)
    return kernel


def stand_in_for_int4(monkeypatch: Any) -> None:
    monkeypatch.setattr(marlin_utils, "_check_marlin_supported", lambda *_, **__: (True, None))
    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", _repack)
    monkeypatch.setattr(_prefer(monkeypatch, "KERNELS", "Marlin"), "apply_weights", _int4_linear)


def stand_in_for_fp4(monkeypatch: Any) -> None:
    """vLLM then chooses as it does on Hopper: Triton's kernel for gpt-oss, and Marlin for NVFP4."""
    monkeypatch.setattr(triton, "_triton_kernel_moe_supports_current_device", lambda: True)
    monkeypatch.setattr(triton, "triton_kernel_moe_forward", _triton)
    monkeypatch.setattr(stand_ins.MarlinExperts, "apply", _marlin)
    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", _repack)
    marlin = _prefer(monkeypatch, "NVFP4_KERNELS", "Marlin")
    monkeypatch.setattr(marlin, "apply_weights", _nvfp4_linear)


def stand_in_for_fp8(monkeypatch: Any) -> None:
    """Triton's kernel for the experts, W8A8's too, and CUTLASS's for linear layers."""
    for table in ("FP8_KERNELS", "FP8_BLOCK_KERNELS"):
        _prefer(monkeypatch, table, "Cutlass")
    for check in ("_supports_current_device", "_supports_quant_scheme"):
        monkeypatch.setattr(stand_ins.TritonExperts, check, staticmethod(lambda *_: True))
    monkeypatch.setattr(stand_ins.TritonExperts, "apply", _fp8_experts)
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", _round)
    monkeypatch.setattr(utils, "per_token_quant_int8", _round_to_int8)
    monkeypatch.setattr(_custom_ops, "cutlass_scaled_mm", _scaled_mm)
    for module in (fp8_utils, utils):
        monkeypatch.setattr(module, "per_token_group_quant_fp8", _round_groups)
