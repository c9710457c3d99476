"""The matrix work of mixture-of-experts models on PyTorch's tensors, for inference."""

import pkgutil

# In a checkout, the compiled part lies in the build folder.
__path__ = pkgutil.extend_path(__path__, __name__)

from anywarp._invariance import is_batch_invariant, set_batch_invariant
from anywarp._moe import MoE, fused_experts, route
from anywarp._native import version as __version__
from anywarp._norm import Norm, rms_norm
from anywarp._options import Mlp, Routing
from anywarp._products import gemv, grouped_linear, linear, matmul
from anywarp._quantized import QuantizedWeight
from anywarp._rounding import quantize
from anywarp.distributed import linear_allreduce
from anywarp.integrations.transformers import experts as _transformers_experts
from anywarp.integrations.transformers.loading.model import load_model
from anywarp.integrations.transformers.patching import PatchReport, patch, unpatch
from anywarp.integrations.transformers.saved import joining as _transformers_saved
from anywarp.integrations.vllm.plugin import enable_vllm

_transformers_experts.register()
_transformers_saved.register()

__all__ = [
    "Mlp",
    "MoE",
    "Norm",
    "PatchReport",
    "QuantizedWeight",
    "Routing",
    "__version__",
    "enable_vllm",
    "fused_experts",
    "gemv",
    "grouped_linear",
    "is_batch_invariant",
    "linear",
    "linear_allreduce",
    "load_model",
    "matmul",
    "patch",
    "quantize",
    "rms_norm",
    "route",
    "set_batch_invariant",
    "unpatch",
]
