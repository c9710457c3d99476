"""A served model's block from the parts that vLLM 0.26 runs on Hopper. Importing it needs vLLM."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm import _custom_ops, envs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation
from vllm.model_executor.layers.fused_moe.config import biased_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

from served_blocks import Block

# What vLLM's own kernel for DeepSeek-V3's logits takes, on Hopper.
DSV3_ROUTER, DSV3_TOKENS = (256, 7168), 16


class VllmBlock:
    """Its router, Triton's experts, and for few tokens the shared expert on a second stream."""

    def __init__(self, block: Block) -> None:
        model, router = block.model, block.router
        routing: dict[str, Any] = {}
        self._options: dict[str, Any] = {}
        if model.family == "deepseek":
            routing = {
                "use_grouped_topk": True,
                "num_expert_group": model.groups,
                "topk_group": model.top_groups,
                "scoring_func": "sigmoid",
                "routed_scaling_factor": model.scale,
                "e_score_correction_bias": block.selection_bias,
            }
        elif model.family == "gpt-oss":
            biases = biased_moe_quant_config(block.w1_bias, block.w2_bias)
            self._options = {"activation": MoEActivation.SWIGLUOAI, "quant_config": biases}
        else:
            from vllm.model_executor.models.llama4 import Llama4MoE

            function = Llama4MoE.custom_routing_function
            routing = {"renormalize": False, "custom_routing_function": function}
            self._options = {"apply_router_weight_on_input": True}
        self._block = block
        self._router = create_fused_moe_router(model.top_k, model.experts, **routing)
        self._stream = torch.cuda.Stream() if router.is_cuda else None
        self._has_dsv3_kernel = (
            router.is_cuda
            and torch.cuda.get_device_capability() == (9, 0)
            and (router.shape, router.dtype) == (DSV3_ROUTER, torch.bfloat16)
        )

    def _routed(self, x: Tensor) -> Tensor:
        block = self._block
        if self._has_dsv3_kernel and len(x) <= DSV3_TOKENS:
            logits = _custom_ops.dsv3_router_gemm(x, block.router, torch.float32)
        else:
            logits = linear(x.to(block.router.dtype), block.router, block.logit_bias)
        weights, ids = self._router.select_experts(x, logits)
        y: Tensor = fused_experts(x, block.w1, block.w2, weights, ids, **self._options)
        return y

    def __call__(self, x: Tensor) -> Tensor:
        gate_up, down = self._block.shared_gate_up, self._block.shared_down
        if gate_up is None or down is None:
            return self._routed(x)
        if self._stream is None or len(x) > envs.VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD:
            return self._routed(x).add_(_shared(x, gate_up, down))
        self._stream.wait_stream(torch.cuda.current_stream())
        y = self._routed(x)
        with torch.cuda.stream(self._stream):
            shared = _shared(x, gate_up, down)
        torch.cuda.current_stream().wait_stream(self._stream)
        return y.add_(shared)


def _shared(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    inner = x.new_empty(len(x), down.shape[1])
    apply_moe_activation(MoEActivation.SILU, inner, linear(x, gate_up))
    return linear(inner, down)
