"""How vLLM holds a quantised checkpoint, and the small copy of a layer on which that is tried."""

from __future__ import annotations

import abc
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor import utils

from anywarp._quantized import QuantizedWeight
from anywarp.integrations.vllm.decisions import refuse_any

# What the names of a matrix's parameters begin with.
EXPERTS = ("w13_", "w2_")
LINEAR = ("",)
EXPERT_COUNTS = ("num_experts", "global_num_experts", "num_logical_experts")
SAMPLED_ROWS = 256
LOCAL_COUNTS = ("local_num_experts", "num_local_experts")


class Held:
    """A layer's matrices as anywarp reads them. These lie where vLLM loaded them."""

    def __init__(self, matrices: list[QuantizedWeight]) -> None:
        self.matrices = matrices
        self.extras: dict[str, Tensor] = {}

    def move_in(self, layer: Any) -> None:
        """Until then the layer is as it was loaded."""

    def reload(self, layer: Any) -> None:
        """At the same addresses, since the captured graphs outlive it."""


class Form(abc.ABC):
    """That of one of vLLM's methods. Parts and extras end its parameters' names."""

    kind: str
    multiple: int  # of the widths that the streaming kernel takes
    parts: tuple[str, ...]  # that make up the matrix, the numbers first
    extras: tuple[str, ...] = ()
    is_gpt_oss = False  # with biases, interleaved rows, and a kernel that may route
    has_rows_first = False  # in a linear layer's parts, so that some rows can be taken alone
    rounds_tokens = False  # vLLM's kernel does, to 8 bits

    @abc.abstractmethod
    def hold(self, layer: Any, matrices: Sequence[str]) -> Held:
        """Of a loaded layer, which it does not change."""

    @abc.abstractmethod
    def randomize(self, layer: Any, matrix: str, generator: torch.Generator) -> None:
        """Values that would show a misread layout. vLLM's dummy weights leave integers unset."""

    def check_loaded(self, layer: Any, matrix: str) -> None:  # noqa: B027 (most need none)
        """Raises the reason, if the values are not for anywarp."""

    def make_room(self, layer: Any, matrix: str) -> None:  # noqa: B027
        """Before the layer is loaded."""

    def give_room_back(self, layer: Any, matrix: str) -> None:  # noqa: B027
        """If the layer is left to vLLM after all."""

    def choose_kernel(self, method: Any) -> None:  # noqa: B027
        """Of vLLM's, for the trial."""


def parameters_of(layer: Any, matrix: str, endings: tuple[str, ...]) -> dict[str, Any]:
    found = {matrix + ending: getattr(layer, matrix + ending, None) for ending in endings}
    return {name: parameter for name, parameter in found.items() if parameter is not None}


def _randomize(form: Form, layer: Any, matrices: Sequence[str]) -> None:
    generator = torch.Generator(next(layer.parameters()).device).manual_seed(0)
    for matrix in matrices:
        form.randomize(layer, matrix, generator)


def check_loaded(config: Any, form: Form, layer: Any, matrices: Sequence[str]) -> None:
    """Dummy weights are first replaced by ones that mean something."""
    is_converted = getattr(utils, "is_weights_pre_processed", bool)()
    refuse_any({"its weights come already converted for one of vLLM's kernels": is_converted})
    if config.load_config.load_format == "dummy":
        _randomize(form, layer, matrices)
    for matrix in matrices:
        form.check_loaded(layer, matrix)


def _clone(parameter: Any, count: int | None) -> Any:
    data = parameter.data[:count] if parameter.dim() else parameter.data
    twin = Tensor._make_subclass(type(parameter), data.clone())
    vars(twin).update({name: v for name, v in vars(parameter).items() if name != "_ckpt"})
    return twin


def sample_of(form: Form, layer: Any, experts: int | None = None) -> Any:
    """A copy of the layer and its method, with random weights, and only its first experts or rows.

    vLLM converts this one. A whole layer would need up to six times its size meanwhile.
    """
    sample = object.__new__(type(layer))
    vars(sample).update(
        {name: copy.copy(v) if isinstance(v, (dict, set)) else v for name, v in vars(layer).items()}
    )
    sample.quant_method = copy.copy(layer.quant_method)
    matrices, count = LINEAR if experts is None else EXPERTS, experts
    if experts is None and form.has_rows_first:
        count = sample.output_size_per_partition = min(
            layer.output_size_per_partition, SAMPLED_ROWS
        )
    for name, parameter in layer.named_parameters(recurse=False):
        if name.startswith(matrices):
            setattr(sample, name, _clone(parameter, count))
    if experts is not None:
        _count_experts(sample, experts)
    _randomize(form, sample, matrices)
    return sample


def _count_experts(sample: Any, experts: int) -> None:
    method, places = sample.quant_method, sample.expert_map
    sample.moe_config = method.moe = copy.copy(sample.moe_config)
    for holder in (sample, method, method.moe):
        for name in vars(holder).keys() & {*LOCAL_COUNTS, *EXPERT_COUNTS}:
            # A layer's and a method's num_experts are those of this rank.
            is_local = name in LOCAL_COUNTS or (name == "num_experts" and holder is not method.moe)
            if is_local or places is None:
                setattr(holder, name, experts)
    if places is not None:
        sample._expert_map = places.where(places < experts, -1)


def first_rows(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Of a matrix, dequantised: enough to show the size of its weights."""
    rows = min(weight.shape[0], 32)
    scales = None if weight._scales is None else weight._scales.flatten(0, -2)[:rows]
    return weight._with(weight._values[:rows], scales).dequantize(dtype)
