"""Checks that name a wrong argument as the caller knows it. torch.compile traces them too."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from anywarp._parts import Weight, WeightParts
from anywarp._tables import Format, format_of, scales_shape, values_dtype
from anywarp._torch import count_dispatch_modes, is_compiling, is_tracing

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INTEGERS = (torch.int32, torch.int64)


def _check_memory(name: str, tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} is a {kind} tensor, but must be a dense one")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA device")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        if is_fake(tensor):
            return
        raise TypeError(f"{name} is a {type(tensor).__name__}, which has no memory of its own")
    if tensor.numel() > 0 and not is_tracing():
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
        if (held := tensor.untyped_storage().nbytes()) < needed:
            raise ValueError(f"{name} needs {needed} bytes, but its storage holds {held}")


def check_tensor(
    name: str, tensor: object, dtypes: Sequence[torch.dtype], beside: Tensor | None = None
) -> None:
    """`beside` is a tensor whose device it must share."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not is_compiling():
        _check_memory(name, tensor)
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise TypeError(f"{name} is {tensor.dtype}, but must be {allowed}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, but the others are on {beside.device}")


def check_weight(name: str, weight: Weight, x: Tensor, may_have_halves: bool = False) -> None:
    """Every weight matrix that may be quantised passes through here. x is what it multiplies."""
    if not isinstance(weight, WeightParts):
        if isinstance(weight, Tensor) and weight.dtype == torch.float8_e4m3fn:
            raise TypeError(f"{name} is FP8 without its scales: see QuantizedWeight.from_fp8")
        check_tensor(name, weight, (x.dtype,), x)
        return
    format = format_of(weight)
    check_tensor(name, weight._values, (values_dtype(format),), x)
    if weight._scales is not None:
        check_tensor(name, weight._scales, (torch.int32,) if format.ordered else FLOATS, x)
    if (scale := weight._input_scale()) is not None:
        check_tensor(f"{name}'s input scale", scale, (torch.float32,), x)
    if x.dtype not in HALVES:
        raise TypeError(f"{name} is quantised, so the others must be bf16 or fp16, not {x.dtype}")
    if weight._has_halves() and not may_have_halves:
        what = "activation orders" if format.ordered else "FP8 matrices inside a block"
        raise ValueError(f"{name} joins two {what}, as only w1 may")


def check_matrices(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    check_tensor(name, tensor, dtypes)
    if tensor.dim() not in (2, 3):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must be a matrix or a stack of them"
        )


def check_scaled(names: tuple[str, str], values: Tensor, scales: Tensor, format: Format) -> None:
    """Of FP8 or int8, which are used where they lie."""
    check_matrices(names[0], values, (values_dtype(format),))
    if values.shape[-1] > 1 and values.stride(-1) != 1:
        raise ValueError(
            f"{names[0]} has strides {values.stride()}, but its rows must be contiguous"
        )
    check_tensor(names[1], scales, FLOATS, values)
    check_shape(names[1], scales, scales_shape(format, values))


def checked_input_scale(name: str, scale: Tensor, beside: Tensor) -> Tensor:
    """As [1], in the same memory. Its value is not read."""
    check_tensor(name, scale, (torch.float32,), beside)
    if scale.numel() != 1:
        raise ValueError(f"{name} has shape {list(scale.shape)}, but must be one scale for all")
    return scale.detach().view(1)


def scale_value(scale: object) -> float | None:
    """It waits for a GPU. None for no single number, or one that cannot be read now."""
    if is_compiling() or is_tracing() or count_dispatch_modes():
        return None
    if not isinstance(scale, Tensor) or scale.numel() != 1 or scale.is_meta or is_fake(scale):
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(scale):
        return None
    return None if scale.is_cuda and torch.cuda.is_current_stream_capturing() else scale.item()


def is_usable_scale(value: float) -> bool:
    return 0 < value < math.inf


def check_scale_value(name: str, scale: Tensor | None) -> None:
    """Not for each call, as it waits for a GPU."""
    if (value := scale_value(scale)) is not None and not is_usable_scale(value):
        raise ValueError(f"{name} is {value}, but a static scale must be finite and above 0")


def check_shape(name: str, tensor: Weight, shape: Sequence[int | str]) -> None:
    """A letter stands for any size."""
    fits = tensor.dim() == len(shape)
    for size, wanted in zip(tensor.shape, shape):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have [{wanted}]")


def check_rows(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor, FLOATS)
    if tensor.dim() == 0:
        raise ValueError(f"{name} has no dimensions, but needs at least one")


def check_kind(name: str, value: object, kinds: tuple[type, ...]) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {kinds[0].__name__}, not {type(value).__name__}")


def check_output(name: str, out: Tensor, shape: Sequence[int]) -> None:
    """Resizes one without elements, as PyTorch does."""
    if out.numel() == 0 and list(out.shape) != list(shape):
        out.resize_(shape)
    check_shape(name, out, shape)
    if is_compiling() or out.numel() == 0:
        return
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} is an inference tensor, and inference mode is off")
    reach = 0
    for step, size in sorted(zip(out.stride(), out.shape)):
        if size > 1 and step <= reach:
            raise ValueError(f"{name} has strides {out.stride()}, so its elements may overlap")
        reach += (size - 1) * step
