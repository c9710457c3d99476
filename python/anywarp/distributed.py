"""Several GPUs, on torch.distributed: a linear layer split along K, and the shards of a block."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anywarp import _native, _ops
from anywarp._block_checks import SHARED, check_biases, check_experts, check_shared, tokens_dtype
from anywarp._checks import FLOATS, check_kind, check_shape, check_tensor
from anywarp._options import MLP, Mlp
from anywarp._parts import Weight, WeightParts
from anywarp._products import _linear_operands
from anywarp._slices import (
    Matrices,
    Rows,
    column_step,
    copied,
    cut_down,
    halves_of,
    joined,
    row_step,
    rows_of,
)
from anywarp._torch import is_autocasting, is_compiling

__all__ = ["linear_allreduce", "shard_expert_parallel", "shard_range", "shard_tensor_parallel"]

# The fast kernels want rows of whole 16-byte vectors.
_WIDTH_MULTIPLE = 8

Shared = dict[str, Matrices | None]


def _check_group(group: object) -> None:
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError(
            "linear_allreduce needs a process group: call torch.distributed.init_process_group "
            "first, or use anywarp.linear on one device"
        )
    if is_compiling():
        return
    # PyTorch would only warn, and leave this rank's part as the result.
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group does not include this process")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}")


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested


def _plain_sums(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
    """The product in fp32, if the extension takes it: the full checks outlast a small product."""
    readable = _is_plain(weight) or isinstance(weight, WeightParts)
    if is_autocasting() or not (_is_plain(x) and readable and weight.dim() == 2):
        return None
    if bias is not None and not (
        _is_plain(bias)
        and bias.layout == torch.strided
        and bias.shape == weight.shape[:1]
        and bias.dtype in (x.dtype, torch.float32)
        and bias.device == x.device
    ):
        return None
    sums = torch.empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float32, device=x.device)
    y: Tensor | None = _native.linear(x, weight, None, sums, 0, False, *_ops.NO_NORM, False)
    return y


def _all_reduce(sums: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """Autograd sees the result depend on `sums` alone, and so meets the product's refusal."""
    if sums.numel() == 0:
        return sums
    if is_compiling():
        # Older versions import the whole compiler with it, which takes seconds.
        from torch.distributed import _functional_collectives

        members: Any = dist.group.WORLD if group is None else group
        total: Tensor = _functional_collectives.all_reduce(sums.detach(), "sum", members)
        if sums.requires_grad:
            return torch.where(sums.new_ones((), dtype=torch.bool), total, sums)
        return total
    dist.all_reduce(sums.detach(), group=group)
    return sums


