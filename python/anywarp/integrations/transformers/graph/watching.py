"""A graph holds addresses and the outcome of every `if`. This notices when they no longer hold."""

from __future__ import annotations

import copy
import operator
import sys
from inspect import isfunction
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from anywarp import _native
from anywarp._parts import WeightParts
from anywarp.integrations.transformers import blocks
from anywarp.integrations.transformers.experts import why_not_back_end
from anywarp.integrations.transformers.formats import class_of
from anywarp.integrations.transformers.graph import capturing
from anywarp.integrations.transformers.mixed import MixedStack
from anywarp.integrations.transformers.refusals import (
    PLAIN_TENSORS,
    has_hook,
    has_other_forward,
    why_not_thread,
)
from anywarp.integrations.transformers.rounded import RoundedParameter
from anywarp.integrations.transformers.routed import is_registered
from anywarp.integrations.transformers.skipping import is_overridden
from anywarp.integrations.transformers.swapped import Swapped
from anywarp.integrations.transformers.twins import SCALARS, attributes_of

KNOWN_CODE = ("torch.nn.modules.", "transformers.")
TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
MASKED_ATTENTION = ("sdpa", "eager")  # they take any mask


def _memory_of(weight: Any) -> list[Tensor | None]:
    if isinstance(weight, RoundedParameter):
        weight = weight.rounded
    if isinstance(weight, MixedStack):
        return [*weight.maps, *chain(*map(_memory_of, weight.stacks))]
    if isinstance(weight, WeightParts):
        return [weight._values, weight._scales, weight._input_scale()]
    return [weight]


def _tensors(module: nn.Module) -> list[Tensor]:
    held = chain(module._parameters.values(), module._buffers.values())
    return [t for weight in held for t in _memory_of(weight) if t is not None]


def _is_known(function: Any) -> bool:
    """Other code may read state that we do not watch. A wrapper copies all but its globals."""
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return home.startswith(("torch.", "transformers."))
    return home.startswith(("torch.", "transformers.", "kernels.")) and _is_known(inner)


def _has_hub_kernel(module: nn.Module) -> bool:
    """Where `kernels` is installed, its wrapper of `forward` calls these, at first the model's."""
    return any(map(has_other_forward, vars(module).get("_kernel_funcs", {}).values()))


def _why_not_module(module: nn.Module, device: torch.device) -> str | None:
    if not class_of(module).__module__.startswith(KNOWN_CODE):
        return f"is a {type(module).__name__} from outside transformers, as an adapter is"
    if has_hook(module) or has_other_forward(module) or _has_hub_kernel(module):
        return "has a hook, an overridden forward or offloaded weights"
    is_replaced = isinstance(module, Swapped) and is_overridden(type(module))
    if is_replaced or not _is_known(class_of(module).forward):
        return f"is a {type(module).__name__}, whose forward has been replaced"
    if is_registered(module) and why_not_back_end(module):
        return "has a back end from outside transformers"
    if module.training:
        return "is in training mode"
    for tensor in _tensors(module):
        if type(tensor) not in PLAIN_TENSORS:
            return f"holds a {type(tensor).__name__}"
        if tensor.device != device:
            return f"is on {tensor.device}, while others are on {device}"
    return None


def why_not_model(model: Any) -> str | None:
    weight = next(model.parameters())
    if reason := capturing.why_not_device(weight.device) or why_not_thread(weight):
        return reason
    config = model.config.get_text_config(decoder=True)
    if config._attn_implementation not in MASKED_ATTENTION:
        return f"its attention is {config._attn_implementation}, not sdpa or eager"
    for name, value in vars(config).items():
        if name.lstrip("_").startswith("output_") and value is True:
            return f"its config asks for {name.lstrip('_')}"
    for name, module in model.named_modules():
        if reason := _why_not_module(module, weight.device):
            return f"{name or 'the model'} {reason}"
    return None


def _options(model: Any) -> list[tuple[dict[str, Any], str, Any]]:
    """The numbers and flags of its parts, and the functions that their code calls by name."""
    found: list[tuple[dict[str, Any], str, Any]] = []
    for module in list(model.modules())[1:]:
        own = attributes_of(module).items()
        found += [(vars(module), name, value) for name, value in own if isinstance(value, SCALARS)]
    for home in sorted({class_of(module).__module__ for module in model.modules()}):
        names = vars(sys.modules[home])
        found += [
            (names, name, value)
            for name, value in names.items()
            if isfunction(value) or isinstance(value, nn.Module)  # as `kernels` makes of some
        ]
    return found


def _settings(model: Any) -> list[Any]:
    """What is too slow to compare at every step."""
    config = model.config.get_text_config(decoder=True)
    found: list[Any] = [copy.deepcopy(vars(config)), torch.is_autocast_enabled()]
    found.append(_native.is_batch_invariant())
    found += [option[1:] for option in _options(model)]
    for module in model.modules():
        found += [type(module), class_of(module).forward]
        if isinstance(module, blocks.Block):
            found.append(module.why_not_fused())
        found += [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in _tensors(module)]
    return found


class Watch:
    """Made when the model was last found fit."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._settings = _settings(model)
        self._tensors = [tensor for module in modules for tensor in _tensors(module)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        tables: list[Any] = [vars(module)[name] for module in modules for name in TABLES]
        self._tables = [table for table in tables if table]
        self._empty = [table for table in tables if not table]
        self._entries = self._list_entries()
        self._owners, self._names, self._values = zip(*_options(model))

    def _list_entries(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def parts_are_same(self) -> bool:
        """Quick enough for each step of a loop that calls its caller back."""
        entries = self._list_entries()
        return (
            len(entries) == len(self._entries)
            and all(map(operator.is_, entries, self._entries))
            and not any(self._empty)
            and tuple(map(dict.get, self._owners, self._names)) == self._values
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def is_same(self, model: nn.Module) -> bool:
        return self.parts_are_same() and _settings(model) == self._settings
