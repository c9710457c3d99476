"""`experts_implementation="anywarp"`: the model's own router, and our experts."""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from anywarp._moe import fused_experts
from anywarp._parts import BLOCK, WeightParts
from anywarp._torch import autocast_dtype
from anywarp.integrations.after_import import after_import
from anywarp.integrations.formats import (
    FP8_MODULE,
    is_fp8,
    weight_of,
    why_not_blocks,
    why_not_weights,
)
from anywarp.integrations.refusals import why_not_tensors

REGISTRY_MODULE = "transformers.integrations.moe"
WEIGHT_NAMES = ("gate_up_proj", "down_proj")
# A later release may give its experts an option that we would silently ignore.
TESTED_RELEASES = ("5.17", "5.25")


def why_not_this_release() -> str | None:
    version = sys.modules["transformers"].__version__
    if ".".join(version.split(".")[:2]) in TESTED_RELEASES:
        return None
    return f"transformers is {version}, and anywarp knows {' and '.join(TESTED_RELEASES)}"


def is_silu(activation: object) -> bool:
    kind = type(activation)
    return (
        kind is nn.SiLU
        or activation is nn.functional.silu
        or (kind.__name__ == "SiLUActivation" and kind.__module__ == "transformers.activations")
    )


def _has_plain_gate(experts: Any) -> bool:
    if "_apply_gate" in experts.__dict__:
        return False
    if is_fp8(experts, "FP8Experts"):
        state = experts.__dict__
        return all(state.get(name) is None for name in ("swiglu_alpha", "limit", "gate_softcap"))
    return type(experts)._apply_gate is sys.modules[REGISTRY_MODULE]._default_apply_gate


def _why_not_fp8_experts(experts: Any) -> str | None:
    if experts.intermediate_dim % BLOCK != 0:
        return (
            f"the FP8 experts' width is {experts.intermediate_dim}, not a multiple of 128, so "
            "their gate and up scales could be read in two ways"
        )
    return why_not_blocks(experts, "experts")


def why_not_formula(experts: Any) -> str | None:
    """The reason that the experts are not down(silu(gate x) * up x) in our layout, or None."""
    if not experts.has_gate:
        return "the experts have no gate"
    if experts.has_bias:
        return "the experts have biases"
    if experts.is_transposed:
        return "the experts' weights are transposed"
    if not experts.is_concatenated:
        return "the experts' gate and up rows are interleaved"
    if experts.__dict__.get("has_post_expert_norm"):
        return "each expert's output is normalised"
    if not _has_plain_gate(experts):
        return "the experts have a gate function of their own, such as a clamp"
    activation = experts._modules.get("act_fn") or experts.act_fn
    if not is_silu(activation):
        return f"the experts' activation is {type(activation).__name__}, not SiLU"
    return _why_not_fp8_experts(experts) if is_fp8(experts, "FP8Experts") else None


def _weight(experts: Any, name: str) -> Any:
    weight = weight_of(experts, name)
    return getattr(experts, name) if weight is None else weight  # it may be parametrised


def _why_not_pair(gate_up: Any, down: Any, x: Tensor) -> str | None:
    if not isinstance(gate_up, WeightParts) and not isinstance(down, WeightParts):
        return why_not_tensors((gate_up, down), WEIGHT_NAMES)
    if x.dtype == torch.float32 and (dtype := autocast_dtype(x)) is not None:
        x = x.new_empty(0, dtype=dtype)  # fused_experts casts it
    return why_not_weights((x, gate_up, down), ("the input", *WEIGHT_NAMES))


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    reason = why_not_this_release() or why_not_formula(self)
    if reason is None:
        gate_up, down = _weight(self, "gate_up_proj"), _weight(self, "down_proj")
        reason = _why_not_pair(gate_up, down, hidden_states)
    if reason is not None:
        raise NotImplementedError(
            f"anywarp cannot run {type(self).__name__}: {reason}. "
            "Choose another experts_implementation."
        )
    y = fused_experts(hidden_states, gate_up, down, top_k_weights, top_k_index)
    # Under autocast ours has the weights' type, and transformers' own has the input's.
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _add_to_registry(name: str, module: ModuleType) -> None:
    # An error here would break `import transformers` for someone who never asks for us.
    if registry := getattr(module, name, None):
        registry.register("anywarp", experts_forward)


def register() -> None:
    after_import(REGISTRY_MODULE, partial(_add_to_registry, "ALL_EXPERTS_FUNCTIONS"))
    after_import(FP8_MODULE, partial(_add_to_registry, "ALL_FP8_EXPERTS_FUNCTIONS"))
