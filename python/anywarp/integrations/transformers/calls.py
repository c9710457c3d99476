"""An MoE block as `fused.block` takes it, or the reason that it cannot."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anywarp._checks import FLOATS, HALVES
from anywarp._options import Mlp, Routing
from anywarp._parts import WeightParts
from anywarp._tables import format_of
from anywarp.integrations import fused
from anywarp.integrations.transformers import mixed
from anywarp.integrations.transformers.experts import why_not_back_end
from anywarp.integrations.transformers.families import Family, Form, Signature, find
from anywarp.integrations.transformers.formats import (
    class_of,
    is_fp8,
    is_named,
    weight_of,
    why_not_blocks,
    why_not_weights,
)
from anywarp.integrations.transformers.origins import is_own
from anywarp.integrations.transformers.refusals import (
    why_not_beside,
    why_not_tensors,
    why_not_thread,
)
from anywarp.integrations.transformers.routed import (
    Routed,
    is_registered,
    layout_of,
    read_experts,
    why_not_biases,
)
from anywarp.integrations.transformers.settings import function_of, read, why_lacking
from anywarp.integrations.transformers.skipping import why_not_class, why_not_skip
from anywarp.integrations.transformers.swapped import original_of

LOGITS = "router_logits"  # among the outputs that transformers records
VECTORS = ("logit_bias", "selection_bias", "expert_scales")
SHARED = ("shared_gate_proj", "shared_up_proj", "shared_down_proj", "shared_gate")
JOINED = "shared_gate_up_proj"


class Call(NamedTuple):
    tensors: list[Any]
    top_k: int
    renormalize: bool
    routing: Routing
    mlp: Mlp

    def run(self, x: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        tensors, top_k, renormalize, routing, mlp = self
        block = mixed.block if mixed.is_mixed(tensors[1], tensors[2]) else fused.block
        return block(x, tensors, top_k, renormalize, routing=routing, mlp=mlp, **options)


def _why_not_part(part: Any, name: str, is_router: bool, source: str) -> str | None:
    but = LOGITS if is_router else ""
    if class_of(part) is nn.Linear:
        reason = why_not_skip(part, name, True, but)
    elif is_named(part, source, ("Router", "Gate") if is_router else ("MLP", "Statics")):
        reason = why_not_skip(part, name, True, but)
        if not isinstance(part, nn.Linear):
            return reason
    else:
        reason = why_not_skip(part, name, is_fp8(part, "FP8Linear")) or why_not_blocks(part, name)
    # One that has left the parameters may have become a buffer.
    if reason is None and part._parameters.get("bias", True) is not None:
        return f"{name} has a bias"
    return reason


def _why_not_experts(experts: Any, form: Form, source: str) -> str | None:
    is_known = is_named(experts, source, ("Experts",)) or is_fp8(experts, "FP8Experts")
    reason = why_not_skip(experts, "experts", is_known)
    if reason is not None or not is_registered(experts):
        return reason
    if layout_of(experts) != form.layout:
        return "the experts' has_gate, is_transposed or has_bias is not that of their family"
    return why_not_back_end(experts)


def _why_not_signature(block: Any, kind: Any, signature: Signature) -> str | None:
    noise, helper = signature.noise, signature.helper
    if noise and block.training and (noise is True or block.__dict__.get(noise, 0) > 0):
        return "the block adds jitter in training mode"
    if helper and hasattr(kind, helper):
        is_replaced = helper in block.__dict__ or not is_own(kind, getattr(kind, helper))
        if is_replaced:
            return f"{kind.__name__}.{helper} is overridden"
    for name in signature.identities:
        part = block._modules.get(name)
        if reason := why_not_skip(part, name, type(part) is nn.Identity):
            return reason
    return None


def _matrices(block: Any, form: Form, source: str) -> dict[str, Any] | str:
    """The router's and the shared expert's, if the modules that hold them may be skipped."""
    parts, found = {"": block}, {}
    for name, parent, child, argument in form.parts:
        part = parts[name] = parts[parent]._modules.get(child)
        if reason := _why_not_part(part, name, name == form.router, source):
            return reason
        if argument:
            found[argument] = weight_of(part, "weight")
    return found


def _why_not_code(block: Any, kind: type, family: Family, form: Form) -> str | None:
    for condition in form.requires:
        if not condition.holds(block):
            return f"{condition.name} is not {' or '.join(map(repr, condition.allowed))}"
    return (
        why_not_class(kind)
        or _why_not_signature(block, kind, family.signature)
        or _why_not_experts(block._modules.get("experts"), form, kind.__module__)
    )


def _add_shared_gate(block: Any, form: Form, mlp: dict[str, Any]) -> str | None:
    """A call has one activation, but the shared expert has its own code and attributes."""
    values = read(block, form.shared_gate)
    if isinstance(values, str):
        return values
    if "shared_slope" in values:
        own = {"activation": "silu", "slope": values["shared_slope"]}
    else:
        parts = block._modules[form.shared]._modules
        name = "activation_fn" if "activation_fn" in parts else "act_fn"
        found = function_of("activation", parts.get(name), f"{form.shared}.{name}")
        if isinstance(found, str):
            return found
        own = found
    literals, after = form.gate.literals, mlp.get("limit_after", False)
    if "shared_limit" in values:
        mlp["shared_limit"] = values["shared_limit"]
        mlp["limit_after"] = literals.get("limit_after", False)
    if (
        own["activation"] != mlp.get("activation", "silu")
        or own.get("slope", 1.0) != mlp.get("slope", 1.0)
        or literals.get("up_offset", 0.0) != mlp.get("up_offset", 0.0)
        or ("limit" in mlp and after != mlp.get("limit_after", False))
    ):
        return f"{form.shared} has another activation than the routed experts"
    return None


def _like(weights: list[Any], router: Any) -> Any:
    """A tensor of the type and on the device that the tokens must have, as far as that shows."""
    for weight in weights:
        if isinstance(weight, Tensor):
            return weight
    is_wide = isinstance(router, Tensor) and router.dtype not in HALVES
    return router.new_empty(0, dtype=torch.bfloat16) if is_wide else router


def _why_not_mixed(found: dict[str, Any], routed: Routed, form: Form, like: Tensor) -> str | None:
    """Of matrices that are not all plain and of one type."""
    for name in ("router", "shared_gate", JOINED):
        if isinstance(found.get(name), WeightParts):
            return f"{'.'.join(form.tensors[name])} is quantised"
    shared = [name for name in found if name != "router"]
    weights, names = [*routed.weights, *map(found.get, shared)], [*form.layout.names, *shared]
    first = next((name for name, w in zip(names, weights) if w is like), "the input")
    if reason := why_not_weights([like, *weights], [first, *names]):
        return reason
    gate, up = found.get(SHARED[0]), found.get(SHARED[1])
    if gate is not None and up is not None and format_of(gate).code != format_of(up).code:
        return "only one of the shared expert's gate_proj and up_proj is quantised"
    return why_not_beside(found["router"], "the router's weight", like)


def _why_not_matrices(found: dict[str, Any], routed: Routed, form: Form, x: Tensor) -> str | None:
    weights = [x, *routed.weights, *found.values()]
    reason = why_not_tensors(weights, ("",) * len(weights)) and _why_not_mixed(
        found, routed, form, x
    )
    if reason := reason or why_not_biases(routed.mlp, x):
        return reason
    known, held = found["router"].shape[0], routed.weights[0].shape[0]
    return (
        None if known == held else f"the router knows {known} experts, but the block holds {held}"
    )


def as_vector(tensor: Tensor) -> Tensor:
    """ERNIE's bias is [1, E]."""
    return tensor if tensor.dim() == 1 else tensor.squeeze(0)


