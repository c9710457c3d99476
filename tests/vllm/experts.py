"""Experts as a checkpoint holds them, and their result in float64."""

from typing import Any

import torch
from torch.nn.functional import silu

HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 48, 8, 2
SIZES = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def normal(*shape: int, seed: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def make_call(tokens: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Hidden states and router logits."""
    return normal(tokens, HIDDEN, seed=4, dtype=dtype), normal(tokens, EXPERTS, seed=5)


def top_routes(logits: torch.Tensor, renormalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = logits.double().softmax(dim=1).topk(TOP_K)
    return weights / weights.sum(dim=1, keepdim=True) if renormalize else weights, ids


def sigmoid_routes(gating_output: torch.Tensor, topk: int, **_: Any) -> tuple[Any, Any]:
    weights, ids = gating_output.sigmoid().topk(topk)
    return weights, ids.int()


def best_group_only(logits: torch.Tensor, groups: int) -> torch.Tensor:
    group = torch.arange(EXPERTS) // (EXPERTS // groups)
    return logits.masked_fill(group != group[logits.argmax(dim=1, keepdim=True)], -torch.inf)


class Checkpoint:
    def __init__(self, dtype: torch.dtype) -> None:
        self.shards = {
            "w1": (normal(EXPERTS, WIDTH, HIDDEN, seed=1) / HIDDEN**0.5).to(dtype),
            "w3": (normal(EXPERTS, WIDTH, HIDDEN, seed=2) / HIDDEN**0.5).to(dtype),
            "w2": (normal(EXPERTS, HIDDEN, WIDTH, seed=3) / WIDTH**0.5).to(dtype),
        }

    def load_into(self, layer: Any) -> None:
        """Through vLLM's own loader, which decides the layout."""
        for shard, stack in self.shards.items():
            name = "w2_weight" if shard == "w2" else "w13_weight"
            for expert, weight in enumerate(stack):
                layer.weight_loader(getattr(layer, name), weight, name, shard, expert)
        layer.quant_method.process_weights_after_loading(layer)

    def result(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        gate, up, down = (stack.double()[ids.long()] for stack in self.shards.values())
        column = x.double()[:, None, :, None]
        outputs = down @ (silu(gate @ column) * (up @ column))
        return (outputs[..., 0] * weights[..., None]).sum(dim=1)


def assert_close(y: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    """The tolerance of docs/numerics.md, relative to each element's size plus its row's."""
    assert (y.dtype, y.shape) == (dtype, expected.shape)
    scale = expected.abs() + expected.square().mean(dim=-1, keepdim=True).sqrt()
    assert ((y - expected).abs() <= (2 * torch.finfo(dtype).eps + 2**-16) * scale).all()
