"""Attention's output layer and a MoE block, each split by width over the ranks.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from parallel_common import HIDDEN, TOKENS, TOP_K, compare, join_ranks, load_block, random

import anywarp
from anywarp.distributed import shard_range, shard_tensor_parallel

device = join_ranks()
rank, world_size = dist.get_rank(), dist.get_world_size()
router, weights = load_block()

# Each rank has computed some of attention's heads, and holds their columns of the weight.
HEADS, HEAD_SIZE = 8, 64
heads = torch.randn(TOKENS, HEADS * HEAD_SIZE).to(device, torch.bfloat16)
o_proj, bias = random(HIDDEN, HEADS * HEAD_SIZE).to(device), random(HIDDEN).to(device)
own = shard_range(HEADS * HEAD_SIZE, rank, world_size, multiple=HEAD_SIZE)
x = anywarp.linear_allreduce(heads[:, own], o_proj[:, own], bias)
compare("linear", x, anywarp.linear(heads, o_proj, bias))

# One all-reduce covers the whole block, shared expert included.
shard = shard_tensor_parallel(rank=rank, world_size=world_size, **weights)
y = anywarp.MoE(router, top_k=TOP_K, **shard).to(device)(x).float()
dist.all_reduce(y)
compare("block", y, anywarp.MoE(router, top_k=TOP_K, **weights).to(device)(x))

dist.destroy_process_group()
