"""What engine.py asks of the process that holds vLLM's model."""

from __future__ import annotations

import functools
import gc
import re
from collections import Counter
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

DEVIATION = 0.02
INT4_DEVIATION = 4.6  # of a random number less its zero point
FP8_DEVIATION, FP8_MOST = 96, 448  # of its numbers
MXFP4_EXPONENTS = (119, 121)  # scales of 2^-8 and 2^-7, for about that deviation

_memory: dict[str, int] = {}  # of the last load, in PyTorch's allocator


class RandomLoader(DummyModelLoader):  # type: ignore[misc]
    """vLLM's dummy weights are alike in all layers, and send all tokens to a few experts. These
    are set as a checkpoint's would be, since each engine then packs the experts in its own way."""

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = super().load_model(*args, **kwargs)
        gc.collect()
        _memory["model_bytes"] = torch.cuda.memory_allocated() - before
        _memory["peak_bytes"] = torch.cuda.max_memory_allocated() - before
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        super().load_weights(model, model_config)
        torch.manual_seed(0)
        layers: Counter[str] = Counter()
        for name, parameter in sorted(model.named_parameters()):
            if layer := re.search(r"layers\.\d+", name):
                layers[layer[0]] += parameter.nbytes
            if name.endswith("_weight_scale"):
                parameter.data.random_(*MXFP4_EXPONENTS)
            elif name.endswith("weight_scale_inv"):
                parameter.data.uniform_(0.75, 1.25).mul_(DEVIATION / FP8_DEVIATION)
            elif parameter.dtype == torch.float8_e4m3fn:
                drawn = torch.empty_like(parameter.data, dtype=torch.bfloat16)
                parameter.data.copy_(drawn.normal_(0, FP8_DEVIATION).clamp_(-FP8_MOST, FP8_MOST))
            elif name.endswith("_qweight") or parameter.dtype == torch.uint8:
                parameter.data.view(torch.uint8).random_()
            elif parameter.dim() > 1 and parameter.is_floating_point():
                is_scale = name.endswith("_scales")
                parameter.data.normal_(0, DEVIATION / INT4_DEVIATION if is_scale else DEVIATION)
        _memory["layer_bytes"] = max(layers.values())
        for module in model.modules():
            if type(module).__name__ == "RMSNorm":  # Qwen's kind adds the 1 itself
                module.weight.data.fill_(1)


register_model_loader("random")(RandomLoader)


def _backend_of(method: Any) -> str:
    if getattr(method, "_is_taken", False):
        return "anywarp"
    return type(getattr(method.moe_kernel, "fused_experts", method)).__name__


def _watch(block: Any) -> list[torch.Tensor]:
    """Gives a list that will get the ids of each call."""
    seen: list[torch.Tensor] = []
    experts = block.routed_experts
    if not experts.quant_method.is_monolithic:
        block.router.set_capture_fn(lambda ids: seen.append(ids.clone()))
        return seen

    def forward(**arguments: Any) -> Any:
        """gpt-oss's kernel routes for itself, to the best logits."""
        seen.append(arguments["router_logits"].topk(experts.top_k).indices)
        return type(experts).forward_monolithic(experts, **arguments)

    experts.forward_monolithic = forward
    return seen


@functools.cache
def _odd_factors(count: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(1 << 62, (count,), generator=generator, device="cpu")
    return drawn.to(device) | 1


def _hash_rows(logits: torch.Tensor) -> torch.Tensor:
    """Integer sums wrap around, and so are the same in any order."""
    bits = logits.contiguous().view(torch.int16)
    return (bits.long() * _odd_factors(bits.shape[1], bits.device)).sum(dim=1)


class Extension:
    """vLLM adds these methods to its worker."""

    model_runner: Any
    vllm_config: Any

    def _blocks(self) -> list[Any]:
        return [m for m in self.model_runner.get_model().modules() if hasattr(m, "routed_experts")]

    def describe(self) -> dict[str, Any]:
        backends = {_backend_of(block.routed_experts.quant_method) for block in self._blocks()}
        return {
            **_memory,
            "moe_backend": " and ".join(sorted(backends)),
            "runner": "V2" if getattr(self.vllm_config, "use_v2_model_runner", True) else "V1",
            "device": torch.cuda.get_device_name(),
            "cache_blocks": self.vllm_config.cache_config.num_gpu_blocks,
            "whole_blocks": sum(getattr(block, "_is_taken", False) for block in self._blocks()),
        }

    def watch_routes(self) -> None:
        self._routes = [_watch(block) for block in self._blocks()]

    def routes(self) -> Any:
        """[layers, tokens, top_k]"""
        return [torch.cat(seen).tolist() for seen in self._routes]

    def watch_logits(self) -> None:
        """The head runs outside vLLM's graphs."""
        self._hashes: list[torch.Tensor] = []
        processor = self.model_runner.get_model().logits_processor
        self._logits_hook = processor.register_forward_hook(
            lambda _module, _arguments, logits: self._hashes.append(_hash_rows(logits))
        )

    def hashes_of_logits(self) -> Any:
        self._logits_hook.remove()
        return [value for step in self._hashes for value in step.tolist()]

    def start_trace(self) -> None:
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def stop_trace(self) -> None:
        self._trace.stop()

    def trace_totals(self) -> list[tuple[str, int, float]]:
        totals = [(k.key[:84], k.count, k.device_time_total) for k in self._trace.key_averages()]
        return sorted((total for total in totals if total[2]), key=lambda total: -total[2])
