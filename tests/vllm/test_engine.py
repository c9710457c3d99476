"""Real engines on a Hopper GPU, with and without the plugin, against transformers in fp32.

ENGINE_SECONDS limits the whole. On a new machine the driver first compiles Marlin, which vLLM 0.26
has only as PTX, for a minute or two.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import pytest
import torch
from saved import BATCHES

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)


def both(*models: str) -> list[str]:
    return [f"eager.{model}.{side}" for model in models for side in ("ours", "stock")]


INVARIANT, V2 = "invariant.qwen3_moe.ours", "v2.qwen3_next.ours"
# For a process that starts with that run. V2's are the defaults of 0.36, and options in 0.26.
SETTINGS = {
    INVARIANT: {"VLLM_BATCH_INVARIANT": "1"},
    V2: {"VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_MOE_SKIP_PADDING": "1"},
}
# A process for each, since starting an engine is work for one processor. One that compiles is last.
QUEUES = [
    ["reloaded.qwen3_next.stock"],
    ["reloaded.qwen3_next.ours"],
    ["reloaded.int4.ours"],
    [*both("qwen3_next"), "lora.qwen3_moe.ours"],
    [*both("gpt_oss"), "capture.qwen3_moe.ours"],
    ["eager.glm4_moe.stock", "compiled.glm4_moe.ours"],
    ["eager.gemma4_text.stock", "compiled.gemma4_text.ours"],
    ["compiled.mxfp4.ours"],
    [INVARIANT],
    [V2],
    ["eager.mxfp4.stock", *both("gptq8")],
    ["eager.fp8-block.stock", "compiled.fp8-block.ours"],
    both("fp8-channel", "fp8-tensor"),
    [*both("gptq"), "measured.full-int4.ours"],
    [*both("nvfp4"), "measured.full-nvfp4.ours"],
    ["measured.full-mxfp4.ours", "measured.full-fp8.ours"],
]
RUNS = [run for queue in QUEUES for run in queue]
# The plugin's run of each model, and stock's.
PAIRS = {
    ours: stock
    for stock in RUNS
    for ours in (
        stock.replace("stock", "ours"),
        re.sub(r"eager(.*)stock", r"compiled\1ours", stock),
    )
    if stock.endswith("stock") and ours.endswith("ours") and ours in RUNS
} | {V2: "reloaded.qwen3_next.stock"}
# Between them: groups, sigmoids, an fp32 gate, biases, clamps, a GELU and a router's own input.
BLOCKS = [run for run in PAIRS if re.search("glm4|gpt_oss|gemma4|mxfp4", run)]
PARTLY_LEFT = ["lora.qwen3_moe.ours", "capture.qwen3_moe.ours"]
WHOLE = [run for run in RUNS if run.endswith("ours") and run not in PARTLY_LEFT]
# vLLM's for the experts and for quantised linear layers. Every KV cache's type is named for FP8.
THEIR_KERNELS = "(?i)fused_moe_kernel|marlin|machete|humming|matmul_ogs|fp8(?!KVCache)|e4m3"
ROUNDING = 0.03  # of a token's logits, after two layers in bf16
FP8_ROUNDING = 0.17  # likewise between two engines with FP8 activations, of the median token's
FEW = 6  # sequences, in the batches whose prompts together have at most 16 tokens


class Engines:
    def __init__(self, folder: Path) -> None:
        self.folder, self.begun = folder, time.time()
        self.deadline = self.begun + float(os.environ.get("ENGINE_SECONDS", 900))
        self.ended = {run: threading.Event() for run in RUNS}
        self.threads = [threading.Thread(target=self.work, args=(queue,)) for queue in QUEUES]
        for thread in self.threads:
            thread.start()

    def start(self, runs: list[str]) -> Any:
        env = os.environ | {
            "ANYWARP_VLLM": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "VLLM_BATCH_INVARIANT": "0",
            "VLLM_TARGET_DEVICE": "cuda",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # for the profiler
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            "VLLM_DISABLE_COMPILE_CACHE": "0",
            "VLLM_CACHE_ROOT": str(self.folder / f"{runs[0]}.cache"),
            **SETTINGS.get(runs[0], {}),
        }
        command = [sys.executable, Path(__file__).with_name("scenarios.py"), self.folder, *runs]
        with open(self.folder / f"{runs[0]}.log", "a") as log:
            return subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def work(self, runs: list[str]) -> None:
        """After a run that fails, a new process takes the rest."""
        left = list(runs)
        try:
            while left and time.time() < self.deadline:
                process = self.start(left)
                while process.poll() is None and time.time() < self.deadline:
                    time.sleep(0.2)
                if process.poll() is None:
                    process.send_signal(signal.SIGUSR1)  # which logs where it is
                    time.sleep(0.5)
                    process.kill()
                    process.wait()
                left = [run for run in left if not (self.folder / f"{run}.pt").exists()][1:]
        finally:
            for run in runs:
                self.ended[run].set()

    def log(self, run: str) -> str:
        self.ended[run].wait()
        file = self.folder / f"{run}.log"
        return file.read_text(errors="replace") if file.exists() else "there was no time to begin"

    def found(self, run: str) -> Any:
        """A failing test shows what the plugin said, and which kernels ran."""
        text, file = self.log(run), self.folder / f"{run}.pt"
        if not file.exists():
            pytest.skip(f"{run} did not end")  # which the first test reports
        found = torch.load(file)
        said = re.findall(r"^anywarp.*(?:\n(?:Traceback| ).*)*", text, re.MULTILINE)
        kernels = [
            name[:60]
            for name in found.get("kernels", ())
            if re.search(f"{THEIR_KERNELS}|^aw_", name)
        ]
        print(run, *said[:12], kernels, sep="\n")
        return found


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    started = Engines(tmp_path_factory.mktemp("engines"))
    yield started
    started.deadline = 0
    for thread in started.threads:
        thread.join()


def errors(part: Any, other: Any = None) -> torch.Tensor:
    """Each token's, from the other engine's logits or else from the exact ones."""
    expected = (part["exact"] if other is None else other["logits"]).double()
    assert other is None or torch.equal(part["texts"], other["texts"])
    found = (part["logits"] - expected).norm(dim=-1) / expected.norm(dim=-1)
    print("errors of each sequence:", *(f"{error:.3f}" for error in found.amax(dim=1)))
    return found


@pytest.mark.parametrize("run", RUNS)
def test_each_engine_ends(engines, run):
    lines, file = engines.log(run).splitlines(), engines.folder / f"{run}.pt"
    if not file.exists():
        pytest.fail("\n".join(line[:200] for line in lines[-70:]), pytrace=False)
    print(run, *(f"{t - engines.begun:.0f} s" for t in torch.load(file)["times"]))


@pytest.mark.parametrize(
    ("run", "part"),
    [
        *((run, "first") for run in PAIRS if run not in BLOCKS and "fp8" not in run),
        ("reloaded.qwen3_next.ours", "second"),
    ],
)
def test_the_logits_are_the_same_within_rounding(engines, run, part):
    ours, stock = (engines.found(each)[part] for each in (run, PAIRS[run]))
    assert errors(ours, stock).max() < ROUNDING
    assert errors(ours).mean() < 1.1 * errors(stock).mean()


@pytest.mark.parametrize("run", [run for run in PAIRS if "fp8" in run])
def test_fp8_logits_are_as_near_to_the_exact_ones_as_vllms(engines, run):
    """Beyond 16 tokens the linear layers are vLLM's and round their activations, as experts may."""
    ours, stock = (engines.found(each)["first"] for each in (run, PAIRS[run]))
    mine = errors(ours)
    assert mine[:FEW].max() < ROUNDING
    assert mine[FEW:].median() < 1.2 * errors(stock)[FEW:].median()
    assert errors(ours, stock).median() < FP8_ROUNDING


