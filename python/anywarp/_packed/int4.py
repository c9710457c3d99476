"""int4's tensors, in the layouts of GPTQ and AWQ."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from anywarp import _native
from anywarp._checks import HALVES, INTEGERS, check_kind, check_matrices, check_shape, check_tensor
from anywarp._packed.matrices import check_packable, each_on_host, pack_each
from anywarp._parts import WeightParts, count_parts
from anywarp._tables import INT4, INT4_LAYOUTS, one_of

WORD_NUMBERS = 8
WHOLE_ROW = -1  # as a group size
LARGEST_GROUP = max(INT4)


def check_group_size(group_size: int) -> None:
    check_kind("group_size", group_size, (int,))
    if group_size not in INT4:
        raise ValueError(f"group_size is {group_size}, but must be {one_of(INT4)}")


class Stored(NamedTuple):
    """A checkpoint's tensors for a matrix, or for a stack of them."""

    layout: str
    group_size: int
    qweight: Tensor
    scales: Tensor
    qzeros: Tensor | None
    g_idx: Tensor | None = None

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.qweight, self.scales, self.qzeros, self.g_idx


def _is_wide(group_size: int) -> bool:
    """Such groups are the largest that the library has, with each scale repeated."""
    return group_size == WHOLE_ROW or (
        group_size > LARGEST_GROUP and group_size % LARGEST_GROUP == 0
    )


def checked_columns(stored: Stored) -> int:
    layout, group_size, qweight, scales, qzeros, g_idx = stored
    check_kind("group_size", group_size, (int,))
    if group_size not in INT4 and not _is_wide(group_size):
        raise ValueError(
            f"group_size is {group_size}, but must be {', '.join(map(str, INT4))}, a multiple of "
            f"that, or {WHOLE_ROW} for the whole row"
        )
    check_matrices("qweight", qweight, (torch.int32,))
    *stack, words, rows = qweight.shape
    columns = words * WORD_NUMBERS
    if g_idx is not None:
        check_tensor("g_idx", g_idx, INTEGERS)
        check_shape("g_idx", g_idx, [*stack, "K"])
        columns = g_idx.shape[-1]
        if count_parts(columns, WORD_NUMBERS) != words:
            raise ValueError(f"g_idx has {columns} columns, but a 4-bit qweight has {words} * 8")
    if layout == "awq":
        rows, columns = rows * WORD_NUMBERS, words
    check_packable("qweight", rows)
    groups = 1 if group_size == WHOLE_ROW else count_parts(columns, group_size)
    check_tensor("scales", scales, HALVES)
    check_shape("scales", scales, [*stack, groups, rows])
    if qzeros is not None or layout == "awq":
        check_tensor("qzeros", qzeros, (torch.int32,))
    if qzeros is not None:
        check_shape("qzeros", qzeros, [*stack, groups, rows // WORD_NUMBERS])
    return columns


def _in_largest_groups(stored: Stored, columns: int) -> Stored:
    size = columns if stored.group_size == WHOLE_ROW else stored.group_size
    if stored.g_idx is not None:
        in_order = torch.arange(columns, device=stored.g_idx.device) // size
        if not (stored.g_idx == in_order).all():
            raise NotImplementedError(
                "g_idx is out of order: activation order (desc_act) is not supported"
            )
    sources = [first // size for first in range(0, columns, LARGEST_GROUP)]
    return stored._replace(
        group_size=LARGEST_GROUP,
        scales=stored.scales[..., sources, :],
        qzeros=None if stored.qzeros is None else stored.qzeros[..., sources, :],
        g_idx=None,
    )


def pack(stored: Stored, columns: int) -> WeightParts:
    """The result is on qweight's device."""
    if _is_wide(stored.group_size):
        stored = _in_largest_groups(stored, columns)
    format = INT4[stored.group_size]
    shape = (*stored.qweight.shape[:-2], stored.scales.shape[-1], columns)
    packer = functools.partial(_native.int4_pack, INT4_LAYOUTS[stored.layout])
    values = pack_each(packer, stored.tensors(), format, shape)
    return WeightParts(values, None, format.code, columns)


def unpack(weight: WeightParts, group_size: int, scale_dtype: torch.dtype) -> dict[str, Tensor]:
    """In the gptq_v2 format, on the CPU."""
    *stack, rows, columns = weight.shape
    groups = count_parts(columns, group_size)
    forms = {
        "qweight": (count_parts(columns, WORD_NUMBERS), rows, torch.int32),
        "scales": (groups, rows, scale_dtype),
        "qzeros": (groups, rows // WORD_NUMBERS, torch.int32),
    }
    tensors = {
        name: torch.empty((*stack, height, width), dtype=dtype, device="cpu")
        for name, (height, width, dtype) in forms.items()
    }
    for index, matrix in each_on_host(weight):
        outputs = [tensor[index] for tensor in tensors.values()]
        _native.int4_unpack(INT4_LAYOUTS["gptq_v2"], *outputs, None, matrix, True)
    if columns % WORD_NUMBERS != 0:  # nothing else would give K
        order = torch.arange(columns, dtype=torch.int32, device="cpu") // group_size
        tensors["g_idx"] = order.repeat(*stack, 1)
    return tensors


def words_of(numbers: Tensor) -> Tensor:
    """Packs the last dimension, a multiple of 8, with the first number lowest."""
    numbers = numbers.to(torch.uint8)
    pairs = numbers[:, 0::2] | numbers[:, 1::2] << 4
    return pairs.flatten().view(torch.int32).view(len(numbers), -1)


def numbers_of(words: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(-2)
