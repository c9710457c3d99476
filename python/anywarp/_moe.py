"""Routing, the experts, and the whole block. The functions are built like those of _products."""

import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anywarp import _native, _ops
from anywarp._block_checks import (
    WEIGHTS,
    check_bias,
    check_biases,
    check_block,
    check_experts,
    check_routing,
    check_top_k,
    tokens_dtype,
)
from anywarp._checks import (
    FLOATS,
    HALVES,
    INTEGERS,
    check_kind,
    check_output,
    check_rows,
    check_scale_value,
    check_scaled,
    check_shape,
    check_tensor,
    is_usable_scale,
    scale_value,
)
from anywarp._holder import HoldsQuantized
from anywarp._norm import Norm, checked_norm, norm_arguments, rms_norm, without_normed
from anywarp._options import MLP, ROUTING, Form, Mlp, Routing
from anywarp._parts import Weight, WeightParts, flatten
from anywarp._quantized import QuantizedWeight
from anywarp._tables import format_of
from anywarp._torch import autocast_dtype, is_compiling
from anywarp._vllm_keywords import as_mlp, with_activations, with_scales

_READERS_OF_X = ("w1", "shared_gate_proj", "shared_up_proj")
_weights_in = operator.itemgetter(*WEIGHTS)
_routing_tensors_in = operator.itemgetter(*ROUTING.tensors)
_mlp_tensors_in = operator.itemgetter(*MLP.tensors)


def _tokens_for(name: str, states: Tensor, wanted: torch.dtype | None) -> Tensor:
    """Under autocast they take the weights' type: casting every expert would dwarf the call."""
    check_rows(name, states)
    x, dtype = flatten(states), autocast_dtype(states)
    if dtype is None:
        return x
    if wanted is not None:
        return x.to(wanted)
    return x.to(dtype) if x.dtype == torch.float32 else x


def _larger_scale(own: Tensor | None, *shared: Tensor | None) -> Tensor | None:
    """A copy of the shared expert's static scale, if w1's own would clip its inputs."""
    largest = max(shared, key=lambda scale: scale_value(scale) or 0)
    first, second = scale_value(own) or 0, scale_value(largest) or 0
    return largest.clone() if largest is not None and 0 < first < second else None


def route(
    logits: Tensor, top_k: int, *, renormalize: bool = True, routing: Routing | None = None
) -> tuple[Tensor, Tensor]:
    """Scores each token's experts in fp32, and keeps its top_k best, the best first.

    Args:
        logits: [..., E], in bf16, fp16 or fp32.
        top_k: at most E. The lowest id wins a tie.
        renormalize: divides the kept weights by their sum.
        routing: None for a softmax.

    Returns:
        The weights in fp32 and the ids in int32, each [..., top_k].
    """
    if not is_compiling():
        routes = _native.route(logits, top_k, renormalize, routing, False)
        if routes is not None:
            return routes
    options = ROUTING.spread(routing)
    check_rows("logits", logits)
    check_top_k(top_k, logits.shape[-1], renormalize, least=0)
    check_routing(routing, logits.shape[-1], logits)
    weights, ids = torch.ops.anywarp.route(flatten(logits), top_k, bool(renormalize), *options)
    shape = [*logits.shape[:-1], top_k]
    return weights.view(shape), ids.view(shape)


