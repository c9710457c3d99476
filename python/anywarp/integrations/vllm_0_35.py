"""vLLM 0.35's unquantised experts. Routing, shared experts and the all-reduce stay vLLM's."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from anywarp._moe import fused_experts

REPLACED = UnquantizedFusedMoEMethod.__name__


def _why_not(layer: Any) -> str | None:
    config = layer.moe_config
    parallel = config.moe_parallel_config
    gate_options = (config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta)
    faults = {
        f"its activation is {config.activation.value}, not silu": config.activation.value != "silu",
        "its experts have biases": config.has_bias,
        "its SwiGLU is clamped or scaled": any(value is not None for value in gate_options),
        "it weights the experts' inputs, not their outputs": layer.apply_router_weight_on_input,
        "LoRA is on": config.is_lora_enabled,
        "expert load balancing is on": parallel.enable_eplb,
        "data, sequence or context parallelism is on": (
            max(parallel.dp_size, parallel.sp_size, parallel.pcp_size) > 1
        ),
    }
    return next((reason for reason, holds in faults.items() if holds), None)


class AnywarpMoEMethod(UnquantizedFusedMoEMethod):  # type: ignore[misc]
    def __init__(self, moe: Any) -> None:
        # The parent's would choose one of vLLM's kernels, which may pad and shuffle the weights.
        FusedMoEMethodBase.__init__(self, moe)
        self.unquantized_backend = UnquantizedMoeBackend.OOT
        self.experts_cls = None

    @property
    def is_monolithic(self) -> bool:
        return False

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        if reason := _why_not(layer):
            raise NotImplementedError(
                f"anywarp cannot run {layer.layer_name}: {reason}. Run without ANYWARP_VLLM."
            )
        super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights are used as they were loaded."""

    def forward_native(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return fused_experts(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
        )


def install() -> None:
    present = op_registry_oot.get(REPLACED)
    if present is None:
        CustomOp.register_oot(AnywarpMoEMethod, name=REPLACED)
    elif present is not AnywarpMoEMethod:
        raise RuntimeError(f"{present.__module__} has already replaced vLLM's {REPLACED}")
