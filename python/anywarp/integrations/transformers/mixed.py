"""Experts that differ in format, in a module that has one parameter for all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anywarp._norm import Norm, rms_norm
from anywarp._pretrained.mixed import MixedMoE, Sets, block_of_sets
from anywarp._quantized import QuantizedWeight


@dataclass(eq=False, repr=False)
class MixedStack:
    """Stands for a `QuantizedWeight` [E, N, K]. It is none, so that no call takes it for one."""

    stacks: list[Tensor | QuantizedWeight]  # one for each set
    maps: list[Tensor]
    members: list[list[int]]  # each set's experts, which the maps hold only on the device

    @staticmethod
    def of(block: MixedMoE, name: str) -> MixedStack:
        maps = [own.expert_map for own in block.expert_sets]
        stacks = [getattr(own, name) for own in block.expert_sets]
        members = [(own >= 0).nonzero()[:, 0].tolist() for own in maps]
        return MixedStack(
            [w.detach() if isinstance(w, Tensor) else w for w in stacks], maps, members
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.maps[0]), *self.stacks[0].shape[1:]

    @property
    def device(self) -> torch.device:
        return self.maps[0].device

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self.stacks)

    def to(self, device: torch.device) -> MixedStack:
        stacks = [stack.to(device) for stack in self.stacks]
        return replace(self, stacks=stacks, maps=[own.to(device) for own in self.maps])

    def cast(self, dtype: torch.dtype) -> MixedStack:
        """Those that are not quantised follow the model's type."""
        return replace(
            self, stacks=[w.to(dtype) if isinstance(w, Tensor) else w for w in self.stacks]
        )

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(self.shape, dtype=dtype, device=self.device)
        for stack, experts in zip(self.stacks, self.members):
            for index, expert in enumerate(experts):
                one = stack[index]
                whole[expert] = one if isinstance(one, Tensor) else one.dequantize(dtype)
        return whole

    def __repr__(self) -> str:
        formats = [str(w.dtype) if isinstance(w, Tensor) else w.format for w in self.stacks]
        return f"MixedStack({', '.join(formats)}, shape={list(self.shape)}, device={self.device})"


def is_mixed(w1: object, w2: object) -> bool:
    return isinstance(w1, MixedStack) or isinstance(w2, MixedStack)


def sets_of(w1: object, w2: object) -> Sets:
    if not (isinstance(w1, MixedStack) and isinstance(w2, MixedStack) and w1.members == w2.members):
        raise ValueError(
            "these experts differ in format, and only one of their two weights was replaced: "
            "call anywarp.unpatch first"
        )
    return list(zip(w1.stacks, w2.stacks, w1.maps))


def block(
    x: Tensor,
    tensors: Sequence[Any],
    *settings: Any,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `fused.block`."""
    router, w1, w2, *shared, _ = tensors
    first: Any = x if norm is None else rms_norm(x, norm, residual)
    normed, total = (first, x) if isinstance(first, Tensor) else first
    y = block_of_sets(normed, sets_of(w1, w2), [router, *shared], *settings, **options)
    return y, normed, total
