"""Finds the modules that a checkpoint's quantised tensors belong to. The reader knows the rest."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

FLOATS = ("BF16", "F16", "F32", "F64")
# For a quantised cache of attention. Ours stays 16-bit.
CACHE_SCALES = r"\.(?:q|k|v|kv|prob|prob_output)_(?:scale|zero_point)$"


class Found(NamedTuple):
    """By the modules' names in the model."""

    sizes: Counter[str]  # in bytes, of both the experts and the linear layers
    linears: dict[str, str]  # their names in the files


def holds_numbers(key: str, dtype: str) -> bool:
    """Whether the tensor is a quantised matrix."""
    ending = key.rpartition(".")[2]
    return dtype not in FLOATS and ("weight" in ending or "proj" in ending)


def _quantised_tensors(files: list[str]) -> Iterator[tuple[str, int]]:
    """Their names and bytes. Scales count, so that numbers which are missing beside them show."""
    for file in files:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                tensor, ending = tensors.get_slice(key), key.rpartition(".")[2]
                dtype = tensor.get_dtype()
                is_scale = "scale" in ending and not re.search(CACHE_SCALES, key)
                if is_scale or holds_numbers(key, dtype):
                    bits = re.search(r"\d+", dtype)
                    yield key, math.prod(tensor.get_shape()) * (int(bits[0]) if bits else 8) // 8


class _Names:
    """Renames the files' tensors as `from_pretrained` will."""

    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        self.state, self.modules = model.state_dict(), dict(model.named_modules())

    def of(self, key: str) -> tuple[str, bool]:
        """With whether transformers would also rearrange its values."""
        name, pattern = rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.state
        )
        if name not in self.state and key in self.state:
            return key, False
        return name, pattern is not None

    def owner(self, name: str, experts: Collection[str]) -> str | None:
        """None for a part that this model lacks, such as a vision tower or a draft layer."""
        for whole in (name, name.removeprefix(f"{self._prefix}."), f"{self._prefix}.{name}"):
            block, word, _ = whole.rpartition(".experts.")
            if word and f"{block}.experts" in experts:
                return f"{block}.experts"
            if (parent := whole.rpartition(".")[0]) in self.modules:
                return parent
        return None


def _why_not_linear(model: Any, owner: str, is_weight: bool, rearranged: bool) -> str | None:
    kind, tied = type(model.get_submodule(owner)), model.all_tied_weights_keys
    if kind is not nn.Linear or not is_weight:
        return f"anywarp cannot run a quantised {kind.__name__}"
    if rearranged:
        return f"transformers rearranges it to make {owner}"
    return f"{owner} has a tied weight" if f"{owner}.weight" in {*tied, *tied.values()} else None


def find_quantised(model: Any, files: list[str], experts: Collection[str]) -> Found:
    """Raises for a tensor that transformers would misread or pass over, and that we cannot take."""
    names, found = _Names(model), Found(Counter(), {})
    by_module: dict[str, dict[str, int]] = defaultdict(dict)
    for key, size in _quantised_tensors(files):
        by_module[key.rpartition(".")[0]][key] = size
    for stored in sorted(by_module, key=dot_natural_key):
        weight, rearranged = names.of(f"{stored}.weight")
        for key, size in by_module[stored].items():
            name = names.of(key)[0]
            if name in names.state and "scale" in name.rpartition(".")[2]:
                continue  # a parameter of the model's own
            owner = names.owner(weight if weight in names.state else name, experts)
            if owner is None:
                continue
            found.sizes[owner] += size
            if owner in experts:
                continue
            if reason := _why_not_linear(model, owner, weight in names.state, rearranged):
                raise ValueError(f"the tensor {key} is not supported: {reason}")
            found.linears[owner] = stored
    return found
