"""Marlin's routed experts, prepared and called as vLLM's layers do. Importing it needs vLLM."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4
from vllm.scalar_type import scalar_types

from workload import FOUR_BIT_GROUPS, Shape, Stored

Weights = dict[str, Tensor]  # keywords of `fused_marlin_moe`


def prepare(format: str, shape: Shape, dtype: torch.dtype, w1: Stored, w2: Stored) -> Weights:
    layer = SimpleNamespace(
        num_experts=len(w1.numbers),
        hidden_size=shape.hidden,
        intermediate_size_per_partition=shape.width,
        params_dtype=dtype,
    )
    if format == "nvfp4":
        parts = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *w1, *w2, True)
        return dict(
            zip(("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2"), parts)
        )
    stored = w1.numbers, w2.numbers, w1.scales, w2.scales
    if format == "mxfp4":
        parts = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(layer, *stored, None, None)
    else:
        gptq = {"bits": 4, "group_size": FOUR_BIT_GROUPS[format], "sym": True, "desc_act": False}
        marlin, config = int_wna16.WNA16MoEBackend.MARLIN, AutoGPTQConfig.from_config(gptq)
        no_order = w1.numbers.new_empty(layer.num_experts, 0)
        parts = int_wna16.convert_to_wna16_moe_kernel_format(
            marlin, layer, config, None, *stored, no_order, no_order
        )
    return dict(zip(("w1", "w2", "w1_scale", "w2_scale"), parts))


def experts(format: str, x: Tensor, weights: Weights, route_weights: Tensor, ids: Tensor) -> Tensor:
    """Its sort included."""
    kind = scalar_types.uint4b8 if format.startswith("int4") else scalar_types.float4_e2m1f
    y = torch.empty_like(x)
    fused_marlin_moe(
        hidden_states=x,
        output=y,
        bias1=None,
        bias2=None,
        topk_weights=route_weights,
        topk_ids=ids,
        quant_type_id=kind.id,
        global_num_experts=len(weights["w1"]),
        moe_sum=lambda routes, output, *_: _custom_ops.moe_sum(routes, output),
        **weights,
    )
    return y
