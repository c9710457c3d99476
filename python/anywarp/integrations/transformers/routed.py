"""A module of routed experts as `fused_experts` takes it, read anew for each call."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import Tensor

from anywarp._quantized import QuantizedWeight
from anywarp._tables import FP8
from anywarp.integrations.transformers.families import GATES, Layout, Reading, Settings
from anywarp.integrations.transformers.formats import class_of, is_fp8, weight_of, why_not_blocks
from anywarp.integrations.transformers.mixed import MixedStack
from anywarp.integrations.transformers.origins import is_own
from anywarp.integrations.transformers.refusals import why_not_beside
from anywarp.integrations.transformers.settings import read

REGISTRY_MODULE = "transformers.integrations.moe"


def _attribute(*aliases: str) -> Reading:
    return Reading(f"experts.{aliases[0]}", tuple((name,) for name in aliases))


# One class of FP8 experts serves every family. The first name is that of older releases.
_FP8_SLOPED = Settings(
    {"up_offset": 1.0},
    {"slope": _attribute("swiglu_alpha"), "limit": _attribute("swiglu_limit", "limit")},
)
_FP8_CLAMPED = Settings({}, GATES[0].readings | {"limit": _attribute("limit")})
_FP8_CLAMPED_AFTER = Settings({"limit_after": True}, _FP8_CLAMPED.readings)


class Routed(NamedTuple):
    weights: list[Any]  # w1 and w2
    mlp: dict[str, Any]  # Mlp's arguments


def is_registered(experts: object) -> bool:
    """Whether transformers gives the module a choice of back ends."""
    return "has_gate" in experts.__dict__


def layout_of(experts: Any) -> Layout:
    return Layout(experts.has_gate, experts.is_transposed, experts.has_bias)


def has_default_gate(experts: Any) -> bool:
    return type(experts)._apply_gate is sys.modules[REGISTRY_MODULE]._default_apply_gate


def _why_not_code(experts: Any) -> str | None:
    state = experts.__dict__
    if state.get("has_post_expert_norm"):
        return "each expert's output is normalised"
    if "_apply_gate" in state or not (
        has_default_gate(experts) or is_own(class_of(experts), type(experts)._apply_gate)
    ):
        return "the experts' gate function is overridden"
    return None


def _fp8_gate(experts: Any) -> Settings | str:
    state = experts.__dict__
    has_blocks = experts.block_size is not None
    if has_blocks and experts.has_gate and experts.intermediate_dim % FP8.block_rows != 0:
        return (
            f"the FP8 experts' width is {experts.intermediate_dim}, not a multiple of 128, so "
            "their gate and up scales could be read in two ways"
        )
    linear = getattr(type(experts), "linear", None)
    if "linear" in state or not (linear is None or is_own(class_of(experts), linear)):
        return "FP8Experts.linear is overridden"
    if state.get("gate_softcap") is not None:
        return "the experts have a soft cap"
    if reason := why_not_blocks(experts, "experts"):
        return reason
    if not experts.has_gate:
        return GATES[0]
    if state.get("swiglu_alpha") is not None:
        return _FP8_SLOPED
    return _FP8_CLAMPED_AFTER if state.get("limit_after_act") else _FP8_CLAMPED


def _weight(experts: Any, name: str) -> Any:
    weight = weight_of(experts, name)
    return getattr(experts, name, None) if weight is None else weight  # it may be parametrised


def read_experts(experts: Any, layout: Layout, gate: Settings) -> Routed | str:
    """`gate` is what their class's code computes, unless they are FP8. No tensor is checked."""
    if is_registered(experts) and (reason := _why_not_code(experts)):
        return reason
    chosen = _fp8_gate(experts) if is_fp8(experts, "FP8Experts") else gate
    mlp = chosen if isinstance(chosen, str) else read(experts, chosen)
    if isinstance(mlp, str):
        return mlp
    mlp["gated"] = layout.gated
    first, second = layout.names
    weights = [_weight(experts, first), _weight(experts, second)]
    if layout.transposed:
        for index, weight in enumerate(weights):
            if isinstance(weight, Tensor) and weight.dim() == 3:
                weights[index] = weight.transpose(1, 2)
            elif not isinstance(weight, (QuantizedWeight, MixedStack)):  # those are turned already
                return "the experts' transposed weights are missing or quantised"
    if layout.biased:
        mlp["w1_bias"] = _weight(experts, first + "_bias")
        mlp["w2_bias"] = _weight(experts, second + "_bias")
    if mlp.get("interleaved") and isinstance(weights[0], QuantizedWeight):
        mlp["interleaved"] = False  # gate and up were parted then too
        if isinstance(bias := mlp.get("w1_bias"), Tensor):
            mlp["w1_bias"] = bias.unflatten(-1, (-1, 2)).mT.flatten(-2)
    return Routed(weights, mlp)


def why_not_biases(mlp: dict[str, Any], like: Tensor) -> str | None:
    if "w1_bias" not in mlp:
        return None
    return why_not_beside(mlp["w1_bias"], "the experts' first bias", like) or why_not_beside(
        mlp["w2_bias"], "the experts' second bias", like
    )
