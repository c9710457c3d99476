"""The `HfQuantizer` that writes the container and reads it back, a matrix stack at a time."""

from __future__ import annotations

import copy
import re
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from anywarp._pretrained.loading import warn_of_zeros
from anywarp._quantized import QuantizedWeight
from anywarp.integrations.transformers import mapped, quantized_experts
from anywarp.integrations.transformers.rounded import RoundedParameter
from anywarp.integrations.transformers.saved import container
from anywarp.integrations.transformers.saved.base import BaseQuantizer, forms_of, rounded_of

LEFT = "modules_to_not_convert"


class AnywarpConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Its quant_method chooses our quantizer. The one that is saved names the container."""

    def __init__(self, **stored: Any) -> None:
        self.quant_method = container.NAME
        self.format, self.group_size = container.format_in(stored)
        self.stored = stored

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)


def _config_of(model: Any) -> AnywarpConfig:
    """As the model is now, since weights may have been assigned to it."""
    rounded = rounded_of(model)
    formats = {(p.rounded.format, p.rounded.group_size) for p in rounded.values()}
    owners = {name.rpartition(".")[0] for name in rounded}
    if len(formats) > 1 or len(rounded) != 2 * len(owners):
        raise ValueError(
            "a checkpoint has one format for all quantised experts and both of their weights, but "
            "this model mixes them: call anywarp.unpatch first"
        )
    left = [
        name
        for name, module in model.named_modules()
        if name not in owners and any(p.dim() > 1 for p in module.parameters(recurse=False))
    ]
    return AnywarpConfig(**container.describe(*formats.pop()), **{LEFT: left})


def attach(model: Any) -> None:
    """Not to a part of a model from `load_model`, whose formats the container lacks."""
    rounded = list(rounded_of(model).values())
    if rounded and not any(weight.arrangement.read_only for weight in rounded):
        first = rounded[0].rounded
        config = AnywarpConfig(**container.describe(first.format, first.group_size))
        model.hf_quantizer = AnywarpQuantizer(config)


def _spelling(model: Any) -> tuple[str, ...]:
    """That of the family's own checkpoints."""
    patterns = [p for each in get_model_conversion_mapping(model) for p in each.source_patterns]
    return container.SPELLINGS[any("experts.*.w2." in pattern for pattern in patterns)]


def _to_save(key: str, given: Tensor, own: RoundedParameter) -> Any:
    """A trainer's state may hold a copy of the rounded values."""
    if isinstance(given, RoundedParameter):
        if given._form() == own._form():
            return given.rounded
    elif given.equal(own.dequantize().to(given.device, given.dtype)):
        return own.rounded
    raise ValueError(
        f"state_dict's {key} is not rounded as the model's is: load it with load_state_dict, or "
        "call anywarp.unpatch first"
    )


def _inspect(model: Any, name: str, runs: list[list[Tensor]]) -> None:
    """Each run begins with its numbers and its scales."""
    if not all(scales.isfinite().all() for _, scales, *_ in runs):
        raise ValueError(f"{name} has a scale that is not finite")
    if not all(tensor.view(torch.uint8).max() for run in runs for tensor in run[:2]):
        warn_of_zeros(model.name_or_path, name)


class _Stack(ConversionOps):  # type: ignore[misc]
    """From every expert's stored tensors to one of the module's two weights."""

    hf_quantizer = True  # or else transformers first casts them to the model's type

    def __init__(self, format: str, group_size: int, sources: list[list[str]]) -> None:
        self.format, self.group_size = format, group_size
        self.sources = sources  # the patterns of each matrix's tensors

    def convert(
        self, input_dict: dict[str, list[Tensor]], *, full_layer_name: str, model: Any, **_: Any
    ) -> dict[str, Tensor]:
        like = model.get_parameter(full_layer_name)
        owner, _dot, name = full_layer_name.rpartition(".")
        if {len(input_dict.get(key, ())) for keys in self.sources for key in keys} != {len(like)}:
            raise ValueError(f"the checkpoint lacks a tensor of one of the {len(like)} {owner}")
        matrices = []
        for index in range(len(like)):
            runs = [[input_dict[key][index] for key in keys] for keys in self.sources]
            _inspect(model, full_layer_name, runs)
            matrices.append(container.join(runs, self.format, self.group_size))
        arrangement = quantized_experts.arrangements(forms_of(model)[owner])[name]
        weight = RoundedParameter(QuantizedWeight.stack(matrices), like.dtype, True, arrangement)
        if weight.shape != like.shape:
            raise ValueError(f"{full_layer_name} is {list(weight.shape)}, not {list(like.shape)}")
        mapped.release(tensor for tensors in input_dict.values() for tensor in tensors)
        return {full_layer_name: weight}


@register_quantizer(container.NAME)
class AnywarpQuantizer(BaseQuantizer):
    _stored: frozenset[str] = frozenset()  # the quantised weights' names, while it loads
    _left: tuple[str, ...] = ()  # the blocks whose experts are not quantised, likewise

    def _state_to_save(self, model: Any, given: Any) -> dict[str, Any]:
        config = _config_of(model)
        state, spelling = model.state_dict() if given is None else dict(given), _spelling(model)
        for key, own in rounded_of(model).items():
            if key not in state:
                continue
            owner, _, name = key.rpartition(".")
            stack, matrices = _to_save(key, state.pop(key), own), container.MATRICES[name]
            places = product(range(len(own)), matrices, container.TENSORS[config.format])
            keys = (f"{owner}.{index}.{spelling[matrix]}.{end}" for index, matrix, end in places)
            state.update(zip(keys, container.split(stack, len(matrices)), strict=True))
        model.config.quantization_config = self.quantization_config = config
        return state

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        prefix = f"{model.base_model_prefix}."
        left = {name.removeprefix(prefix) for name in self.quantization_config.stored.get(LEFT, ())}
        self._left = tuple(n.removesuffix("experts") for n in left if n.endswith(".experts"))
        self._note_types(model)
        self._stored = frozenset(
            f"{owner}.{name}"
            for owner, form in forms_of(model).items()
            if owner.removeprefix(prefix) not in left
            for name in form.layout.names
        )

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        config = self.quantization_config
        if param_name not in self._stored:
            return param.element_size()
        return 0.5 + 4 / config.group_size if config.format == "int4" else 1

    def _converter(self, name: str) -> Any:
        config = self.quantization_config
        start = "".join(f"(?<!{re.escape(block)})" for block in self._left) + r"(?<![^.])experts"
        sources = [
            [
                rf"{start}\.\d+\.(?:{'|'.join(own[matrix] for own in container.SPELLINGS)})\.{end}$"
                for end in container.TENSORS[config.format]
            ]
            for matrix in container.MATRICES[name]
        ]
        operation = _Stack(config.format, config.group_size, sources)
        return WeightConverter([p for row in sources for p in row], f"experts.{name}", [operation])

    def update_weight_conversions(self, conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Ours come first, since the model's own would stack FP8 numbers without their scales."""
        names = sorted({key.rpartition(".")[2] for key in self._stored})
        return [*map(self._converter, names), *conversions]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # transformers makes up a weight that is missing, and only warns.
        if missing := self._stored - rounded_of(model).keys():
            raise ValueError(f"the checkpoint lacks the quantised {min(missing)}")
        self._restore_types(model)
        for key in self._stored:
            quantized_experts.adopt(model.get_submodule(key.rpartition(".")[0]))
        mapped.copy_out(model)
        return self._finish(model)
