"""vLLM's whole MoE block in one call: router, top-k, routed and shared experts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.utils.torch_utils import set_default_torch_dtype

from anywarp._ops import NO_NORM
from anywarp._options import MLP, ROUTING, Routing
from anywarp._parts import Weight, WeightParts
from anywarp.integrations import probing
from anywarp.integrations.vllm import (
    engine,
    experts,
    fp4,
    fp8,
    gates,
    integers,
    linears,
    operators,
    quantized,
    quantized_linears,
    routes,
    settings,
)
from anywarp.integrations.vllm.decisions import (
    attempt,
    first_that_holds,
    leave,
    why_other_arguments,
)

Theirs = moe_runner.MoERunner
TRIED_TOKENS = 4


class _Plan(NamedTuple):
    """The layers and the operator's arguments. In a tuple, they do not become the runner's own."""

    gate: gates.Gate
    shared: tuple[Any, ...]
    options: tuple[Tensor | None, ...]
    input_scales: tuple[Tensor | None, ...]
    settings: tuple[Any, ...]


def _captures_routes(config: Any) -> bool:
    """The capture is attached only after the model has been compiled."""
    holder = getattr(config, "aux_output_config", config.model_config)
    return bool(holder.enable_return_routed_experts)


def _fp8_inputs(routed: tuple[Weight, Weight], is_dynamic: bool) -> tuple[Any, Any]:
    """Their dynamic scaling, or their static scales."""
    first, second = (w._activations if isinstance(w, WeightParts) else None for w in routed)
    if not isinstance(first, Tensor):
        return first, (None, None)
    return ("per_128", (None, None)) if is_dynamic else (None, (first, second))


class MoERunner(Theirs):  # type: ignore[misc, valid-type]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        is_theirs = engine.steps_aside(self, Theirs)
        Theirs.__init__(self, *args, **kwargs)
        if is_theirs:
            return
        self._config = get_current_vllm_config()
        self._is_taken = False
        if reason := attempt(self._await_experts):
            leave(self.layer_name, reason)

    def _await_experts(self) -> None:
        engine.follow_invariance()
        routed = self.routed_experts
        if not isinstance(routed.quant_method, experts.Method):
            known = {**integers.FORMS, **fp4.FORMS, **fp8.FORMS}
            form = quantized.adopt(self._config, routed, lambda: gates.ancestors(self), known)
            if self.shared_experts is not None:
                quantized_linears.join(self.shared_experts._layer, form)
        gates.watch(self)
        routed.quant_method.when_taken = self._decide
        engine.add_fusion(self._config, next(routed.parameters()).device, routed.params_dtype)

    def _decide(self) -> None:
        # As the model will run: one of vLLM's gates gives its logits in the default type.
        with set_default_torch_dtype(torch.float32), torch.no_grad():
            reason = attempt(self._why_not) or attempt(self._why_different)
        if reason:
            leave(f"the router and any shared expert of {self.layer_name}", reason)
            return
        if self.gate is None:
            gates.mark_logits(self._plan.gate)
        self._is_taken = True
        engine.take(self._config, self.layer_name, "whole MoE blocks")

    def _why_not(self) -> str | None:
        moe, routed = self.moe_config, type(self.routed_experts)
        transforms = (self.routed_input_transform, self.routed_output_transform)
        own = {
            "it transforms the routed experts' tokens": transforms != (None, None),
            "its tokens are padded": moe.hidden_dim != moe.hidden_dim_unpadded,
            f"its experts are {routed.__name__}": (
                routed.forward_modular is not RoutedExperts.forward_modular
            ),
            "its shared expert is stored as a routed one": self.shared_expert_gate is not None,
            "the routed experts are being captured": _captures_routes(self._config),
            # vLLM then finds its other blocks by counting calls, and would miss ours.
            "VLLM_USE_LAYERNAME is off": isinstance(self._encode_layer_name(), str),
        }
        return first_that_holds(own)

    def _why_different(self) -> str | None:
        """Makes the plan, and tries the routes, the gate and then the whole."""
        routed, count = self.routed_experts, self.routed_experts.global_num_experts
        routing, renormalize = settings.routing_of(self.router, count)
        x = probing.probe_tokens(routed.quant_method.sample(routed), routes.TOKENS)
        context = set_forward_context(None, self._config, num_tokens=len(x))
        with context, routes.telling_values(routing):
            gate = gates.find(self, x)
            # Large logits would let their rounding move the result.
            for_gate = probing.probe_tokens(gate.layer.weight, len(x)).to(x)
            x = min(x, for_gate, key=lambda tokens: float(tokens.abs().max()))
            logits = gate.logits(x)
            rounded = settings.with_rounding(routing, [logits, gate.logits(x[:1])], x.dtype)
            self._plan = self._make_plan(gate, rounded, renormalize)
            bias = None if gate.layer.bias is None else gate.layer.bias.float()
            exact = nn.functional.linear(x.float(), gate.layer.weight.float(), bias)
            unrounded = routes.Routers(self.router, routing, renormalize)
            reason = probing.why_different(exact.to(x), logits.to(x))
            if reason := reason or unrounded.why_different(x, count):
                return reason
            both = routes.Routers(self.router, rounded, renormalize)
            tried = both.agreed_tokens(x, logits, routed.expert_map)[:TRIED_TOKENS]
            if len(tried) == 0:
                return "no token of a trial call has clear routes"
            return self._why_other_sum(x[tried], logits[tried])

    def _make_plan(self, gate: gates.Gate, routing: Routing, renormalize: bool) -> _Plan:
        method, shared = self.routed_experts.quant_method, self.shared_experts
        mlp, (w1, w2) = method.mlp, method.matrices(self.routed_experts)
        parts = (None,) * 3 if shared is None else settings.shared_parts(shared._layer, mlp, w1)
        scale = routing.scale * settings.output_scale(self, mlp)
        routing = routing._replace(logit_bias=gate.layer.bias, scale=scale)
        first, second = ROUTING.spread(routing), MLP.spread(mlp)
        # x is rounded once. The routed experts' static scale, of one rank's or all, was measured on
        # their tokens alone and could clip the shared expert's, whose own a reload may change.
        up = None if parts[0] is None else linears.weight_of(parts[0])
        scaling, static = _fp8_inputs((w1, w2), isinstance(up, WeightParts))
        numbers = (self.router.top_k, renormalize, tuple(first[0]), tuple(second[0]), scaling)
        return _Plan(gate, parts, (*first[1:], *second[1:]), static, numbers)

    def _why_other_sum(self, read: Tensor, logits: Tensor) -> str | None:
        """Without the all-reduce, since another rank may make no such call."""
        x = read.roll(1, dims=1) if self._plan.gate.reads_other_tokens else read
        moe, skipped = self.moe_config, self.moe_config.skip_final_all_reduce
        moe.skip_final_all_reduce = True
        try:
            theirs = super().forward(hidden_states=x.clone(), router_logits=logits)
            return probing.why_different(self._run(x, read), theirs)
        finally:
            moe.skip_final_all_reduce = skipped

    def _run(self, x: Tensor, read_by_gate: Tensor) -> Any:
        routed, plan = self.routed_experts, self._plan
        up, down, gate = (None if part is None else linears.weight_of(part) for part in plan.shared)
        matrices = operators.spread([*routed.quant_method.matrices(routed), up, down])
        tensors = [plan.gate.layer.weight, gate, routed.expert_map, *plan.input_scales]
        router_input = read_by_gate if plan.gate.reads_other_tokens else None
        arguments = (x, *matrices, tensors, list(plan.options), router_input, *plan.settings)
        (y,) = torch.ops.anywarp.vllm_block(*arguments, *NO_NORM)
        return self._maybe_reduce_final_output(y, None)

    def forward(self, hidden_states: Tensor, router_logits: Any, *args: Any, **kwargs: Any) -> Any:
        """With a gate of its own it ignores router_logits, and our routers ignore input_ids."""
        is_plain = len(args) < 2 and kwargs.get("shared_experts_input") is None
        if self._is_taken and is_plain and self.routed_experts.quant_method.is_ours():
            read = gates.tokens_behind(router_logits) if self.gate is None else hidden_states
            if read is not None:
                return self._run(hidden_states, read)
        return super().forward(hidden_states, router_logits, *args, **kwargs)


def install() -> str | None:
    known = "self hidden_states router_logits input_ids shared_experts_input"
    return why_other_arguments(Theirs.forward, *known.split()) or engine.register(MoERunner)