@pytest.mark.parametrize("run", BLOCKS)
def test_other_families_give_vllms_logits(engines, run):
    ours, stock = (engines.found(each)["first"] for each in (run, PAIRS[run]))
    clear = ours["clear"]
    assert clear.float().mean() > 0.25
    assert errors(ours, stock)[clear].max() < ROUNDING


@pytest.mark.parametrize(
    ("run", "part"),
    [
        *((run, "first") for run in ("reloaded.int4.ours", INVARIANT, *PARTLY_LEFT)),
        *((run, "second") for run in ("reloaded.int4.ours", "lora.qwen3_moe.ours")),
    ],
)
def test_the_logits_are_the_exact_models(engines, run, part):
    assert errors(engines.found(run)[part]).max() < ROUNDING


@pytest.mark.parametrize("run", [run for run in WHOLE if run.startswith("reloaded")])
def test_sleep_changes_no_bit(engines, run):
    found = engines.found(run)
    assert torch.equal(found["woken"]["logits"], found["first"]["logits"])


def test_in_vllms_invariant_mode_a_batch_changes_no_bit(engines: Engines) -> None:
    """Each batch begins with the texts of the smaller ones."""
    *parts, whole = engines.found(INVARIANT)["first"]["logits"].split(BATCHES)
    assert [torch.equal(part, whole[: len(part)]) for part in parts] == [True] * len(parts)
    assert "anywarp runs in its batch-invariant mode" in engines.log(INVARIANT)


