"""`experts_implementation="anywarp"`: the model's own router, and our experts."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from anywarp._moe import fused_experts
from anywarp.integrations.after_import import after_import
from anywarp.integrations.refusals import why_not_tensors

REGISTRY_MODULE = "transformers.integrations.moe"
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
    default_gate = sys.modules[REGISTRY_MODULE]._default_apply_gate
    if type(experts)._apply_gate is not default_gate or "_apply_gate" in experts.__dict__:
        return "the experts have a gate function of their own, such as a clamp"
    activation = experts._modules.get("act_fn") or experts.act_fn
    if not is_silu(activation):
        return f"the experts' activation is {type(activation).__name__}, not SiLU"
    return None


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    reason = why_not_this_release() or why_not_formula(self)
    if reason is None:
        gate_up, down = self.gate_up_proj, self.down_proj
        reason = why_not_tensors((gate_up, down), ("gate_up_proj", "down_proj"))
    if reason is not None:
        raise NotImplementedError(
            f"anywarp cannot run {type(self).__name__}: {reason}. "
            "Choose another experts_implementation."
        )
    y = fused_experts(hidden_states, gate_up, down, top_k_weights, top_k_index)
    # Under autocast ours has the weights' type, and transformers' own has the input's.
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _add_to_registry(moe: ModuleType) -> None:
    # An error here would break `import transformers` for someone who never asks for us.
    if registry := getattr(moe, "ALL_EXPERTS_FUNCTIONS", None):
        registry.register("anywarp", experts_forward)


def register() -> None:
    after_import(REGISTRY_MODULE, _add_to_registry)
