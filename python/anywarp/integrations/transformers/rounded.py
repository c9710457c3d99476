"""The parameters of modules whose quantised weights anywarp holds.

Trainers find weights by name and write to them. So a quantised weight stays a parameter of its old
name, shape and type, on which an operation takes effect or raises.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from anywarp._quantized import QuantizedWeight
from anywarp._rounding import quantize
from anywarp._tables import format_of
from anywarp.integrations.transformers import mapped
from anywarp.integrations.transformers.mixed import MixedStack

_aten = torch.ops.aten


def _refuse(operation: object) -> NoReturn:
    raise RuntimeError(
        f"anywarp quantised this weight, so {operation} cannot be applied to it: call "
        "anywarp.unpatch first"
    )


class Arrangement(NamedTuple):
    """How a parameter differs from its rounded matrices, which are [N, K] with gate before up."""

    gated: bool = False
    transposed: bool = False
    interleaved: bool = False
    read_only: bool = False  # a publisher's format, to which we cannot round

    def round(self, weight: Tensor, format: str, group_size: int) -> QuantizedWeight:
        """Gate and up are rounded apart, as checkpoints store them."""
        rows = weight.detach().mT if self.transposed else weight.detach()
        if not self.gated:
            return quantize(rows, format, group_size=group_size)
        halves = (rows[:, 0::2], rows[:, 1::2]) if self.interleaved else rows.chunk(2, 1)
        return QuantizedWeight.cat([quantize(h, format, group_size=group_size) for h in halves])

    def restore(self, rows: Tensor) -> Tensor:
        if self.interleaved:
            rows = torch.stack(rows.chunk(2, 1), 2).flatten(1, 2)
        return rows.mT.contiguous() if self.transposed else rows


_AS_IT_IS = Arrangement()


class RoundedParameter(Tensor):
    """It has no memory but that of `rounded`."""

    rounded: Any  # a QuantizedWeight, or if it is read-only perhaps a MixedStack
    arrangement: Arrangement
    aliases: weakref.WeakValueDictionary[int, RoundedParameter]  # by id, and itself among them
    _is_param = True  # nn.Parameter's test for a subclass of Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        rounded: QuantizedWeight | MixedStack,
        dtype: torch.dtype,
        requires_grad: bool = False,
        arrangement: Arrangement = _AS_IT_IS,
    ) -> RoundedParameter:
        *stack, rows, columns = rounded.shape
        shape = (*stack, columns, rows) if arrangement.transposed else rounded.shape
        self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=rounded.device, requires_grad=requires_grad
        )
        self.rounded, self.arrangement = rounded, arrangement
        self.aliases = weakref.WeakValueDictionary({id(self): self})
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Few are let through: a write to a view of a dequantised copy would be lost, and so would
        # that of a collective, whose schema declares none.
        if func in (_aten.detach.default, _aten.alias.default):
            return args[0].data
        if func in (_aten.clone.default, _aten._to_copy.default):
            return func(args[0].dequantize(), **kwargs or {})
        if func is not _aten.copy_.default:
            _refuse(func)
        target, source = args[:2]
        if isinstance(target, cls):
            target._write(source)
            return target
        return target.copy_(source.dequantize())

    def _write(self, source: Tensor) -> None:
        """In place, so that graphs stay valid."""
        if self.arrangement.read_only:
            raise RuntimeError(
                "anywarp loaded this weight quantised, so it is read-only until anywarp.unpatch"
            )
        held = self.rounded
        if isinstance(source, RoundedParameter):
            if source._form() == self._form():
                held._overwrite(source.rounded)  # rounding twice would lose more
                return
            source = source.dequantize()
        values = source.to(self.device, self.dtype).expand(self.shape)
        held._overwrite(self.arrangement.round(values, held.format, held.group_size))

    def _form(self) -> object:
        return format_of(self.rounded), self.shape, self.arrangement

    def holding(self, rounded: Any, dtype: torch.dtype) -> RoundedParameter:
        rounded = rounded.cast(dtype) if isinstance(rounded, MixedStack) else rounded
        return RoundedParameter(rounded, dtype, self.requires_grad, self.arrangement)

    @property
    def data(self) -> Tensor:
        with torch.inference_mode(self.is_inference()):  # an alias shares the count of writes
            alias = RoundedParameter(self.rounded, self.dtype, False, self.arrangement)
        alias.aliases = self.aliases
        self.aliases[id(alias)] = alias
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse("an assignment to .data")

    def dequantize(self) -> Tensor:
        return self.arrangement.restore(self.rounded.dequantize(self.dtype))

    def storage(self) -> NoReturn:
        """safetensors asks for it. Only our quantizer can save the weight."""
        _refuse("a save of its memory")

    def element_size(self) -> Any:
        """A fraction for int4. transformers' `get_memory_footprint` multiplies by it."""
        return self.rounded.nbytes / max(1, self.numel())

    def __deepcopy__(self, memo: dict[int, Any]) -> RoundedParameter:
        return self.holding(copy.deepcopy(self.rounded, memo), self.dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return RoundedParameter, (self.rounded, self.dtype, self.requires_grad, self.arrangement)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RoundedParameter({self.rounded}, dtype={self.dtype})"


class _Retired(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An optimiser may still ask for its gradient, of which it has none.
        if func.__name__ == "__get__" and func.__self__ is not Tensor.data:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        raise RuntimeError(
            "this weight is no longer the model's, since anywarp has quantised, moved or restored "
            "it: take it from named_parameters() again"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "a weight that anywarp has replaced"


def retire(parameter: Tensor) -> None:
    """Frees a replaced parameter. Whoever kept it would write to it in vain, so using it raises."""
    parameter.grad = None
    if isinstance(parameter, RoundedParameter):
        for alias in list(parameter.aliases.values()):
            del alias.rounded
            alias.__class__ = _Retired  # type: ignore[assignment]
        return
    mapped.release([parameter])
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = parameter.new_empty(0)
    parameter.__class__ = _Retired
