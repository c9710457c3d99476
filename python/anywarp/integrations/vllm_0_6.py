"""vLLM 0.6.3's unquantised `FusedMoE`, which has no registry: we replace one method."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.layer import FusedMoE, UnquantizedFusedMoEMethod

from anywarp._moe import fused_experts, route


def apply(
    self: Any,
    layer: Any,
    x: Tensor,
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    use_grouped_topk: bool,
    topk_group: int | None = None,
    num_expert_group: int | None = None,
    custom_routing_function: Callable[..., tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    if use_grouped_topk or custom_routing_function is not None:
        weights, ids = FusedMoE.select_experts(
            hidden_states=x,
            router_logits=router_logits,
            top_k=top_k,
            use_grouped_topk=use_grouped_topk,
            renormalize=renormalize,
            topk_group=topk_group,
            num_expert_group=num_expert_group,
            custom_routing_function=custom_routing_function,
        )
    else:
        weights, ids = route(router_logits, top_k, renormalize=renormalize)
    return fused_experts(x, layer.w13_weight, layer.w2_weight, weights, ids)


def install() -> None:
    # A vendor's build has the same version number, but may pass options that we do not know.
    theirs = list(inspect.signature(UnquantizedFusedMoEMethod.apply).parameters)
    if theirs != list(inspect.signature(apply).parameters):
        raise RuntimeError(
            f"this build of vLLM 0.6.3 differs from the published one: "
            f"UnquantizedFusedMoEMethod.apply takes {', '.join(theirs)}"
        )
    UnquantizedFusedMoEMethod.apply = apply
