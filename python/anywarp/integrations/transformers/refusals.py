"""Reasons to leave a module to its own code. Each function returns one, or None.

Weights, hooks and children can change at any time, so these run on every call. They read the
modules' dictionaries, because `nn.Module.__getattr__` is several times slower.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from anywarp import _native
from anywarp._checks import FLOATS
from anywarp._torch import autocast_dtype, is_autocasting, is_compiling
from anywarp.integrations.transformers.origins import recorded_name

CAPTURE_MODULE = "transformers.utils.output_capturing"
# Gradient checkpointing puts it on the embeddings. It changes no value.
GRADIENT_HOOK = ("transformers.modeling_utils", "make_inputs_require_grads")
# To torch.compile, a buffer's type is Buffer.
PLAIN_TENSORS = (nn.Parameter, Tensor, getattr(nn, "Buffer", Tensor))


def why_not_tensors(tensors: Sequence[Tensor | None], names: Sequence[str]) -> str | None:
    """We need ordinary tensors of one floating type, on one CPU or GPU."""
    first = None
    for tensor, name in zip(tensors, names):
        if tensor is None:
            return f"{name} is not an ordinary parameter"
        if type(tensor) not in PLAIN_TENSORS:
            return f"{name} is a {type(tensor).__name__}, as quantised and sharded tensors are"
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"{name} is sparse or nested"
        dtype, device = kind = tensor.dtype, tensor.device
        if first is not None and kind == first:
            continue
        if dtype not in FLOATS:
            return f"{name} is {dtype}, not bf16, fp16 or fp32"
        if not (tensor.is_cuda or tensor.is_cpu):
            return f"{name} is on the {device} device, not on the CPU or a GPU"
        if first is not None:
            return f"{name} is {dtype} on {device}, but {names[0]} is {first[0]} on {first[1]}"
        first = kind
    return None


def why_not_beside(
    tensor: Any, name: str, like: Tensor, dtypes: Collection[torch.dtype] = (torch.float32,)
) -> str | None:
    """Of a tensor that may have one of `dtypes` in place of the tokens' type."""
    if reason := why_not_tensors((tensor if isinstance(tensor, Tensor) else None,), (name,)):
        return reason
    if tensor.device != like.device or (tensor.dtype != like.dtype and tensor.dtype not in dtypes):
        return (
            f"{name} is {tensor.dtype} on {tensor.device}, but the experts are {like.dtype} on "
            f"{like.device}"
        )
    return None


def why_not_thread(weight: Tensor) -> str | None:
    """Of the settings that hold for every module."""
    hooks = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return "a global hook watches every module"
    if is_autocasting() and autocast_dtype(weight) not in (None, weight.dtype):
        return "autocast asks for another type than the weights'"
    return None


def wanted_outputs() -> Collection[str]:
    """Those that transformers is recording in this call."""
    return sys.modules[CAPTURE_MODULE]._active_collector.get() or ()


def has_hook(module: nn.Module, but_recorder_of: str = "") -> bool:
    for hook in module._forward_hooks.values():
        source = getattr(hook, "__module__", None)
        if source != CAPTURE_MODULE:
            if (source, getattr(hook, "__name__", None)) != GRADIENT_HOOK:
                return True
        # transformers' recorders stay for good once any output_ option was used.
        elif wanted := wanted_outputs():
            name = recorded_name(hook)
            if name is None or (name in wanted and name != but_recorder_of):
                return True
    return bool(module._forward_pre_hooks)


def needs_gradients(x: Tensor, module: nn.Module) -> bool:
    """anywarp has no backward pass, and the model's own code has. Only a lost mode is news."""
    if not torch.is_grad_enabled():
        return False
    needs = x.requires_grad or any(p.requires_grad for p in module.parameters())
    if needs and not is_compiling() and _native.is_batch_invariant():
        warn_left(module, "it needs gradients, and so is not batch-invariant; use torch.no_grad()")
    return needs


def warn_left(module: nn.Module, reason: str) -> None:
    if not is_compiling():
        message = f"anywarp leaves {type(module).__name__} to transformers for now: {reason}"
        warnings.warn(message, stacklevel=1)


def is_own_forward(module: nn.Module, forward: object) -> bool:
    return (
        isinstance(forward, MethodType)
        and forward.__self__ is module
        and forward.__func__ is type(module).forward
    )


def has_other_forward(module: nn.Module) -> bool:
    """Whether the instance overrides `forward`, other than as `device_map` does to move inputs."""
    state = module.__dict__
    if "forward" not in state or is_own_forward(module, state["forward"]):
        return False
    forward, hook = state["forward"], state.get("_hf_hook")
    return not (
        isinstance(forward, partial)
        and forward.func.__module__ == "accelerate.hooks"
        and type(hook).__name__ == "AlignDevicesHook"
        and not getattr(hook, "offload", True)
        and is_own_forward(module, state.get("_old_forward"))
    )
