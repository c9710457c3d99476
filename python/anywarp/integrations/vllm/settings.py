"""What vLLM's layers and routers say that they compute, as anywarp's settings."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe.router import (
    custom_routing_router,
    fused_topk_bias_router,
    fused_topk_router,
    grouped_topk_router,
)

from anywarp._options import Mlp, Routing
from anywarp._parts import Weight
from anywarp._tables import format_of
from anywarp.integrations.vllm import linears
from anywarp.integrations.vllm.decisions import UnsupportedError, refuse_any

MLPS = {
    **{name: Mlp(name) for name in ("silu", "gelu", "gelu_tanh")},
    **{f"{name}_no_mul": Mlp(name, gated=False) for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    "swigluoai": Mlp(interleaved=True, limit=7.0, slope=1.702, up_offset=1.0),
    "swigluoai_uninterleave": Mlp(),
    "swiglustep": Mlp(limit=7.0, limit_after=True),
}
# A layer's options, and the activations that read each in all releases.
_MLP_OPTIONS = {
    "swiglu_limit": ("limit", {"silu", "swigluoai_uninterleave"}),
    "swiglu_alpha": ("slope", {"swigluoai_uninterleave"}),
    "swiglu_beta": ("up_offset", {"swigluoai_uninterleave"}),
}
_SHARED_MLPS = {activation.SiluAndMul: "silu", activation.ReLUSquaredActivation: "relu2_no_mul"}
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def mlp_of(layer: Any) -> Mlp:
    """Of routed experts. Under tensor parallelism vLLM loads the down bias on one rank only."""
    name = layer.activation.value
    mlp = MLPS[name]._replace(weight_on_input=bool(layer.apply_router_weight_on_input))
    for option, (field, readers) in _MLP_OPTIONS.items():
        value = getattr(layer, option)
        if value is not None and value != getattr(mlp, field):
            refuse_any({f"its activation is {name} with a {option}": name not in readers})
            mlp = mlp._replace(**{field: value})
    if layer.moe_config.has_bias:
        return mlp._replace(w1_bias=layer.w13_bias, w2_bias=layer.w2_bias)
    return mlp


def shared_parts(shared: Any, mlp: Mlp, routed: Weight) -> tuple[Any, ...]:
    """A shared expert's linear layers: up or gate and up, down, and its own gate or None."""
    parts = dict(shared.named_children())
    kind = _SHARED_MLPS.get(type(parts.pop("act_fn", None)))
    up = "gate_up_proj" if mlp.gated else "up_proj"
    if set(parts) - {"expert_gate"} != {up, "down_proj"}:
        name = type(shared).__name__
        raise UnsupportedError(f"its shared expert is a {name}, which has other parts")
    form = Mlp(mlp.activation, mlp.gated, slope=mlp.slope, up_offset=mlp.up_offset)
    weights = {name: linears.weight_of(part) for name, part in parts.items()}
    formats = {name: None if w is None else format_of(w).code for name, w in weights.items()}
    refuse_any(
        {
            "its shared expert has another activation": kind is None or MLPS[kind] != form,
            "its shared expert has biases": any(part.bias is not None for part in parts.values()),
            "its shared expert is quantised, but not as anywarp runs the routed ones": (
                formats.pop("expert_gate", 0) != 0
                or set(formats.values()) not in ({0}, {format_of(routed).code})
            ),
            "its shared expert has an all-reduce of its own": parts["down_proj"].reduce_results,
        }
    )
    return parts[up], parts["down_proj"], parts.get("expert_gate")


def _name(function: Any) -> str:
    """Within vLLM's models."""
    function = function.func if isinstance(function, functools.partial) else function
    place = getattr(function, "__module__", "").removeprefix("vllm.model_executor.models.")
    return f"{place}.{getattr(function, '__name__', type(function).__name__)}"


def reads_other_tokens(router: Any) -> bool:
    """Gemma 4's router has an input of its own, and is a part of the decoder layer."""
    return _name(getattr(router, "custom_routing_function", None)) == "gemma4.routing_function"


def _custom_routing(router: Any) -> tuple[Routing, bool]:
    """A function does not say what it computes, so these are known by name, and then tried."""
    function = router.custom_routing_function
    if reads_other_tokens(router):
        bound = getattr(function, "__self__", None)
        owner = inspect.getclosurevars(function).nonlocals["self"] if bound is None else bound
        return Routing(expert_scales=owner.per_expert_scale), True
    known = {
        "llama4.custom_routing_function": Routing("sigmoid"),
        "phimoe.phimoe_routing_function": Routing("sparse_mixer", jitter=0.01),
    }
    refuse_any({f"it routes by {_name(function)}": _name(function) not in known})
    return known[_name(function)], False


def routing_of(router: Any, experts: int) -> tuple[Routing, bool]:
    """From logits to routes, and whether their weights are renormalised."""
    kind = type(router)
    if kind is custom_routing_router.CustomRoutingRouter:
        return _custom_routing(router)
    is_grouped = kind is grouped_topk_router.GroupedTopKRouter
    plain = (fused_topk_router.FusedTopKRouter, fused_topk_bias_router.FusedTopKBiasRouter)
    refuse_any({f"its router is a {kind.__name__}": not is_grouped and kind not in plain})
    refuse_any(
        {
            f"it scores by {router.scoring_func}": router.scoring_func not in _SCORES,
            "it routes by the tokens' ids": any(
                getattr(router, name, None) is not None
                for name in ("_hash_indices_table", "bias_vl")
            ),
            "its shared expert is stored as a routed one": getattr(
                router, "num_fused_shared_experts", 0
            ),
        }
    )
    bias = getattr(router, "e_score_correction_bias", None)
    scale = getattr(router, "routed_scaling_factor", 1.0)
    routing = Routing(_SCORES[router.scoring_func], selection_bias=bias, scale=scale)
    groups = router.num_expert_group if is_grouped else 1
    if is_grouped and (experts <= groups or experts % groups):
        # vLLM drops such groups, and if there is no bias, the score and the scale with them.
        routing = Routing() if bias is None else routing
    elif groups > 1:
        best = 1 if bias is None else 2
        routing = routing._replace(groups=groups, top_groups=router.topk_group, group_top=best)
    return routing, bool(router.renormalize)


def output_scale(runner: Any, mlp: Mlp) -> float:
    """What the runner multiplies the routed experts' sum by, which a route's weight can carry."""
    scale: float = runner.routed_scaling_factor
    mode = getattr(runner, "routed_scale_mode", None)
    guards = mode is None or mode.name == "OUTPUT_FP16_GUARD"
    is_fp16 = runner.routed_experts.params_dtype == torch.float16
    if scale != 1:
        refuse_any(
            {
                # Scaling the sum back afterwards would overflow where vLLM's does not.
                "in fp16 it divides the shared expert by the routed experts' scale": (
                    guards and is_fp16 and runner.shared_experts is not None
                ),
                "it both weights the experts' inputs and scales their sum": mlp.weight_on_input,
            }
        )
    return scale


def with_rounding(routing: Routing, logits: list[Tensor], dtype: torch.dtype) -> Routing:
    """Goes by the values, since a gate may widen logits that it has rounded. One that rounds them
    only in some batches is followed in the others. Of the routers, only the sparse mixer is plain
    PyTorch that rounds each step."""
    if not all(torch.equal(part.to(dtype).to(part.dtype), part) for part in logits):
        return routing
    is_stepwise = routing.score == "sparse_mixer" and logits[0].dtype == dtype
    return routing._replace(logits_dtype=dtype, scores_dtype=dtype if is_stepwise else None)
