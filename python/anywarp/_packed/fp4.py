"""MXFP4's and NVFP4's tensors. A state has `from_fp4`'s arguments, by their names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from anywarp import _native
from anywarp._checks import FLOATS, check_kind, check_matrices, check_shape, check_tensor
from anywarp._packed.matrices import ROW_TILE, check_packable, each_on_host, pack_each
from anywarp._parts import WeightParts, count_parts
from anywarp._tables import BY_NAME, Format, format_of

MXFP4, NVFP4 = BY_NAME["mxfp4"], BY_NAME["nvfp4"]
SCALE_DTYPES = {MXFP4: torch.uint8, NVFP4: torch.float8_e4m3fn}
KEYS = {MXFP4: ("numbers", "scales"), NVFP4: ("numbers", "scales", "global_scale")}

_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of E2M1, whose top bit is the sign
_E8M0_BIAS = 127


def is_fp4(weight: WeightParts) -> bool:
    return format_of(weight) in KEYS


def _and_if_known(dtype: torch.dtype, newer: str) -> list[torch.dtype]:
    return [dtype, getattr(torch, newer, dtype)]


def _for_each_row_tile(global_scale: Tensor, stack: list[int], rows: int) -> Tensor:
    check_tensor("global_scale", global_scale, FLOATS)
    tiles, shape = rows // ROW_TILE, list(global_scale.shape)
    if shape in ([], [1]):
        return global_scale.float().reshape(()).expand(*stack, tiles)
    runs = global_scale[..., None] if shape == stack else global_scale
    count = runs.shape[-1]
    if list(runs.shape[:-1]) != stack or tiles // max(count, 1) * count != tiles:
        raise ValueError(
            f"global_scale has shape {shape}, but must have one scale for each matrix, or for each "
            f"of its equal runs of rows, which are a multiple of {ROW_TILE} long"
        )
    return runs.float().repeat_interleave(tiles // max(count, 1), -1)


def pack(
    numbers: Tensor, scales: Tensor, global_scale: Tensor | None, interleaved: bool
) -> WeightParts:
    """The result is on the numbers' device."""
    check_kind("interleaved", interleaved, (bool,))
    check_tensor("numbers", numbers, _and_if_known(torch.uint8, "float4_e2m1fn_x2"))
    exponents = _and_if_known(SCALE_DTYPES[MXFP4], "float8_e8m0fnu")
    check_matrices("scales", scales, [*exponents, SCALE_DTYPES[NVFP4]])
    format = MXFP4 if scales.dtype in exponents else NVFP4
    if (global_scale is None) != (format is MXFP4):
        raise ValueError(
            f"global_scale is {'None' if global_scale is None else 'given'}, but scales is "
            f"{scales.dtype}, as in {format.name}"
        )
    numbers, scales = numbers.view(torch.uint8), scales.view(torch.uint8)
    if numbers.dim() == scales.dim() + 1:
        check_shape("numbers", numbers, [*scales.shape, format.block_columns // 2])
        numbers = numbers.flatten(-2)
    check_matrices("numbers", numbers, (torch.uint8,))
    *stack, rows, pairs = numbers.shape
    columns = 2 * pairs
    check_packable("numbers", rows, format.name)
    check_shape("scales", scales, [*stack, rows, count_parts(columns, format.block_columns)])
    tiles = None if global_scale is None else _for_each_row_tile(global_scale, stack, rows)
    if interleaved:
        check_packable("each half of numbers", rows // 2, format.name)
        numbers, scales = (
            t.unflatten(-2, (rows // 2, 2)).transpose(-3, -2) for t in (numbers, scales)
        )
        tiles = None if tiles is None else tiles.unflatten(-1, (2, rows // 2 // ROW_TILE))
    stored, shape = (numbers, scales, tiles), (*numbers.shape[:-1], columns)
    values = pack_each(_native.fp4_pack, stored, format, shape)
    return WeightParts(values.view(*stack, rows, values.shape[-1]), None, format.code, columns)


def unpack(weight: WeightParts) -> dict[str, Tensor]:
    """On the CPU."""
    format = format_of(weight)
    *stack, rows, columns = weight.shape
    numbers, scales = (
        torch.empty((*stack, rows, count_parts(columns, size)), dtype=torch.uint8, device="cpu")
        for size in (2, format.block_columns)
    )
    tiles = torch.ones((*stack, rows // ROW_TILE), dtype=torch.float32, device="cpu")
    for index, matrix in each_on_host(weight):
        own = tiles[index] if format is NVFP4 else None
        _native.fp4_unpack(numbers[index], scales[index], own, matrix, True)
    return dict(zip(KEYS[format], (numbers, scales.view(SCALE_DTYPES[format]), tiles)))


def dequantize(state: Mapping[str, Tensor], format: Format, dtype: torch.dtype) -> Tensor:
    """Of one matrix. Only the product with the global scale can round."""
    numbers, scales = state["numbers"], state["scales"]

    def looked_up(table: list[float], codes: Tensor) -> Tensor:
        return torch.tensor(table, dtype=dtype, device=codes.device)[codes.int()]

    codes = torch.stack([numbers & 15, numbers >> 4], -1).flatten(1)
    values = looked_up([*_SIZES, *(-size for size in _SIZES)], codes)
    if format is MXFP4:
        scales = looked_up([2.0 ** (code - _E8M0_BIAS) for code in range(255)], scales)
    values *= scales.to(dtype).repeat_interleave(format.block_columns, 1)[:, : values.shape[1]]
    if format is NVFP4:
        values *= state["global_scale"].to(dtype).repeat_interleave(ROW_TILE)[:, None]
    return values
