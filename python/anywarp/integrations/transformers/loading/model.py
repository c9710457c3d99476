"""`anywarp.load_model`. It imports transformers only when it is called."""

from __future__ import annotations

import importlib
import os
from functools import partial
from typing import Any

from anywarp._checks import check_kind
from anywarp.integrations.transformers.formats import withdraw_fp8_activations
from anywarp.integrations.transformers.patching import patch
from anywarp.integrations.transformers.saved import container

# Quantisers' own, which the reader heeds and transformers does not fetch.
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# The reader would know nothing of these.
REFUSED = ("config", "quantization_config", "state_dict", "variant", "gguf_file", "key_mapping")
DTYPES = ("dtype", "torch_dtype")
SHARDING = ("distributed_config", "device_mesh", "tp_plan", "tp_size")


def load_model(
    model: str | os.PathLike[str],
    model_class: Any = None,
    *,
    fp8_activations: bool = True,
    **options: Any,
) -> Any:
    """Loads a transformers model whose quantised experts and linear layers stay so, and patches it.

    They go from the files into anywarp's formats a layer at a time, and are never widened. A
    checkpoint that is damaged or not supported raises ValueError, which names the cause.

    Args:
        model: a folder or a hub id.
        model_class: whose `from_pretrained` is called. None is AutoModelForCausalLM.
        fp8_activations: False keeps them 16-bit, even where the checkpoint asks for FP8.
        options: for that call, such as `device_map`, `dtype` or `revision`.
    """
    import transformers

    from anywarp.integrations.transformers.loading import damage

    importlib.import_module("anywarp.integrations.transformers.loading.quantizer")  # registers it

    check_kind("fp8_activations", fp8_activations, (bool,))
    for name in (*REFUSED, *SHARDING):
        if options.get(name) is not None:
            raise ValueError(f"anywarp.load_model does not take {name}")
    hub = {name: options[name] for name in HUB_OPTIONS if name in options}
    remote = {k: options[k] for k in ("trust_remote_code", "force_download") if k in options}
    damage.refuse_adapter(model, hub)
    read_config = partial(transformers.AutoConfig.from_pretrained, model, **hub, **remote)
    config = read_config()
    text = config.get_text_config(decoder=True)
    stored = vars(config).get("quantization_config") or vars(text).get("quantization_config") or {}
    settings = [damage.find_file(model, name, hub) for name in SETTINGS_FILES]
    is_quantised = bool(stored or any(settings))
    damage.check_files(model, config, hub, is_quantised)

    is_published = is_quantised and not container.is_ours(stored)
    if is_published:
        # Given a config, `from_pretrained` would not apply the options that change it.
        if changes := [name for name in options if hasattr(config, name) and name not in DTYPES]:
            config = read_config(**{name: options.pop(name) for name in changes})
        vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
        config.quantization_config = {"quant_method": container.PUBLISHED, "stored": stored}
        options["config"] = config
    gives_info = options.pop("output_loading_info", False)
    load = (model_class or transformers.AutoModelForCausalLM).from_pretrained
    loaded, info = load(model, output_loading_info=True, **options)
    damage.check_complete(loaded, info["missing_keys"])
    if not is_quantised:
        patch(loaded)
    elif is_published and not fp8_activations:
        withdraw_fp8_activations(loaded)
    return (loaded, info) if gives_info else loaded
