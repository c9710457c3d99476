"""`QuantizedWeight`: FP8, int8, int4 and FP4 matrices, from checkpoints and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anywarp._checks import FLOATS, check_kind, check_scale_value, check_scaled, checked_input_scale
from anywarp._packed import fp4, gptq, int4, int8
from anywarp._parts import Activations, WeightParts
from anywarp._tables import (
    BY_NAME,
    FP8,
    FP8_CHANNEL,
    INT4,
    Format,
    format_of,
    has_channel_scales,
    is_fp8,
    one_of,
    scales_shape,
    values_dtype,
)

_OMITTED: Any = ...
_DYNAMIC = ("per_128", "per_token")
_INT4_KEYS = ("qweight", "scales", "qzeros")


class QuantizedWeight(WeightParts):
    """A matrix [N, K], or a stack [E, N, K], that the functions take in place of a weight.

    Make one with `from_fp8`, `from_int8`, `from_gptq`, `from_awq`, `from_fp4` or
    `anywarp.quantize`. It multiplies bf16 or fp16 inputs, and the result is that of the exact
    dequantised weights, unless `with_fp8_activations` says otherwise.
    """

    def __init__(self, parts: WeightParts, scale_dtype: torch.dtype) -> None:
        if not isinstance(parts, WeightParts):
            raise TypeError(
                "make a QuantizedWeight with from_fp8, from_int8, from_gptq, from_awq, from_fp4 "
                "or quantize"
            )
        super().__init__(
            parts._values, parts._scales, parts._code, parts._columns, parts._activations
        )
        self._scale_dtype = scale_dtype

    @staticmethod
    def from_fp8(
        weight: Tensor, weight_scale_inv: Tensor, *, input_scale: Tensor | None = None
    ) -> QuantizedWeight:
        """Uses the tensors where they lie. A weight is the stored number times its scale.

        Args:
            weight: [N, K] or [E, N, K], in torch.float8_e4m3fn, with contiguous rows.
            weight_scale_inv: floating. For each matrix it is [ceil(N / 128), ceil(K / 128)], or
                [N, 1] with a scale for each output channel. One scale for each matrix, and
                torch.float8_e8m0fnu, are copied into the first form.
            input_scale: allows FP8 activations with this static scale, as `with_fp8_activations`.
        """
        weight_scale_inv = _usual_scales(weight, weight_scale_inv)
        # One short row's scale is also a block's.
        by_channel = has_channel_scales(weight, weight_scale_inv) and (
            weight.shape[-2] > 1 or weight.shape[-1] > FP8.block_columns
        )
        made = with_scales(weight, weight_scale_inv, FP8_CHANNEL if by_channel else FP8)
        if input_scale is not None:
            made._activations = checked_input_scale("input_scale", input_scale, weight)
            check_scale_value("input_scale", input_scale)
        return made

    @staticmethod
    def from_int8(weight: Tensor, weight_scale: Tensor, *, group_size: int = -1) -> QuantizedWeight:
        """As from_fp8, for symmetric int8.

        Args:
            weight: [N, K] or [E, N, K], in torch.int8, with contiguous rows.
            weight_scale: floating. For each matrix it is [N, ceil(K / group_size)], or for whole
                rows [N, 1] or [N]. One scale for each matrix is copied to each of its rows.
            group_size: -1 for the whole row, or a multiple of 32. The result has groups of 128 or
                else of 32, for which larger ones' scales are copied.
        """
        scales = int8.held_scales(weight, weight_scale, group_size)
        return with_scales(weight, scales, int8.format_for(group_size))

    @staticmethod
    def from_gptq(
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None,
        g_idx: Tensor | None = _OMITTED,
        *,
        config: Mapping[str, Any] | None = None,
        group_size: int | None = None,
        checkpoint_format: str | None = None,
        bits: int | None = None,
    ) -> QuantizedWeight:
        """Repacks a GPTQ matrix, onto qweight's device. A stack has a leading E throughout.

        GPTQ's writers mean different weights by the same tensors. Where the arguments leave more
        than one reading, the call is refused.

        Args:
            qweight: [K * bits / 32, N], int32.
            scales: [ceil(K / group_size), N], fp16 or bf16.
            qzeros: [ceil(K / group_size), N * bits / 32], int32. None if it is symmetric.
            g_idx: [K], or None if the checkpoint has none. Where it shows activation order, the
                result is "int4-ordered", which is slower.
            config: the quantization_config, as the checkpoint's JSON has it. It gives the rest.
            group_size: for tensors without a config: 32, 64, a multiple of 128, or -1 for the
                whole row. Above 128, the result has groups of 128 that repeat the scales.
            checkpoint_format: for the same: "gptq_v2" if they store each zero point as it is, as
                `state_dict` does. Under "gptq", only symmetric ones are read without a config.
            bits: for the same: 4, the default, or 8. An 8-bit matrix must be symmetric and not in
                activation order, and becomes what `from_int8` makes.
        """
        form = gptq.form_of(config, group_size, checkpoint_format, bits)
        order = None if g_idx is _OMITTED else g_idx
        if form.bits == 8:
            int8.check_symmetric(qzeros, form.symmetric)
            gptq.check_order(form, order, omitted=g_idx is _OMITTED)
            numbers = int8.from_words(qweight, scales, order, form.group_size)
            return QuantizedWeight.from_int8(*numbers, group_size=form.group_size)
        stored = int4.Stored("gptq", form.group_size, qweight, scales, qzeros, order)
        columns = int4.checked_columns(stored)
        layout, zeros = gptq.settle_zero_points(form, qzeros)
        gptq.check_order(form, order, omitted=g_idx is _OMITTED)
        parts = int4.pack(stored._replace(layout=layout, qzeros=zeros), columns)
        return QuantizedWeight(parts, scales.dtype)

    @staticmethod
    def from_awq(
        qweight: Tensor, scales: Tensor, qzeros: Tensor, *, group_size: int
    ) -> QuantizedWeight:
        """Repacks a 4-bit matrix of AWQ's "gemm" version, as from_gptq. qweight is [K, N / 8]."""
        stored = int4.Stored("awq", group_size, qweight, scales, qzeros)
        return QuantizedWeight(int4.pack(stored, int4.checked_columns(stored)), scales.dtype)

    @staticmethod
    def from_fp4(
        numbers: Tensor,
        scales: Tensor,
        global_scale: Tensor | None = None,
        *,
        interleaved: bool = False,
    ) -> QuantizedWeight:
        """Repacks an MXFP4 or NVFP4 matrix, onto the numbers' device. A stack has a leading E.

        A weight is its E2M1 number times its block's scale, and in NVFP4 times the global scale.

        Args:
            numbers: [N, K / 2], uint8, with the even column in the low four bits; or gpt-oss's
                blocks, [N, K / 32, 16]. N is a multiple of 8.
            scales: for MXFP4 [N, ceil(K / 32)], in uint8 or torch.float8_e8m0fnu. For NVFP4
                [N, ceil(K / 16)], in torch.float8_e4m3fn.
            global_scale: of NVFP4 alone: ModelOpt's weight_scale_2, or the reciprocal of
                compressed-tensors' weight_global_scale. One for all, or for each matrix, or [P] for
                P equal runs of the result's rows, such as gate and up.
            interleaved: gate and up rows alternate, as in gpt-oss. The result has the even rows
                first, and so must its bias.
        """
        parts = fp4.pack(numbers, scales, global_scale, interleaved)
        return QuantizedWeight(parts, fp4.SCALE_DTYPES[format_of(parts)])

    @staticmethod
    def cat(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
        """Copies their rows into one, as w1 wants gate's and then up's."""
        weights = _alike(weights, but_for_rows=True)
        format = format_of(weights[0])
        if any(weight._has_halves() for weight in weights):
            kind = "a" if format.ordered else "an FP8"
            raise ValueError(f"weights holds {kind} gate and up that are joined already")
        values = _join(torch.cat, [weight._values for weight in weights], -2)
        scales = [weight._scales for weight in weights if weight._scales is not None]
        rows = [weight.shape[-2] for weight in weights]
        if not scales:
            return weights[0]._with(values, None)
        if format.ordered:
            if all(torch.equal(order, scales[0]) for order in scales[1:]):
                return weights[0]._with(values, scales[0].clone())
            rule = "int4 ones join only in one activation order"
        elif all(count % format.block_rows == 0 for count in rows[:-1]):
            return weights[0]._with(values, torch.cat(scales, -2))
        else:
            rule = f"FP8 ones join only at multiples of {format.block_rows}"
        if rows != rows[:1] * 2:
            raise ValueError(
                f"weights have {rows} rows, but {rule}, or as a gate and an up of one size"
            )
        return weights[0]._with(values, torch.stack(scales, -3))

    @staticmethod
    def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
        """Copies matrices [N, K] into one [E, N, K]."""
        weights = _alike(weights, but_for_rows=False)
        if weights[0].dim() != 2:
            raise ValueError(f"weights[0] has shape {list(weights[0].shape)}, but must have [N, K]")
        scales = [weight._scales for weight in weights if weight._scales is not None]
        if len({weight._has_halves() for weight in weights}) > 1:
            if not format_of(weights[0]).ordered:
                raise ValueError(
                    "weights mixes FP8 matrices that were quantised whole and in halves"
                )
            scales = [order.expand(2, 1, -1) for order in scales]
        values = _join(torch.stack, [weight._values for weight in weights], 0)
        return weights[0]._with(values, torch.stack(scales) if scales else None)

    def with_fp8_activations(self, scaling: str | Tensor | None = "per_128") -> QuantizedWeight:
        """The same FP8 weight, whose inputs a kernel may round to FP8 where that is faster.

        Hopper's do for many tokens, which moves a product by about 3%. All others, and
        `grouped_linear`, compute as before. Experts round only if w1, w2 and each FP8 matrix of a
        shared expert allow it. Then w1 says how x is scaled, and w2's inputs are "per_128" unless
        both have static scales. With Mlp's weight_on_input, static ones count as "per_128".

        Args:
            scaling: "per_128", a dynamic scale for each 128 columns of a token; "per_token"; a
                static scale, which is one finite fp32 number above 0 on the weight's device, and is
                used where it lies; or None, for no rounding. A scale on a GPU is not read here.
        """
        if scaling is not None and not is_fp8(self):
            raise TypeError(f"this weight is {self.format}, but FP8 activations need an FP8 one")
        if isinstance(scaling, Tensor):
            scaling = checked_input_scale("scaling", scaling, self._values)
            if scaling.is_cpu:  # this view is cheap enough to be made in each call
                check_scale_value("scaling", scaling)
        elif scaling is not None and scaling not in _DYNAMIC:
            choices = one_of([*_DYNAMIC, None])
            raise ValueError(f"scaling is {scaling!r}, but must be a tensor, {choices}")
        return self._allowing(scaling)

    @property
    def fp8_activations(self) -> str | Tensor | None:
        """The scaling that it allows. A static scale is [1]."""
        return self._activations

    @property
    def format(self) -> str:
        """fp8, fp8-channel, int8, int8-channel, int4, int4-ordered, mxfp4 or nvfp4."""
        return format_of(self).name.replace(f"-g{self.group_size}", "")

    @property
    def group_size(self) -> int:
        """The columns that share a scale."""
        return format_of(self).block_columns or self._columns

    @property
    def nbytes(self) -> int:
        return self._values.nbytes + (0 if self._scales is None else self._scales.nbytes)

    def __getitem__(self, index: int | slice) -> QuantizedWeight:
        """A view of one matrix of a stack, or of a run of them."""
        if self.dim() != 3:
            raise IndexError("only a stack of quantised matrices can be indexed")
        check_kind("index", index, (int, slice))
        if isinstance(index, bool) or (isinstance(index, slice) and index.step not in (None, 1)):
            raise IndexError(f"index is {index}, but must be a number or a slice without a step")
        return self._with(
            self._values[index], None if self._scales is None else self._scales[index]
        )

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        """The same weight on that device."""
        check_kind("device", device, (torch.device, str, int))
        values = self._values.to(device)
        if values is self._values:
            return self
        scales, scale = self._scales, self._input_scale()
        moved = self._with(values, None if scales is None else scales.to(device))
        return moved if scale is None else moved._allowing(scale.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights as a tensor, for checking. They are exact in float64."""
        if dtype not in (*FLOATS, torch.float64):
            raise TypeError(f"dtype is {dtype}, but must be a floating type of 16 bits or more")
        if self.dim() == 2:
            return self._dequantize_matrix(torch.promote_types(dtype, torch.float32)).to(dtype)
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        for index in range(len(result)):
            result[index] = self[index].dequantize(dtype)
        return result

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors to store: from_fp8's or from_int8's, or on the CPU from_fp4's or "gptq_v2"
        from_gptq's."""
        if fp4.is_fp4(self):
            return fp4.unpack(self)
        if self._scales is not None and not format_of(self).packed:
            scales = self._scales.unbind(-3) if self._has_halves() else [self._scales]
            static = [] if (scale := self._input_scale()) is None else [scale]
            return dict(zip(state_keys(self), (self._values, *scales, *static)))
        if not self._has_halves():
            return int4.unpack(self, self.group_size, self._scale_dtype)
        gate, up = (half.state_dict() for half in self._halves())
        orders = {"gate_g_idx": gate.pop("g_idx"), "up_g_idx": up.pop("g_idx")}
        return {key: torch.cat([gate[key], up[key]], -1) for key in gate} | orders

    def __reduce__(self) -> tuple[Any, ...]:
        # The empty tensor lets torch.load map the device.
        state = self.state_dict()
        if key := _fp8_key(format_of(self)):
            state[key] = state[key].view(torch.uint8)
        dynamic = [self._activations] if isinstance(self._activations, str) else []
        return _restore, (state, format_of(self).name, torch.empty(0, device=self.device), *dynamic)

    def __copy__(self) -> QuantizedWeight:
        return self._with(self._values, self._scales)

    def __deepcopy__(self, memo: object) -> QuantizedWeight:
        scales = None if self._scales is None else self._scales.clone()
        return self._with(self._values.clone(), scales)._with_own_input_scale()

    def __repr__(self) -> str:
        return f"QuantizedWeight({_kind(self)}, shape={list(self.shape)}, device={self.device})"

    def _with(self, values: Tensor, scales: Tensor | None) -> QuantizedWeight:
        parts = WeightParts(values, scales, self._code, self._columns, self._activations)
        return QuantizedWeight(parts, self._scale_dtype)

    def _allowing(self, activations: Activations) -> QuantizedWeight:
        other = self._with(self._values, self._scales)
        other._activations = activations
        return other

    def _with_own_input_scale(self) -> QuantizedWeight:
        scale = self._input_scale()
        return self if scale is None else self._allowing(scale.clone())

    def _halves(self) -> list[QuantizedWeight]:
        """Views of the gate and the up of a weight that `_has_halves`."""
        assert self._scales is not None
        halves = zip(self._values.tensor_split(2, -2), self._scales.unbind(-3))
        return [self._with(*half) for half in halves]

    def _overwrite(self, other: QuantizedWeight) -> None:
        """With a weight of the same form, at the same addresses."""
        self._values.copy_(other._values)
        if self._scales is not None and other._scales is not None:
            self._scales.copy_(other._scales)
        if (own := self._input_scale()) is not None and (new := other._input_scale()) is not None:
            own.copy_(new)
        if format_of(self).packed:
            self._scale_dtype = other._scale_dtype

    def _dequantize_matrix(self, dtype: torch.dtype) -> Tensor:
        (rows, columns), format = self.shape, format_of(self)
        if self._has_halves():
            return torch.cat([half._dequantize_matrix(dtype) for half in self._halves()])
        if self._scales is not None and not format.packed:
            by_row = self._scales.to(dtype).repeat_interleave(format.block_rows, 0)[:rows]
            return (
                self._values.to(dtype) * by_row.repeat_interleave(self.group_size, 1)[:, :columns]
            )
        stored = {key: tensor.to(self.device) for key, tensor in self.state_dict().items()}
        if fp4.is_fp4(self):
            return fp4.dequantize(stored, format, dtype)
        groups = stored.get("g_idx", int4.plain_groups(columns, self.group_size, self.device))
        zeros, scales = (
            tensor.T[:, groups.long()]
            for tensor in (int4.numbers_of(stored["qzeros"]), stored["scales"].to(dtype))
        )
        return (int4.numbers_of(stored["qweight"].T)[:, :columns] - zeros) * scales


def _kind(weight: QuantizedWeight) -> str:
    if fp4.is_fp4(weight):
        return weight.format
    groups = f" in groups of {weight.group_size}" if "-g" in format_of(weight).name else ""
    scaling = weight._activations if weight._input_scale() is None else "static"
    inputs = f" and {scaling} FP8 activations" if scaling else ""
    return f"{weight.format}{groups} with {weight._scale_dtype} scales{inputs}"


def _with_order(weight: QuantizedWeight) -> QuantizedWeight:
    return QuantizedWeight(int4.with_order(weight), weight._scale_dtype)


def _alike(weights: Sequence[QuantizedWeight], but_for_rows: bool) -> Sequence[QuantizedWeight]:
    """Checks that they are. If one has an activation order, all int4 ones get an order. Static
    scales of inputs become the largest."""
    check_kind("weights", weights, (list, tuple))
    if not weights:
        raise ValueError("weights is empty")
    for index, weight in enumerate(weights):
        check_kind(f"weights[{index}]", weight, (QuantizedWeight,))
    if any(format_of(weight).ordered for weight in weights):
        weights = [_with_order(w) if w.format == "int4" else w for w in weights]
    forms = []
    for index, weight in enumerate(weights):
        shape = [*weight.shape[:-2], "N" if but_for_rows else weight.shape[-2], weight.shape[-1]]
        forms.append(f"[{', '.join(map(str, shape))}] {_kind(weight)} on {weight.device}")
        if forms[-1] != forms[0]:
            raise ValueError(f"weights[{index}] is {forms[-1]}, but weights[0] is {forms[0]}")
    static = [scale for weight in weights if (scale := weight._input_scale()) is not None]
    return (
        [weights[0]._allowing(torch.cat(static).amax(0, True)), *weights[1:]] if static else weights
    )


def _join(join: Any, values: list[Tensor], dim: int) -> Tensor:
    """As bytes, since older versions of PyTorch do little with FP8."""
    joined: Tensor = join([tensor.view(torch.uint8) for tensor in values], dim)
    return joined.contiguous().view(values[0].dtype)


def _usual_scales(weight: Tensor, scales: Tensor) -> Tensor:
    """Any that need no copy, or are wrong, come back as they are."""
    if not (isinstance(weight, Tensor) and isinstance(scales, Tensor)) or weight.dim() < 2:
        return scales
    if scales.dtype == getattr(torch, "float8_e8m0fnu", None):
        scales = scales.float()
    stack, blocks = list(weight.shape[:-2]), scales_shape(FP8, weight)
    if list(scales.shape) in ([], [1], stack, [*stack, 1, 1]) and list(scales.shape) != blocks:
        return scales.reshape(-1, 1, 1)[slice(None) if stack else 0].expand(blocks).contiguous()
    return scales


def _scales_key(format: Format) -> str:
    return "weight_scale" if values_dtype(format) == torch.int8 else "weight_scale_inv"


def _int4_from_state(state: Mapping[str, Tensor], format: Format) -> QuantizedWeight:
    """It has the form of the weight that gave the state, even where a simpler one would do."""
    if "gate_g_idx" in state:
        halves = [
            {key: state[key].tensor_split(2, -1)[index] for key in _INT4_KEYS}
            | {"g_idx": state[own]}
            for index, own in enumerate(("gate_g_idx", "up_g_idx"))
        ]
        joined = QuantizedWeight.cat([_int4_from_state(half, format) for half in halves])
        if joined._scales is None or joined._has_halves():
            return joined
        return joined._with(joined._values, torch.stack([joined._scales] * 2, -3))
    weight = QuantizedWeight.from_gptq(
        **state, config=None, group_size=format.block_columns, checkpoint_format="gptq_v2", bits=4
    )
    if format_of(weight).ordered and not format.ordered:
        raise ValueError(f"g_idx is in activation order, but the format is {format.name}")
    return _with_order(weight) if format.ordered else weight


def with_scales(values: Tensor, scales: Tensor, format: Format) -> QuantizedWeight:
    check_scaled(("weight", _scales_key(format)), values, scales, format)
    parts = WeightParts(values.detach(), scales.detach(), format.code, values.shape[-1])
    return QuantizedWeight(parts, scales.dtype)


def from_state(state: Mapping[str, Tensor], format: Format) -> QuantizedWeight:
    """Undoes `state_dict`."""
    if format in fp4.KEYS:
        return QuantizedWeight.from_fp4(**state, interleaved=False)
    if format.packed:
        return _int4_from_state(state, format)
    if "input_scale" in state:
        rest = dict(state)
        scale = checked_input_scale("input_scale", rest.pop("input_scale"), state["weight"])
        check_scale_value("input_scale", scale)
        return from_state(rest, format).with_fp8_activations(scale)
    if (key := _scales_key(format)) in state:
        return with_scales(state["weight"], state[key], format)
    halves = zip(state["weight"].chunk(2, -2), (state["gate_scale_inv"], state["up_scale_inv"]))
    return QuantizedWeight.cat([with_scales(*half, format) for half in halves])


def state_keys(weight: QuantizedWeight) -> tuple[str, ...]:
    """Those of `state_dict`, without the work."""
    if fp4.is_fp4(weight):
        return fp4.KEYS[format_of(weight)]
    format = format_of(weight)
    if weight._has_halves() and format.packed:
        return (*_INT4_KEYS, "gate_g_idx", "up_g_idx")
    static = () if weight._input_scale() is None else ("input_scale",)
    if weight._has_halves():
        return ("weight", "gate_scale_inv", "up_scale_inv", *static)
    if format.packed:
        has_groups = format.ordered or weight.shape[-1] % int4.WORD_NUMBERS != 0
        return (*_INT4_KEYS, *["g_idx"] * has_groups)
    return ("weight", _scales_key(format), *static)


def _fp8_key(format: Format) -> str | None:
    """PyTorch pickles an FP8 tensor, but cannot unpickle it, so this one goes as bytes."""
    if format is fp4.NVFP4:
        return "scales"
    return "weight" if values_dtype(format) == torch.float8_e4m3fn else None


def _restore(
    state: Mapping[str, Tensor], name: str | int, place: Tensor, dynamic: str | None = None
) -> QuantizedWeight:
    """Older pickles have the group size in place of the format's name."""
    format = BY_NAME[name] if isinstance(name, str) else INT4[name] if "qweight" in state else FP8
    if key := _fp8_key(format):
        state = {**state, key: state[key].view(torch.float8_e4m3fn)}
    weight = from_state(state, format).to(place.device)
    return weight if dynamic is None else weight.with_fp8_activations(dynamic)
