"""A block whose routed experts differ in format, as when a few of them stay 16-bit."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anywarp import _native, _ops
from anywarp._block_checks import WEIGHTS, tokens_dtype
from anywarp._holder import HoldsQuantized
from anywarp._moe import MoE, _tokens_for, checked_moe, fused_experts
from anywarp._norm import Norm, norm_arguments, rms_norm
from anywarp._options import Mlp, Routing
from anywarp._parts import Weight, WeightParts
from anywarp._torch import is_compiling

OF_A_SET = ("w1", "w2", "expert_map")
Sets = Sequence[tuple[Weight, Weight, Tensor]]


def terms_of(sets: Sets, x: Tensor, weights: Tensor, ids: Tensor, mlp: Mlp | None) -> list[Tensor]:
    """The library takes one format a call, so each set is a call of its own."""
    return [fused_experts(x, w1, w2, weights, ids, expert_map=own, mlp=mlp) for w1, w2, own in sets]


def sum_of(first: Tensor, *others: Tensor) -> Tensor:
    """It is rounded once. PyTorch adds two terms in fp32 by itself."""
    total: Tensor = sum(others, first if len(others) == 1 else first.float())
    return total.to(first.dtype)


def block_of_sets(
    states: Tensor,
    sets: Sets,
    rest: Sequence[Any],
    top_k: int,
    renormalize: bool,
    constant: bool = False,
    routing: Routing | None = None,
    mlp: Mlp | None = None,
    router_input: Tensor | None = None,
) -> Tensor:
    """`rest` is the router and the shared expert's four weights, which run with the first set.

    Only that one routes: two kernels could settle a near tie in different ways.
    """
    (w1, w2, expert_map), others, (router, *shared) = sets[0], sets[1:], rest
    tensors = [router, w1, w2, *shared, expert_map]
    settings, options = (top_k, renormalize, constant), (routing, mlp, router_input)
    # Under autocast a later set may be the only one to ask for a type.
    matrices = [*shared, *(weight for own in sets for weight in own[:2])]
    x = _tokens_for("hidden_states", states, tokens_dtype(matrices, mlp, router))
    tokens, results = x.view(states.shape), None
    if not is_compiling():
        results = _native.moe_with_routes(
            tokens, *tensors, *settings, *_ops.NO_NORM, *options, False
        )
    if results is None:
        results = checked_moe(tokens, tensors, *settings, None, None, *options, True)
    y, weights, ids = results
    return sum_of(y, *terms_of(others, tokens, weights, ids, mlp))


class ExpertSet(HoldsQuantized):
    """Experts of one format, and the map that finds them, as `fused_experts` takes them."""

    w1: Weight
    w2: Weight
    expert_map: Tensor

    def __init__(self, w1: Weight, w2: Weight, expert_map: Tensor) -> None:
        super().__init__()
        self.w1, self.w2 = (
            w if isinstance(w, WeightParts) else torch.nn.Parameter(w, requires_grad=False)
            for w in (w1, w2)
        )
        self.register_buffer("expert_map", expert_map)

    def extra_repr(self) -> str:
        formats = "".join(f", {name}={w.format}" for name, w in self._quantized().items())
        return f"experts={self.w2.shape[0]}{formats}"


class MixedMoE(MoE):
    """It has `expert_sets`, and no `w1` or `w2`, which would pass for all the experts."""

    def __init__(self, expert_sets: Sequence[Mapping[str, Any]], **block: Any) -> None:
        super().__init__(**expert_sets[0], **block)
        for name in OF_A_SET:
            delattr(self, name)
        self.expert_sets: Any = torch.nn.ModuleList(ExpertSet(**own) for own in expert_sets)

    def _is_narrow(self) -> bool:
        return True

    def _is_other_layout(self, name: str) -> bool:
        return name in OF_A_SET

    def __getattr__(self, name: str) -> Any:
        if name in OF_A_SET and "expert_sets" in self._modules:
            raise AttributeError(
                f"this block's experts differ in format, so it has no {name}: each of its "
                "expert_sets has a w1, a w2 and an expert_map"
            )
        return super().__getattr__(name)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        router_input: Tensor | None = None,
    ) -> Any:
        if norm is None:
            norm_arguments(norm, residual)  # which refuses a residual alone
            return self._sum_of_sets(hidden_states, router_input)
        normed = rms_norm(hidden_states, norm, residual)
        if residual is None:
            return self._sum_of_sets(normed, router_input)
        return self._sum_of_sets(normed[0], router_input), normed[1]

    def _sum_of_sets(self, states: Tensor, router_input: Tensor | None) -> Tensor:
        sets = [(own.w1, own.w2, own.expert_map) for own in self.expert_sets]
        rest = [getattr(self, name) for name in WEIGHTS if name not in OF_A_SET]
        settings = self.top_k, self.renormalize, self.constant_weights
        return block_of_sets(states, sets, rest, *settings, self.routing, self.mlp, router_input)

    def extra_repr(self) -> str:
        return self._summary(self.router.shape[0], self.expert_sets[0].w2)