def fused_experts(
    hidden_states: Tensor,
    w1: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    *,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    use_fp8_w8a8: bool = False,
    per_channel_quant: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    mlp: Mlp | None = None,
) -> Tensor:
    """Sums topk_weights * w2[e] (act(gate[e] x) * up[e] x) over each token's routes, like vLLM's.

    Args:
        hidden_states: [..., H], T tokens in bf16, fp16 or fp32.
        w1: [E, 2I, H], of the same type or a QuantizedWeight, with the I gate rows first.
        w2: [E, H, I], likewise.
        topk_weights: [T, k] or [..., k], floating.
        topk_ids: of that shape, int32 or int64. An id that names no expert here adds nothing.
        inplace: overwrites hidden_states, and returns it.
        activation: "silu", "gelu" (with erf), "gelu_tanh" or "relu2", each of which has no gate if
            it ends in "_no_mul"; gpt-oss's "swigluoai", on interleaved rows; or "swiglustep".
        apply_router_weight_on_input: Mlp's weight_on_input.
        global_num_experts: -1, or the length of expert_map, or without one E.
        expert_map: [G], int32 or int64: each id's index in w1 and w2, or -1.
        use_fp8_w8a8: allows FP8 activations, as QuantizedWeight.with_fp8_activations: "per_128"
            with a block_shape, or else with the static scales, or else "per_token".
        per_channel_quant: changes nothing. The scales' shapes say it, and no scale spans tokens.
        w1_scale: for a w1 in torch.float8_e4m3fn, as in QuantizedWeight.from_fp8.
        w2_scale: the same for w2.
        a1_scale: the static scale of w1's inputs, one fp32 number. Only use_fp8_w8a8 reads it.
        a2_scale: the same for w2's. With only one of the two, or with the route's weight on the
            input, all scales are dynamic.
        block_shape: [128, 128] if the weights have a scale for each block, and None if for each row
            or expert.
        w1_bias: as in Mlp.
        w2_bias: likewise.
        mlp: any form of expert, in place of the four keywords above that describe one.
    """
    on_input = apply_router_weight_on_input
    if activation != "silu" or on_input is not False or w1_bias is not None or w2_bias is not None:
        mlp = as_mlp(mlp, activation, on_input, w1_bias, w2_bias)
    if w1_scale is not None or w2_scale is not None or block_shape is not None:
        w1 = with_scales("w1", w1, w1_scale, block_shape)
        w2 = with_scales("w2", w2, w2_scale, block_shape)
    if use_fp8_w8a8:
        w1 = with_activations("w1", w1, a1_scale, block_shape)
        w2 = with_activations("w2", w2, a2_scale, block_shape)
    if not is_compiling():
        out = hidden_states if inplace else None
        y = _native.experts(
            hidden_states,
            w1,
            w2,
            topk_weights,
            topk_ids,
            expert_map,
            global_num_experts,
            out,
            mlp,
            False,
        )
        if y is not None:
            return y
    for name, weight, scales in (("w1", w1, w1_scale), ("w2", w2, w2_scale)):
        if scales is not None and isinstance(weight, WeightParts) and weight._scales is not None:
            check_scaled((name, f"{name}_scale"), weight._values, weight._scales, format_of(weight))
    options = MLP.spread(mlp)
    x = _tokens_for("hidden_states", hidden_states, tokens_dtype((w1, w2), mlp))
    experts = check_experts(x, w1, w2, expert_map, mlp)
    check_bias("w1_bias", w1_bias, x, w1)
    check_bias("w2_bias", w2_bias, x, w2)
    check_biases(x, w1, w2, mlp)
    check_kind("global_num_experts", global_num_experts, (int, torch.SymInt))
    if global_num_experts != -1 and global_num_experts != experts:
        source = "w1" if expert_map is None else "expert_map"
        raise ValueError(f"global_num_experts is {global_num_experts}, but {source} has {experts}")
    check_tensor("topk_ids", topk_ids, INTEGERS, x)
    check_tensor("topk_weights", topk_weights, FLOATS, x)
    leading = hidden_states.shape[:-1] if topk_ids.dim() == hidden_states.dim() else x.shape[:1]
    check_shape("topk_ids", topk_ids, [*leading, "k"])
    check_shape("topk_weights", topk_weights, topk_ids.shape)
    if inplace:
        check_output("hidden_states", hidden_states, hidden_states.shape)
    weights = topk_weights if topk_weights.dtype == x.dtype else topk_weights.float()
    result: Tensor = _ops.call(
        "fused_experts", [x], [w1, w2], flatten(weights), flatten(topk_ids), expert_map, *options
    ).view(hidden_states.shape)
    return hidden_states.copy_(result) if inplace else result


