"""scripts/fit_costs.py, on times that the cost functions make up from other numbers."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from program import BINARY, ROOT, anywarp

sys.path.insert(0, str(ROOT / "scripts"))
import fit_costs

CARD = {"name": "NVIDIA H100", "processors": 132}
TOKENS = [1, 4, 16, 64, 512, 4096]
PLANTED = {
    "dense.wgmma_area_us": 1.3,
    "dense.port_row_us": 0.7,
    "stream_gemv.quantised_start_us": 1.5,
    "tiled.simt.tflop_s": 0.8,
    "grouped[AW_WIDE][AW_LOADER_FP8].tflop_s": 1.25,
    "stream_moe.read_tb_s[AW_LOADER_INT4]": 0.85,
}


def report(suite: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    results = [{"us": 1, "correct": True} | result for result in results]
    return {"schema": 1, "suite": suite, "device": CARD, "dtype": "bf16", "results": results}


def grid(**axes: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def run(folder: Path, *reports: object, only: str = "") -> subprocess.CompletedProcess[str]:
    paths = [folder / f"{number}.json" for number in range(len(reports))]
    for path, content in zip(paths, reports):
        path.write_text(json.dumps(content))
    command = [sys.executable, ROOT / "scripts/fit_costs.py", "--build", BINARY.parent, *paths]
    return subprocess.run([*command, "--only", only], capture_output=True, text=True, check=False)


def table_of(result: subprocess.CompletedProcess[str]) -> dict[str, list[str]]:
    assert result.returncode == 0, result.stderr
    return {words[0]: words[1:] for words in map(str.split, result.stdout.splitlines()) if words}


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 0.01), (0.02, 0.1)])
def test_planted_numbers_are_found(tmp_path: Path, noise: float, tolerance: float) -> None:
    formats = ["bf16", "fp8", "int4-g128"]
    dense = ["gemm_sm90_128", "gemm_sm90_pair", "gemv_sm90_stream", "gemm_portable_simt"]
    layers = {"m": TOKENS, "n": [256, 12288], "k": [512, 4096], "batch": [1]}
    experts = {"hidden": [2048], "width": [128, 1024], "experts": [8, 256], "top_k": [8]}
    blocks = {"tokens": TOKENS, "shared_width": [0], **experts}
    routed = ["moe_sm90_stream", "moe_sm90_176x256"]
    reports = [
        report("gemm", grid(kernel=dense, op=["nt"], format=formats, **layers)),
        report("moe", grid(kernel=routed, op=["experts"], format=formats, **blocks)),
    ]
    timings = [timing for own in reports for timing in fit_costs.timings_in(own)]
    with fit_costs.open_model(BINARY.with_name("cost_model"), 132, timings) as model:
        times = model.costs(model.values * [PLANTED.get(name, 1) for name in model.names])
    times *= np.exp(np.random.default_rng(1).normal(0, noise, len(times)))
    for result, us in zip(reports[0]["results"] + reports[1]["results"], times):
        result["us"] = None if np.isnan(us) else us
    reports[0]["results"].append(reports[0]["results"][0] | {"us": 1e6, "correct": False})

    table = table_of(run(tmp_path, *reports))
    count, before, after = map(float, table["all"])
    assert count == np.isfinite(times).sum()
    assert after < noise + 0.002 < before / 2
    for name, factor in PLANTED.items():
        old, new = map(float, table[name])
        assert new / old == pytest.approx(factor, rel=tolerance), name
    assert table["route.start_us"] == ["2", "-"]


def test_only_some_numbers_move_and_a_wrong_choice_shows(tmp_path):
    layer = {"op": "nt", "format": "fp8", "m": 2, "n": 2048, "k": 4096, "batch": 1}
    times = {"gemv_sm90_stream": 30, "gemm_sm90_64": 12}  # the first is really the faster
    own = report("gemm", [layer | {"kernel": name, "us": us} for name, us in times.items()])
    table = table_of(run(tmp_path, own, only="stream_gemv"))
    assert table["worst"] == ["2.500", "1.000"]
    assert {name.split(".")[0] for name, row in table.items() if "." in name and row[1] != "-"} == {
        "stream_gemv"
    }
    assert "no number's name has 'none'" in run(tmp_path, own, only="none").stderr


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ("moe --shape 128,128,4,2,128 --op block --format fp8", "moe_sm90_stream"),
        ("gemm --shape 128,128 --transpose tn --batch 2", "gemm_sm90_64"),
    ],
)
def test_the_benchmarks_own_report_is_read(tmp_path: Path, options: str, kernel: str) -> None:
    words = f"bench {options} --tokens 2 --replays 1 --device cpu --json".split()
    own = json.loads(anywarp(*words).stdout)
    assert "the table is for NVIDIA's cards" in run(tmp_path, own).stderr
    own["device"] |= CARD
    own["results"][0]["kernel"] = kernel
    assert table_of(run(tmp_path, own))[kernel][0] == "1"


@pytest.mark.parametrize("options", fit_costs.GRID)
def test_the_benchmark_takes_the_grids_options(options: str) -> None:
    """Wrong usage would be found before the missing card."""
    result = anywarp("bench", *options.split(), "--device", "gpu:99")
    assert result.returncode == 1, result.stderr


LAYER = {"op": "nt", "format": "bf16", "m": 1, "n": 64, "k": 64, "batch": 1}
SOUND = report("gemm", [LAYER | {"kernel": "gemm_sm90_64"}])


@pytest.mark.parametrize(
    ("reports", "complaint"),
    [
        ([[]], "no report of kernels' times"),
        ([SOUND | {"suite": "step"}], "not from anywarp bench moe or gemm"),
        ([SOUND | {"routing": "zipf"}], "assumes uniform routes"),
        ([SOUND, SOUND | {"device": CARD | {"name": "NVIDIA H200"}}], "several cards"),
        ([report("gemm", [])], "no time of one of our GPU kernels"),
        ([report("gemm", [LAYER | {"kernel": "dense_cublas"}])], "no time of one of our GPU"),
        ([report("gemm", [LAYER | {"kernel": "gemm_unheard_of"}])], "gemm_unheard_of"),
        ([report("gemm", [LAYER | {"kernel": "moe_sm90_stream"}])], "another operation"),
    ],
)
def test_unfit_reports_are_refused(tmp_path: Path, reports: list[object], complaint: str) -> None:
    result = run(tmp_path, *reports)
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr
