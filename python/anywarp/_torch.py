"""What differs between PyTorch's versions, and all that the extension takes from it."""

from collections.abc import Callable

import torch

from anywarp import _gradients, _parts

call_under_node = _gradients.call_under_node
WeightParts = _parts.WeightParts
Tensor = torch.Tensor
Parameter = torch.nn.Parameter
# By their names in the table of formats.
dtypes = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
    "int64": torch.int64,
    "uint8": torch.uint8,
    "fp8": torch.float8_e4m3fn,
    "int8-channel": torch.int8,
}
uint8 = torch.uint8
forward_ad = torch.autograd.forward_ad
is_grad_enabled = torch.is_grad_enabled
is_inference_mode_enabled = torch.is_inference_mode_enabled
is_autocasting = torch._C._is_any_autocast_enabled
is_tracing = torch._C._is_tracing
count_dispatch_modes = torch._C._len_torch_dispatch_stack
get_num_threads = torch.get_num_threads
increment_version = torch.autograd.graph.increment_version

# torch.compile's own code uses the first, which makes no Stream object.
current_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)

is_compiling: Callable[[], bool] = (
    getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
)
_AUTOCAST_TAKES_DEVICE = hasattr(torch, "get_autocast_dtype")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """None where autocast is off for the tensor's device."""
    if _AUTOCAST_TAKES_DEVICE:
        kind = tensor.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if tensor.is_cuda:
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