class MoE(HoldsQuantized):
    """A whole block: the router, its routed experts and an optional shared expert.

    It maps hidden states [..., H] to that shape. The router's logits are fp32. The weights become
    its parameters without a copy, and have the type of the hidden states. An expert's may be a
    QuantizedWeight instead, which is no parameter, but moves, saves and loads like one. One
    static scale rounds x for all experts, so w1 takes the shared gate's or up's if that is larger.

    Args:
        router: [G, H]. It may be fp32 beside narrower experts, and then stays so through `.to`.
        w1: [E, 2I, H], with the I gate rows first.
        w2: [E, H, I].
        top_k: the experts that each token takes.
        renormalize: divides a token's top_k weights by their sum.
        shared_gate_proj: [S, H]. The shared expert needs this and the next two.
        shared_up_proj: [S, H].
        shared_down_proj: [H, S].
        shared_gate: [1, H]. The shared expert's output is scaled by sigmoid(x shared_gate^T).
        expert_map: [G], int32 or int64: each id's index in w1 and w2, or -1. Without it G is E.
        constant_weights: as in `anywarp.linear`, for all the weights.
        routing: its tensors become buffers of their own names, whose types `.to` leaves alone.
        mlp: its biases become parameters of their own names.
    """

    # Blocks that were pickled before these lack them.
    constant_weights = False
    _routing: Routing | None = None  # the settings, without the tensors
    _mlp: Mlp | None = None
    _has_wide_router = False

    router: Tensor
    w1: Weight
    w2: Weight
    shared_gate_proj: Weight | None
    shared_up_proj: Weight | None
    shared_down_proj: Weight | None
    shared_gate: Tensor | None
    expert_map: Tensor | None

    def __init__(
        self,
        router: Tensor,
        w1: Weight,
        w2: Weight,
        top_k: int,
        *,
        renormalize: bool = True,
        shared_gate_proj: Weight | None = None,
        shared_up_proj: Weight | None = None,
        shared_down_proj: Weight | None = None,
        shared_gate: Tensor | None = None,
        expert_map: Tensor | None = None,
        constant_weights: bool = False,
        routing: Routing | None = None,
        mlp: Mlp | None = None,
    ) -> None:
        super().__init__()
        check_kind("constant_weights", constant_weights, (bool,))
        self._routing, self._mlp = ROUTING.settings(routing), MLP.settings(mlp)
        weights = (router, w1, w2, shared_gate_proj, shared_up_proj, shared_down_proj, shared_gate)
        check_tensor("router", router, FLOATS)
        check_shape("router", router, ["G", "H"])
        dtype = tokens_dtype(weights[1:], mlp, router) or torch.bfloat16
        no_tokens = router.new_empty((0, router.shape[1]), dtype=dtype)
        check_block(no_tokens, (*weights, expert_map), routing, mlp)
        check_top_k(top_k, router.shape[0], renormalize)
        biases = [] if mlp is None else [(name, getattr(mlp, name)) for name in MLP.tensors]
        for name, weight in (*zip(WEIGHTS, weights), *biases):
            if isinstance(weight, WeightParts):
                setattr(self, name, weight)
                continue
            if weight is not None and not isinstance(weight, torch.nn.Parameter):
                weight = torch.nn.Parameter(weight, weight.requires_grad)
            self.register_parameter(name, weight)
        scales = self._input_scales()
        for name, scale in scales.items():
            check_scale_value(f"{name}'s input scale", scale)
        larger = _larger_scale(*map(scales.get, _READERS_OF_X))
        if larger is not None and isinstance(w1, QuantizedWeight):
            self.w1 = w1._allowing(larger)
        self.register_buffer("expert_map", expert_map)
        for name in () if routing is None else ROUTING.tensors:
            tensor = getattr(routing, name)
            self.register_buffer(name, None if tensor is None else tensor.detach())
        self.top_k = int(top_k)
        self.renormalize = bool(renormalize)
        self.constant_weights = constant_weights

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        layer: int | None = None,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        fp8_activations: bool = True,
    ) -> "MoE":
        """Loads one block of a checkpoint, as `anywarp run` does. Quantised weights stay so.

        A checkpoint that is damaged or not supported raises ValueError, which names the cause.

        Args:
            model: a folder, or a hub id, of which only the layer's files are downloaded.
            layer: from 0. None is the first with experts.
            device: None is PyTorch's default. The block passes through host memory.
            dtype: rounds the weights that are not quantised to it. None keeps them exact.
            revision: a hub id's branch, tag or commit.
            fp8_activations: False keeps them 16-bit, even where the checkpoint asks for FP8.
        """
        from anywarp._pretrained.loading import load_block  # which imports this module

        return load_block(cls, model, layer, device, dtype, revision, fp8_activations)

    @property
    def routing(self) -> Routing | None:
        """With the tensors that the block holds now."""
        routing: Routing | None = self._options(ROUTING, self._routing)
        return routing

    @property
    def mlp(self) -> Mlp | None:
        """Likewise."""
        mlp: Mlp | None = self._options(MLP, self._mlp)
        return mlp

    def _options(self, form: Form, settings: Any) -> Any:
        if settings is None:
            return None
        return form.join(settings, [getattr(self, name) for name in form.tensors])

    def _is_narrow(self) -> bool:
        return isinstance(self.w1, WeightParts) or self.w1.dtype.itemsize < 4

    def _is_other_layout(self, name: str) -> bool:
        return name == "expert_sets"

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        keys = [f"{prefix}{name}.input_scale" for name in _READERS_OF_X]
        held = {f"{prefix}{name}.input_scale": own for name, own in self._input_scales().items()}
        if (first := held.get(keys[0])) is not None and any(key in state_dict for key in keys):
            # A checkpoint may come a shard at a time, so w1's own is kept beside a larger one.
            own = state_dict.get(keys[0], getattr(self, "_own_scale", first))
            if is_usable_scale(scale_value(own) or 0):
                self._own_scale = own.clone()
            larger = _larger_scale(own, *(state_dict.get(key, held.get(key)) for key in keys[1:]))
            missing.extend({keys[0]} - state_dict.keys())
            state_dict = state_dict | {keys[0]: own if larger is None else larger.to(own.device)}
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **keywords: Any) -> Any:
        """What decides the routes follows the device alone, since rounding it would change them.

        A router of the experts' own type goes on following theirs. One that was wider is remembered
        as such, so that `.float().half()` leaves it too.
        """
        is_wide = self.router.dtype == torch.float32 and (
            self._is_narrow() or self._has_wide_router
        )
        self._has_wide_router = is_wide
        names = (*ROUTING.tensors, "router") if is_wide else ROUTING.tensors
        kept = [  # pruning and parametrisations keep a tensor under a longer name
            tensor
            for name, tensor in (*self.named_parameters(), *self.named_buffers())
            if name.removeprefix("parametrizations.").startswith(names)
        ]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype != tensor.dtype and any(tensor is other for other in kept):
                return tensor.to(converted.device)
            return converted

        return super()._apply(convert, *arguments, **keywords)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        router_input: Tensor | None = None,
    ) -> Any:
        """`norm` and `residual` are as in `anywarp.linear`.

        The router reads `router_input`, if given, in place of the hidden states. It has their shape
        and type, and the norm does not touch it.
        """
        alone = norm is None and residual is None
        first = _ops.NO_NORM if alone else norm_arguments(norm, residual)
        settings = self.top_k, self.renormalize, self.constant_weights
        if not is_compiling() and (held := self._held()) is not None:
            weights, expert_map, routing, mlp = held
            last = routing, mlp, router_input, False
            y = _native.moe(hidden_states, *weights, expert_map, *settings, *first, *last)
            if y is not None:
                return y if norm is None else without_normed(y)
        tensors = [getattr(self, name) for name in (*WEIGHTS, "expert_map")]
        options = self.routing, self.mlp, router_input
        y = checked_moe(hidden_states, tensors, *settings, norm, residual, *options)
        return y if norm is None else without_normed(y)

    def _held(self) -> tuple[Any, ...] | None:
        """The weights, the map and the options. Module's own look-ups would outlast a launch."""
        held, buffers, routing, mlp = self._parameters, self._buffers, self._routing, self._mlp
        if len(held) != len(WEIGHTS) + (0 if mlp is None else len(MLP.tensors)):
            state = self.__dict__
            held = held | {n: state[n] for n in WEIGHTS if isinstance(state.get(n), WeightParts)}
        try:
            if routing is not None:
                routing = ROUTING.join(routing, _routing_tensors_in(buffers))
            if mlp is not None:
                mlp = MLP.join(mlp, _mlp_tensors_in(held))
            return _weights_in(held), buffers["expert_map"], routing, mlp
        except KeyError:  # pruning or a parametrisation computes one for each call
            return None

    def extra_repr(self) -> str:
        return self._summary(self.w2.shape[0], self.w2)

    def _summary(self, experts: int, w2: Weight) -> str:
        _, hidden, width = w2.shape
        shared = 0 if self.shared_up_proj is None else self.shared_up_proj.shape[0]
        formats = "".join(f", {name}={w.format}" for name, w in self._quantized().items())
        options = "".join(
            f", {name}={list(value.shape) if isinstance(value, Tensor) else value}"
            for given in (self.routing, self.mlp)
            if given is not None
            for name, value in given._asdict().items()
            if isinstance(value, Tensor) or value != given._field_defaults[name]
        )
        return f"{hidden=}, {experts=}, {width=}, top_k={self.top_k}, {shared=}{options}{formats}"


