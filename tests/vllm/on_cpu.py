"""Runs vLLM's own loader, models, layers and compiler on the CPU, as if it were a Hopper GPU.

The published wheels are for CUDA, so `stand_ins` takes the place of their kernels.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import vllm.platforms
from saved import VOCABULARY, errors
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum


class Platform(CpuPlatform):
    _enum = PlatformEnum.UNSPECIFIED  # on a CPU, vLLM would repack the weights

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Those of a whole engine."""


vllm.platforms.current_platform = Platform()

import stand_ins
from vllm import distributed
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as methods
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.model_loader import get_model, get_model_loader, reload
from vllm.model_executor.models import registry
from vllm.v1.worker.workspace import init_workspace_manager

import anywarp
from anywarp import _native
from anywarp.integrations import fused
from anywarp.integrations.vllm import decisions

ROUNDING = 4e-3  # of a token's logits, after two layers in fp16
BF16_ROUNDING = 2e-2  # after one layer
COMPILATION = {
    "backend": "inductor",
    "custom_ops": ["none"],
    "cudagraph_mode": "NONE",
    "compile_sizes": [],
}


methods.select_unquantized_moe_backend = lambda moe_config: (
    methods.UnquantizedMoeBackend.TRITON,
    stand_ins.Experts,
)
FixFunctionalizationPass.__call__ = lambda *_: None  # it looks for the CUDA kernels
registry._run_in_subprocess = lambda function: function()  # ten seconds for each model
fused.is_hopper = lambda device: True
anywarp.enable_vllm()
init_workspace_manager(torch.device("cpu"))


def make_config(folder: Path, compiles: bool = False, **options: Any) -> Any:
    compilation = COMPILATION | {"mode": 3 if compiles else 0}
    defaults = {"dtype": "float16", "skip_tokenizer_init": True, "max_model_len": 64}
    options = defaults | {"compilation_config": compilation} | options
    return EngineArgs(str(folder), **options).create_engine_config()


def join(config: Any, store: Path, ranks: int = 1, rank: int = 0) -> None:
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(ranks)


@dataclasses.dataclass
class Loaded:
    config: Any
    model: Any
    said: list[str]  # by the plugin
    replaced: set[str]  # the classes in vLLM's registry afterwards

    @contextlib.contextmanager
    def running(self, **context: Any) -> Iterator[None]:
        with (
            set_current_vllm_config(self.config),
            set_forward_context(None, self.config, **context),
            torch.inference_mode(),
        ):
            yield

    def logits(self, ids: torch.Tensor, **context: Any) -> torch.Tensor:
        """A token's id is also its position, so that its routes do not depend on the batch."""
        with self.running(**context):
            return self.model.compute_logits(self.model(ids, ids.clone()))


def load(config: Any, plugin: bool = True) -> Loaded:
    decisions._said.clear()
    with (
        mock.patch.dict(op_registry_oot, clear=not plugin),
        mock.patch.object(decisions, "_logger") as logger,
        set_current_vllm_config(config),
    ):
        model = get_model(vllm_config=config)
        replaced = set(op_registry_oot)
    for module in model.modules():
        if hasattr(module, "_forward_core"):
            module._forward_core = stand_ins.delta_rule
        elif hasattr(module, "impl"):
            module.impl.forward = stand_ins.attention
    lines = [call.args for call in logger.method_calls if call[0] != "debug"]
    return Loaded(config, model, [line[0] % line[1:] for line in lines], replaced)


def reload_weights(loaded: Loaded, source: Any, is_direct: bool) -> None:
    """From the config's folder, as a trainer does. Only 0.36 and later can do so directly."""
    model, config = loaded.model, loaded.config.model_config
    weights = get_model_loader(source.load_config).get_all_weights(source.model_config, model)
    with loaded.running():
        if hasattr(reload, "start_reload"):
            reload.start_reload(model)
            assert hasattr(model, "_direct_reload_begun") == is_direct
            model.load_weights(weights)
            reload.finish_reload(model, config, torch.device("cpu"))
        else:
            reload.initialize_layerwise_reload(model)
            model.load_weights(weights)
            reload.finalize_layerwise_reload(model, config)


def clear_ids(stock: Loaded, count: int) -> torch.Tensor:
    """Tokens whose routes, by vLLM's router, are no near tie in any layer."""
    ids = torch.arange(VOCABULARY // 4)
    clear = torch.ones_like(ids, dtype=torch.bool)
    nudge = 0.03 if stock.config.model_config.dtype == torch.bfloat16 else 0.01
    select = FusedMoERouter.select_experts

    def spread(router: Any, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        weights, chosen = select(router, x, logits)
        return torch.zeros(logits.shape).scatter(1, chosen.long(), weights)

    def watched(router: Any, hidden_states: Any, router_logits: Any, **options: Any) -> Any:
        weights = spread(router, hidden_states, router_logits)
        generator = torch.Generator().manual_seed(0)
        for step in torch.randn(16, *weights.shape, generator=generator) * nudge:
            moved = spread(router, hidden_states, router_logits + step)
            clear.logical_and_(
                (((moved > 0) == (weights > 0)) & (moved - weights < 0.1)).all(dim=1)
            )
        return select(router, hidden_states, router_logits, **options)

    with mock.patch.object(FusedMoERouter, "select_experts", watched):
        stock.logits(ids)
    assert clear.sum() >= count
    return ids[clear][:count]


@contextlib.contextmanager
def watching() -> Iterator[dict[str, list[Any]]]:
    """The calls that reach the library, by name."""
    calls: dict[str, list[Any]] = {"linear": [], "moe": [], "experts": [], "rms_norm": []}

    def watch(name: str, function: Any) -> Any:
        def watched(*arguments: Any) -> Any:
            result = function(*arguments)
            calls[name] += [] if result is None else [arguments]  # None sends it to the dispatcher
            return result

        return watched

    with mock.patch.multiple(_native, **{n: watch(n, getattr(_native, n)) for n in calls}):
        yield calls


def reasons(loaded: Loaded) -> list[str]:
    found = [line.partition("to vLLM: ")[2] for line in loaded.said if "leaves" in line]
    return [reason for reason in found if reason != "the model is not compiled"]


def assert_same(ours: Loaded, stock: Loaded, ids: torch.Tensor) -> dict[str, list[Any]]:
    """Gives the calls that were made."""
    with watching() as calls:
        logits = ours.logits(ids)
    is_fp16 = stock.config.model_config.dtype != torch.bfloat16
    assert errors(logits, stock.logits(ids)).max() < (ROUNDING if is_fp16 else BF16_ROUNDING)
    return {name: made for name, made in calls.items() if made}


def compare(folder: Path, tokens: int = 5, **options: Any) -> tuple[Loaded, dict[str, int]]:
    """The model with the plugin, and the counts of its calls."""
    stock = load(make_config(folder, **options), plugin=False)
    ours = load(make_config(folder, **options))
    calls = assert_same(ours, stock, clear_ids(stock, tokens))
    return ours, {name: len(made) for name, made in calls.items()}
