"""vLLM's routed experts in the formats that anywarp packs.

A layer is packed from the tensors that vLLM's loaders filled, before vLLM repacks them. vLLM's own
kernel is then set up as usual, and its weights are dropped only once the trial agrees.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from anywarp._options import Mlp
from anywarp._quantized import QuantizedWeight
from anywarp.integrations.vllm import engine, experts
from anywarp.integrations.vllm.decisions import (
    UnsupportedError,
    attempt,
    leave,
    refuse_any,
    why_other_arguments,
)

MATRICES = ("w13", "w2")
# Where vLLM's methods keep their kernel, and tensors for it.
KERNEL_STATE = ("moe_kernel", "moe_quant_config", "w13_precision_config", "w2_precision_config")
UNCHOSEN_LOGIT = -30.0


class Form(abc.ABC):
    """How one of vLLM's methods holds a checkpoint. Parts and extras end its parameters' names."""

    kind: str
    multiple: int  # of the widths that the streaming kernel takes
    parts: tuple[str, ...]  # that the packed matrix takes the place of, the numbers first
    extras: tuple[str, ...] = ()  # small ones, which keep their size
    is_gpt_oss = False  # with biases, interleaved rows, and a kernel that may route

    @abc.abstractmethod
    def pack(self, layer: Any, matrix: str) -> QuantizedWeight:
        """On the host."""

    def check_loaded(self, layer: Any) -> None:  # noqa: B027 (most have nothing to check)
        """Raises the reason, if the values are not for anywarp."""

    def randomize(self, layer: Any, matrix: str, generator: torch.Generator) -> None:
        """vLLM's dummy weights leave integers unset. All alike, they would hide a misread layout
        from the trial, and a reload would then bring real ones."""
        for parameter in parameters_of(layer, matrix, self.parts).values():
            if not parameter.is_floating_point():
                parameter.data.view(torch.uint8).random_(generator=generator)


def parameters_of(layer: Any, matrix: str, endings: tuple[str, ...]) -> dict[str, Any]:
    names = (f"{matrix}_{ending}" for ending in endings)
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def _copy_extras(layer: Any, form: Form) -> dict[str, Tensor]:
    """Gate's bias comes first, as its rows do."""
    copies = {
        name: parameter.data.clone()
        for matrix in MATRICES
        for name, parameter in parameters_of(layer, matrix, form.extras).items()
    }
    if (bias := copies.get("w13_bias")) is not None:
        copies["w13_bias"] = torch.cat([bias[:, 0::2], bias[:, 1::2]], 1)
    return copies


