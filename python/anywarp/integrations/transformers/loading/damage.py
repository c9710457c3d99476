"""Refuses checkpoints of which transformers would make a wrong model, or not name the fault."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import utils

from anywarp.integrations.transformers.loading.matching import holds_numbers

LFS_POINTER = b"version https://git-lfs"


def find_file(model: Any, name: str, hub: dict[str, Any]) -> str | None:
    found: str | None = utils.cached_file(
        model, name, _raise_exceptions_for_missing_entries=False, **hub
    )
    return found


def refuse_adapter(model: Any, hub: dict[str, Any]) -> None:
    has_config = find_file(model, utils.CONFIG_NAME, hub)
    if not has_config and find_file(model, utils.ADAPTER_CONFIG_NAME, hub):
        raise ValueError(f"{model} is only an adapter: load its base model, then call load_adapter")


def _weight_files(model: Any, config: Any, hub: dict[str, Any]) -> list[str]:
    """Those that `from_pretrained` will read, if they are safetensors."""
    own = getattr(config, "transformers_weights", None)
    for name in [own] if own else [utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME]:
        if ".safetensors" in name and (file := find_file(model, name, hub)):
            is_index = name.endswith(".json")
            return (
                utils.hub.get_checkpoint_shard_files(model, file, **hub)[0] if is_index else [file]
            )
    return []


def _open(file: str) -> Any:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        with open(file, "rb") as stream:
            if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ValueError(f"{file} is a Git LFS pointer: run git lfs pull") from None
        raise ValueError(f"{file} is truncated or damaged: {error}") from None


def _refuse_numbers(file: str, tensors: Any) -> None:
    """Without a config, transformers casts quantised numbers and drops their scales."""
    for key in tensors.keys():  # noqa: SIM118
        if holds_numbers(key, dtype := tensors.get_slice(key).get_dtype()):
            raise ValueError(
                f"{file}: {key} is quantised, as {dtype}, but config.json has no "
                "quantization_config"
            )


def check_files(model: Any, config: Any, hub: dict[str, Any], is_quantised: bool) -> None:
    for file in _weight_files(model, config, hub):
        with _open(file) as tensors:
            if not is_quantised:
                _refuse_numbers(file, tensors)


def check_complete(model: Any, missing: Collection[str]) -> None:
    """transformers makes up what is missing. Only a new task's head is meant to be."""
    head = model.get_output_embeddings()
    parts = [name for name, part in model.named_modules() if part in (model.base_model, head)]
    needed = tuple(f"{name}." if name else "" for name in parts)
    if lost := sorted(key for key in missing if key.startswith(needed)):
        more = f", and {len(lost) - 1} more" if len(lost) > 1 else ""
        raise ValueError(f"{model.name_or_path}: the checkpoint lacks {lost[0]}{more}")
