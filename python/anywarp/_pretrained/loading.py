"""Has the reader fill tensors, and makes a block of them."""

import importlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anywarp._block_checks import WEIGHTS
from anywarp._checks import check_kind
from anywarp._moe import MoE
from anywarp._options import MLP, ROUTING, Form
from anywarp._packed import fp4
from anywarp._parts import Weight, WeightParts
from anywarp._pretrained.hub import open_repository
from anywarp._pretrained.mixed import OF_A_SET, MixedMoE
from anywarp._pretrained.normed import NormedMixedMoE, NormedMoE
from anywarp._quantized import QuantizedWeight
from anywarp._tables import (
    BY_NAME,
    FLOAT_CODES,
    FORMATS,
    FP8_SCALINGS,
    is_fp8,
    one_of,
    values_dtype,
)

_FLOATS = {code: dtype for dtype, code in FLOAT_CODES.items()}
_PLAIN = {**_FLOATS, BY_NAME["int32"].code: torch.int32}
_SCALINGS = {code: name for name, code in FP8_SCALINGS.items()}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class _Parts:
    """The tensors of a set of experts, on the CPU. The first has the rest of the block too."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._quantized: dict[str, tuple[int, int, int]] = {}

    def allocate(self, name: str, code: int, shape: tuple[int, ...], size: int, scales: int) -> int:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        if code not in _PLAIN:
            self._quantized[name] = code, shape[-1], scales
        data = data.view(_PLAIN.get(code) or values_dtype(FORMATS[code]))
        self.tensors[name] = data.view(*shape[:-1], -1)
        return data.data_ptr()

    def take_weight(self, name: str) -> Weight | None:
        values = self.tensors.pop(name, None)
        if values is None or name not in self._quantized:
            return values
        code, columns, scale_code = self._quantized[name]
        format = FORMATS[code]
        scales = self.tensors.pop(f"{name}.scales", None)
        if scales is not None and (up := self.tensors.pop(f"{name}.up_scales", None)) is not None:
            # As QuantizedWeight.cat would join them, without its copy of the values.
            whole = not format.ordered and values.shape[-2] // 2 % format.block_rows == 0
            scales = torch.cat([scales, up], -2) if whole else torch.stack([scales, up], -3)
        scale_dtype = torch.float32
        if format.packed:
            scale_dtype = fp4.SCALE_DTYPES.get(format) or _FLOATS[scale_code]
        return QuantizedWeight(WeightParts(values, scales, code, columns), scale_dtype)

    def take_options(self, form: Form, settings: dict[str, float]) -> Any:
        """None for the defaults."""
        fields = [field for field in form.type._fields if field not in form.tensors]
        defaults = form.spread(form.type())[0]
        numbers = [settings.get(field, default) for field, default in zip(fields, defaults)]
        tensors = [self.tensors.pop(field, None) for field in form.tensors]
        return form.gather([None if numbers == defaults else numbers, *tensors])


def _as_asked(weight: Any, request: tuple[int, float, float] | None, name: str) -> Any:
    """With the FP8 activations that the checkpoint asks for, as the block's weight of this name."""
    if request is None or not is_fp8(weight):
        return weight
    code, x_scale, down_scale = request
    if _SCALINGS[code] != "static":
        return weight.with_fp8_activations(_SCALINGS[code])
    if name == "shared_down_proj":
        return weight.with_fp8_activations("per_128")
    scale = down_scale if name == "w2" else x_scale
    return weight.with_fp8_activations(torch.tensor([scale], dtype=torch.float32, device="cpu"))


def _locate(model: Any, revision: str | None) -> tuple[Any, Callable[[str], None] | None]:
    """As in transformers, a folder has no use for a revision."""
    if os.path.isdir(model):
        return model, None
    if os.path.lexists(model):
        raise NotADirectoryError(f"{model} is not a folder: give the one that holds config.json")
    if not (isinstance(model, str) and _HUB_ID.fullmatch(model)):
        raise FileNotFoundError(f"{model} is neither a folder nor a hub id")
    return open_repository(model, revision)