def _routing(block: Any, form: Form, router: Tensor, like: Tensor) -> dict[str, Any] | str:
    values = read(block, form.routing)
    if isinstance(values, str):
        return values
    if "top_k" not in values:
        return why_lacking("top_k")
    for key in ("logits_dtype", "scores_dtype"):
        if key in values:
            values[key] = router.dtype if values[key] == "router" else like.dtype
    for key in VECTORS:
        if key in form.tensors:
            vector = find(block, form.tensors[key])
            if reason := why_not_beside(vector, f"the router's {key}", like, FLOATS):
                return reason
            values[key] = as_vector(vector)
    return values


def read_block(block: Any, family: Family, x: Tensor | None = None) -> Call | str:
    """What to run, for the tokens `x` if given, or else the reason that we cannot."""
    form, kind = family.form_of(block), original_of(block)
    found = _why_not_code(block, kind, family, form) or _matrices(block, form, kind.__module__)
    if isinstance(found, str):
        return found
    routed = read_experts(block._modules["experts"], form.layout, form.gate)
    if isinstance(routed, str):
        return routed
    router, mlp = found["router"], routed.mlp
    if form.shared and (reason := _add_shared_gate(block, form, mlp)):
        return reason
    if x is None:
        x = _like([*routed.weights, *map(found.get, SHARED)], router)
    elif reason := why_not_thread(x):
        return reason
    values = _why_not_matrices(found, routed, form, x) or _routing(block, form, router, x)
    if isinstance(values, str):
        return values
    if JOINED in found:
        found[SHARED[0]], found[SHARED[1]] = found[JOINED].chunk(2)
    tensors = [router, *routed.weights, *map(found.get, SHARED), None]  # no map
    top_k, renormalize = values.pop("top_k"), bool(values.pop("renormalize", False))
    mlp["weight_on_input"] = form.weight_on_input
    return Call(tensors, top_k, renormalize, Routing(**values), Mlp(**mlp))
