"""int4's tensors, in the layouts of GPTQ and AWQ."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anywarp import _native
from anywarp._checks import HALVES, INTEGERS, check_kind, check_matrices, check_shape, check_tensor
from anywarp._packed.matrices import check_packable, each_on_host, pack_each
from anywarp._parts import WeightParts, count_parts
from anywarp._tables import INT4, INT4_LAYOUTS, ORDERED, format_of, one_of

WORD_BITS = 32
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


def count_columns(qweight: Tensor, g_idx: Tensor | None, bits: int) -> int:
    """Only a g_idx shows that the last word is not full."""
    check_matrices("qweight", qweight, (torch.int32,))
    *stack, words, _ = qweight.shape
    numbers = WORD_BITS // bits
    if g_idx is None:
        return words * numbers
    check_tensor("g_idx", g_idx, INTEGERS)
    check_shape("g_idx", g_idx, [*stack, "K"])
    columns = g_idx.shape[-1]
    if count_parts(columns, numbers) != words:
        raise ValueError(
            f"g_idx has {columns} columns, but the {bits}-bit qweight has {words} * {numbers}"
        )
    return columns


def checked_columns(stored: Stored) -> int:
    layout, group_size, qweight, scales, qzeros, g_idx = stored
    check_kind("group_size", group_size, (int,))
    if group_size not in INT4 and not _is_wide(group_size):
        raise ValueError(
            f"group_size is {group_size}, but must be {', '.join(map(str, INT4))}, a multiple of "
            f"that, or {WHOLE_ROW} for the whole row"
        )
    columns = count_columns(qweight, g_idx, 4)
    *stack, words, rows = qweight.shape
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


def plain_groups(columns: int, group_size: int, device: torch.device | str) -> Tensor:
    """The g_idx without activation order."""
    size = max(columns, 1) if group_size == WHOLE_ROW else group_size
    return torch.arange(columns, dtype=torch.int32, device=device) // size


def is_reordered(g_idx: Tensor | None, group_size: int) -> bool:
    if g_idx is None:
        return False
    plain = plain_groups(g_idx.shape[-1], group_size, g_idx.device)
    if (g_idx == plain).all():
        return False
    if not (g_idx.sort().values == plain).all():
        raise ValueError(
            "g_idx must number the groups from 0, and give each but the last group_size columns"
        )
    return True


def groups_of(order: Tensor, group_size: int) -> Tensor:
    """The g_idx that puts columns into groups in this order."""
    plain = plain_groups(order.shape[-1], group_size, order.device).expand(order.shape)
    return torch.empty_like(plain).scatter_(-1, order.long(), plain)


def plain_order(stack: Sequence[int], columns: int, device: torch.device | str) -> Tensor:
    return torch.arange(columns, dtype=torch.int32, device=device).repeat(*stack, 1, 1)


def _in_largest_groups(stored: Stored, columns: int) -> Stored:
    size = columns if stored.group_size == WHOLE_ROW else stored.group_size
    sources = [first // size for first in range(0, columns, LARGEST_GROUP)]
    order = None if stored.g_idx is None else stored.g_idx.sort(stable=True).indices
    return stored._replace(
        group_size=LARGEST_GROUP,
        scales=stored.scales[..., sources, :],
        qzeros=None if stored.qzeros is None else stored.qzeros[..., sources, :],
        g_idx=None if order is None else groups_of(order, LARGEST_GROUP),
    )


def pack(stored: Stored, columns: int) -> WeightParts:
    """The result is on qweight's device. It has an order only if a matrix needs one."""
    ordered = is_reordered(stored.g_idx, stored.group_size)
    if _is_wide(stored.group_size):
        stored = _in_largest_groups(stored, columns)
    format = (ORDERED if ordered else INT4)[stored.group_size]
    stack = stored.qweight.shape[:-2]
    order = plain_order(stack, columns, "cpu") if ordered else None
    packer = functools.partial(_native.int4_pack, INT4_LAYOUTS[stored.layout])
    shape = (*stack, stored.scales.shape[-1], columns)
    values = pack_each(packer, stored.tensors(), format, shape, order)
    order = None if order is None else order.to(values.device)
    return WeightParts(values, order, format.code, columns)


def with_order(weight: WeightParts) -> WeightParts:
    """The same weights in the format that has an order, whose packed bytes are the same."""
    format = format_of(weight)
    if format.ordered:
        return weight
    order = plain_order(weight.shape[:-2], weight._columns, weight.device)
    return WeightParts(weight._values, order, ORDERED[format.block_columns].code, weight._columns)


def sorted_columns(weight: WeightParts) -> WeightParts:
    """Of a weight with an order: the matrices of its columns as they are packed."""
    code = INT4[format_of(weight).block_columns].code
    return WeightParts(weight._values, None, code, weight._columns)


def unpack(weight: WeightParts, group_size: int, scale_dtype: torch.dtype) -> dict[str, Tensor]:
    """In the gptq_v2 format, on the CPU. The weight has no halves."""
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
    if weight._scales is not None:
        tensors["g_idx"] = groups_of(weight._scales.cpu().squeeze(-2), group_size)
    elif columns % WORD_NUMBERS != 0:  # nothing else would give K
        tensors["g_idx"] = plain_groups(columns, group_size, "cpu").repeat(*stack, 1)
    return tensors


def words_of(numbers: Tensor) -> Tensor:
    """Packs the last dimension, a multiple of 8, with the first number lowest."""
    numbers = numbers.to(torch.uint8)
    pairs = numbers[..., 0::2] | numbers[..., 1::2] << 4
    words = pairs.flatten().view(torch.int32) if pairs.numel() else pairs.int()
    return words.reshape(*numbers.shape[:-1], numbers.shape[-1] // WORD_NUMBERS)


def numbers_of(words: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(-2)
