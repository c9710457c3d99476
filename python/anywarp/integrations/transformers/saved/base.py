"""What our two `HfQuantizer`s share: that of saved models, and that of `load_model`."""

from __future__ import annotations

import sys
from abc import abstractmethod
from typing import Any

from transformers.quantizers.base import HfQuantizer

from anywarp._checks import HALVES
from anywarp.integrations.transformers import patching
from anywarp.integrations.transformers.families import Form, family_of
from anywarp.integrations.transformers.rounded import RoundedParameter
from anywarp.integrations.transformers.swapped import original_of


def forms_of(model: Any) -> dict[str, Form]:
    """By the names of the blocks' experts."""
    return {
        f"{name}.experts": family.form_of(module)
        for name, module in model.named_modules()
        if "experts" in module._modules and (family := family_of(original_of(module)))
    }


def rounded_of(model: Any) -> dict[str, RoundedParameter]:
    return {name: p for name, p in model.named_parameters() if isinstance(p, RoundedParameter)}


class BaseQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # so that transformers never asks it to quantise
    is_trainable = True  # adapters are
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    @abstractmethod
    def _state_to_save(self, model: Any, given: Any) -> dict[str, Any]:
        """Of a model that has quantised weights."""

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        # `save_pretrained` replaces its state_dict by our result, without showing it to us.
        given = sys._getframe(1).f_locals.get("state_dict")
        if getattr(model, "_hf_peft_config_loaded", False):
            return given, {}  # only the adapter is saved
        if not rounded_of(model):
            self.remove_quantization_config(model)
            return given, {}
        return self._state_to_save(model, given), {}

    def remove_quantization_config(self, model: Any) -> None:
        """The model's own conversions stay, to save its 16-bit weights as they came."""
        conversions = getattr(model, "_weight_conversions", None)
        super().remove_quantization_config(model)
        model._weight_conversions = conversions
        for module in model.modules():
            vars(getattr(module, "config", self)).pop("_is_quantized", None)

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        patching.unpatch(model)
        return model.to(dtype)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("anywarp cannot offload quantised weights: give another device_map")

    def update_dtype(self, dtype: Any) -> Any:
        if dtype not in HALVES:
            raise ValueError(f"dtype is {dtype}, but quantised weights need bf16 or fp16")
        return dtype

    def _note_types(self, model: Any) -> None:
        self._types = {name: weight.dtype for name, weight in model.named_parameters()}

    def _restore_types(self, model: Any) -> None:
        """For any quantizer, transformers 5.17 leaves a renamed tensor in the file's type."""
        for name, weight in model.named_parameters():
            if {weight.dtype, self._types.get(name)} == set(HALVES):
                weight.data = weight.data.to(self._types[name])

    def _finish(self, model: Any) -> Any:
        model._weight_conversions = None  # the family's own, not ours
        patching.patch(model)
        return model
