"""What all kinds of layer need of the engine: its registry, its settings and its compile cache."""

from __future__ import annotations

import hashlib
import re
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

from anywarp import _native
from anywarp._checks import HALVES
from anywarp.integrations import fused
from anywarp.integrations.vllm import fusion
from anywarp.integrations.vllm.decisions import announce, attempt, first_that_holds, leave


def register(ours: type) -> str | None:
    """Has vLLM build this subclass in place of the class of the same name."""
    present = op_registry_oot.get(ours.__name__)
    if present is None:
        PluggableLayer.register_oot(ours, name=ours.__name__)
    elif present is not ours:
        return f"{present.__module__} has already replaced vLLM's {ours.__name__}"
    return None


def steps_aside(layer: Any, theirs: type) -> bool:
    """With LoRA, makes this layer and all later ones vLLM's own. It picks an adapter's layers by
    their registered classes, and would pass over its subclasses of those that we replace."""
    if getattr(get_current_vllm_config_or_none(), "lora_config", None) is None:
        return False
    for name, kind in list(op_registry_oot.items()):
        if kind.__module__.startswith(f"{__package__}."):
            del op_registry_oot[name]
    layer.__class__ = theirs
    leave("the model", "LoRA is on")
    return True


def follow_invariance() -> None:
    """As a layer is built, so that its trial is in that mode too."""
    if envs.VLLM_BATCH_INVARIANT:
        _native.set_batch_invariant(True)
    if _native.is_batch_invariant():
        announce("in its batch-invariant mode")


def why_not_here(config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    offload = config.offload_config
    return first_that_holds(
        {
            "anywarp is known to be faster only on Hopper GPUs": not fused.is_hopper(device),
            f"its type is {dtype}, not bf16 or fp16": dtype not in HALVES,
            "weights are offloaded": (
                offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
            ),
            "additional_config is not a dict": not isinstance(config.additional_config, dict),
        }
    )


def why_quantized(method: Any) -> str:
    """The reason to leave a layer to this method or scheme, which only its name describes."""
    name = type(method).__name__
    if re.search(r"W\dA8", name):
        return f"its checkpoint asks for 8-bit activations ({name})"
    return f"anywarp is not known to be faster at every size than {name}"


def add_fusion(config: Any, device: torch.device, dtype: torch.dtype) -> None:
    """As a layer is built: vLLM reads its compiler's passes before it loads the weights."""
    runs_here = why_not_here(config, device, dtype) is None
    if runs_here and (reason := attempt(fusion.install, config)):
        leave("the norms", reason)


def take(config: Any, name: str, kind: str) -> None:
    """Notes that a layer is ours. vLLM keys its compiled graphs by the config, and would otherwise
    load one that was made with other layers taken, or none, or in the other mode."""
    announce(kind)
    earlier = config.additional_config.get("anywarp", _native.version)
    mode = _native.is_batch_invariant()
    digest = hashlib.sha256(f"{earlier} {name} {kind} {mode}".encode()).hexdigest()
    config.additional_config = {**config.additional_config, "anywarp": digest}
