"""`experts_implementation="anywarp"`: the model's own router, and our experts."""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from anywarp._moe import fused_experts
from anywarp._options import Mlp
from anywarp._pretrained.mixed import sum_of, terms_of
from anywarp._torch import autocast_dtype, is_compiling
from anywarp.integrations.after_import import after_import
from anywarp.integrations.probing import probe_tokens
from anywarp.integrations.transformers import choosing, repacking
from anywarp.integrations.transformers.families import GATES
from anywarp.integrations.transformers.formats import FP8_MODULE, QUANTISED, is_fp8, why_not_weights
from anywarp.integrations.transformers.mixed import is_mixed, sets_of
from anywarp.integrations.transformers.origins import constant_result, is_from_transformers
from anywarp.integrations.transformers.refusals import needs_gradients, warn_left, why_not_tensors
from anywarp.integrations.transformers.routed import (
    REGISTRY_MODULE,
    Routed,
    has_default_gate,
    layout_of,
    read_experts,
    why_not_biases,
)
from anywarp.integrations.transformers.trials import (
    ENLARGEMENT,
    Trial,
    own_forward,
    shrink_experts,
    why_apart,
    why_trial_fails,
    why_unknown,
)

ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
# With these a trial shows whether the code reads each attribute, and where it clamps.
TELLING = {"limit": 0.75, "slope": 1.25}
# Most models', which a call is quicker to leave out.
PLAIN = {"interleaved": False, "activation": "silu", "gated": True}

# By a living module's id: what was tried, and the index in GATES that passed.
_passed: dict[int, tuple[object, int]] = {}
repacked: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # or found unable to be


def registry_of(experts: Any) -> Any:
    if is_fp8(experts, "FP8Experts"):
        return sys.modules[FP8_MODULE].ALL_FP8_EXPERTS_FUNCTIONS
    return sys.modules[REGISTRY_MODULE].ALL_EXPERTS_FUNCTIONS


def why_not_back_end(experts: Any) -> str | None:
    """transformers' own all compute one formula. Another library's may not, under any name."""
    name = experts.config._experts_implementation
    function = registry_of(experts).get(name)
    if function is None:
        is_known = name is None or name == "eager"
    else:
        is_known = function is experts_forward or is_from_transformers(function)
    return None if is_known else f"the experts' back end, {name!r}, is not transformers' own"


@functools.cache
def _trial(index: int) -> Trial:
    gate = GATES[index]

    def compare(experts: Any, size: float) -> str | None:
        routed = read_experts(experts, layout_of(experts), gate)
        if isinstance(routed, str):
            return routed
        count, x = len(routed.weights[0]), size * probe_tokens(routed.weights[0], 8)
        weights, ids = x[:, :1].cos().add(torch.arange(count)).sin().topk(min(2, count))
        w1, w2 = routed.weights
        ours = fused_experts(x, w1, w2, weights, ids, mlp=Mlp(**routed.mlp))
        return why_apart(ours, own_forward(experts)(experts, x, ids, weights))

    def trial(experts: Any) -> str | None:
        shrink_experts(experts, layout_of(experts))
        if reason := compare(experts, 1) or compare(experts, ENLARGEMENT):
            return reason
        for key in gate.readings.keys() & TELLING.keys():
            setattr(experts, gate.readings[key].paths[0][0], TELLING[key])
        return compare(experts, 1)

    return trial


def _candidates(experts: Any) -> list[int]:
    """The fullest come first: one that ignores a limit passes too, for as long as that is None."""
    if not experts.has_gate or has_default_gate(experts) or is_fp8(experts, "FP8Experts"):
        return [0]
    has_activation = hasattr(experts, "act_fn")
    fitting = [i for i, g in enumerate(GATES) if ("activation" in g.readings) == has_activation]
    return sorted(fitting, key=lambda index: -len(GATES[index].readings))


