"""`anywarp.patch` and `anywarp.unpatch`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from anywarp._checks import check_kind
from anywarp._rounding import checked_format
from anywarp.integrations.transformers import (
    blocks,
    experts,
    linears,
    mapped,
    quantized_experts,
    repacking,
)
from anywarp.integrations.transformers.aliases import aliased
from anywarp.integrations.transformers.foreign import compressed, fp8_scales
from anywarp.integrations.transformers.formats import WITHDRAWN, withdraw_fp8_activations
from anywarp.integrations.transformers.graph import generating
from anywarp.integrations.transformers.holding import Holder
from anywarp.integrations.transformers.refusals import PLAIN_TENSORS
from anywarp.integrations.transformers.saved import joining
from anywarp.integrations.transformers.swapped import Swapped, set_class, swapped_class
from anywarp.integrations.transformers.twins import OURS


@dataclass
class PatchReport:
    """Modules go by their names in `model.named_modules()`."""

    patched: list[str] = field(default_factory=list)
    """The modules that run on anywarp, an earlier call's too."""
    left: dict[str, str] = field(default_factory=dict)
    """Those left as they were, each with the reason."""

    def __str__(self) -> str:
        lines = [f"{len(self.patched)} modules run on anywarp"]
        for reason in dict.fromkeys(self.left.values()):
            names = [name or "the model" for name, why in self.left.items() if why == reason]
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"left {names[0]}{others}: {reason}")
        return "\n".join(lines)


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _is_misaligned(weight: Tensor) -> bool:
    is_plain = type(weight) in PLAIN_TENSORS and weight.layout == torch.strided
    return is_plain and weight.data_ptr() % weight.element_size() != 0


def _align_weights(module: nn.Module, pinned: set[int]) -> None:
    """One that is mapped from a file at an odd offset would otherwise be copied on every call."""
    for weight in module.parameters():
        if _is_misaligned(weight) and id(weight) not in pinned:
            weight.data = weight.data.clone()


def _swap(module: nn.Module, linear: bool, pinned: set[int]) -> str | None:
    """Gives the reason, if it leaves a module of a kind that it could take."""
    widened = fp8_scales.widen(module, linear)
    found = blocks.replacement(module)
    if found is None and linear:
        found = linears.replacement(module)
    if found is None or isinstance(found, str):
        fp8_scales.narrow(widened)
        return found
    _align_weights(module, pinned)
    set_class(module, swapped_class(found, type(module)))
    return None


def _transposed_experts(model: nn.Module) -> dict[nn.Module, str]:
    """Those of its patched blocks, with their names."""
    return {
        module.get_submodule("experts"): f"{name}.experts".lstrip(".")
        for name, module in model.named_modules()
        if isinstance(module, blocks.Block) and module.form.layout.transposed
    }


def patch(
    model: nn.Module,
    *,
    linear: bool = False,
    graph: bool = False,
    compile: bool = False,
    quantize: str | None = None,
    group_size: int = 128,
    fp8_activations: bool = True,
) -> PatchReport:
    """Runs a transformers model's MoE blocks on anywarp, router and shared expert included.

    The model changes in place, and keeps its own weights. With `linear`, its `nn.Linear` and
    `Conv1D` layers run on anywarp too. A module that anywarp cannot run exactly is left as it was,
    with a warning, and the report gives the reason. A call that needs gradients runs the model's
    own code.

    With `graph`, which implies `linear`, `generate` replays its decode step as a CUDA graph.
    With `compile`, which implies `graph`, that step's layers go through torch.compile first.

    `quantize`, "fp8" or "int4" in groups of `group_size`, rounds those blocks' routed experts as
    `anywarp.quantize` does. Their 16-bit weights are dropped, and `unpatch` gives back only the
    rounded values: load the model again for the originals. `save_pretrained` writes them compactly.

    An FP8 checkpoint that asks for FP8 activations gets them where they are faster. False for
    `fp8_activations` keeps them 16-bit in the patched modules, through later calls too: without
    `linear`, transformers' own `FP8Linear` layers go on rounding. `quantize` never asks for them.
    """
    _require_module(model)
    check_kind("fp8_activations", fp8_activations, (bool,))
    if quantize is not None:
        checked_format("quantize", quantize, group_size, ("fp8", "int4"))
    if not fp8_activations:
        withdraw_fp8_activations(model)
    report = PatchReport()
    graph = graph or compile
    tied = quantized_experts.tied_weights(model)
    pinned = aliased(w for w in model.parameters() if quantize or _is_misaligned(w))
    compressed.replace_hook(model)
    routers = set()
    for name, module in model.named_modules():
        reason = None if isinstance(module, Swapped) else _swap(module, linear or graph, pinned)
        if reason is not None:
            if module not in routers:  # a subclass of nn.Linear, whose block does its work
                report.left[name] = reason
        elif isinstance(module, Swapped) and not isinstance(module, generating.Model):
            report.patched.append(name)
        if not isinstance(module, blocks.Block):
            continue
        routers.add(module._modules.get(module.form.router))
        if quantize is not None:
            reason = module.why_not_fused() or quantized_experts.quantize_experts(
                module.experts, module.form, quantize, group_size, tied, pinned
            )
            if reason is not None:
                report.left[f"{name}.experts".lstrip(".")] = (
                    f"not quantised to {quantize}: {reason}"
                )
    if any(isinstance(module, quantized_experts.Experts) for module in model.modules()):
        joining.attach(model)
        if quantize is not None:
            mapped.copy_out(model)
    transposed = _transposed_experts(model)
    for part, reason in repacking.repack(list(transposed)).items():
        report.left[transposed[part]] = reason
    if graph:
        report.left |= generating.install(model, compile)
    report.patched[:0] = [n for n, m in model.named_modules() if isinstance(m, generating.Model)]
    if report.left:
        warnings.warn(f"anywarp.patch: {report}", stacklevel=2)
    elif not report.patched:
        warnings.warn(f"anywarp.patch: {type(model).__name__} has no MoE block", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> list[str]:
    """Undoes `patch`, and returns the names of the modules that it restored.

    The quantised weights of `patch` and `load_model` become 16-bit parameters, with their values.
    """
    _require_module(model)
    transposed = _transposed_experts(model)
    repacking.restore(list(transposed))
    experts.repacked.difference_update(transposed)
    joining.detach(model)
    fp8_scales.narrow(model.modules())
    restored = []
    for name, module in model.named_modules():
        module.__dict__.pop(WITHDRAWN, None)
        # A class that another library derived from ours is not ours to change.
        if isinstance(module, Swapped) and "original_class" in vars(type(module)):
            if isinstance(module, Holder):
                module.dequantize_weights()
            for key in OURS:
                module.__dict__.pop(key, None)
            set_class(module, module.original_class)
            restored.append(name)
    return restored
