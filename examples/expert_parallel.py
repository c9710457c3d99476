"""A MoE block whose experts are dealt out to the ranks. Every rank sees every token.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import torch
import torch.distributed as dist
from parallel_common import HIDDEN, TOKENS, TOP_K, compare, join_ranks, load_block

import anywarp
from anywarp.distributed import shard_expert_parallel

device = join_ranks()
router, weights = load_block()
x = torch.randn(TOKENS, HIDDEN).to(device, torch.bfloat16)

# A route to another rank's expert adds nothing here, so the ranks' outputs add up.
shard = shard_expert_parallel(rank=dist.get_rank(), world_size=dist.get_world_size(), **weights)
y = anywarp.MoE(router, top_k=TOP_K, **shard).to(device)(x).float()
dist.all_reduce(y)
compare("block", y, anywarp.MoE(router, top_k=TOP_K, **weights).to(device)(x))

dist.destroy_process_group()
