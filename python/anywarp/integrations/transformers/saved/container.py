"""The checkpoint: AWQ's for int4 and fine-grained FP8's, with each expert's matrices apart.

transformers' own quantizers misread most such experts, and only warn. So one key of the config has
a value that they reject by name, and that other readers ignore.
"""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from anywarp._quantized import QuantizedWeight
from anywarp._tables import FP8_BLOCK

NAME = "anywarp"
PUBLISHED = "anywarp-published"  # the quant_method of a model from `load_model`
MARKED_KEYS = {"awq": "backend", "fp8": "scale_fmt"}  # by quant_method
TENSORS = {"int4": ("qweight", "scales", "qzeros"), "fp8": ("weight", "weight_scale_inv")}
SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
MATRICES = {"gate_up_proj": (0, 1), "up_proj": (1,), "down_proj": (2,)}  # within a spelling


def is_ours(config: Mapping[str, Any]) -> bool:
    return config.get(MARKED_KEYS.get(config.get("quant_method", ""), "")) == NAME


def describe(format: str, group_size: int) -> dict[str, Any]:
    if format == "int4":
        method = "awq"
        keys = {"version": "gemm", "bits": 4, "group_size": group_size, "zero_point": True}
    else:
        method = "fp8"
        keys = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [*FP8_BLOCK]}
    return {"quant_method": method, MARKED_KEYS[method]: NAME, **keys}


def format_in(config: Mapping[str, Any]) -> tuple[str, int]:
    """Undoes `describe`."""
    found = ("int4", config.get("group_size", 0))
    if config["quant_method"] == "fp8":
        found = ("fp8", FP8_BLOCK[1])
    for key, value in describe(*found).items():
        if config.get(key) != value:
            raise ValueError(f"quantization_config has {key} {config.get(key)!r}, not {value!r}")
    return found


def _numbers(words: Tensor) -> Tensor:
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def _awq_words(numbers: Tensor) -> Tensor:
    """A word holds its even numbers, and then its odd ones."""
    ordered = numbers.unflatten(1, (-1, 4, 2)).mT.flatten(1)
    pairs: Tensor = ordered[:, 0::2] | ordered[:, 1::2] << 4
    return pairs.contiguous().view(torch.int32)


def _pieces(matrix: QuantizedWeight, count: int) -> list[Tensor]:
    stored = matrix.state_dict()
    if matrix.format == "int4":
        numbers = _numbers(stored["qweight"].T)[:, : matrix.shape[1]].T
        whole = _awq_words(numbers), stored["scales"], _awq_words(_numbers(stored["qzeros"]))
        parts = [tensor.chunk(count, 1) for tensor in whole]
    elif matrix._has_halves():
        parts = [stored["weight"].chunk(2), (stored["gate_scale_inv"], stored["up_scale_inv"])]
    elif count == 1 or matrix.shape[0] % (count * FP8_BLOCK[0]) == 0:
        parts = [stored[name].chunk(count) for name in TENSORS["fp8"]]
    else:
        raise ValueError(
            "an earlier anywarp rounded these experts in FP8 blocks that straddle gate and up, "
            "which no checkpoint holds: call anywarp.unpatch, and patch again"
        )
    return [tensor for run in zip(*parts) for tensor in run]


def _empty_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In one anonymous mapping, but each with its own storage, as safetensors requires."""
    *starts, size = 0, *accumulate(t.nbytes + -t.nbytes % 8 for t in tensors)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    return [
        torch.frombuffer(memory, dtype=t.dtype, count=t.numel(), offset=start).view(t.shape)
        for t, start in zip(tensors, starts)
    ]


def split(stack: QuantizedWeight, count: int) -> list[Tensor]:
    """The `TENSORS` of each of the `count` runs of rows of each matrix.

    All are made before any is filled. Made among the temporaries, or by malloc, they would leave
    as much memory resident after the save as they took.
    """
    indices = range(stack.shape[0])
    tensors = _empty_like(_pieces(stack[0], count) * len(indices))
    for tensor, piece in zip(tensors, (p for i in indices for p in _pieces(stack[i], count))):
        tensor.copy_(piece)
    return tensors


def join(runs: Sequence[Sequence[Tensor]], format: str, group_size: int) -> QuantizedWeight:
    """Undoes `split` for one matrix."""
    if format == "int4":
        parts = [QuantizedWeight.from_awq(*run, group_size=group_size) for run in runs]
    else:
        parts = [QuantizedWeight.from_fp8(*run) for run in runs]
    if any(part.format != format for part in parts):
        raise ValueError("weight_scale_inv lacks a scale for each 128 x 128 block")
    return QuantizedWeight.cat(parts) if len(parts) > 1 else parts[0]
