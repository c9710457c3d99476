"""Parts of a weight, quantised or not, for its shards. Only `copied` promises a copy."""

import torch
from torch import Tensor

from anywarp._packed import fp4, int4
from anywarp._parts import WeightParts, count_parts
from anywarp._quantized import QuantizedWeight, from_state
from anywarp._tables import format_of

Matrices = Tensor | QuantizedWeight


def row_step(weight: Matrices) -> int:
    """Its rows can be cut at the multiples of this."""
    return max(format_of(weight).block_rows, format_of(weight).row_multiple, 1)


def column_step(weight: Matrices) -> int:
    return max(format_of(weight).block_columns, 1)


def _covering(part: slice, step: int) -> slice:
    """The blocks of a part that begins at one, or is empty."""
    return slice(count_parts(part.start, step), count_parts(part.stop, step))


def copied(weight: Matrices) -> Matrices:
    """A view would keep the whole weight in memory."""
    if isinstance(weight, Tensor):
        return weight.detach().clone(memory_format=torch.contiguous_format)
    values, scales = weight._values, weight._scales
    return weight._with(
        values.clone(memory_format=torch.contiguous_format),
        None if scales is None else scales.clone(memory_format=torch.contiguous_format),
    )


def rows_of(weight: Matrices, part: slice) -> Matrices:
    if isinstance(weight, Tensor):
        return weight[..., part, :]
    scales = weight._scales
    if scales is not None:
        scales = scales[..., _covering(part, row_step(weight)), :]
    return weight._with(weight._values[..., part, :], scales)


def columns_of(weight: Matrices, part: slice) -> Matrices:
    if isinstance(weight, Tensor):
        return weight[..., part]
    format, scales, count = format_of(weight), weight._scales, part.stop - part.start
    blocks = _covering(part, format.block_columns) if format.block_columns else slice(None)
    if scales is None and count > 0:
        state = weight.state_dict()  # a packed row holds its columns in no simple order
        if fp4.is_fp4(weight):
            cuts = {"numbers": _covering(part, 2), "scales": blocks}
            stored = state | {name: state[name][..., cut] for name, cut in cuts.items()}
        else:
            words = _covering(part, int4.WORD_NUMBERS)
            cuts = {"qweight": words, "scales": blocks, "qzeros": blocks}
            stored = {name: state[name][..., cut, :] for name, cut in cuts.items()}
            order = torch.arange(count, dtype=torch.int32, device="cpu") // format.block_columns
            stored["g_idx"] = order.expand(*weight.shape[:-2], count)
        return from_state(stored, format).to(weight.device)
    own = None if scales is None else scales[..., blocks]
    values = weight._values[..., part]
    return QuantizedWeight(WeightParts(values, own, weight._code, count), weight._scale_dtype)


def halves_of(w1: Matrices) -> list[Matrices]:
    """Its gate and its up."""
    width = w1.shape[-2] // 2
    parts = [slice(0, width), slice(width, 2 * width)]
    if isinstance(w1, QuantizedWeight) and w1._scales is not None and w1._has_halves():
        halves = zip(parts, w1._scales.unbind(-3))
        return [w1._with(w1._values[..., part, :], scales) for part, scales in halves]
    if width % row_step(w1) != 0:
        raise ValueError(
            f"w1 has {width} gate rows, so one of its FP8 blocks holds both gate and up rows, and "
            "it cannot be split by width. Quantise the two apart, or split by experts"
        )
    return [rows_of(w1, part) for part in parts]


def joined(gate: Matrices, up: Matrices) -> Matrices:
    if isinstance(gate, Tensor) and isinstance(up, Tensor):
        return torch.cat([gate.detach(), up.detach()], dim=-2).contiguous()
    return QuantizedWeight.cat([gate, up])  # type: ignore[list-item]