def test_on_the_second_model_runner_graphs_skip_their_padding(engines):
    """Only that runner marks it, and batches of 3 run in a graph of 4."""
    assert 4 in engines.found(V2)["skipping"]


@pytest.mark.parametrize("run", [*WHOLE, *dict.fromkeys(PAIRS.values())])
def test_the_profile_shows_our_kernels_in_place_of_vllms(engines, run):
    names = set(engines.found(run)["kernels"])
    ours = {name for name in names if name.startswith("aw_")}
    theirs = {name for name in names - ours if re.search(THEIR_KERNELS, name)}
    is_ours = run in WHOLE
    assert (bool(ours), bool(theirs)) == (is_ours, not is_ours)
    if is_ours and run != INVARIANT:
        # At its size, a few tokens of gpt-oss in MXFP4 already run on tiles.
        family = "lone" if run == "measured.full-mxfp4.ours" else "stream"
        assert any(re.match(rf"aw_{family}_\w*gate_up", name) for name in ours)


@pytest.mark.parametrize("run", WHOLE)
def test_nothing_is_left_by_default(engines, run):
    engines.found(run)
    text = engines.log(run)
    assert "anywarp runs whole MoE blocks" in text
    assert set(re.findall("anywarp leaves .* to vLLM: (.*)", text)) <= {"the model is not compiled"}


@pytest.mark.parametrize("run", [run for run in RUNS if run.startswith("measured")])
def test_loading_peaks_at_most_one_layer_above_the_model(engines, run):
    """Four layers, so that memory which each left in PyTorch's cache would show."""
    memory = engines.found(run)["memory"]
    print(memory)
    assert memory["model"] < 4.5 * memory["layer"]
    assert memory["peak"] <= memory["model"] + memory["layer"]
    assert memory["held"] <= memory["model"] + 2.5 * memory["layer"]


def test_with_lora_the_model_is_left(engines):
    engines.found("lora.qwen3_moe.ours")
    assert "LoRA is on" in engines.log("lora.qwen3_moe.ours")


def test_routes_are_captured(engines):
    routes, exact = engines.found("capture.qwen3_moe.ours")["routes"]
    assert torch.equal(routes.sort().values, exact.sort().values)
    assert engines.log("capture.qwen3_moe.ours").count("the routed experts are being captured") == 1
