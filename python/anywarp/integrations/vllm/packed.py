"""The forms that anywarp packs on the host. The result takes the loaded tensors' place."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from anywarp._packed.matrices import MOST_THREADS, ROW_TILE
from anywarp._quantized import QuantizedWeight
from anywarp.integrations.vllm import forms

# Of weights that come to the host together. malloc reuses blocks below 32 MiB, and a larger one's
# fresh pages take longer than the packing.
BATCH_BYTES = 24 << 20


class Form(forms.Form):
    def __init__(self) -> None:
        self.ranks = get_current_vllm_config().parallel_config.world_size

    @abc.abstractmethod
    def pack(self, matrix: str, *stored: Tensor) -> QuantizedWeight:
        """Of those tensors, or of a run of their first dimension, on the host."""

    def stored(self, layer: Any, matrix: str) -> list[Tensor]:
        return [p.data for p in forms.parameters_of(layer, matrix, self.parts).values()]

    def hold(self, layer: Any, matrices: Sequence[str]) -> forms.Held:
        return _Held(self, layer, matrices)

    def randomize(self, layer: Any, matrix: str, generator: torch.Generator) -> None:
        for parameter in forms.parameters_of(layer, matrix, self.parts).values():
            if not parameter.is_floating_point():
                parameter.data.view(torch.uint8).random_(generator=generator)

    def make_room(self, layer: Any, matrix: str) -> None:
        """Has vLLM load into the memory that the packed matrix will fill. That is a little larger,
        so a freed tensor would be of no use, and in sleep mode PyTorch cannot release it."""
        stored, count = self.stored(layer, matrix), 1 if matrix else ROW_TILE
        with torch.device("cpu"):  # vLLM builds a model with the GPU as the default
            one = self.pack(matrix, *(torch.ones_like(t[:count], device="cpu") for t in stored))
        room = stored[0].new_empty(len(stored[0]) // count * one.nbytes, dtype=torch.uint8)
        del stored
        parameters = forms.parameters_of(layer, matrix, self.parts).values()
        for parameter, start in zip(parameters, _starts(parameters)):
            place = room[start : start + parameter.nbytes].view(parameter.dtype)
            parameter.data = place.view(parameter.shape).copy_(parameter.data)
        torch.cuda.empty_cache()

    def give_room_back(self, layer: Any, matrix: str) -> None:
        """Or a small part that vLLM keeps would hold it all."""
        for parameter in forms.parameters_of(layer, matrix, self.parts).values():
            parameter.data = parameter.data.clone()


def _starts(parameters: Any) -> Iterator[int]:
    """One after another. Packed values are never smaller than they are together."""
    start = 0
    for parameter in parameters:
        yield start
        start += parameter.nbytes


@contextlib.contextmanager
def _on_all_processors(ranks: int) -> Iterator[None]:
    """This rank's share of them. vLLM holds its workers to one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, len(os.sched_getaffinity(0)) // ranks))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _pack(form: Form, layer: Any, matrix: str) -> list[QuantizedWeight]:
    """In batches of experts, or of rows."""
    stored, step = form.stored(layer, matrix), 1 if matrix else ROW_TILE * MOST_THREADS
    batches: Any = [stored]
    if matrix or form.has_rows_first:
        size = step * max(1, BATCH_BYTES // (step * stored[0][0].nbytes))
        batches = zip(*(t.split(size) for t in stored))
    with _on_all_processors(form.ranks):
        return [form.pack(matrix, *(t.cpu() for t in batch)) for batch in batches]


def _laid_out(batches: list[QuantizedWeight], room: Tensor) -> QuantizedWeight:
    """An unfilled weight for them all. int8's scales follow its numbers."""
    first, size = batches[0], sum(batch._values.nbytes for batch in batches)

    def shaped(place: Tensor, like: Tensor) -> Tensor:
        return place.view(like.dtype).view(-1, *like.shape[1:]).data

    scales = None if first._scales is None else shaped(room[size:], first._scales)
    return first._with(shaped(room[:size], first._values), scales)


def _upload(batches: list[QuantizedWeight], weight: QuantizedWeight) -> None:
    start = 0
    for batch in batches:
        run = slice(start, start := start + len(batch._values))
        scales = None if weight._scales is None else weight._scales[run]
        weight._with(weight._values[run], scales)._overwrite(batch)


def _copy_extras(form: Form, layer: Any, matrices: Sequence[str]) -> dict[str, Tensor]:
    """Gate's bias comes first, as its rows do."""
    copies = {
        name: parameter.data.clone()
        for matrix in matrices
        for name, parameter in forms.parameters_of(layer, matrix, form.extras).items()
    }
    if (bias := copies.get("w13_bias")) is not None:
        copies["w13_bias"] = torch.cat([bias[:, 0::2], bias[:, 1::2]], 1)
    return copies


class _Held(forms.Held):
    def __init__(self, form: Form, layer: Any, matrices: Sequence[str]) -> None:
        super().__init__([])
        self._form, self._names = form, matrices
        self._on_host = [_pack(form, layer, matrix) for matrix in matrices]
        self.extras = _copy_extras(form, layer, matrices)
        self._homes: dict[str, tuple[Any, Tensor]] = {}  # each parameter, and its data

    def move_in(self, layer: Any) -> None:
        """A matrix's first parameter becomes all its packed values, and the others empty. A direct
        reload writes each one's checkpoint tensor where it begins, so they begin as in the room."""
        data = dict(self.extras)
        for matrix in self._names:
            batches = self._on_host.pop(0)
            parameters = forms.parameters_of(layer, matrix, self._form.parts)
            first, *_ = parameters.values()
            room = first.data.new_empty(0, dtype=torch.uint8).set_(first.untyped_storage())
            if len(room) != (size := sum(batch.nbytes for batch in batches)):  # it has none
                room = room.new_empty(size)
            self.matrices.append(weight := _laid_out(batches, room))
            _upload(batches, weight)
            whole = room.view(*weight._values.shape[:-1], -1)
            for (name, like), start in zip(parameters.items(), _starts(parameters.values())):
                data[name] = room[start:start].view(like.dtype) if start else whole
        self._homes = {name: (getattr(layer, name), tensor) for name, tensor in data.items()}
        self._place(layer)

    def reload(self, layer: Any) -> None:
        for matrix, weight in zip(self._names, self.matrices):
            _upload(_pack(self._form, layer, matrix), weight)
        for name, tensor in _copy_extras(self._form, layer, self._names).items():
            self.extras[name].copy_(tensor)
        self._place(layer)

    def _place(self, layer: Any) -> None:
        for name, (parameter, data) in self._homes.items():
            parameter.data = data
            setattr(layer, name, parameter)
