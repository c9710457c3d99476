"""scenarios.py FOLDER RUN...: drives real engines on the GPU in turn, and saves what each gave.

A run is SCENARIO.MODEL.stock or SCENARIO.MODEL.ours. It writes RUN.log, and if it ends, RUN.pt.
The environment is test_engine.py's.
"""

import faulthandler
import functools
import logging
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import engine_models
import torch
from saved import BATCHES, PROMPT, VOCABULARY, errors
from triton.runtime import Autotuner
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

from anywarp.integrations import probing
from anywarp.integrations.vllm import decisions, operators

ENGINES: list[Any] = []  # none is shut down, which would end the process group of the next too


def start(model: Path, **options: Any) -> Any:
    rotary_embedding._ROPE_DICT.clear()  # or it would share modules with an earlier engine
    llm = LLM(
        str(model),
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_seqs=max(BATCHES),
        enable_prefix_caching=False,
        logprobs_mode="raw_logits",
        max_logprobs=VOCABULARY,
        gpu_memory_utilization=0.01,
        kv_cache_memory_bytes=1 << 28,  # so that no engine measures the free memory
        gdn_prefill_backend="triton",
        **options,
    )
    ENGINES.append(llm)
    return llm


def generate(llm: Any, texts: torch.Tensor, **options: Any) -> list[Any]:
    """Each text ends in one token again and again, which the engine is made to choose."""
    prompts = [{"prompt_token_ids": text[:PROMPT]} for text in texts.tolist()]
    common = {"max_tokens": texts.shape[1] - PROMPT + 1, "logprobs": VOCABULARY, "ignore_eos": True}
    forced = [
        SamplingParams(allowed_token_ids=[text[-1]], detokenize=False, **common)
        for text in texts.tolist()
    ]
    return [r.outputs[0] for r in llm.generate(prompts, forced, use_tqdm=False, **options)]


def texts_of(model: Path) -> Any:
    return torch.load(model / "reference.pt")["texts"]


def compared(llm: Any, model: Path, **options: Any) -> dict[str, torch.Tensor]:
    """The engine's logits, beside the reference's for the same texts."""
    outputs = [output for n in BATCHES for output in generate(llm, texts_of(model)[:n], **options)]
    logits = [
        [[step[i].logprob for i in range(VOCABULARY)] for step in o.logprobs] for o in outputs
    ]
    reference = torch.load(model / "reference.pt")
    found = {name: torch.cat([part[:n] for n in BATCHES]) for name, part in reference.items()}
    return found | {"exact": found["logits"], "logits": torch.tensor(logits)}


def kernels(llm: Any, model: Path) -> dict[str, int]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        generate(llm, texts_of(model)[:1])
    return {kernel.key: kernel.count for kernel in trace.key_averages()}


def compiled(model: Path, **options: Any) -> dict[str, Any]:
    llm = start(model, **options)
    return {"first": compared(llm, model), "kernels": kernels(llm, model)}


def sleep(llm: Any, level: int) -> None:
    """vLLM fails if the GPU's free memory shrinks meanwhile, as other processes make it do."""
    reading = torch.accelerator.get_memory_info()
    with mock.patch.object(torch.accelerator, "get_memory_info", return_value=reading):
        llm.sleep(level=level)
    llm.wake_up()


def reloaded(model: Path) -> dict[str, Any]:
    found = compiled(model, enable_sleep_mode=True)
    llm = ENGINES[-1]
    sleep(llm, 1)
    found["woken"] = compared(llm, model)
    sleep(llm, 2)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(model / "second")})
    return found | {"second": compared(llm, model / "second")}


def v2(model: Path) -> dict[str, Any]:
    """Also notes the sizes of the graphs in which the plugin skips padding."""
    sizes, padding = set(), operators._padding

    def watched(tokens: int) -> Any:
        if (mask := padding(tokens)) is not None and torch.cuda.is_current_stream_capturing():
            sizes.add(tokens)
        return mask

    with mock.patch.object(operators, "_padding", watched):
        return compiled(model) | {"skipping": sorted(sizes)}


def lora(model: Path) -> dict[str, Any]:
    llm = start(model, enforce_eager=True, enable_lora=True, max_lora_rank=engine_models.RANK)
    request = LoRARequest("adapter", 1, str(model / "adapter"))
    adapted = compared(llm, model / "adapted", lora_request=request)
    return {"first": compared(llm, model), "second": adapted}


