"""The matrix work of mixture-of-experts models on PyTorch's tensors, for inference."""

import pkgutil

# In a checkout, the compiled part lies in the build folder.
__path__ = pkgutil.extend_path(__path__, __name__)

from anywarp._moe import MoE, fused_experts, route
from anywarp._native import version as __version__
from anywarp._products import gemv, grouped_linear, linear, matmul
from anywarp.distributed import linear_allreduce

__all__ = [
    "MoE",
    "__version__",
    "fused_experts",
    "gemv",
    "grouped_linear",
    "linear",
    "linear_allreduce",
    "matmul",
    "route",
]
