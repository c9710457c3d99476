"""`anywarp.quantize`: rounding to nearest, a matrix at a time, on the weight's device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from anywarp._checks import FLOATS, check_kind, check_matrices
from anywarp._packed import int4, int8
from anywarp._packed.matrices import check_packable
from anywarp._parts import count_parts
from anywarp._quantized import QuantizedWeight, with_scales
from anywarp._tables import BY_NAME, FP8, INT4, INT8, Format, one_of, values_dtype

_OFFERED = ("fp8", "fp8-channel", "int8", "int8-channel", "int4")
_LARGEST = {torch.float8_e4m3fn: 448, torch.int8: 127}
_LARGEST_INT4 = 15
# No scale is 0 or subnormal, so dividing by one is safe.
_LEAST_SCALE = torch.finfo(torch.float32).tiny


def checked_format(name: str, format: str, group_size: int, known: Sequence[str]) -> Format:
    if format not in known:
        raise ValueError(f"{name} is {format!r}, but must be {one_of(known)}")
    if format == "int4":
        int4.check_group_size(group_size)
        return INT4[group_size]
    if format == "int8":
        check_kind("group_size", group_size, (int,))
        if group_size not in int8.GROUP_SIZES:
            raise ValueError(f"group_size is {group_size}, but must be {one_of(int8.GROUP_SIZES)}")
        return INT8[group_size]
    if group_size != FP8.block_columns:
        rule = f"FP8 has blocks of {FP8.block_rows} x {FP8.block_columns}, or a scale for each row"
        rule = rule if format.startswith("fp8") else f"{format} has a scale for each row"
        raise ValueError(f"group_size is {group_size}, but {rule}")
    return BY_NAME[format]


def _check_finite(scales: Tensor) -> None:
    if not scales.isfinite().all():
        raise ValueError("weight holds a NaN or an infinity, which would spoil its whole group")


def _to_bytes(matrix: Tensor, format: Format) -> QuantizedWeight:
    dtype = values_dtype(format)
    largest = _LARGEST[dtype]
    rows, columns = matrix.shape
    height, width = format.block_rows, format.block_columns or columns
    padded = pad(matrix.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = (blocks.abs().amax((1, 3)) / largest).clamp(min=_LEAST_SCALE)
    _check_finite(scales)
    # PyTorch's conversion gives NaN for what is too large.
    numbers = (blocks / scales[:, None, :, None]).clamp_(-largest, largest)
    numbers = numbers if dtype.is_floating_point else numbers.round_()
    values = numbers.reshape(padded.shape)[:rows, :columns].contiguous().to(dtype)
    return with_scales(values, scales, format)


def _to_int4(matrix: Tensor, group_size: int) -> QuantizedWeight:
    columns = matrix.shape[1]
    groups = pad(matrix.float(), (0, -columns % group_size)).unflatten(1, (-1, group_size))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    # bf16 has the range of every type. A scale is rounded up, so that 15 steps span its group.
    step = high / _LARGEST_INT4 - low / _LARGEST_INT4
    scales = (step * (1 + 2**-8)).clamp(min=_LEAST_SCALE).bfloat16()
    _check_finite(scales)
    zeros = (-low / scales).round()
    numbers = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, _LARGEST_INT4)
    words = int4.words_of(numbers.flatten(1))[:, : count_parts(columns, int4.WORD_NUMBERS)]
    qweight, qzeros = words.T.contiguous(), int4.words_of(zeros.T)
    stored = int4.Stored("gptq_v2", group_size, qweight, scales.T, qzeros)
    return QuantizedWeight(int4.pack(stored, columns), scales.dtype)


def _round(matrix: Tensor, format: Format) -> QuantizedWeight:
    return _to_int4(matrix, format.block_columns) if format.packed else _to_bytes(matrix, format)


def _room_for(count: int, matrix: QuantizedWeight) -> QuantizedWeight:
    values, scales = matrix._values, matrix._scales
    scales = None if scales is None else scales.new_empty((count, *scales.shape))
    return matrix._with(values.new_empty((count, *values.shape)), scales)


def quantize(weight: Tensor, format: str, *, group_size: int = 128) -> QuantizedWeight:
    """Rounds to nearest, without calibration. It is for trying a format: GPTQ and AWQ lose less.

    Args:
        weight: [N, K] or [E, N, K], in bf16, fp16 or fp32. It is left as it is.
        format: "fp8", with a scale for each 128 x 128 block; "fp8-channel", with one for each row;
            "int8", with one for each group, or "int8-channel"; or "int4", with a scale and a zero
            point for each group, which needs N to be a multiple of 8.
        group_size: for int4, 32, 64 or 128. For int8, 32 or 128.
    """
    check_matrices("weight", weight, FLOATS)
    if weight.numel() == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}, but must not be empty")
    chosen = checked_format("format", format, group_size, _OFFERED)
    if chosen.packed:
        check_packable("weight", weight.shape[-2])
    weight = weight.detach()
    if weight.dim() == 2:
        return _round(weight, chosen)
    first = _round(weight[0], chosen)
    stack = _room_for(len(weight), first)
    for index in range(len(weight)):
        stack[index]._overwrite(_round(weight[index], chosen) if index else first)
    return stack
