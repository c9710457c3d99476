"""Asymmetric GPTQ matrices as each tool stores them, with zero points of 0 among the rest."""

import json
from typing import Any

import torch
from torch import Tensor

from anywarp import QuantizedWeight, quantize

ASYMMETRIC = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
GPTQMODEL = {"meta": {"quantizer": ["optimum:2.0.0", "gptqmodel:7.7.0"]}}
MARKS: dict[str, dict[str, Any]] = {
    "qllm": {"version": "GPTQ"},
    "qllm-compatible": {"version": "GPTQ", "COMPATIBLE_WITH_AUTOGPTQ": 1},
    "unnamed": {},  # which is given no zero point of 0, but for the last of a word
    "gptqmodel": {"checkpoint_format": "gptq", **GPTQMODEL},
}


def fixture_config(metadata: dict[str, str]) -> dict[str, Any]:
    """The files hold what packers made. GPTQModel adds its name when it saves a whole model."""
    config: dict[str, Any] = json.loads(metadata["quantization_config"])
    return config | (GPTQMODEL if "gptqmodel" in metadata["packages"] else {})


def words_of(numbers: Tensor) -> Tensor:
    """A sum, so that a number of -1 borrows from the next."""
    return (numbers.unflatten(-1, (-1, 8)) * 16 ** torch.arange(8)).sum(-1).to(torch.int32)


def in_activation_order(weight: Tensor, group: int) -> QuantizedWeight:
    """Rounds each matrix to int4 in an order of its own."""
    order = torch.rand(*weight.shape[:-2], 1, weight.shape[-1]).argsort()
    state = quantize(weight.cpu().take_along_dim(order, -1), "int4", group_size=group).state_dict()
    places = order.argsort()
    numbers = state["qweight"].mT[..., None] >> torch.arange(0, 32, 4) & 15
    numbers = numbers.flatten(-2).take_along_dim(places, -1)
    qweight = words_of(torch.nn.functional.pad(numbers, (0, -numbers.shape[-1] % 8))).mT
    stored = (
        qweight.to(weight.device),
        state["scales"],
        state["qzeros"],
        places.squeeze(-2) // group,
    )
    return QuantizedWeight.from_gptq(*stored, group_size=group, checkpoint_format="gptq_v2")


def written_by(
    writer: str, rows: int, columns: int, group: int = 32, shuffled: bool = False
) -> tuple[Tensor, dict[str, Tensor]]:
    """The weights that are meant, and the tensors."""
    numbers, zeros = (
        torch.randint(16, (rows, columns)),
        torch.randint(16, (-(-columns // group), rows)),
    )
    zeros[0, :16] = torch.tensor([0, 5, 0, 0, 15, 9, 0, 1, 3, 0, 1, 1, 8, 15, 0, 0])
    if writer == "unnamed":
        zeros.view(-1, 8)[:, :7].clamp_(min=1)
    scales = ((0.5 + torch.rand(zeros.shape)) / 8 / columns**0.5).half()
    g_idx = (torch.randperm(columns) if shuffled else torch.arange(columns)) // group
    stored = {"qllm": zeros, "gptqmodel": zeros - 1}.get(writer, (zeros - 1) % 16)
    return (numbers - zeros[g_idx].T) * scales[g_idx].T.double(), {
        "qweight": words_of(numbers).T.contiguous(),
        "scales": scales,
        "qzeros": words_of(stored),
        "g_idx": g_idx.int(),
    }