def capture(model: Path) -> dict[str, Any]:
    llm = start(model, enable_return_routed_experts=True)
    outputs = generate(llm, texts_of(model)[:3])
    routes = torch.tensor([output.routed_experts.tolist() for output in outputs])
    exact = torch.load(model / "reference.pt")["routes"][:3]
    return {"first": compared(llm, model), "routes": (routes, exact)}


def measured(model: Path) -> dict[str, Any]:
    """What PyTorch's allocator handed out, and what it held, while the model was built and
    converted. Drawing the dummy weights does not count: it widens FP8."""
    found: dict[str, Any] = {}
    peaks = []
    load_model, load_weights = DummyModelLoader.load_model, DummyModelLoader.load_weights

    def usage(which: str) -> torch.Tensor:
        stats = torch.cuda.memory_stats()
        return torch.tensor([stats[f"{k}_bytes.all.{which}"] for k in ("allocated", "reserved")])

    def begin() -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def draw(loader: Any, built: Any, *rest: Any) -> None:
        peaks.append(usage("peak"))
        found["layer"] = sum(p.nbytes for p in built.model.layers[0].parameters())
        load_weights(loader, built, *rest)
        begin()
        found["seconds"] = time.perf_counter()

    def load(*arguments: Any, **options: Any) -> Any:
        begin()
        before = usage("current")
        built = load_model(*arguments, **options)
        found["seconds"] = time.perf_counter() - found["seconds"]
        found["model"] = int((usage("current") - before)[0])
        found["peak"], found["held"] = (usage("peak").maximum(peaks[0]) - before).tolist()
        return built

    with mock.patch.multiple(DummyModelLoader, load_model=load, load_weights=draw):
        llm = start(model, enforce_eager=True, load_format="dummy")
    return {"memory": found, "kernels": kernels(llm, model)}


SCENARIOS: dict[str, Any] = {
    f.__name__: f for f in (compiled, reloaded, v2, lora, capture, measured)
}
SCENARIOS["eager"] = functools.partial(compiled, enforce_eager=True)
SCENARIOS["invariant"] = compiled  # in a process that has VLLM_BATCH_INVARIANT


def hurry() -> None:
    """vLLM would import each model in a process of its own, and Triton compile a hundred variants
    of the delta rule's kernels to find the fastest."""
    registry._run_in_subprocess = lambda function: function()
    candidates = Autotuner.prune_configs
    Autotuner.prune_configs = lambda *arguments: candidates(*arguments)[:1]


def explain() -> None:
    """Puts into the log what a failure needs: the plugin's exceptions, and its trials' errors."""
    logger, judge = logging.getLogger("vllm.anywarp"), probing.why_different
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False

    def judged(ours: Any, theirs: Any, *rest: Any) -> Any:
        if (reason := judge(ours, theirs, *rest)) and ours.shape == getattr(theirs, "shape", None):
            caller = sys._getframe(1).f_code
            place = f"{Path(caller.co_filename).name}, {caller.co_name}"
            logger.debug(
                "anywarp's trial in %s: errors %s", place, errors(ours, theirs)[:8].tolist()
            )
        return reason

    probing.why_different = judged
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)


def log_to(file: Path) -> None:
    with file.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def main(folder: Path, runs: list[str]) -> None:
    hurry()
    explain()
    models = Path(tempfile.mkdtemp(dir=folder))
    # Before vLLM puts its own config classes in the place of transformers'.
    for scenario, model, _ in (run.split(".") for run in runs):
        if not (models / model).exists():
            engine_models.save(model, models / model)
        if scenario == "reloaded":
            engine_models.save(model, models / model / "second", seed=1)
    load_general_plugins()
    assert op_registry_oot, "vLLM has not found the plugin: install anywarp as a package"
    for run in runs:
        log_to(folder / f"{run}.log")
        scenario, model, side = run.split(".")
        decisions._said.clear()
        begun = time.time()
        with mock.patch.dict(op_registry_oot, clear=side == "stock"):
            found = SCENARIOS[scenario](models / model)
        sys.stdout.flush()
        torch.save(found | {"times": (begun, time.time())}, folder / f"{run}.part")
        (folder / f"{run}.part").replace(folder / f"{run}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
    os._exit(0)  # the engines would take long to end
