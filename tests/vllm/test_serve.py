"""The README's command, `ANYWARP_VLLM=1 vllm serve`, on a Hopper GPU."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from saved import PROMPT, VOCABULARY

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)

TOP = 20  # log-probabilities a step, which is the most that a server gives
ROUNDING = 0.03  # of their errors, over the logits' size, after two layers in bf16


def save(folder):
    import engine_models
    import tokenizers
    import transformers

    engine_models.save("qwen3_moe", folder)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@contextlib.contextmanager
def serving(model, socket, log):
    env = os.environ | {
        "ANYWARP_VLLM": "1",
        "VLLM_CACHE_ROOT": str(log.with_name("cache")),
        "VLLM_DISABLE_COMPILE_CACHE": "0",
        "VLLM_TARGET_DEVICE": "cuda",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--uds", socket]
    command += ["--max-model-len=64", "--max-num-seqs=16", "--gpu-memory-utilization=0.01"]
    command += [f"--kv-cache-memory-bytes={1 << 28}"]
    deadline = time.time() + float(os.environ.get("ENGINE_SECONDS", 900))
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=env, stdout=file, stderr=file, start_new_session=True
        )
    transport = httpx.HTTPTransport(uds=str(socket))
    try:
        with httpx.Client(transport=transport, base_url="http://localhost", timeout=120) as client:
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None
                assert time.time() < deadline
                time.sleep(0.5)
            time.sleep(1)  # it listens just after saying so
            yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log.read_text())


def error_of(client, text, exact):
    """The text ends in one token again and again, which the server is made to choose."""
    request = {
        "prompt": " ".join(f"w{token}" for token in text[:PROMPT]),
        "max_tokens": len(exact),
        "allowed_token_ids": text[-1:],
        "logprobs": TOP,
        "return_tokens_as_token_ids": True,
    }
    reply = client.post("/v1/completions", json=request)
    assert reply.is_success, reply.text
    steps = reply.json()["choices"][0]["logprobs"]["top_logprobs"]
    differences = [
        value - row[int(name.removeprefix("token_id:"))].item()
        for step, row in zip(steps, exact.log_softmax(dim=-1), strict=True)
        for name, value in step.items()
    ]
    assert len(differences) >= TOP * len(exact)
    return (torch.tensor(differences).square().mean() / exact.square().mean()).sqrt().item()


def test_a_server_runs_on_anywarp_and_gives_the_exact_models_odds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")  # a socket's path must be short
    save(folder / "model")
    reference = torch.load(folder / "model" / "reference.pt")
    cases = list(zip(reference["texts"].tolist(), reference["logits"]))
    with serving(folder / "model", folder / "socket", folder / "log") as client:
        alone = error_of(client, *cases[0])
        with ThreadPoolExecutor(16) as clients:
            together = list(clients.map(lambda case: error_of(client, *case), cases))
    print(alone, together)
    assert max(alone, *together) < ROUNDING
    log = (folder / "log").read_text()
    assert "anywarp runs whole MoE blocks" in log
    assert "anywarp leaves" not in log
