"""`patch(model, quantize=...)`: experts whose weights anywarp has rounded."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anywarp._checks import HALVES
from anywarp._quantized import QuantizedWeight
from anywarp._torch import is_compiling
from anywarp.integrations.transformers import experts as back_end
from anywarp.integrations.transformers.aliases import SHARES_MEMORY
from anywarp.integrations.transformers.families import Form
from anywarp.integrations.transformers.formats import QUANTISED, weight_of
from anywarp.integrations.transformers.holding import Holder, replace
from anywarp.integrations.transformers.refusals import needs_gradients
from anywarp.integrations.transformers.rounded import Arrangement, RoundedParameter
from anywarp.integrations.transformers.routed import is_registered
from anywarp.integrations.transformers.skipping import why_not_class
from anywarp.integrations.transformers.swapped import set_class, swapped_class
from anywarp.integrations.transformers.trials import own_forward
from anywarp.integrations.transformers.twins import twin_of

# torch.compile cannot trace `requires_grad_`.
with torch.inference_mode(False):
    _TRAINED_ZERO = torch.zeros((), device="cpu", requires_grad=True)


class Experts(Holder):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        run = self._run_routes if is_registered(self) else self._run_own_code
        return run(*arguments, **keywords)

    def _run_routes(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        # No other code can take these weights.
        routed = (
            why_not_class(self.original_class)
            or back_end.why_not_back_end(self)
            or back_end.read_call(self, hidden_states)
        )
        if isinstance(routed, str):
            raise NotImplementedError(
                f"anywarp cannot run the quantised {type(self).__name__}: {routed}. "
                "Call anywarp.unpatch first"
            )
        if needs_gradients(hidden_states, self) or needs_gradients(top_k_weights, self):
            if not is_compiling() and not any(p.requires_grad for p in self.rounded().values()):
                return self._run_own_code(hidden_states, top_k_index, top_k_weights)
            if not hidden_states.requires_grad:
                # So that `backward` raises, where it would leave these weights untrained.
                hidden_states = hidden_states + _TRAINED_ZERO
        return back_end.run_experts(routed, hidden_states, top_k_index, top_k_weights)

    def _run_own_code(self, *arguments: Any, **keywords: Any) -> Any:
        """On 16-bit weights that last for the call, and are made again for its backward pass."""

        def run(*arguments: Any, **keywords: Any) -> Any:
            twin = twin_of(self)
            twin._modules.update(self._modules)  # with their hooks
            twin._parameters.update({name: p.clone() for name, p in self.rounded().items()})
            code = own_forward(twin) if is_registered(twin) else type(twin).forward
            return code(twin, *arguments, **keywords)

        return checkpoint(run, *arguments, use_reentrant=False, **keywords)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier pickles hold the weights as attributes, and their type in an empty tensor.
        if (former := state.pop("_former", None)) is not None:
            for name in ("gate_up_proj", "down_proj"):
                if isinstance(state.get(name), QuantizedWeight):
                    weight = RoundedParameter(state.pop(name), former.dtype, former.requires_grad)
                    state["_parameters"][name] = weight
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def tied_weights(model: nn.Module) -> set[int]:
    """Their ids."""
    uses = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    return {identity for identity, count in uses.items() if count > 1}


def arrangements(form: Form) -> dict[str, Arrangement]:
    """By the names of the experts' two weights."""
    layout, interleaved = form.layout, form.gate.literals.get("interleaved", False)
    first, second = layout.names
    return {
        first: Arrangement(layout.gated, layout.transposed, interleaved),
        second: Arrangement(transposed=layout.transposed),
    }


def adopt(experts: nn.Module) -> None:
    if not isinstance(experts, Experts):
        set_class(experts, swapped_class(Experts, type(experts)))


def quantize_experts(
    experts: Any, form: Form, format: str, group_size: int, tied: set[int], pinned: set[int]
) -> str | None:
    """Replaces their weights, or gives the reason to leave them."""
    rounded = {}
    for name, arrangement in arrangements(form).items():
        weight = weight_of(experts, name)
        if isinstance(weight, QUANTISED):
            if isinstance(weight, QuantizedWeight) and (weight.format, weight.group_size) == (
                format,
                group_size,
            ):
                continue
            return "they are quantised already"
        if id(weight) in tied:
            return f"{name} is tied to another module's weight"
        if id(weight) in pinned:
            return f"{name} {SHARES_MEMORY}"
        if weight.dtype not in HALVES:
            return f"they are {weight.dtype}, and quantised weights need a model in bf16 or fp16"
        try:
            held = arrangement.round(weight, format, group_size)
        except ValueError as error:
            return f"{name} cannot be quantised: {error}"
        rounded[name] = RoundedParameter(held, weight.dtype, weight.requires_grad, arrangement)
    adopt(experts)
    for name, weight in rounded.items():
        replace(experts, name, weight)
    return None
