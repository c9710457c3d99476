"""vLLM's quantised routed experts.

anywarp reads the tensors that vLLM's loaders filled. vLLM sets up its own kernel only on a sample
of the layer, for the trial, and on the layer itself only if that is left to it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from anywarp._options import Mlp
from anywarp._parts import Weight
from anywarp.integrations.vllm import engine, experts, forms
from anywarp.integrations.vllm.decisions import (
    UnsupportedError,
    attempt,
    leave,
    refuse_any,
    why_other_arguments,
)

UNCHOSEN_LOGIT = -30.0
# Where vLLM rounds the activation's result to FP8, which alone moves a token's by about 0.027.
ROUNDED_TOLERANCE = 0.06


class _Method(experts.Method):
    form: forms.Form
    _ancestors: Callable[[], Iterator[Any]]
    _held: forms.Held
    moe_kernel: Any
    moe_quant_config: Any

    def matrices(self, layer: Any) -> tuple[Weight, Weight]:
        w1, w2 = self._held.matrices
        return w1, w2

    def sample(self, layer: Any) -> Tensor:
        return forms.first_rows(self._held.matrices[0][0], layer.params_dtype)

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
        if self._is_taken:
            self._held.reload(layer)
            return
        if not self._is_decided:
            self._is_decided = True
            reason = attempt(self._why_not_held, layer)
            if reason is None:
                self._move_in(layer)
                return
            leave(layer.layer_name, reason)
            for matrix in forms.EXPERTS:
                self.form.give_room_back(layer, matrix)
        super().process_weights_after_loading(layer)

    def _move_in(self, layer: Any) -> None:
        self._held.move_in(layer)
        for name in [name for name in layer._parameters if "g_idx" in name]:
            delattr(layer, name)
        self.mlp = self._mlp_of(layer)
        self._take(f"{self.form.kind} routed experts")

    def _why_not_held(self, layer: Any) -> str | None:
        form = self.form
        has_biases = layer.moe_config.has_bias or getattr(layer, "_loaded_expert_biases", None)
        refuse_any(
            {
                f"its {form.kind} experts have biases": has_biases and not form.is_gpt_oss,
                # It may need vLLM's kernel or weights, which would not be there.
                "its model works on the weights after they are loaded": any(
                    hasattr(m, "process_weights_after_loading") for m in self._ancestors()
                ),
            }
        )
        forms.check_loaded(self._config, form, layer, forms.EXPERTS)
        if reason := _why_sample_differs(form, layer):
            return reason
        self._held = form.hold(layer, forms.EXPERTS)
        return None

    def _mlp_of(self, layer: Any) -> Mlp:
        first, second = (self._held.extras.get(f"{matrix}bias") for matrix in forms.EXPERTS)
        return super()._mlp_of(layer)._replace(interleaved=False, w1_bias=first, w2_bias=second)

    def _trial_tokens(self, layer: Any) -> Tensor:
        """Those of 1 and -1 outlast the rounding, and suit the sample's weights."""
        tokens = super()._trial_tokens(layer)
        return tokens.sign() if self.form.rounds_tokens else tokens

    def _try_theirs(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor
    ) -> tuple[Any, Tensor]:
        """gpt-oss's kernel routes too, by a softmax of the best logits, so it gets such logits."""
        if not (self.form.is_gpt_oss and self.is_monolithic):
            return super()._try_theirs(layer, x, weights, ids)
        best = weights.log().to(x.dtype)
        logits = x.new_full((len(x), layer.global_num_experts), UNCHOSEN_LOGIT)
        logits.scatter_(1, ids.long(), best)
        theirs = self.apply_monolithic(layer=layer, x=x, router_logits=logits)
        return theirs, best.float().softmax(1)


def _why_sample_differs(form: forms.Form, layer: Any) -> str | None:
    """Each side has a sample of its own, since each converts it in place."""
    count = min(layer.local_num_experts, max(layer.top_k, 2))
    theirs = forms.sample_of(form, layer, count)
    method: _Method = theirs.quant_method
    form.choose_kernel(method)
    method.process_weights_after_loading(theirs)
    is_rounded = getattr(method.moe_quant_config, "quant_dtype", None) is not None
    refuse_any({"quantised activations are asked for": is_rounded and not form.rounds_tokens})
    ours = forms.sample_of(form, layer, count)
    method._held = form.hold(ours, forms.EXPERTS)
    method._held.move_in(ours)
    try:
        return method._why_different(theirs, ROUNDED_TOLERANCE if is_rounded else None)
    finally:
        # A kernel may refer back to its layer, and Python would free them only much later.
        theirs.__dict__.clear()
        method.__dict__.clear()


@functools.cache
def _method_like(theirs: type) -> type:
    # vLLM's loaders tell the methods by their classes' names.
    return type(theirs.__name__, (_Method, theirs), {"__module__": __name__})


def adopt(
    config: Any,
    layer: Any,
    ancestors: Callable[[], Iterator[Any]],
    known: Mapping[str, Callable[[Any], forms.Form]],
) -> forms.Form:
    """Has the layer tried once it is loaded, or raises the reason not to. `ancestors` will by then
    give the modules around it. `known` forms go by the names of vLLM's methods."""
    method, moe = layer.quant_method, layer.moe_config
    theirs: Any = type(method)
    if theirs.__name__ not in known or not theirs.__module__.startswith("vllm."):
        raise UnsupportedError(engine.why_quantized(method))
    form, kind = known[theirs.__name__](method), type(layer)
    only_loads = form.is_gpt_oss and kind.__name__ == "GptOssRoutedExperts"
    is_interleaved = moe.activation.value == "swigluoai"
    asks_for_8_bits = (
        getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None)
        or getattr(method, "input_quant", None)
        or getattr(moe, "qat_activation_key", None)
    )
    refuse_any(
        {
            "8-bit activations are asked for": asks_for_8_bits and not form.rounds_tokens,
            f"its {form.kind} gate and up rows are interleaved": is_interleaved
            and not form.is_gpt_oss,
            f"its activation is {moe.activation.value}": form.is_gpt_oss and not is_interleaved,
            f"its experts are {kind.__name__}": kind is not RoutedExperts and not only_loads,
        }
    )
    reason = why_other_arguments(theirs.apply, *experts.APPLY.split())
    if reason := reason or experts.why_not_built(config, moe, form.multiple):
        raise UnsupportedError(reason)
    for matrix in forms.EXPERTS:
        form.make_room(layer, matrix)
    method.__class__ = _method_like(theirs)
    method._config, method.form, method._ancestors = config, form, ancestors
    return form
