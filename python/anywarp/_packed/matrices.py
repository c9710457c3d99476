"""What the packed formats share: the library converts one matrix at a time, in host memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from anywarp import _native
from anywarp._parts import WeightParts, aligned
from anywarp._tables import BY_NAME, Format

ROW_TILE = BY_NAME["int4-g128"].row_multiple  # of every packed format
MOST_THREADS = 16  # each holds a matrix in host memory

Index = tuple[int, ...]


def check_packable(name: str, rows: int, kind: str = "int4") -> None:
    if rows % ROW_TILE != 0:
        raise ValueError(
            f"{name} has {rows} output features, but {kind} needs a multiple of {ROW_TILE}"
        )


def _indices(stack: Tensor) -> list[Index]:
    """There are none if it is empty, as an idle rank's shard is."""
    indices: list[Index] = [()] if stack.numel() else []
    for size in stack.shape[:-2]:
        indices = [(*index, i) for index in indices for i in range(size)]
    return indices


def _on_host(tensor: Tensor | None, index: Index) -> Tensor | None:
    return None if tensor is None else aligned(tensor[index].detach().resolve_neg().cpu())


def pack_each(
    packer: Callable[..., None],
    stored: Sequence[Tensor | None],
    format: Format,
    shape: Index,
    order: Tensor | None = None,
) -> Tensor:
    """The packed bytes of weights [..., N, K], on the device of the first of `stored`, which all
    have those leading sizes. `packer` is the extension's, and fills any `order`, on the CPU."""
    *leading, columns = shape
    row_bytes = _native.packed_bytes(format.code, ROW_TILE, columns) // ROW_TILE
    device = next(tensor.device for tensor in stored if tensor is not None)
    values = torch.empty((*leading, row_bytes), dtype=torch.uint8, device=device)
    indices, threads = _indices(values), min(torch.get_num_threads(), MOST_THREADS)
    # PyTorch's modes and streams belong to a thread, so the others only call the packer.
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(indices), threads):
            batch = indices[first : first + threads]
            rooms = [
                values[i] if values.is_cpu else torch.empty_like(values[i], device="cpu")
                for i in batch
            ]
            calls = [
                (
                    *(_on_host(t, i) for t in stored),
                    WeightParts(room, _on_host(order, i), format.code, columns),
                )
                for i, room in zip(batch, rooms)
            ]
            others = [pool.submit(packer, *call, True) for call in calls[1:]]
            packer(*calls[0], True)
            for other in others:
                other.result()
            for index, room in zip(batch, rooms):
                values[index] = room
    return values


def each_on_host(weight: WeightParts) -> Iterator[tuple[Index, WeightParts]]:
    for index in _indices(weight._values):
        values, order = weight._values[index].cpu(), _on_host(weight._scales, index)
        yield index, WeightParts(values, order, weight._code, weight._columns)