def checked_moe(
    hidden_states: Tensor,
    tensors: Sequence[Any],
    top_k: int,
    renormalize: bool,
    constant: bool = False,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    routing: Routing | None = None,
    mlp: Mlp | None = None,
    router_input: Tensor | None = None,
    with_routes: bool = False,
) -> Any:
    """A call that the extension did not take, with the results that it would have given.

    `tensors` are MoE's seven weights and its map. `with_routes` takes no norm.
    """
    options = [*ROUTING.spread(routing), *MLP.spread(mlp)]
    router = tensors[0]
    dtype = tokens_dtype(tensors[1:7], mlp, router)
    x = _tokens_for("hidden_states", hidden_states, dtype)
    if norm is not None and x.dtype != hidden_states.dtype:
        # Under autocast the residual keeps its own type, as it would in PyTorch's layers.
        normed = rms_norm(hidden_states, norm, residual)
        first = (normed,) if isinstance(normed, Tensor) else normed
        settings = top_k, renormalize, constant, None, None, routing, mlp, router_input
        return (*first, checked_moe(first[0], tensors, *settings))
    check_tensor("hidden_states", x, HALVES if dtype is None else (dtype,), router)
    check_shape("hidden_states", x, ["T", router.shape[-1]])
    check_block(x, tensors, routing, mlp)
    check_top_k(top_k, router.shape[0], renormalize)
    router_x, shape = None, hidden_states.shape
    if router_input is not None:
        router_x = _tokens_for("router_input", router_input, x.dtype)
        check_tensor("router_input", router_x, (x.dtype,), x)
        check_shape("router_input", router_input, shape)
    operands = ([x, router], tensors[1:6])
    rest = (*tensors[6:], top_k, renormalize, constant)
    if with_routes:
        y, *routes = _ops.call("moe_with_routes", *operands, *rest, router_x, *options)
        return y.view(shape), *routes
    if norm is None:
        return _ops.call("moe", *operands, *rest, router_x, *options).view(shape)
    first = checked_norm(hidden_states, norm, residual)
    tokens, total, y = _ops.call("normed_moe", *operands, *rest, *first, router_x, *options)
    return tuple(t.view(shape) for t in ((tokens, y) if residual is None else (tokens, total, y)))