def _reader() -> Any:
    try:
        return importlib.import_module("anywarp._checkpoint")
    except ModuleNotFoundError as error:
        raise ImportError(
            "this anywarp was built without its reader of checkpoints, which needs Jansson. "
            "Install libjansson-dev (or jansson-devel), then install anywarp again with pip's "
            "--force-reinstall --no-deps --no-cache-dir"
        ) from error


def warn_of_zeros(model: object, name: str | None) -> None:
    if name:
        warning = f"{model}: {name!r} has a matrix that is all zero, as after a stopped download"
        warnings.warn(warning, stacklevel=4)


def load_linears(folder: str, layers: dict[str, Any], dtype: torch.dtype) -> list[Any]:
    """The weights for `nn.Linear`s, which go by their names in the files. They are on the CPU."""

    def allocator(own: _Parts) -> Callable[..., int]:
        return lambda _, *part: own.allocate(*part)

    parts = [_Parts() for _ in layers]
    requests = tuple(
        (name, layer.out_features, layer.in_features, layer.bias is not None, allocator(own))
        for (name, layer), own in zip(layers.items(), parts)
    )
    found = _reader().read_linears(os.fsencode(folder), FLOAT_CODES[dtype], requests)
    for name, _ in found:
        warn_of_zeros(folder, name)
    weights = [own.take_weight("shared_down_proj") for own in parts]
    return [_as_asked(weight, request, "w1") for weight, (_, request) in zip(weights, found)]


def load_block(
    kind: type[MoE],
    model: str | os.PathLike[str],
    layer: int | None,
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    revision: str | None,
    fp8_activations: bool,
) -> MoE:
    check_kind("model", model, (str, os.PathLike))
    check_kind("fp8_activations", fp8_activations, (bool,))
    if layer is not None:
        check_kind("layer", layer, (int,))
        if isinstance(layer, bool) or not 0 <= layer < 2**63:
            raise ValueError(f"layer is {layer}, but must be a layer's number, from 0")
    if dtype is not None and dtype not in FLOAT_CODES:
        raise TypeError(f"dtype is {dtype!r}, but must be {one_of([*FLOAT_CODES, None])}")
    place = torch.empty(0, device=device).device  # a wrong one fails before any download
    read_block = _reader().read_block
    folder, fetch = _locate(model, revision)
    sets: dict[int, _Parts] = defaultdict(_Parts)
    code = 0 if dtype is None else FLOAT_CODES[dtype]
    try:
        found = read_block(
            os.fsencode(folder),
            -1 if layer is None else layer,
            code,
            fetch,
            lambda index, *part: sets[index].allocate(*part),
        )
    except ValueError as error:
        if "--dtype" in str(error):  # the command's word
            raise ValueError(str(error).replace("--dtype", "dtype")) from None
        raise
    warn_of_zeros(model, found["all_zero"])

    parts, mixed = sets[0], len(sets) > 1
    request = found["fp8"] if fp8_activations else None

    def take(own: _Parts, name: str) -> Any:
        return _as_asked(own.take_weight(name), request, name)

    experts = [{name: take(own, name) for name in OF_A_SET} for own in sets.values()]
    arguments: dict[str, Any] = {n: take(parts, n) for n in WEIGHTS if n not in OF_A_SET}
    arguments |= {"expert_sets": experts} if mixed else experts[0]
    arguments |= {
        "top_k": found["top_k"],
        "renormalize": found["renormalize"],
        "routing": parts.take_options(ROUTING, found["settings"]),
        "mlp": parts.take_options(MLP, found["settings"]),
    }
    if parts.tensors:
        normed = NormedMixedMoE if mixed else NormedMoE
        return normed(**parts.tensors, epsilon=found["norm_epsilon"], **arguments).to(place)
    return (MixedMoE if mixed else kind)(**arguments).to(place)
