"""A decoder layer's two steps as the integrations call them: each begins with an optional norm.

Both give their result, the normalised tokens and the sum with the residual. Where there is no norm
or no residual, x stands in. `constant` is `anywarp.linear`'s constant_weights.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anywarp import _native, _ops
from anywarp._checks import HALVES
from anywarp._moe import checked_moe
from anywarp._norm import Norm, checked_norm, norm_arguments
from anywarp._options import Mlp, Routing
from anywarp._parts import aligned, flatten
from anywarp._torch import is_compiling

# What the streaming kernel takes. On other products cuBLAS is about as fast, or faster.
STREAMED_ROWS = 16
STREAMED_COLUMNS = 64


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def streams(weight: Tensor) -> bool:
    """Whether a few tokens' product with this weight is faster on anywarp than on cuBLAS."""
    return (
        is_hopper(weight.device)
        and weight.dtype in HALVES
        and weight.shape[-1] % STREAMED_COLUMNS == 0
        and weight.is_contiguous()
    )


def place_side_by_side(parameters: Sequence[Tensor]) -> None:
    """Moves matrices of one width into one buffer, so that one launch can read them all."""
    if _joined(parameters) is None:
        # Weights that were made in inference mode stay so, and the others must not become so.
        with torch.inference_mode(parameters[0].is_inference()):
            parts = torch.cat([p.data for p in parameters]).split([len(p) for p in parameters])
            for parameter, part in zip(parameters, parts):
                parameter.data = part


def _joined(weights: Sequence[Tensor]) -> Tensor | None:
    """One view of them all, if they lie back to back."""
    first = weights[0]
    if len(weights) == 1:
        return first
    end, rows = first.data_ptr(), 0
    for w in weights:
        alike = w.dtype == first.dtype and w.shape[1] == first.shape[1]
        if not alike or w.data_ptr() != end or not w.is_contiguous():
            return None
        end, rows = end + w.nbytes, rows + w.shape[0]
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():
        return None
    return first.as_strided((rows, first.shape[1]), (first.shape[1], 1))


def takes_batch(x: Tensor) -> bool:
    """Whether so many tokens are ours and not the host's. If their bits must not depend on the
    batch, then neither may this."""
    return x.numel() <= STREAMED_ROWS * x.shape[-1] or _native.is_batch_invariant()


def _is_ours(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu or (takes_batch(x) and streams(weight)) or _native.is_batch_invariant()


def run_norm(x: Tensor, *norm: Any) -> tuple[Tensor, ...]:
    """Within an operator: the normalised tokens, and the sum if there is a residual."""
    results = _native.rms_norm(x, *norm, True)
    return (results,) if isinstance(results, Tensor) else results


def run_linears(x: Tensor, weights: list[Tensor], bias: Any, constant: bool, *norm: Any) -> Any:
    """Within an operator. x is a matrix, and only a lone weight may have a bias."""
    weights = [aligned(w) for w in weights]
    whole = _joined(weights)
    if whole is not None and _is_ours(x, whole):
        return _native.linear(x, whole, bias, None, 0, constant, *norm, True)
    first = () if norm[0] is None else run_norm(x, *norm)
    x = first[0] if first else x
    if whole is None:
        y = torch.cat([run_linears(x, [w], None, constant, *_ops.NO_NORM) for w in weights], dim=1)
    else:
        y = nn.functional.linear(x, whole, bias)
    return (*first, y) if first else y


for _definition in _ops.with_norm(
    "linears(Tensor x, Tensor[] weights, Tensor? bias, bool constant) -> Tensor",
    run_linears,
    lambda x, weights, *_: x.new_empty((x.shape[0], sum(w.shape[0] for w in weights))),
):
    _ops.define(*_definition)


def _in_order(x: Tensor, results: Any) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(results, Tensor):
        return results, x, x
    return results[-1], results[0], results[1] if len(results) == 3 else x


def linears(
    x: Tensor,
    weights: Sequence[Tensor],
    norm: Norm | None = None,
    residual: Tensor | None = None,
    constant: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The products of [..., K] with each [N, K], side by side. All have one type and device."""
    first = norm_arguments(norm, residual)
    if not is_compiling() and (whole := _joined(weights)) is not None and _is_ours(x, whole):
        results = _native.linear(x, whole, None, None, 0, constant, *first, False)
        if results is not None:
            return _in_order(x, results)
    arguments = (flatten(x), list(weights), None, constant)
    if norm is None:
        y, normed, total = torch.ops.anywarp.linears(*arguments), x, x
    else:
        checked = checked_norm(x, norm, residual)
        normed, total, y = torch.ops.anywarp.normed_linears(*arguments, *checked)
        normed, total = normed.view(x.shape), x if residual is None else total.view(x.shape)
    return y.view(*x.shape[:-1], y.shape[-1]), normed, total


def block(
    x: Tensor,
    tensors: Sequence[Any],
    top_k: int,
    renormalize: bool,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    constant: bool = False,
    routing: Routing | None = None,
    mlp: Mlp | None = None,
    router_input: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The MoE block on `checked_moe`'s tensors."""
    results, options = None, (routing, mlp, router_input)
    if not is_compiling():
        first = norm_arguments(norm, residual)
        results = _native.moe(x, *tensors, top_k, renormalize, constant, *first, *options, False)
    if results is None:
        results = checked_moe(x, tensors, top_k, renormalize, constant, norm, residual, *options)
    return _in_order(x, results)
