"""vLLM's routed experts, whatever their router: what all formats share, and the 16-bit ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe

from anywarp._moe import fused_experts
from anywarp._options import Mlp
from anywarp._parts import Weight
from anywarp.integrations import fused, probing
from anywarp.integrations.vllm import engine, settings
from anywarp.integrations.vllm.decisions import (
    announce,
    attempt,
    first_that_holds,
    leave,
    refuse_any,
    why_other_arguments,
)

Theirs = fused_moe.UnquantizedFusedMoEMethod
# Of vLLM's back ends, the one that keeps the weights as they were loaded.
PLAIN_BACKEND = "triton"
APPLY = "self layer x topk_weights topk_ids shared_experts shared_experts_input"


def why_not_built(config: Any, moe: Any, multiple: int, *backends: str) -> str | None:
    parallel = moe.moe_parallel_config
    own = {
        f"its activation is {moe.activation.value}": moe.activation.value not in settings.MLPS,
        "expert load balancing is on": parallel.enable_eplb,
        "data, sequence or context parallelism is on": (
            max(parallel.dp_size, parallel.sp_size, parallel.pcp_size) > 1
        ),
        f"--moe-backend is {moe.moe_backend}": moe.moe_backend not in ("auto", *backends),
        f"its sizes are not multiples of {multiple}": any(
            size % multiple for size in (moe.hidden_dim, moe.intermediate_size_per_partition)
        ),
    }
    device = torch.device(moe.device)
    return engine.why_not_here(config, device, moe.in_dtype) or first_that_holds(own)


class Method(fused_moe.FusedMoEMethodBase):  # type: ignore[misc]
    """Comes before one of vLLM's methods among a class's bases."""

    _config: Any
    _is_decided = _is_taken = False
    mlp = Mlp()
    when_taken: Callable[[], None] | None = None

    def matrices(self, layer: Any) -> tuple[Weight, Weight]:
        return layer.w13_weight, layer.w2_weight

    def sample(self, layer: Any) -> Tensor:
        """Rows of an expert's gate and up, in the tokens' type."""
        first: Tensor = layer.w13_weight[0]
        return first

    def is_ours(self) -> bool:
        return self._is_taken

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_ours():
            return self._run(*args, **kwargs)
        return super().apply(*args, **kwargs)

    def _run(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """The runner sees to the shared expert."""
        tensors = *self.matrices(layer), topk_weights, topk_ids
        return fused_experts(x, *tensors, expert_map=layer.expert_map, mlp=self.mlp)

    def _mlp_of(self, layer: Any) -> Mlp:
        return settings.mlp_of(layer)

    def _trial_tokens(self, layer: Any) -> Tensor:
        return probing.probe_tokens(self.sample(layer))

    def _try_theirs(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor
    ) -> tuple[Any, Tensor]:
        """The result of vLLM's kernel, and the weights that it gave those routes."""
        refuse_any({"its kernel also routes the tokens": self.is_monolithic})
        routes = {"topk_weights": weights, "topk_ids": ids}
        shared = {"shared_experts": None, "shared_experts_input": None}
        return super().apply(layer=layer, x=x, **routes, **shared), weights

    def _why_different(self, layer: Any, tolerance: float | None = None) -> str | None:
        """Tries vLLM's kernel, which is set up, beside ours."""
        if self.mk_can_overlap_shared_experts:
            return "its kernel also runs the shared expert"
        self.mlp = self._mlp_of(layer)
        x = self._trial_tokens(layer)
        x[0] *= probing.CLAMP_SCALE
        here, count = layer.expert_map, layer.global_num_experts
        held = torch.arange(count) if here is None else (here >= 0).nonzero()[:, 0]
        weights, ids = probing.probe_routes(x, held, count, layer.top_k)
        weights *= 0.5  # a weight of 1 is the same on the input as on the output
        with set_forward_context(None, self._config, num_tokens=len(x)):
            theirs, weights = self._try_theirs(layer, x.clone(), weights, ids)
        return probing.why_different(self._run(layer, x, weights, ids), theirs, tolerance)

    def _take(self, kind: str) -> None:
        self._is_taken = True
        announce(kind)
        if self.when_taken is not None:
            self.when_taken()


class UnquantizedFusedMoEMethod(Method, Theirs):  # type: ignore[misc, valid-type]
    """vLLM's own kernel is set up as usual. It is the trial's reference, and the fallback."""

    def __init__(self, moe: Any, *args: Any, **kwargs: Any) -> None:
        if engine.steps_aside(self, Theirs):
            Theirs.__init__(self, moe, *args, **kwargs)
            return
        config = get_current_vllm_config()
        reason = attempt(why_not_built, config, moe, fused.STREAMED_COLUMNS, PLAIN_BACKEND)
        if reason is None:
            moe.moe_backend = PLAIN_BACKEND
        super().__init__(moe, *args, **kwargs)
        self._config = config
        self._reason = reason

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        if self._is_decided:  # a reload, which the captured graphs outlive
            return
        self._is_decided = True
        if reason := self._reason or attempt(self._why_different, layer):
            leave(layer.layer_name, reason)
        else:
            self._take("routed experts")

    def is_ours(self) -> bool:
        """A model may hook vLLM's kernel after the trial."""
        return self._is_taken and not getattr(
            self.moe_kernel.fused_experts, "post_gemm2_hook", None
        )


def install() -> str | None:
    return why_other_arguments(Theirs.apply, *APPLY.split()) or engine.register(
        UnquantizedFusedMoEMethod
    )
