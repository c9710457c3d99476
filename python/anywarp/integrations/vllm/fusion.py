"""A pass of vLLM's compiler. It merges the linear layers that read one input, and makes a residual
add and RMSNorm the first step of the operator that reads its result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from anywarp._norm import Norm, rms_norm
from anywarp._ops import NO_NORM
from anywarp.integrations import probing
from anywarp.integrations.vllm.decisions import announce
from anywarp.integrations.vllm.operators import BLOCK, LINEARS, QUANTIZED_LINEAR

aten = torch.ops.aten
RESHAPES = (aten.reshape.default, aten.view.default)


def _value(node: fx.Node) -> Any:
    return node.meta["val"]


def _results(node: fx.Node) -> dict[int, list[fx.Node]]:
    found: dict[int, list[fx.Node]] = {}
    for user in node.users:
        assert user.target is operator.getitem
        assert isinstance(user.args[1], int)
        found.setdefault(user.args[1], []).append(user)
    return found


def _source(node: Any) -> Any:
    """Looks through reshapes to the same matrix."""
    shape = _value(node).shape
    found = node
    while node.target in RESHAPES:
        node = node.args[0]
        if _value(node).dim() == len(shape) and _value(node).shape[1:] == shape[1:]:
            found = node
    return found


def _has_only_inputs(call: fx.Node) -> bool:
    """Its weights are then there wherever the call is moved to."""
    return all(n is call.args[0] or n.op == "placeholder" for n in call.all_input_nodes)


def _replace(
    old: Sequence[tuple[fx.Node, int]], before: fx.Node, target: Any, arguments: tuple[Any, ...]
) -> fx.Node:
    """Puts one call in place of several, each of which has so many results, in that order."""
    graph = before.graph
    values = fx.map_arg(arguments, _value)
    with graph.inserting_before(before), detect_fake_mode(values):  # type: ignore[union-attr]
        call = graph.call_function(target, arguments)
        call.meta["val"] = target(*values)
        results = [
            graph.call_function(operator.getitem, (call, i)) for i in range(len(_value(call)))
        ]
    for result, value in zip(results, _value(call)):
        result.meta["val"] = value
    for node, count in old:
        own, results = results[:count], results[count:]
        if isinstance(_value(node), torch.Tensor):
            node.replace_all_uses_with(own[0])
        for index, users in _results(node).items():
            for user in users:
                user.replace_all_uses_with(own[index])
                graph.erase_node(user)
        graph.erase_node(node)
    return call


def _merge_linears(graph: fx.Graph) -> None:
    readers: dict[fx.Node, list[Any]] = {}
    for call in graph.find_nodes(op="call_function", target=LINEARS):
        if call.args[2:] == (None, *NO_NORM) and _has_only_inputs(call):
            readers.setdefault(_source(call.args[0]), []).append(call)
    for calls in readers.values():
        if len(calls) > 1:
            weights = [weight for call in calls for weight in call.args[1]]
            arguments = (calls[0].args[0], weights, None, *NO_NORM)
            _replace([(c, len(c.args[1])) for c in calls], calls[0], LINEARS, arguments)


def _gain(weight: Any) -> tuple[Any, bool]:
    """The norm's parameter, and whether 1 is added to it."""
    if weight.target is aten.add.Tensor and weight.args[1] == 1 and not weight.kwargs:
        widened = weight.args[0]
        is_cast = widened.target is torch.ops.prims.convert_element_type.default
        if is_cast and _value(widened).dtype == torch.float32:
            return widened.args[0], True
    return weight, False


def _fuse_norm(call: fx.Node) -> None:
    normed = _source(call.args[0])
    adds = normed.target is operator.getitem and normed.args[1] == 0
    norm = normed.args[0] if adds else normed
    vllm_ir = torch.ops.vllm_ir
    if norm.target is not (vllm_ir.fused_add_rms_norm if adds else vllm_ir.rms_norm).default:
        return
    given: Any = norm.args if adds else (norm.args[0], None, *norm.args[1:])
    x, residual, weight, eps, *rest = given
    if weight is None or any(option is not None for option in (*rest, *norm.kwargs.values())):
        return
    weight, zero_centered = _gain(weight)
    tokens = _value(x)
    if (
        tokens.dim() == 2
        and _value(weight).dim() == 1
        and _value(weight).dtype in (tokens.dtype, torch.float32)
        and (residual is None or _value(residual).dtype == tokens.dtype)
        and all(_value(n).is_contiguous() for n in (x, residual or x))
    ):
        arguments = (x, *call.args[1:-4], weight, float(eps), zero_centered, residual)
        _replace([(call, len(_value(call))), (norm, 1 + adds)], norm, call.target, arguments)


class Fusion(InductorPass):  # type: ignore[misc]
    def uuid(self) -> Any:
        with open(__file__, encoding="utf-8") as source:
            return InductorPass.hash_source(source.read())

    def __call__(self, graph: fx.Graph) -> None:
        _merge_linears(graph)
        for target in (LINEARS, QUANTIZED_LINEAR, BLOCK):
            for call in graph.find_nodes(op="call_function", target=target):
                if call.args[-4:] == NO_NORM and _has_only_inputs(call):
                    _fuse_norm(call)


@functools.cache
def _why_other_norms() -> str | None:
    """Compares with the plain PyTorch that defines each of vLLM's two operators."""
    ones = torch.ones(1, 64, dtype=torch.float32, device="cpu")
    x, residual, (weight, *_) = probing.probe_tokens(ones, 12).chunk(3)
    eps = float(x.square().mean())  # large enough to matter
    norm = Norm(weight, eps)
    ours = [rms_norm(x, norm), *rms_norm(x, norm, residual)]
    theirs = [
        ir.ops.rms_norm.impls["native"].impl_fn(x, weight, eps),
        *ir.ops.fused_add_rms_norm.impls["native"].impl_fn(x, residual, weight, eps),
    ]
    return next(filter(None, map(probing.why_different, ours, theirs)), None)


def is_installed(config: Any) -> bool:
    passes = config.compilation_config.inductor_compile_config
    return isinstance(passes.get(current_platform.pass_key), Fusion)


def install(config: Any) -> str | None:
    compilation = config.compilation_config
    if is_installed(config):
        return None
    if compilation.mode != CompilationMode.VLLM_COMPILE or compilation.backend != "inductor":
        return "the model is not compiled"
    if current_platform.pass_key in compilation.inductor_compile_config:
        return f"another {current_platform.pass_key} is set"
    if reason := _why_other_norms():
        return reason
    compilation.inductor_compile_config[current_platform.pass_key] = Fusion()
    announce("norms as part of the products that follow them")
    return None
