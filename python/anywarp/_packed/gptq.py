"""What a GPTQ matrix's tensors mean, which depends on the tool that wrote them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anywarp._checks import check_kind
from anywarp._packed.int4 import WHOLE_ROW

BITS = (4, 8)
FORMATS = ("gptq", "gptq_v2")
QLLM_FLAG = "COMPATIBLE_WITH_AUTOGPTQ"
ONES = 0x11111111


@dataclass(frozen=True)
class Form:
    """None stands for what nobody said. `writer` matters only to the classic layout."""

    group_size: Any
    bits: int
    layout: str | None
    writer: str | None = None
    symmetric: bool | None = None
    activation_order: bool | None = None


def form_of(
    config: Mapping[str, Any] | None, group_size: int | None, layout: str | None, bits: int | None
) -> Form:
    """From the checkpoint's config, or else from what the caller says."""
    if layout not in (None, *FORMATS):
        raise ValueError(f"checkpoint_format is {layout!r}, but must be 'gptq' or 'gptq_v2'")
    if bits not in (None, *BITS):
        raise ValueError(f"bits is {bits!r}, but must be 4 or 8")
    if config is None:
        if group_size is None:
            raise TypeError("config is missing: give the checkpoint's quantization_config")
        # "gptq" is also what people pass for a config that names no format, as QLLM's does.
        return Form(group_size, bits or 4, None if layout == "gptq" else layout)
    check_kind("config", config, (Mapping,))
    form = _read({key: value for key, value in config.items() if value is not None})
    for name, given, read in [
        ("group_size", group_size, form.group_size),
        ("bits", bits, form.bits),
        ("checkpoint_format", layout, form.layout),
    ]:
        if given not in (None, read):
            raise ValueError(f"{name} is {given!r}, but config calls for {read!r}")
    return form


def _word(config: Mapping[str, Any], key: str, allowed: tuple[str, ...]) -> str | None:
    word = str(config[key]).lower() if key in config else None
    if word not in (None, *allowed):
        raise ValueError(f"config has {key} {config[key]!r}, but needs {' or '.join(allowed)}")
    return word


def _flag(config: Mapping[str, Any], key: str, default: bool) -> bool:
    if config.get(key, default) not in (False, True):
        raise ValueError(f"config has {key} {config[key]!r}, but needs true or false")
    return bool(config.get(key, default))


def _is_by_gptqmodel(config: Mapping[str, Any]) -> bool:
    meta = config.get("meta")
    tools = meta.get("quantizer") if isinstance(meta, Mapping) else None
    names = tools if isinstance(tools, list) else [tools]
    return any(str(name).lower().startswith("gptqmodel:") for name in names)


def _read(config: Mapping[str, Any]) -> Form:
    for key in ("quant_method", "method"):
        _word(config, key, ("gptq",))
    if (bits := config.get("bits", config.get("w_bit"))) not in BITS:
        raise ValueError(f"config has bits {bits!r}, but needs 4 or 8")
    for key in ("is_marlin_format", "rotation", "adapter"):
        if config.get(key):
            raise ValueError(f"config has {key} {config[key]!r}, which is not supported")
    label = _word(config, "checkpoint_format", FORMATS) or _word(config, "format", FORMATS)
    layout = label or "gptq"
    _word(config, "format", (layout,))
    version = _word(config, "version", (layout,))
    symmetric, less_one = _flag(config, "sym", True), _flag(config, QLLM_FLAG, False)
    writer = "qllm" if less_one else "gptqmodel" if _is_by_gptqmodel(config) else None
    if less_one and layout == "gptq_v2":
        raise ValueError(f"config has {QLLM_FLAG}, which contradicts its format gptq_v2")
    # Only QLLM gives GPTQ a version. It stores the zero points themselves, unless it adds its flag.
    if version == "gptq" and not less_one and not symmetric:
        if label or writer:
            raise ValueError(
                "config does not tell who wrote the zero points: version is QLLM's key, which "
                "stores them as they are, but by its format or meta they are stored less one"
            )
        layout = "gptq_v2"
    group_size = config.get("group_size", config.get("q_group_size"))
    return Form(group_size, bits, layout, writer, symmetric, _flag(config, "desc_act", False))


def check_order(form: Form, g_idx: Tensor | None, omitted: bool) -> None:
    """Only a g_idx shows activation order."""
    if form.group_size == WHOLE_ROW:
        return
    if g_idx is None and form.activation_order:
        raise ValueError("g_idx is missing, but config has desc_act")
    # gptq_v2 without a g_idx is the form of state_dict().
    if omitted and form.activation_order is None and form.layout != "gptq_v2":
        raise ValueError(
            "g_idx is missing, and without it or config, activation order (desc_act) would be "
            "misread. Give either, or g_idx=None if the checkpoint has none"
        )


def _is_all(words: Tensor, number: int) -> bool:
    return bool((words == number * ONES).all())


def settle_zero_points(form: Form, qzeros: Tensor | None) -> tuple[str, Tensor | None]:
    """The layout and qzeros that the library will read as their writer meant them."""
    if qzeros is None:
        if form.symmetric is False:
            raise ValueError("qzeros is None, but config is not sym")
        return "gptq", None
    words = qzeros.detach().cpu().long() & 0xFFFFFFFF
    if form.symmetric:
        if not _is_all(words, 7) and not _is_all(words, 8):
            raise ValueError("qzeros holds zero points other than 8, but config is sym")
        return "gptq", None
    if form.layout == "gptq_v2":
        return "gptq_v2", qzeros
    if form.layout is None and not _is_all(words, 7) and not _is_all(words, 8):
        raise ValueError(
            "qzeros does not show whether it holds the zero points, or each less one. Give the "
            "checkpoint's quantization_config as config, or 'gptq_v2' as checkpoint_format for "
            "a state_dict()"
        )
    # For a zero point of 0, GPTQModel borrows from the next of the word, and QLLM stores 15.
    by_word = (words + ONES) & 0xFFFFFFFF
    by_number = ((words & 7 * ONES) + ONES) ^ (words & 8 * ONES)
    if form.writer:
        return "gptq_v2", (by_number if form.writer == "qllm" else by_word).to(torch.int32)
    if not torch.equal(by_word, by_number):
        raise ValueError(
            "qzeros is ambiguous: it holds a zero point of 0, which GPTQ's writers store in "
            f"different ways. Give a config that names one by meta.quantizer or {QLLM_FLAG}"
        )
    return "gptq", qzeros