def linear_allreduce(
    input: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Sums input weight^T over the ranks, adds the bias once, and gives every rank the result.

    The ranks exchange fp32 sums, so the result is rounded once, to the type of input.

    Args:
        input: [..., K], this rank's columns. K may differ between ranks, and be 0.
        weight: [N, K], of the same type, or a QuantizedWeight.
        bias: [N], of the type of input or fp32. Every rank gives the whole of it.
        group: None for the default process group.
    """
    _check_group(group)
    sums = None if is_compiling() else _plain_sums(input, weight, bias)
    x = input
    if sums is None:
        x, matrix, bias = _linear_operands(("input", "weight"), input, weight, bias, None)
        sums = _ops.call("linear", [x], [matrix], None, 0, torch.float32, False)
    sums = _all_reduce(sums, group)
    y: Tensor = (sums if bias is None else sums + bias).to(x.dtype)
    return y.squeeze(-1) if weight.dim() == 1 else y


def shard_range(size: int, rank: int, world_size: int, *, multiple: int = 1) -> slice:
    """This rank's part of range(size), cut as evenly as it can be at multiples of `multiple`.

    The first ranks get the larger parts, and the last ones may get none.
    """
    least_values = (("size", size, 0), ("world_size", world_size, 1), ("multiple", multiple, 1))
    for name, value, least in (*least_values, ("rank", rank, 0)):
        check_kind(name, value, (int,))
        if value < least:
            raise ValueError(f"{name} is {value}, but must be at least {least}")
    if rank >= world_size:
        raise ValueError(f"rank is {rank}, but must be below world_size, which is {world_size}")
    each, extra = divmod(-(-size // multiple), world_size)
    start, stop = (min(size, (r * each + min(r, extra)) * multiple) for r in (rank, rank + 1))
    return slice(start, stop)


def _check_weights(w1: Matrices, w2: Matrices, mlp: Mlp | None, shared: Shared) -> None:
    MLP.settings(mlp)
    names = (*SHARED, "shared_gate")
    for name in shared:
        if name not in names:
            raise TypeError(f"{name} is no argument: a shared expert's are {', '.join(names)}")
    if not isinstance(w1, WeightParts):
        check_tensor("w1", w1, FLOATS)
    check_shape("w1", w1, ["E", "2I", "H"])
    dtype = tokens_dtype([w1, w2, *shared.values()], mlp) or torch.bfloat16
    x = torch.empty((0, w1.shape[-1]), dtype=dtype, device=w1.device)
    check_experts(x, w1, w2, None, mlp)
    check_biases(x, w1, w2, mlp)
    check_shared(x, [shared.get(name) for name in names], mlp)


def _width_multiple(multiple: int, first: Matrices, down: Matrices) -> int:
    """No cut falls inside a block of scales: padding it would make no shard narrower."""
    check_kind("multiple", multiple, (int,))
    return math.lcm(multiple, row_step(first), column_step(down)) if multiple > 0 else multiple


def _shard_shared(shared: Shared, rank: int, busy_ranks: int, multiple: int) -> dict[str, Matrices]:
    """Splits it by width over the first ranks: a block without routed work cannot run one."""
    given = {name: weight for name, weight in shared.items() if weight is not None}
    if not given or rank >= max(busy_ranks, 1):
        return {}
    up, down = given["shared_up_proj"], given["shared_down_proj"]
    multiple = _width_multiple(multiple, up, down)
    part = shard_range(up.shape[0], rank, max(busy_ranks, 1), multiple=multiple)
    if part.start == part.stop:
        return {}
    given["shared_down_proj"], rows = cut_down(down, part)
    for name in given.keys() & SHARED[:2]:
        given[name] = rows_of(given[name], rows)
    return {name: copied(weight) for name, weight in given.items()}


def _rows_of_w1(w1: Matrices, part: Rows, mlp: Mlp | None) -> Matrices:
    """A copy of the rows that a part of the width has."""
    if mlp is not None and not mlp.gated:
        return copied(rows_of(w1, part))
    if mlp is not None and mlp.interleaved:
        if isinstance(part, Tensor):
            return rows_of(w1, torch.stack([2 * part, 2 * part + 1], -1).flatten(-2))
        return copied(rows_of(w1, slice(2 * part.start, 2 * part.stop)))
    return joined(*(rows_of(half, part) for half in halves_of(w1)))


def _shard_mlp(
    mlp: Mlp | None, cut_w1: Callable[[Tensor], Any], cut_w2: Callable[[Tensor], Any]
) -> dict[str, Mlp]:
    if mlp is None:
        return {}
    w1_bias = None if mlp.w1_bias is None else cut_w1(mlp.w1_bias)
    w2_bias = None if mlp.w2_bias is None else cut_w2(mlp.w2_bias)
    return {"mlp": mlp._replace(w1_bias=w1_bias, w2_bias=w2_bias)}


def shard_tensor_parallel(
    w1: Matrices,
    w2: Matrices,
    rank: int,
    world_size: int,
    *,
    multiple: int = _WIDTH_MULTIPLE,
    mlp: Mlp | None = None,
    **shared: Matrices | None,
) -> dict[str, Any]:
    """Gives this rank a part of every expert's width: its gate and up rows, and its down columns.

    The ranks' outputs add up to the whole block's. Every rank keeps the whole router.

    Args:
        w1: [E, 2I, H], with the I gate rows first, or as `mlp` says. Any matrix may be quantised.
        w2: [E, H, I].
        rank: from 0 to world_size - 1.
        world_size: it need not divide the widths.
        multiple: widths are cut at multiples of this, and of a quantised weight's blocks.
        mlp: the block's. The result then has this rank's, in which only rank 0 keeps w2_bias.
        shared: MoE's shared_gate_proj, shared_up_proj, shared_down_proj and shared_gate, if the
            block has a shared expert. That is split by width too.

    Returns:
        Copies, as keyword arguments for MoE, or without a shared expert for fused_experts too.
    """
    _check_weights(w1, w2, mlp, shared)
    width = w2.shape[2]
    step = _width_multiple(multiple, w1, w2)
    down, rows = cut_down(w2, shard_range(width, rank, world_size, multiple=step))
    return {
        "w1": _rows_of_w1(w1, rows, mlp),
        "w2": copied(down),
        **_shard_mlp(
            mlp,
            lambda bias: _rows_of_w1(bias[..., None], rows, mlp)[..., 0],  # type: ignore[index]
            lambda bias: copied(bias) if rank == 0 else None,
        ),
        **_shard_shared(shared, rank, min(world_size, -(-width // step)), multiple),
    }


def shard_expert_parallel(
    w1: Matrices,
    w2: Matrices,
    rank: int,
    world_size: int,
    *,
    multiple: int = _WIDTH_MULTIPLE,
    mlp: Mlp | None = None,
    **shared: Matrices | None,
) -> dict[str, Any]:
    """Gives this rank a run of whole experts, and the expert_map that finds them.

    The arguments and the result are those of shard_tensor_parallel. world_size need not divide
    the experts' count. A shared expert is split by width, so the ranks' sum counts it once.
    """
    _check_weights(w1, w2, mlp, shared)
    experts = w1.shape[0]
    part = shard_range(experts, rank, world_size)
    expert_map = torch.full((experts,), -1, dtype=torch.int32, device=w1.device)
    expert_map[part] = torch.arange(part.stop - part.start, dtype=torch.int32, device=w1.device)

    def cut(weight: Matrices) -> Matrices:
        return copied(weight[part])

    return {
        "w1": cut(w1),
        "w2": cut(w2),
        **_shard_mlp(mlp, cut, cut),
        "expert_map": expert_map,
        **_shard_shared(shared, rank, min(world_size, experts), multiple),
    }