@contextlib.contextmanager
def _on_all_processors(ranks: int) -> Iterator[None]:
    """This rank's share of them. vLLM holds its workers to one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, len(os.sched_getaffinity(0)) // ranks))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _views(values: Tensor, loaded: dict[str, Tensor]) -> dict[str, Tensor]:
    """A matrix's parameters from now on: the first is all of `values`, and the others are empty.

    A direct reload writes each one's checkpoint tensor where the parameter begins, so they begin
    one after another. Packed values are never smaller than those tensors together.
    """
    views: dict[str, Tensor] = {}
    start = 0
    for name, like in loaded.items():
        views[name] = values.flatten()[start:start].view(like.dtype) if views else values
        start += like.nbytes
    return views


def _names(layer: Any) -> set[str]:
    return {*vars(layer), *layer._parameters, *layer._buffers, *layer._modules}


class _Method(experts.Method):
    _form: Form
    _ancestors: Callable[[], Iterator[Any]]
    _packed: list[QuantizedWeight]
    _extras: dict[str, Tensor]
    _homes: dict[str, tuple[Any, Tensor]]  # each parameter, and its data
    moe_kernel: Any
    moe_quant_config: Any

    def stored(self, layer: Any) -> tuple[Tensor, Tensor, int]:
        w1, w2 = self._packed
        return w1._values, w2._values, w1._code

    def sample(self, layer: Any) -> Tensor:
        return self._packed[0][0].dequantize(layer.params_dtype)

    @property
    def supports_internal_mk(self) -> bool:
        """Or vLLM 0.26 would make the layer a kernel."""
        return self._is_taken or self.moe_kernel is not None

    @property
    def is_monolithic(self) -> bool:
        return not self._is_taken and super().is_monolithic

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return None if self._is_taken else super().get_fused_moe_quant_config(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._is_taken:  # a reload, which the captured graphs outlive
            for matrix, weight in zip(MATRICES, self._packed):
                weight._overwrite(self._pack(layer, matrix))
            for name, tensor in _copy_extras(layer, self._form).items():
                self._extras[name].copy_(tensor)
            self._place(layer)
        elif self._is_decided:
            super().process_weights_after_loading(layer)
        elif reason := self._why_not_converted(layer):
            self._is_decided, self._packed, self._extras, self._homes = True, [], {}, {}
            self.mlp = Mlp()
            leave(layer.layer_name, reason)
        else:
            self._take(f"{self._form.kind} routed experts")

    def _pack(self, layer: Any, matrix: str) -> QuantizedWeight:
        with _on_all_processors(self._config.parallel_config.world_size):
            return self._form.pack(layer, matrix)

    def _why_not_converted(self, layer: Any) -> str | None:
        """Where there is a reason, the layer is as vLLM would have left it."""
        loaded: list[dict[str, Tensor]] = []
        names = _names(layer)
        attributes = {name: dict(vars(p)) for name, p in layer.named_parameters(recurse=False)}
        reason = attempt(self._read, layer, loaded)
        super().process_weights_after_loading(layer)
        if reason := reason or attempt(self._why_not_tried, layer, loaded, attributes):
            return reason
        for name in KERNEL_STATE:
            setattr(self, name, None)
        for name in _names(layer):
            if name not in names or "g_idx" in name:
                delattr(layer, name)
        self._place(layer)
        return None

    def _read(self, layer: Any, loaded: list[dict[str, Tensor]]) -> None:
        form = self._form
        has_biases = layer.moe_config.has_bias or getattr(layer, "_loaded_expert_biases", None)
        refuse_any(
            {
                f"its {form.kind} experts have biases": has_biases and not form.is_gpt_oss,
                # It may need vLLM's kernel or weights, which would be gone.
                "its model works on the weights after they are loaded": any(
                    hasattr(m, "process_weights_after_loading") for m in self._ancestors()
                ),
            }
        )
        for matrix in MATRICES:
            (first, numbers), *rest = parameters_of(layer, matrix, form.parts).items()
            if self._config.load_config.load_format == "dummy":
                form.randomize(layer, matrix, torch.Generator(numbers.device).manual_seed(0))
            # A direct reload knows a parameter's first storage by its address, so the small ones
            # are held until ours has another.
            loaded.append({first: numbers.to("meta"), **{name: p.data for name, p in rest}})
        form.check_loaded(layer)
        self._packed = [self._pack(layer, matrix) for matrix in MATRICES]
        self._extras = _copy_extras(layer, form)

    def _why_not_tried(
        self, layer: Any, loaded: list[dict[str, Tensor]], attributes: dict[str, dict[str, Any]]
    ) -> str | None:
        if self.moe_quant_config is not None and self.moe_quant_config.quant_dtype is not None:
            return "quantised activations are asked for"
        device = next(layer.parameters()).device
        self._packed = [weight.to(device) for weight in self._packed]
        data = dict(self._extras)
        for weight, tensors in zip(self._packed, loaded):
            data |= _views(weight._values, tensors)
        self._homes = {}
        for name, tensor in data.items():
            if (parameter := layer._parameters.get(name)) is None:  # vLLM has dropped it
                parameter = torch.nn.Parameter(tensor, requires_grad=False)
                vars(parameter).update(attributes[name])
            self._homes[name] = parameter, tensor
        return self._why_different(layer)

    def _mlp_of(self, layer: Any) -> Mlp:
        first, second = (self._extras.get(f"{matrix}_bias") for matrix in MATRICES)
        return super()._mlp_of(layer)._replace(interleaved=False, w1_bias=first, w2_bias=second)

    def _try_theirs(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor
    ) -> tuple[Any, Tensor]:
        """gpt-oss's kernel routes too, by a softmax of the best logits, so it gets such logits."""
        if not (self._form.is_gpt_oss and self.is_monolithic):
            return super()._try_theirs(layer, x, weights, ids)
        best = weights.log().to(x.dtype)
        logits = x.new_full((len(x), layer.global_num_experts), UNCHOSEN_LOGIT)
        logits.scatter_(1, ids.long(), best)
        return self.apply_monolithic(layer=layer, x=x, router_logits=logits), best.float().softmax(
            1
        )

    def _place(self, layer: Any) -> None:
        for name, (parameter, data) in self._homes.items():
            parameter.data = data
            setattr(layer, name, parameter)


@functools.cache
def _method_like(theirs: type) -> type:
    # vLLM's loaders tell the methods by their classes' names.
    return type(theirs.__name__, (_Method, theirs), {"__module__": __name__})


def adopt(
    config: Any,
    layer: Any,
    ancestors: Callable[[], Iterator[Any]],
    forms: Mapping[str, Callable[[Any], Form]],
) -> None:
    """Has the layer tried once it is loaded, or raises the reason not to. `ancestors` will by then
    give the modules around it. `forms` go by the names of vLLM's methods."""
    method, moe = layer.quant_method, layer.moe_config
    theirs: Any = type(method)
    if theirs.__name__ not in forms or not theirs.__module__.startswith("vllm."):
        raise UnsupportedError(engine.why_quantized(method))
    form, kind = forms[theirs.__name__](method), type(layer)
    only_loads = form.is_gpt_oss and kind.__name__ == "GptOssRoutedExperts"
    is_interleaved = moe.activation.value == "swigluoai"
    refuse_any(
        {
            "8-bit activations are asked for": (
                getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None)
                or getattr(method, "input_quant", None)
                or getattr(moe, "qat_activation_key", None)
            ),
            f"its {form.kind} gate and up rows are interleaved": is_interleaved
            and not form.is_gpt_oss,
            f"its activation is {moe.activation.value}": form.is_gpt_oss and not is_interleaved,
            f"its experts are {kind.__name__}": kind is not RoutedExperts and not only_loads,
        }
    )
    reason = why_other_arguments(theirs.apply, *experts.APPLY.split())
    if reason := reason or experts.why_not_built(config, moe, form.multiple):
        raise UnsupportedError(reason)
    method.__class__ = _method_like(theirs)
    method._config, method._form, method._ancestors = config, form, ancestors
