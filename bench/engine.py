#!/usr/bin/env python3
"""Output tokens a second of a vLLM engine, with and without anywarp.

The model has Qwen3.6-35B-A3B's, Qwen3-30B-A3B's or gpt-oss-20b's layers and sizes, and random
weights. Each engine is started in turn as a user starts it, with an empty compile cache and vLLM's
default compilation and graphs.
Exit status: 0 success, 1 failure, 2 wrong usage.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from options import whole_number

SCHEMA_VERSION = 1
SETTINGS = {"anywarp": "1", "stock": "0"}  # in this order, so that stock finds any warm file cache
# As Qwen3-Next, which has the same layers and no vision tower.
QWEN: dict[str, Any] = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN3: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
GPT_OSS: dict[str, Any] = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 201088,
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "swiglu_limit": 7.0,
}
GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "modules_in_block_to_quantize": ["mlp.experts"],
}
UNQUANTISED = ("linear_attn.conv1d", "linear_attn.in_proj_ba", "mlp.gate", "mlp.shared_expert_gate")
FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [
        "lm_head",
        *(
            f"model.layers.{i}.{name}"
            for i in range(QWEN["num_hidden_layers"])
            for name in UNQUANTISED
        ),
    ],
}
# Each model's config in each format of its routed experts. The first is the published one.
MODELS = {
    "qwen3.6-35b-a3b": {
        "16bit": QWEN,
        "int4": QWEN | {"quantization_config": GPTQ},
        "fp8": QWEN | {"quantization_config": FP8},
    },
    "qwen3-30b-a3b": {"16bit": QWEN3},
    "gpt-oss-20b": {"mxfp4": GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}},
}
PROMPT, PREFILL = 16, 4096  # tokens
UNTIMED_STEPS, TIMED_STEPS = 8, 96
ROUTED_TOKENS = 64  # a step's experts are counted at this position
ROUTED_BATCH = PREFILL // ROUTED_TOKENS  # sequences, which together no graph holds
PREFILL_REPEATS = 9
COMPARED_PROMPTS, COMPARED_STEPS = (PROMPT, 200), 12  # within the decode kernels' rows, and beyond
LOADS = (1, 7, 15, 63, 255)  # other sequences
GIB = 1 << 30


class Engine:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        import vllm

        folder.mkdir(parents=True, exist_ok=True)
        config = MODELS[options.model][options.format] | {"num_hidden_layers": options.layers}
        (folder / "config.json").write_text(json.dumps(config))
        self._vocabulary, self._least_seconds = config["vocab_size"], options.seconds
        self._most_sequences = max(ROUTED_BATCH, *options.sequences)
        arguments = {
            "load_format": "random",  # engine_worker's
            "skip_tokenizer_init": True,
            "max_model_len": PREFILL + 128,
            "max_num_batched_tokens": PREFILL + 128,
            "max_num_seqs": self._most_sequences,
            "enable_prefix_caching": False,
            "worker_extension_cls": "engine_worker.Extension",
        }
        self._sampling = vllm.SamplingParams
        self._streamed = vllm.sampling_params.RequestOutputKind.DELTA
        self._names = map(str, itertools.count(1 << 20))  # LLM numbers its own from 0
        self._generator = torch.Generator().manual_seed(0)
        start = time.perf_counter()
        self.llm = vllm.LLM(str(folder), **arguments | options.arguments)
        self.start_seconds = time.perf_counter() - start

    def ask(self, method: str) -> Any:
        return self.llm.collective_rpc(method)[0]

    def describe(self) -> dict[str, Any]:
        return {**self.ask("describe"), "start_seconds": self.start_seconds}

    def has_finite_logits(self) -> bool:
        """Random weights make all tokens about as likely, but from NaN vLLM draws always one."""
        (text,) = self.generate(self.prompts(1, PROMPT), UNTIMED_STEPS)
        return len(set(text[PROMPT:])) > UNTIMED_STEPS // 2

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Requests that are added meanwhile start together."""
        self.llm.sleep(level=0)
        yield
        self.llm.wake_up(tags=["scheduling"])

    def prompts(self, sequences: int, tokens: int) -> list[list[int]]:
        shape = sequences, tokens
        return torch.randint(self._vocabulary, shape, generator=self._generator).tolist()

    def generate(self, prompts: list[list[int]], tokens: int) -> list[list[int]]:
        sampling = self._sampling(max_tokens=tokens, ignore_eos=True, detokenize=False)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self.llm.generate(requests, sampling, use_tqdm=False)
        return [[*r.prompt_token_ids, *r.outputs[0].token_ids] for r in results]

    def prefill_ms(self) -> float:
        times = []
        for prompt in self.prompts(PREFILL_REPEATS, PREFILL):
            start = time.perf_counter()
            self.generate([prompt], 1)
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e3

    def full_steps(self, sequences: int) -> list[float]:
        """The times at which a streaming client gets a token for every sequence."""
        engine, times = self.llm.llm_engine, []
        options = {"ignore_eos": True, "detokenize": False, "output_kind": self._streamed}
        with self.paused():
            for prompt in self.prompts(sequences, PROMPT):
                sampling = self._sampling(max_tokens=UNTIMED_STEPS + TIMED_STEPS, **options)
                engine.add_request(next(self._names), {"prompt_token_ids": prompt}, sampling)
        while engine.has_unfinished_requests():
            if len(engine.step()) == sequences:
                times.append(time.perf_counter())
        if len(times) < TIMED_STEPS:
            raise RuntimeError(f"the KV cache does not hold {sequences} sequences")
        return times[UNTIMED_STEPS:]

    def step_ms(self, sequences: int) -> float:
        seconds, steps = 0.0, 0
        while seconds < self._least_seconds:
            times = self.full_steps(sequences)
            seconds, steps = seconds + times[-1] - times[0], steps + len(times) - 1
        return seconds / steps * 1e3

    def experts_used(self, counts: list[int]) -> dict[int, float]:
        """In a step, the mean over the layers. vLLM's router shows its choices only outside a
        graph, so what was generated goes through it again, as prompts that no graph holds."""
        most = max(counts)
        most += -most % ROUTED_BATCH
        texts = self.generate(self.prompts(most, PROMPT), ROUTED_TOKENS - PROMPT)
        self.ask("watch_routes")
        requests = [{"prompt_token_ids": text} for text in texts]
        with self.paused():
            sampling = self._sampling(max_tokens=1, detokenize=False)
            self.llm.enqueue(requests, sampling, use_tqdm=False)
        self.llm.wait_for_completion(use_tqdm=False)
        last = torch.tensor(self.ask("routes"))[:, ROUTED_TOKENS - 1 :: ROUTED_TOKENS]
        if last.shape[1] != len(texts):
            raise RuntimeError(f"the routes of {last.shape[1]} of {len(texts)} sequences were seen")
        return {n: sum(len(layer[:n].unique()) for layer in last) / len(last) for n in counts}

    def _hashes_of_logits(self, prompts: list[list[int]], lengths: list[int]) -> list[int]:
        """Of every row that greedy requests give when they start together."""
        options = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        sampling = [self._sampling(max_tokens=n, **options) for n in lengths]
        self.ask("watch_logits")
        with self.paused():
            self.llm.enqueue([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
        self.llm.wait_for_completion(use_tqdm=False)
        hashes: list[int] = self.ask("hashes_of_logits")
        return hashes

    def same_steps(self) -> dict[str, int]:
        """For each prompt and load, how many of its first steps give the very logits that they
        give alone. The others differ in length, so that the batch shrinks meanwhile."""
        found = {}
        for tokens in COMPARED_PROMPTS:
            (prompt,) = self.prompts(1, tokens)
            alone = self._hashes_of_logits([prompt], [COMPARED_STEPS])[:COMPARED_STEPS]
            if len(set(alone)) < COMPARED_STEPS:
                raise RuntimeError(f"{COMPARED_STEPS} steps gave {len(set(alone))} kinds of logits")
            for load in (n for n in LOADS if n < self._most_sequences):
                others = self.prompts(load, PROMPT)
                prompts = [other[: PROMPT - i % 12] for i, other in enumerate(others)]
                lengths = [COMPARED_STEPS - i % 8 for i in range(load)]
                prompts.insert(load // 2, prompt)
                lengths.insert(load // 2, COMPARED_STEPS)
                seen = set(self._hashes_of_logits(prompts, lengths))
                same = itertools.takewhile(seen.__contains__, alone)
                found[f"{tokens} tokens beside {load}"] = len(list(same))
        return found

    def trace(self, sequences: int) -> None:
        self.ask("start_trace")
        self.generate(self.prompts(sequences, PROMPT), TIMED_STEPS)
        self.ask("stop_trace")

    def traced_kernels(self) -> list[tuple[str, float, float]]:
        """Each one's name, and its launches and microseconds in a step."""
        totals = self.ask("trace_totals")
        return [
            (name, n / TIMED_STEPS, us / TIMED_STEPS)
            for name, n, us in totals
            if n >= TIMED_STEPS - 2
        ]


def prepare_process(setting: str, caches: Path, invariant: bool = False) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to the standard output
    os.environ.update(ANYWARP_VLLM=SETTINGS[setting], VLLM_NO_USAGE_STATS="1")
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(invariant))
    for cache in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[cache] = str(caches / cache.lower())


def why_unfit(engine: Engine, setting: str, options: argparse.Namespace) -> str | None:
    taken, wanted = engine.describe()["whole_blocks"], options.layers * (setting == "anywarp")
    if taken != wanted:
        return f"anywarp runs {taken} whole blocks of the {setting} engine, not {wanted}"
    return None if engine.has_finite_logits() else f"the {setting} engine's logits are not finite"


def measure(setting: str, options: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.caches or scratch, setting).resolve()
        prepare_process(setting, folder, options.invariant)
        engine = Engine(folder / "model", options)
        if reason := why_unfit(engine, setting, options):
            raise RuntimeError(f"{reason}; see its log")
        found = engine.describe()
        found["step_ms"] = {n: engine.step_ms(n) for n in options.sequences}
        found["prefill_ms"] = engine.prefill_ms()
        if options.invariant:
            found["same_steps"] = engine.same_steps()
        print(setting, json.dumps(found), flush=True)
        if setting == "stock":
            found["experts_used"] = engine.experts_used(options.sequences)
        found["kernels"] = {}
        for sequences in options.kernels:
            engine.trace(sequences)
            found["kernels"][sequences] = engine.traced_kernels()
        engine.llm.llm_engine.engine_core.shutdown()
    return found


def show(report: dict[str, Any]) -> None:
    stock, ours = report["stock"], report["anywarp"]
    model = f"{report['model']}, {report['layers']} layers, {report['format']} experts"
    print(f"{stock['device']}; vLLM {report['vllm']}, model runner {stock['runner']}; {model}")
    print(f"Stock's experts run on {stock['moe_backend']}.")
    print(f"{'':22}{'stock':>10}{'anywarp':>10}{'ratio':>8}{'experts a layer':>17}")

    def row(name: str, theirs: float, mine: float, experts: str = "", digits: int = 0) -> None:
        both = f"{theirs:10.{digits}f}{mine:10.{digits}f}"
        print(f"{name:22}{both}{mine / theirs:8.3f}{experts:>17}".rstrip())

    for n, used in stock["experts_used"].items():
        theirs, mine = (int(n) * 1e3 / side["step_ms"][n] for side in (stock, ours))
        row(f"tokens/s, {n} at once", theirs, mine, f"{used:.1f}")
    row("tokens/s, prefill", *(PREFILL * 1e3 / s["prefill_ms"] for s in (stock, ours)))
    row("start-up, seconds", stock["start_seconds"], ours["start_seconds"])
    row("KV cache, blocks", stock["cache_blocks"], ours["cache_blocks"])
    sizes = {"model": "the model", "peak": "peak in loading", "layer": "one layer"}
    for key, name in sizes.items():
        row(f"GiB, {name}", stock[f"{key}_bytes"] / GIB, ours[f"{key}_bytes"] / GIB, digits=2)
    if report.get("invariant"):
        print(
            f"\nIn vLLM's invariant mode: steps of {COMPARED_STEPS} with the same logits as alone."
        )
        for case, steps in ours["same_steps"].items():
            print(f"{case:22}{stock['same_steps'][case]:10}{steps:10}")
    for setting in SETTINGS:
        for n, kernels in report[setting]["kernels"].items():
            print(
                f"\n{setting}, {n} at once: microseconds and launches in a step. Kernels overlap."
            )
            for name, launches, us in kernels:
                print(f"{us:8.0f} {launches:5.0f}  {name}")


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    def counts(text: str) -> list[int]:
        return [whole_number(part) for part in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--layers", type=whole_number, help="default: all")
    formats = "; ".join(f"{' or '.join(own)} for {model}" for model, own in MODELS.items())
    parser.add_argument(
        "--format", help=f"of the routed experts, and if fp8 of the linear layers too: {formats}"
    )
    parser.add_argument("--seconds", type=float, default=1.5, help="to time a batch for, at least")
    parser.add_argument("--sequences", type=counts, default=[2**power for power in range(9)])
    parser.add_argument(
        "--invariant",
        action="store_true",
        help="set VLLM_BATCH_INVARIANT, and compare logits alone and under load",
    )
    parser.add_argument("--kernels", type=counts, default=[], help="profile so many sequences")
    parser.add_argument(
        "--arguments", type=json.loads, default={}, help="more for both vllm.LLM, as a JSON object"
    )
    parser.add_argument(
        "--caches", type=Path, help="keep the compile caches here, for a warm start next time"
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args(arguments)
    configs = MODELS[options.model]
    options.format = options.format or next(iter(configs))
    if options.format not in configs:
        parser.error(f"argument --format: {options.model} takes {' or '.join(configs)}")
    if not options.seconds > 0:
        parser.error("argument --seconds: it must be positive")
    options.layers = options.layers or configs[options.format]["num_hidden_layers"]
    return options


def new_report(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        "vllm": importlib.metadata.version("vllm"),
        "torch": torch.__version__,
        "model": options.model,
        "layers": options.layers,
        "format": options.format,
        "invariant": options.invariant,
        "arguments": options.arguments,
    }


def main() -> None:
    options = parse_options()
    report = new_report(options)
    for setting in SETTINGS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            report[setting] = process.submit(measure, setting, options).result()
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    show(report)
    if (
        min(report["anywarp"].get("same_steps", {}).values(), default=COMPARED_STEPS)
        < COMPARED_STEPS
    ):
        sys.exit("engine: with anywarp, a prompt's logits depend on the load")


if __name__ == "__main__":
    main()
