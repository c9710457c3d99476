"""A model that compressed-tensors has loaded, and that it widens to 16 bits at the first call."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

COMPRESSORS_MODULE = "compressed_tensors.compressors.base"
HOOK = "ct_decompress_hook"  # of the model, until it has run


def _widen(model: Any, _: object) -> None:
    for module in model.modules():
        status = vars(module).get("quantization_status")
        if getattr(status, "value", status) == "compressed":
            sys.modules[COMPRESSORS_MODULE].decompress_module(module)
    vars(model).pop(HOOK).remove()


def replace_hook(root: nn.Module) -> None:
    """That package's own also wraps each module for offloading, which would undo every patch."""
    for model in root.modules():
        if HOOK in vars(model) and not any(weight.is_meta for weight in model.parameters()):
            vars(model)[HOOK].remove()
            vars(model)[HOOK] = model.register_forward_pre_hook(_widen)
