"""Gemma 4's block, whose router and experts each read their own norm of the residual stream."""

from typing import Any

import torch
from torch import Tensor

from anywarp._checks import FLOATS, check_shape, check_tensor
from anywarp._moe import MoE
from anywarp._pretrained.mixed import MixedMoE


class NormedMoE(MoE):
    """It takes the residual stream alone, and rounds where transformers and the command do."""

    input_norm: Tensor
    router_input_scale: Tensor

    def __init__(
        self, input_norm: Tensor, router_input_scale: Tensor, epsilon: float, **block: Any
    ) -> None:
        super().__init__(**block)
        self.register_buffer("input_norm", input_norm)
        self.register_buffer("router_input_scale", router_input_scale)
        self.epsilon = epsilon

    def forward(self, hidden_states: Tensor) -> Any:  # type: ignore[override]
        check_tensor("hidden_states", hidden_states, FLOATS, self.input_norm)
        hidden = len(self.input_norm)
        check_shape("hidden_states", hidden_states, [*hidden_states.shape[:-1], hidden])
        dtype, wide = hidden_states.dtype, hidden_states.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon)
        scaled = (normed.to(dtype) * self.router_input_scale.float()).to(dtype)
        tokens = (normed * self.input_norm).to(dtype)
        return super().forward(tokens, router_input=scaled * hidden**-0.5)


class NormedMixedMoE(NormedMoE, MixedMoE):  # type: ignore[misc]
    """The same, with experts that differ in format."""
