"""What the torchrun examples share."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

TOKENS, HIDDEN, EXPERTS, WIDTH, SHARED_WIDTH, TOP_K = 16, 256, 10, 128, 192, 4


def join_ranks() -> torch.device:
    """On NCCL if each of this host's processes can have a GPU, or else on gloo and the CPU."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def random(*shape: int) -> Tensor:
    return (torch.randn(shape) / math.sqrt(shape[-1])).bfloat16()


def load_block() -> tuple[Tensor, dict[str, Any]]:
    """The router and the other weights, on the CPU. Like a checkpoint, alike on every rank."""
    torch.manual_seed(0)
    return random(EXPERTS, HIDDEN), {
        "w1": random(EXPERTS, 2 * WIDTH, HIDDEN),
        "w2": random(EXPERTS, HIDDEN, WIDTH),
        "shared_gate_proj": random(SHARED_WIDTH, HIDDEN),
        "shared_up_proj": random(SHARED_WIDTH, HIDDEN),
        "shared_down_proj": random(HIDDEN, SHARED_WIDTH),
        "shared_gate": random(1, HIDDEN),
    }


def compare(name: str, sharded: Tensor, whole: Tensor) -> None:
    error = float((sharded.float() - whole.float()).norm() / whole.float().norm())
    if not error < torch.finfo(whole.dtype).eps:
        raise SystemExit(f"{name} is off by {error:.1e} on rank {dist.get_rank()}")
    if dist.get_rank() == 0:
        ranks = f"{dist.get_world_size()} ranks on {dist.get_backend()}"
        print(f"{name}: {ranks} are within {error:.1e} of one device")
