"""Brings our quantizer in where it is needed. It imports transformers, which `anywarp` must not."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from torch import nn

from anywarp.integrations.after_import import after_import
from anywarp.integrations.transformers.choosing import MODELS_MODULE
from anywarp.integrations.transformers.saved import container

REGISTRY_MODULE = "transformers.quantizers.auto"


def _diverting(kind: Any) -> type:
    """transformers picks a config's class by quant_method, and takes no second one for a method."""

    class Diverting(kind):  # type: ignore[misc]
        @classmethod
        def from_dict(cls, config: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
            if not container.is_ours(config):
                return kind.from_dict(config, *arguments, **keywords)
            from anywarp.integrations.transformers.saved.quantizer import AnywarpConfig

            return AnywarpConfig(**config)

    return Diverting


def _divert(module: ModuleType) -> None:
    configs = getattr(module, "AUTO_QUANTIZATION_CONFIG_MAPPING", {})
    for method in container.MARKED_KEYS.keys() & configs.keys():
        configs[method] = _diverting(configs[method])


def register() -> None:
    after_import(REGISTRY_MODULE, _divert)


def _models(root: nn.Module) -> list[Any]:
    """The outermost of transformers' models in it."""
    if isinstance(root, getattr(sys.modules.get(MODELS_MODULE), "PreTrainedModel", ())):
        return [root]
    return [model for child in root.children() for model in _models(child)]


def attach(root: nn.Module) -> None:
    """A model that has another quantizer keeps it, and then cannot be saved."""
    for model in _models(root):
        from anywarp.integrations.transformers.saved import quantizer

        if getattr(model, "hf_quantizer", None) is None:
            quantizer.attach(model)


def detach(root: nn.Module) -> None:
    ours = container.NAME, container.PUBLISHED
    for model in root.modules():
        held = vars(model).get("hf_quantizer")
        if held is not None and held.quantization_config.quant_method in ours:
            held.remove_quantization_config(model)
