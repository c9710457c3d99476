"""int8's tensors: scales of any group size, and GPTQ's words of four numbers."""

import torch
from torch import Tensor

from anywarp._checks import FLOATS, check_kind, check_matrices, check_shape, check_tensor
from anywarp._packed.int4 import WHOLE_ROW, count_columns, is_reordered
from anywarp._parts import count_parts
from anywarp._tables import INT8, Format

GROUP_SIZES = sorted(size for size in INT8 if size)
# Writers store the symmetric zero point as 127 or as 128, whichever format they declare.
_SYMMETRIC_WORDS = (0x7F7F7F7F, 0x80808080 - 2**32)


def format_for(group_size: int) -> Format:
    """The one with the largest groups that these are made of."""
    check_kind("group_size", group_size, (int,))
    if group_size == WHOLE_ROW:
        return INT8[0]
    if group_size <= 0 or group_size % GROUP_SIZES[0] != 0:
        raise ValueError(
            f"group_size is {group_size}, but must be a multiple of {GROUP_SIZES[0]}, or "
            f"{WHOLE_ROW} for the whole row"
        )
    return INT8[max(size for size in GROUP_SIZES if group_size % size == 0)]


def held_scales(weight: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """As `format_for`'s format has them. Those that need no copy come back as a view."""
    size = format_for(group_size).block_columns
    check_matrices("weight", weight, (torch.int8,))
    check_tensor("weight_scale", scales, FLOATS, weight)
    *stack, rows, columns = weight.shape
    if group_size == WHOLE_ROW:
        if list(scales.shape) == [*stack, rows]:
            return scales[..., None]
        if list(scales.shape) in ([], [1], stack, [*stack, 1, 1]):
            return scales.reshape(-1, *[1] * (len(stack) + 1)).expand(*stack, rows, 1).contiguous()
        return scales
    check_shape("weight_scale", scales, [*stack, rows, count_parts(columns, group_size)])
    if size == group_size:
        return scales
    return scales[..., [first // group_size for first in range(0, columns, size)]]


def from_words(
    qweight: Tensor, scales: Tensor, g_idx: Tensor | None, group_size: int
) -> tuple[Tensor, Tensor]:
    """Copies of GPTQ's numbers and scales, as `from_int8` takes them, on qweight's device."""
    format_for(group_size)
    columns = count_columns(qweight, g_idx, 8)
    *stack, words, rows = qweight.shape
    if is_reordered(g_idx, group_size):
        raise ValueError("g_idx is out of order, but int8 in activation order is not supported")
    groups = 1 if group_size == WHOLE_ROW else count_parts(columns, group_size)
    check_tensor("scales", scales, FLOATS)
    check_shape("scales", scales, [*stack, groups, rows])
    turned = qweight.new_empty((*stack, rows, words)).copy_(qweight.mT)
    # Flipping the top bit takes away the zero point, 128.
    numbers = turned.bitwise_xor_(_SYMMETRIC_WORDS[1]).view(torch.int8)[..., :columns]
    held = torch.empty((*stack, rows, groups), dtype=scales.dtype, device=qweight.device)
    return numbers.contiguous(), held.copy_(scales.detach().mT)


def check_symmetric(qzeros: Tensor | None, symmetric: bool | None) -> None:
    if symmetric is False:
        raise ValueError("config is not sym, but int8 with zero points is not supported")
    if qzeros is not None:
        check_tensor("qzeros", qzeros, (torch.int32,))
        if not any((qzeros == word).all() for word in _SYMMETRIC_WORDS):
            raise ValueError("qzeros is not all 128, but int8 with zero points is not supported")
