"""Lets a module's QuantizedWeight attributes move, save and load as its parameters do."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from anywarp._checks import scale_value
from anywarp._quantized import QuantizedWeight, from_state, state_keys
from anywarp._tables import format_of


def _check_scales_fit(loaded: QuantizedWeight, held: QuantizedWeight) -> None:
    """Rounding one scale would move a whole block the same way."""
    theirs, ours = loaded._scale_dtype, held._scale_dtype
    if not format_of(held).packed and ours not in (theirs, torch.float32):
        raise TypeError(f"its {theirs} scales would be rounded to {ours}: load with assign=True")


def _stored_keys(weight: QuantizedWeight) -> dict[str, str]:
    """Plain int4's keys are among those of activation order, so the latter are kept apart. Or else
    a plain state that came a tensor at a time would be read in the old order."""
    start = "ordered." if format_of(weight).ordered else ""
    return {key: start + key for key in state_keys(weight)}


class HoldsQuantized(torch.nn.Module):
    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, QuantizedWeight):
            self._parameters.pop(name, None)
        super().__setattr__(name, value)

    def _quantized(self) -> dict[str, QuantizedWeight]:
        return {name: w for name, w in vars(self).items() if isinstance(w, QuantizedWeight)}

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **keywords: Any) -> Any:
        """They follow the device alone: `.half()` would round their scales."""
        for name, weight in self._quantized().items():
            device = fn(torch.empty(0, device=weight.device)).device
            setattr(self, name, weight.to(device))
        return super()._apply(fn, *arguments, **keywords)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._quantized().items():
            keys = _stored_keys(weight)
            for key, tensor in weight.state_dict().items():
                destination[f"{prefix}{name}.{keys[key]}"] = tensor

    def _is_other_layout(self, name: str) -> bool:
        """Whether a module of this kind with other formats would hold weights under the name."""
        return False

    def _other_formats(self, keys: Iterable[str], prefix: str) -> Iterator[str]:
        """Without `strict` they would be passed over, and the old weight would go on answering."""
        quantized = self._quantized()
        for key in keys:
            name, dot, _ = key.removeprefix(prefix).partition(".")
            if not key.startswith(prefix):
                continue
            if name in quantized:
                parts = ", ".join(_stored_keys(quantized[name]).values())
                yield f"cannot load {key}: {name} is {quantized[name].format}, stored as {parts}"
            elif dot and name in self._parameters:
                yield f"cannot load {key}: {name} is not quantised"
            elif self._is_other_layout(name):
                yield f"cannot load {key}: only one of the two blocks has experts in mixed formats"

    def _input_scales(self) -> dict[str, Tensor | None]:
        return {name: weight._input_scale() for name, weight in self._quantized().items()}

    def _check_scale_is_own(self, name: str, state: dict[str, Tensor], prefix: str) -> None:
        """It is written in place, for captured graphs, so all who share it must get one value."""
        scales = self._input_scales()
        own, new = scales.pop(name), scale_value(state.get(f"{prefix}{name}.input_scale"))
        if own is None or new is None:
            return
        for other, scale in scales.items():
            is_shared = scale is not None and scale.data_ptr() == own.data_ptr()
            if is_shared and scale_value(state.get(f"{prefix}{other}.input_scale", scale)) != new:
                raise ValueError(
                    f"its input_scale differs from {other}'s, but the two are one tensor: give "
                    "each its own, or load with assign=True"
                )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        rest = dict(state_dict)
        for name, weight in self._quantized().items():
            keys = {key: f"{prefix}{name}.{own}" for key, own in _stored_keys(weight).items()}
            state = {key: rest.pop(full) for key, full in keys.items() if full in rest}
            missing.extend(full for key, full in keys.items() if key not in state)
            if not state:
                continue
            try:
                if len(state) < len(keys):  # a checkpoint may come a tensor or a shard at a time
                    device = next(iter(state.values())).device
                    state = {k: t.to(device) for k, t in weight.state_dict().items()} | state
                loaded = from_state(state, format_of(weight))
                if loaded.shape != weight.shape:
                    raise ValueError(f"its shape is {list(loaded.shape)}, not {list(weight.shape)}")
                if not metadata.get("assign_to_params_buffers"):
                    _check_scales_fit(loaded, weight)
                    self._check_scale_is_own(name, state_dict, prefix)
            except (TypeError, ValueError) as error:
                errors.append(f"cannot load {prefix}{name}: {error}")
                continue
            if metadata.get("assign_to_params_buffers"):
                is_static = loaded._input_scale() is not None  # a state holds no other scaling
                setattr(self, name, loaded if is_static else loaded._allowing(weight._activations))
            else:
                weight._overwrite(loaded)
        errors.extend(self._other_formats(rest, prefix))
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