def _try_gates(experts: Any) -> int | str:
    """A gate function is told by what it computes, so the family need not be known."""
    unread = differing = ""
    for index in _candidates(experts):
        routed = read_experts(experts, layout_of(experts), GATES[index])
        if isinstance(routed, str):
            unread = routed
        elif reason := why_trial_fails(experts, _trial(index)):
            differing = reason
        else:
            return index
    return differing or unread


@constant_result
def _gate_of(identity: int, *tried: object) -> int | str:
    """torch.compile can pass it a number, but no module."""
    known = _passed.get(identity)
    if known is not None and known[0] == tried:
        return known[1]
    experts = ctypes.cast(identity, ctypes.py_object).value
    try:
        found = _try_gates(experts)
    except (AttributeError, KeyError) as error:
        return why_unknown(error)
    if isinstance(found, int):
        _passed[identity] = tried, found
        weakref.finalize(experts, _passed.pop, identity, None)
    return found


def _why_not_tensors(routed: Routed, names: tuple[str, str], x: Tensor) -> str | None:
    if not any(isinstance(weight, QUANTISED) for weight in routed.weights):
        like = routed.weights[0]
        return why_not_tensors(routed.weights, names) or why_not_biases(routed.mlp, like)
    if x.dtype == torch.float32 and (dtype := autocast_dtype(x)) is not None:
        x = x.new_empty(0, dtype=dtype)  # fused_experts casts it
    reason = why_not_weights((x, *routed.weights), ("the input", *names))
    return reason or why_not_biases(routed.mlp, x)


def read_call(experts: Any, x: Tensor) -> Routed | str:
    """What to run for these tokens, or the reason that we cannot."""
    try:
        layout = layout_of(experts)
    except AttributeError as error:
        return why_unknown(error)
    index = _gate_of(id(experts), type(experts)._apply_gate, *layout)
    if isinstance(index, str):
        return index
    if layout.transposed and not is_compiling() and experts not in repacked:
        _repack(experts, x)
    routed = read_experts(experts, layout, GATES[index])
    if isinstance(routed, str):
        return routed
    return _why_not_tensors(routed, layout.names, x) or routed


def _repack(experts: nn.Module, x: Tensor) -> None:
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # the graph would repeat the move, from memory that was freed
    repacked.add(experts)
    for reason in repacking.repack([experts]).values():
        warnings.warn(f"anywarp takes {type(experts).__name__}, but {reason}", stacklevel=1)


def run_experts(routed: Routed, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    w1, w2 = routed.weights
    mlp = None if routed.mlp == PLAIN else Mlp(**routed.mlp)
    if is_mixed(w1, w2):
        y = sum_of(*terms_of(sets_of(w1, w2), x, weights, ids, mlp))
    else:
        y = fused_experts(x, w1, w2, weights, ids, mlp=mlp)
    # Under autocast ours has the weights' type, and transformers' own has the input's.
    return y if y.dtype == x.dtype else y.to(x.dtype)


def experts_forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor:
    """The registry's entry. It takes the tokens, their experts' ids, and those experts' weights."""
    given = [*arguments, *(keywords[n] for n in ARGUMENTS[len(arguments) :] if n in keywords)]
    if not len(given) == len(arguments) + len(keywords) == len(ARGUMENTS):
        warn_left(self, "it is called with arguments that anywarp does not know")
    elif not (needs_gradients(given[0], self) or needs_gradients(given[2], self)):
        routed = read_call(self, given[0])
        if not isinstance(routed, str):
            return run_experts(routed, *given)
        warn_left(self, routed)
    return own_forward(self)(self, *arguments, **keywords)


def _add_to_registry(name: str, module: ModuleType) -> None:
    # An error here would break `import transformers` for someone who never asks for us.
    if registry := getattr(module, name, None):
        registry.register(choosing.NAME, experts_forward)


def register() -> None:
    after_import(REGISTRY_MODULE, functools.partial(_add_to_registry, "ALL_EXPERTS_FUNCTIONS"))
    after_import(FP8_MODULE, functools.partial(_add_to_registry, "ALL_FP8_EXPERTS_FUNCTIONS"))
    after_import(choosing.MODELS_MODULE, choosing.watch)
