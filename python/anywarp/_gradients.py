"""A node for autograd that lets the forward pass run, and refuses the backward one."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(
        "anywarp is for inference only, and computes no gradients: detach its results, or train "
        "with PyTorch's own layers"
    )


class InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = function(*arguments)
        if result is not None:
            ctx.forms = [(a.shape, a.dtype) if isinstance(a, Tensor) else None for a in arguments]
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        # torch.compile traces this before the forward pass runs, so an operator does the raising.
        return None, *(
            torch.ops.anywarp.no_gradient(gradients[0], *form) if needed else None
            for form, needed in zip(ctx.forms, ctx.needs_input_grad[1:])
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        refuse_gradient()


def call_under_node(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Offers a call to the extension again, where no gradient is recorded. None declines it."""
    if torch._C._are_functorch_transforms_active():
        return None
    return InferenceOnly.apply(function, *arguments)  # type: ignore[no-untyped-call]
