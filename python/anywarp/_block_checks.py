"""The checks of a block's tensors. x has the type and the hidden size of its tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anywarp._checks import (
    FLOATS,
    HALVES,
    INTEGERS,
    check_kind,
    check_shape,
    check_tensor,
    check_weight,
)
from anywarp._options import ROUTING, Mlp, Routing
from anywarp._parts import Weight, WeightParts
from anywarp._tables import format_of

SHARED = ("shared_gate_proj", "shared_up_proj", "shared_down_proj")
WEIGHTS = ("router", "w1", "w2", *SHARED, "shared_gate")


def check_top_k(top_k: int, experts: int, renormalize: bool, least: int = 1) -> None:
    check_kind("top_k", top_k, (int, torch.SymInt))
    check_kind("renormalize", renormalize, (bool, int))
    if top_k < min(least, experts) or top_k > experts:
        raise ValueError(
            f"top_k is {top_k}, but must be from {least} to {experts}, the experts' count"
        )


def check_routing(routing: Routing | None, experts: int, beside: Tensor) -> None:
    for field in () if routing is None else ROUTING.tensors:
        if (tensor := getattr(routing, field)) is not None:
            check_tensor(f"routing.{field}", tensor, FLOATS, beside)
            check_shape(f"routing.{field}", tensor, [experts])


def check_bias(name: str, bias: Tensor | None, x: Tensor, weight: Weight) -> None:
    if bias is not None:
        check_tensor(name, bias, (x.dtype, torch.float32), x)
        check_shape(name, bias, weight.shape[:2])


def check_experts(
    x: Tensor, w1: Weight, w2: Weight, expert_map: Tensor | None, mlp: Mlp | None
) -> int:
    """Gives the count of experts that the router knows. The biases are `check_biases`'s."""
    gated = mlp is None or mlp.gated
    check_weight("w1", w1, x, may_have_halves=gated)
    check_weight("w2", w2, x)
    check_shape("w1", w1, ["E", "2I" if gated else "I", x.shape[-1]])
    width, multiple = w1.shape[1], format_of(w1).row_multiple
    if gated:
        if width % 2 != 0:
            raise ValueError(f"w1 has {width} rows, but needs as many gate rows as up rows")
        width = width // 2
        if multiple > 1 and width % multiple != 0:
            kind = format_of(w1).name.partition("-")[0]
            raise ValueError(f"w1 has {width} gate rows, but {kind} needs a multiple of {multiple}")
    if mlp is not None and mlp.interleaved and isinstance(w1, WeightParts):
        raise ValueError("w1 is quantised, so its gate and up rows cannot be interleaved")
    check_shape("w2", w2, [w1.shape[0], x.shape[-1], width])
    if expert_map is None:
        return w1.shape[0]
    check_tensor("expert_map", expert_map, INTEGERS, x)
    check_shape("expert_map", expert_map, ["G"])
    return expert_map.shape[0]


def check_biases(x: Tensor, w1: Weight, w2: Weight, mlp: Mlp | None) -> None:
    if mlp is not None:
        check_bias("mlp.w1_bias", mlp.w1_bias, x, w1)
        check_bias("mlp.w2_bias", mlp.w2_bias, x, w2)


def check_shared(x: Tensor, weights: Sequence[Any], mlp: Mlp | None) -> None:
    """`weights` are its three projections and its gate."""
    gate_proj, up_proj, down_proj, gate = weights
    if gate_proj is None and up_proj is None and down_proj is None and gate is None:
        return
    gated = mlp is None or mlp.gated
    if not gated and gate_proj is not None:
        raise ValueError("shared_gate_proj is given, but mlp.gated is False")
    needed = list(zip(SHARED, weights[:3]))[0 if gated else 1 :]
    for name, weight in needed:
        if weight is None:
            which = "all three projections" if gated else "both projections"
            raise ValueError(f"{name} is None, but a shared expert needs {which}")
        check_weight(name, weight, x)
    hidden, first = x.shape[-1], needed[0][1]
    if format_of(first).code != format_of(up_proj).code:
        raise TypeError("shared_up_proj has another format than shared_gate_proj")
    check_shape(needed[0][0], first, ["S", hidden])
    check_shape("shared_up_proj", up_proj, first.shape)
    check_shape("shared_down_proj", down_proj, [hidden, first.shape[0]])
    if gate is not None:
        check_tensor("shared_gate", gate, (x.dtype,), x)
        check_shape("shared_gate", gate, [1, hidden])


def check_block(
    x: Tensor, tensors: Sequence[Any], routing: Routing | None, mlp: Mlp | None
) -> None:
    """`tensors` are the seven WEIGHTS and the expert_map."""
    router, w1, w2 = tensors[:3]
    check_tensor("router", router, (x.dtype, torch.float32), x)
    check_shape("router", router, [check_experts(x, w1, w2, tensors[7], mlp), x.shape[-1]])
    check_biases(x, w1, w2, mlp)
    check_shared(x, tensors[3:7], mlp)
    check_routing(routing, router.shape[0], x)


def tokens_dtype(
    matrices: Sequence[Any], mlp: Mlp | None, router: Tensor | None = None
) -> torch.dtype | None:
    """The type that these tensors, unchecked, ask of the tokens. None if both halves will do."""
    if isinstance(router, Tensor) and router.dtype in HALVES:
        return router.dtype
    for matrix in matrices:
        if isinstance(matrix, Tensor) and matrix.dtype in FLOATS:
            return matrix.dtype
    for bias in () if mlp is None else (mlp.w1_bias, mlp.w2_bias):
        if isinstance(bias, Tensor) and bias.dtype in HALVES:
            return bias.dtype
    return None
