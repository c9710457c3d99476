"""Plain PyTorch in place of vLLM's CUDA kernels. vLLM's own code chooses among them.

Attention and the delta rule here mix a token's own numbers.
"""

import functools
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from vllm import _custom_ops
from vllm.model_executor.layers import activation as layers
from vllm.model_executor.layers.fused_moe import config, utils
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.quantization.utils import marlin_utils

EVEN_FIRST = (0, 4, 1, 5, 2, 6, 3, 7)


def top_k(score, weights, ids, _, logits, renormalize, bias=None, scale=1.0, **_padding):
    """In fp32, and the lowest id wins a tie."""
    scores = score(logits.float())
    ranks = scores if bias is None else scores + bias
    ids[:] = ranks.argsort(descending=True, stable=True)[:, : ids.shape[1]]
    chosen = scores.gather(1, ids.long())
    weights[:] = chosen * scale / (chosen.sum(dim=1, keepdim=True) if renormalize else 1)


def top_softplus(weights, ids, _, logits, renormalize, scale, bias, *_hash, **_images):
    top_k(
        lambda x: functional.softplus(x).sqrt(), weights, ids, _, logits, renormalize, bias, scale
    )


def gated(activation):
    def kernel(output, both):
        gate, up = both.chunk(2, dim=1)
        output.copy_(activation(gate) * up)

    return kernel


def clamped(output, both, limit, slope, offset):
    gate, up = both.chunk(2, dim=1)
    gate = gate.clamp(max=limit)
    output.copy_(gate * (slope * gate).sigmoid() * (up.clamp(-limit, limit) + offset))


def interleaved(output, both):
    clamped(output, torch.cat([both[:, ::2], both[:, 1::2]], dim=1), 7.0, 1.702, 1.0)


def stepped(output, both, limit=7.0):
    gate, up = both.chunk(2, dim=1)
    output.copy_(functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit))


class Experts(TritonExperts):
    def apply(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **rest):
        ids = topk_ids.long() if expert_map is None else expert_map.long()[topk_ids.long()]
        biases = self.w1_bias, self.w2_bias
        total = torch.zeros(output.shape, dtype=torch.float32)
        for expert in range(len(w1)):
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            first, second = (None if b is None else b[expert].float() for b in biases)
            both = functional.linear(hidden_states[tokens].float(), w1[expert].float(), first)
            hidden = both.new_empty(len(both), w2.shape[2])
            self.activation(rest["activation"], hidden, both)
            each = functional.linear(hidden, w2[expert].float(), second)
            if not rest["apply_router_weight_on_input"]:  # or else vLLM has applied it
                each *= topk_weights[tokens, slots, None]
            total.index_add_(0, tokens, each)
        output.copy_(total)


def numbers_of(words, order=range(8)):
    """Each word's eight, along the last dimension. `order` gives their places in it."""
    return (words[..., None] >> 4 * torch.tensor(order) & 15).flatten(-2)


def repacked(numbers):
    """[E, K, N] in the shape of Marlin's tiles. Only the stand-in reads their order."""
    pairs = (numbers[..., ::2] | numbers[..., 1::2] << 4).to(torch.uint8).contiguous()
    return pairs.view(torch.int32).view(len(numbers), numbers.shape[1] // 16, -1)


def repacked_gptq(words, *arguments, **_):
    *_, size_k, _, bits = arguments  # vLLM 0.26 begins with an order
    if bits == 4:
        return repacked(numbers_of(words.mT).mT)
    numbers = words.mT.contiguous().view(torch.uint8).mT.contiguous()
    return numbers.view(torch.int32).view(len(words), size_k // 16, -1)


def from_marlin(words, scales, zeros, is_int8=False):
    """The weights [E, N, K]. The scales and zero points are in the order that vLLM gave them."""
    by_group, by_row = map(torch.tensor, marlin_utils.get_scale_perms())

    def restored(tensor, order):
        return tensor.reshape(-1, len(order))[:, order.argsort()].view(scales.shape)[:, :, None]

    experts, groups, rows = scales.shape
    numbers, middle = (words.view(torch.uint8).int(), 128) if is_int8 else (numbers_of(words), 8)
    numbers = numbers.view(experts, groups, -1, rows)
    points = middle if zeros is None else restored(numbers_of(zeros, EVEN_FIRST), by_group)
    steps = restored(scales, by_group if groups > 1 else by_row).float()
    return ((numbers - points) * steps).flatten(1, 2).mT


def marlin(self, *, w1, w2, **rest):
    read = functools.partial(from_marlin, is_int8=self.quant_config.use_int8_w8a16)
    w1, w2 = read(w1, self.w1_scale, self.w1_zp), read(w2, self.w2_scale, self.w2_zp)
    Experts.apply(self, w1=w1, w2=w2, **rest)


def attention(_layer: Any, q: Any, k: Any, v: Any, *_a: Any, output: Any, **_k: Any) -> None:
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    output.copy_(v * (q * k).sigmoid())


def delta_rule(mixed_qkv: Any, b: Any, a: Any, core_attn_out: Any) -> None:
    width = core_attn_out[0].numel()
    q, k, v = mixed_qkv.split([width // 2, width // 2, width], dim=1)
    mixed = (q * k).repeat_interleave(2, dim=1).view_as(core_attn_out)
    core_attn_out.copy_(v.view_as(mixed) * a.sigmoid()[..., None] + mixed * b.sigmoid()[..., None])


_custom_ops.topk_softmax = functools.partial(top_k, lambda logits: logits.softmax(dim=1))
_custom_ops.topk_sigmoid = functools.partial(top_k, torch.sigmoid)
_custom_ops.topk_hash_softplus_sqrt = top_softplus
_custom_ops.gptq_marlin_moe_repack = repacked_gptq
_custom_ops.awq_marlin_moe_repack = lambda words, *_, **__: repacked(numbers_of(words, EVEN_FIRST))
MarlinExperts.apply = marlin
MarlinExperts._supports_current_device = staticmethod(lambda: True)
marlin_utils.num_compute_units = lambda device: 1
marlin_utils.check_marlin_supported = lambda *_, **__: True
torch.ops._C.silu_and_mul = gated(functional.silu)
torch.ops._C.gelu_and_mul = gated(functional.gelu)
torch.ops._C.gelu_tanh_and_mul = gated(functools.partial(functional.gelu, approximate="tanh"))
torch.ops._C.silu_and_mul_with_clamp = clamped
torch.ops._C.swigluoai_and_mul = interleaved
layers.swiglustep_and_mul_triton = stepped
# It refuses experts that have no gate on a platform that it does not know.
config.current_platform = mock.Mock(wraps=config.current_platform, is_cuda_alike=lambda: True)
# These two are plain PyTorch already, but would take long to compile.
grouped_topk_router.grouped_topk = grouped_topk_router.grouped_topk.__wrapped__
utils._swiglu_limit_torch = utils._swiglu_limit_torch.__wrapped__
