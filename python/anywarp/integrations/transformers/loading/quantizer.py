"""The `HfQuantizer` that hides quantised weights from transformers, and has the reader load them.

While transformers loads the rest, each is a buffer of one element. That is in no `state_dict`, so
nothing is loaded into it or made up for it, but `device_map` counts it and gives it a device.
"""

from __future__ import annotations

import copy
import os
import re
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from anywarp._moe import MoE
from anywarp._pretrained.loading import load_linears
from anywarp._pretrained.mixed import MixedMoE
from anywarp.integrations.transformers import mapped, quantized_experts
from anywarp.integrations.transformers.calls import SHARED
from anywarp.integrations.transformers.families import Form, find
from anywarp.integrations.transformers.linears import RoundedLinear
from anywarp.integrations.transformers.loading.matching import CACHE_SCALES, find_quantised
from anywarp.integrations.transformers.mixed import MixedStack
from anywarp.integrations.transformers.rounded import Arrangement, RoundedParameter
from anywarp.integrations.transformers.saved import container
from anywarp.integrations.transformers.saved.base import BaseQuantizer, forms_of
from anywarp.integrations.transformers.swapped import set_class, swapped_class


@register_quantization_config(container.PUBLISHED)
class PublishedConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Its quant_method chooses our quantizer. It reads as the checkpoint's own."""

    def __init__(self, quant_method: str, stored: dict[str, Any]) -> None:
        self.quant_method, self.stored = quant_method, stored

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)


def _layer_of(name: str) -> int | None:
    found = re.search(r"(?<![^.])layers\.(\d+)\.", name)
    return int(found[1]) if found else None


def _pattern(name: str) -> str:
    """For its tensors in any layer, since transformers tries each pattern on each tensor."""
    return re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(f"{name}."))


def _folder_of(files: list[str] | None) -> str:
    if not files or not files[0].endswith(".safetensors"):
        raise ValueError("anywarp reads quantised weights only from safetensors files")
    return os.path.dirname(files[0])


@register_quantizer(container.PUBLISHED)
class PublishedQuantizer(BaseQuantizer):
    def _state_to_save(self, model: Any, given: Any) -> dict[str, Any]:
        raise ValueError(
            "anywarp cannot write the formats that load_model reads: keep the checkpoint that the "
            "model came from, or call anywarp.unpatch first, to save it in 16 bits"
        )

    def _process_model_before_weight_loading(
        self, model: Any, *, checkpoint_files: list[str], **_: Any
    ) -> None:
        self._note_types(model)
        self._folder = _folder_of(checkpoint_files)
        forms = forms_of(model)
        experts = {name for name, _ in model.named_modules() if name.endswith(".experts")}
        sizes, self._linears = find_quantised(model, checkpoint_files, experts)
        self._shapes, self._sizes = {}, {}
        for owner, size in sizes.items():
            module = model.get_submodule(owner)
            if owner in experts and (owner not in forms or _layer_of(owner) is None):
                raise ValueError(f"{owner} is quantised, but anywarp does not know its family")
            names = forms[owner].layout.names if owner in experts else ("weight",)
            for name in names:
                weight, whole = module._parameters.pop(name), f"{owner}.{name}"
                module.register_buffer(name, weight.new_empty([1] * weight.dim()), persistent=False)
                self._shapes[whole], self._sizes[whole] = weight.shape, size // len(names)
        self._ignored = model._keys_to_ignore_on_load_unexpected
        ours = {_pattern(owner.removeprefix(f"{model.base_model_prefix}.")) for owner in sizes}
        model._keys_to_ignore_on_load_unexpected = {*self._ignored, *ours, CACHE_SCALES}

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._sizes.get(param_name, param.element_size())

    def _place(self, model: Any, whole: str, weight: Any, arrangement: Arrangement) -> None:
        owner, _, name = whole.rpartition(".")
        module = model.get_submodule(owner)
        like = module._buffers[name]
        weight = weight.to(like.device)
        if isinstance(weight, Tensor):
            weight = nn.Parameter(arrangement.restore(weight.to(like.dtype)))
        else:
            weight = RoundedParameter(
                weight, like.dtype, False, arrangement._replace(read_only=True)
            )
        if weight.shape != (shape := self._shapes.pop(whole)):
            raise ValueError(f"{whole} is {list(weight.shape)}, not {list(shape)}")
        delattr(module, name)
        module._parameters[name] = weight
        if isinstance(weight, RoundedParameter) and type(module) is nn.Linear:
            set_class(module, swapped_class(RoundedLinear, nn.Linear))

    def _load_block(self, model: Any, owner: str, form: Form) -> None:
        path, dtype = owner.removesuffix(".experts"), model.config.dtype
        block = MoE.from_pretrained(self._folder, _layer_of(owner), device="cpu", dtype=dtype)
        # The reader goes by the layer's number, which a model with two stacks has twice.
        router = find(model.get_submodule(path), form.tensors["router"])
        if not block.router.to(dtype).equal(router.to("cpu", dtype)):
            raise ValueError(f"{owner} is quantised, but lies outside the model's main layers")
        weights = [
            MixedStack.of(block, name) if isinstance(block, MixedMoE) else getattr(block, name)
            for name in ("w1", "w2")
        ]
        quantized_experts.adopt(model.get_submodule(owner))
        arrangements = quantized_experts.arrangements(form).items()
        for (name, arrangement), weight in zip(arrangements, weights):
            self._place(model, f"{owner}.{name}", weight, arrangement)
        # From the block, its groups are those of the routed experts, as Hopper's kernels need.
        for name in form.tensors.keys() & SHARED:
            if (whole := ".".join((path, *form.tensors[name]))) in self._shapes:
                self._place(model, whole, getattr(block, name), Arrangement())

    def _load_linears(self, model: Any, owners: list[str]) -> None:
        layers = {self._linears[owner]: model.get_submodule(owner) for owner in owners}
        for owner, weight in zip(owners, load_linears(self._folder, layers, model.config.dtype)):
            self._place(model, f"{owner}.weight", weight, Arrangement())

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        model._keys_to_ignore_on_load_unexpected = self._ignored
        self._restore_types(model)
        mapped.copy_out(model)  # first, since it holds one of them twice
        for owner, form in forms_of(model).items():
            if f"{owner}.down_proj" in self._shapes:
                self._load_block(model, owner, form)
        layers = defaultdict(list)  # since each passes through host memory
        for owner in self._linears:
            if f"{owner}.weight" in self._shapes:
                layers[_layer_of(owner)].append(owner)
        for owners in layers.values():
            self._load_linears(model, owners)
        return self._finish(model)
