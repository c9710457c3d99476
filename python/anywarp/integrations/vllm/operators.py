"""The operators of vLLM's compiled graph. Each may begin with a norm, which `fusion` adds.

They give their own results, then the normalised tokens if there is a norm, and then the sum if
there is a residual. Weights count as constant: vLLM writes them only between steps, and a step
begins with kernels of PyTorch's, which wait for all earlier work.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from vllm import envs, forward_context

from anywarp import _native, _ops
from anywarp._options import MLP, ROUTING
from anywarp._parts import Activations, Weight, WeightParts
from anywarp.integrations import fused

# PyTorch's compiler takes each result to be aligned so.
ALIGNMENT = 16
# vLLM has graphs for these few tokens, and so never pads to them.
UNPADDED_TOKENS = 2
NORM_SCHEMA = _ops.NORM_SCHEMA.replace("Tensor norm_weight", "Tensor? norm_weight")
# The methods whose `theirs` is faster beyond the streaming kernel's rows, by their values' address.
# With a name for an argument, no two layers would share a compiled graph.
FOR_MANY_TOKENS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _listed(results: Any) -> list[Tensor]:
    """The extension puts the norm's results first."""
    return [results] if isinstance(results, Tensor) else [results[-1], *results[:-1]]


def _apart(y: Tensor, widths: list[int]) -> list[Tensor]:
    """One row's parts. Each has a storage of its own, since results must not alias."""
    storage, size = y.untyped_storage(), y.element_size()
    return [
        y.new_empty(0).set_(storage[(end - width) * size : end * size], 0, (1, width), (width, 1))
        for width, end in zip(widths, itertools.accumulate(widths))
    ]


def _linears(x: Tensor, weights: list[Tensor], bias: Tensor | None, *norm: Any) -> list[Tensor]:
    widths = [len(w) for w in weights]
    # With more rows the parts of one product would not be contiguous. And a weight's shape may
    # settle the order of its sums.
    merges = len(x) == 1 < len(weights) and not _native.is_batch_invariant()
    if merges and not any(n * x.element_size() % ALIGNMENT for n in widths[:-1]):
        y, *rest = _listed(fused.run_linears(x, weights, bias, True, *norm))
        return [*_apart(y, widths), *rest]
    y, *rest = _listed(fused.run_linears(x, weights[:1], bias, True, *norm))
    x = rest[0] if rest else x
    return [y, *(fused.run_linears(x, [w], None, True, *_ops.NO_NORM) for w in weights[1:]), *rest]


def _quantized_linear(
    x: Tensor, values: Tensor, scales: Tensor | None, code: int, bias: Tensor | None, *norm: Any
) -> list[Tensor]:
    is_many = scales is not None and not fused.takes_batch(x)
    method = FOR_MANY_TOKENS.get(values.data_ptr()) if is_many else None
    if method is None:
        weight = WeightParts(values, scales, code, x.shape[1])
        return _listed(_native.linear(x, weight, bias, None, 0, True, *norm, True))
    first = () if norm[0] is None else fused.run_norm(x, *norm)
    return [method.theirs(first[0] if first else x.contiguous(), bias), *first]


def _padding(tokens: int) -> Tensor | None:
    """Which tokens only fill a graph's batch, if vLLM's own router would skip them."""
    skips = getattr(envs, "VLLM_MOE_SKIP_PADDING", False)
    if tokens <= UNPADDED_TOKENS or not skips or not forward_context.is_forward_context_available():
        return None
    mask: Tensor | None = getattr(forward_context.get_forward_context(), "is_padding", None)
    return mask[:tokens] if mask is not None and len(mask) >= tokens else None


@functools.cache
def _settings(routing: tuple[float, ...], mlp: tuple[float, ...]) -> tuple[Any, Any]:
    return ROUTING.gather([routing]), MLP.gather([mlp])


def spread(weights: list[Weight | None]) -> tuple[list[Any], list[Any], list[int]]:
    """Their values, scales and aw_dtypes, as the block's operator takes them."""
    parts = [
        (w._values, w._scales, w._code) if isinstance(w, WeightParts) else (w, None, 0)
        for w in weights
    ]
    return [p[0] for p in parts], [p[1] for p in parts], [p[2] for p in parts]


