"""rank.py FOLDER: two ranks, whose logits must be those of each whole model."""

import gc
import sys
from pathlib import Path

import on_cpu
import pytest
import torch
from quantised_stand_ins import stand_in_for_fp8
from saved import errors

stand_in_for_fp8(pytest.MonkeyPatch())
folder = Path(sys.argv[1])
runs = [
    (on_cpu.make_config(model, tensor_parallel_size=2, enable_expert_parallel=experts), *known)
    for model, known in torch.load(folder / "expected").items()
    for experts in (False, True)
]


def run_rank(rank):
    on_cpu.join(runs[0][0], folder / "store", 2, rank)
    for config, ids, expected in runs:
        gc.freeze()  # vLLM collects garbage twice for each model
        ours = on_cpu.load(config)
        with on_cpu.watching() as calls:
            logits = ours.logits(ids)
        assert calls["moe"], ours.said
        # A static scale of one rank's experts could clip the shared expert's inputs.
        allowed = getattr(calls["moe"][0][2], "_activations", None)
        assert allowed == ("per_128" if config.model_config.quantization == "fp8" else None)
        assert rank > 0 or errors(logits, expected).max() < on_cpu.ROUNDING


# Forked, since importing vLLM takes longer than the rest.
torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
