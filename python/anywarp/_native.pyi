# Each function gives None if it declines a call that is not `dispatched`: see native/call.h.

from typing import Any

from torch import Tensor

from anywarp._parts import Weight

version: str
enumerators: tuple[tuple[str, str, int], ...]  # of anywarp.h: the enum, the name and the value
formats: tuple[dict[str, Any], ...]  # by aw_dtype, with the fields of _tables.Format

# A norm is four arguments: its weight or None, eps, zero_centered, and the residual or None. With
# a weight, the results begin with the normalised tokens, and then the sum if there is a residual.

# x; a norm; dispatched.
def rms_norm(*arguments: object) -> Any: ...

# x, weight, bias, out, the activation's code, constant_weights; a norm; dispatched.
def linear(*arguments: object) -> Any: ...
def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    transa: bool,
    transb: bool,
    alpha: float,
    beta: float,
    dispatched: bool,
    /,
) -> Tensor | None: ...
def grouped(x: Tensor, weight: Weight, offsets: Tensor, dispatched: bool, /) -> Tensor | None: ...

# Options may be left out, from the last on. Each may be None.

# logits, top_k, renormalize; a Routing; dispatched.
def route(*arguments: object) -> tuple[Tensor, Tensor] | None: ...

# x, gate_up, down, weights, ids, expert_map, the experts' count or -1, out; an Mlp; dispatched.
def experts(*arguments: object) -> Tensor | None: ...

# x; the router, gate_up, down, the shared expert's three and its gate; expert_map, top_k,
# renormalize, constant_weights; a norm; a Routing, an Mlp and the router's input; dispatched.
def moe(*arguments: object) -> Any: ...

# The same without a norm's weight. It gives y, and the routes' weights and ids, each [T, k].
def moe_with_routes(*arguments: object) -> Any: ...
def packed_bytes(code: int, rows: int, columns: int, /) -> int: ...
def is_batch_invariant() -> bool: ...
def set_batch_invariant(mode: bool, /) -> None: ...

# The layout; qweight, scales, qzeros and g_idx; the packed weight; dispatched, which is True.
def int4_pack(*arguments: object) -> None: ...
def int4_unpack(*arguments: object) -> None: ...

# numbers, scales and global_scales; the packed weight; dispatched, which is True.
def fp4_pack(*arguments: object) -> None: ...
def fp4_unpack(*arguments: object) -> None: ...