def _weight(
    values: Any, scales: Tensor | None, code: int, columns: int, inputs: Activations
) -> Any:
    return WeightParts(values, scales, code, columns, inputs) if code else values


def _matrices(
    values: list[Any], scales: list[Any], codes: list[int], gated: bool, inputs: list[Activations]
) -> list[Any]:
    """w1, w2, and the shared gate, up and down. Packed ones get their columns from others' rows.

    `inputs` are w1's and w2's. An FP8 shared expert is ours only if vLLM would round its own too.
    """
    (w1, w2, up, down), (of_x, of_w2) = zip(values, scales, codes), inputs
    hidden, parts = w2[0].shape[1], 1 + gated
    routed = [_weight(*w1, hidden, of_x), _weight(*w2, w1[0].shape[1] // parts, of_w2)]
    if up[0] is None:
        return [*routed, None, None, None]
    halves = zip(up[0].chunk(parts), (None, None) if up[1] is None else up[1].chunk(parts))
    first = [None, *(_weight(*half, up[2], hidden, of_x) for half in halves)]
    return [*routed, *first[-2:], _weight(*down, len(up[0]) // parts, of_w2)]


def _block(
    x: Tensor,
    values: list[Any],
    scales: list[Any],
    codes: list[int],
    tensors: list[Any],
    options: list[Any],
    router_input: Tensor | None,
    top_k: int,
    renormalize: bool,
    routing_numbers: list[float],
    mlp_numbers: list[float],
    fp8_scaling: str | None,
    *norm: Any,
) -> list[Tensor]:
    """`tensors` are the router, the shared expert's gate, the expert map, and w1's and w2's static
    input scales, or else `fp8_scaling` may name dynamic ones. `options` are the Routing's tensors
    and then the Mlp's."""
    routing, mlp = _settings(tuple(routing_numbers), tuple(mlp_numbers))
    count = len(ROUTING.tensors)
    how = ROUTING.join(routing, options[:count]), MLP.join(mlp, options[count:])
    router, *rest = tensors[:3]
    inputs = [fp8_scaling or scale for scale in tensors[3:]]
    matrices = _matrices(values, scales, codes, mlp.gated, inputs)
    arguments = (router, *matrices, *rest, top_k, renormalize, True)
    padding = _padding(len(x))
    if padding is None:
        return _listed(_native.moe(x, *arguments, *norm, *how, router_input, True))
    first = () if norm[0] is None else fused.run_norm(x, *norm)
    # As copies of the first token, the others cause no further expert to be read.
    tokens, router_input = (
        None if t is None else torch.where(padding[:, None], t[:1], t)
        for t in (first[0] if first else x, router_input)
    )
    return [_native.moe(tokens, *arguments, *_ops.NO_NORM, *how, router_input, True), *first]


def _fake_norm(x: Tensor, weight: Tensor | None, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for given in (weight, rest[-1]) if given is not None]


_ops.define(
    f"vllm_linears(Tensor x, Tensor[] weights, Tensor? bias, {NORM_SCHEMA}) -> Tensor[]",
    _linears,
    lambda x, weights, _, *norm: [
        *(x.new_empty((x.shape[0], w.shape[0])) for w in weights),
        *_fake_norm(x, *norm),
    ],
)
_ops.define(
    "vllm_quantized_linear(Tensor x, Tensor values, Tensor? scales, int code, Tensor? bias,"
    f" {NORM_SCHEMA}) -> Tensor[]",
    _quantized_linear,
    lambda x, values, *rest: [
        x.new_empty((x.shape[0], values.shape[0])),
        *_fake_norm(x, *rest[-4:]),
    ],
)
_ops.define(
    "vllm_block(Tensor x, Tensor?[] values, Tensor?[] scales, int[] codes, Tensor?[] tensors,"
    " Tensor?[] options, Tensor? router_input, int top_k, bool renormalize, float[] routing,"
    f" float[] mlp, str? fp8_scaling, {NORM_SCHEMA}) -> Tensor[]",
    _block,
    lambda x, *rest: [x.new_empty(x.shape), *_fake_norm(x, *rest[-4:])],
)
LINEARS = torch.ops.anywarp.vllm_linears.default
QUANTIZED_LINEAR = torch.ops.anywarp.vllm_quantized_linear.default
BLOCK = torch.ops.anywarp.vllm_block.default
