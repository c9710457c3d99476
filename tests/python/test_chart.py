"""bench/chart.py: the committed chart is that of the committed figures, and draws them truly."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
Json = dict[str, Any]


def chart(*arguments: object) -> subprocess.CompletedProcess[str]:
    # -S hides every package but the standard library.
    command = [sys.executable, "-S", ROOT / "bench/chart.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def toy_figures() -> tuple[Json, Json]:
    model = {"model": "toy", "layers": 2, "dtype": "bf16"}
    token = {"work": "decode", "tokens": 1}
    run = {"shards": 1, "constant_weights": True, "launch": "graph", "chain": "all"}
    rows = [
        {**token, **run, "format": name, "correct": True, "us": us, "floor_us": floor}
        for name, us, floor in [("bf16", 4000, 3000), ("fp8", 2000, 1500), ("int4-g128", 1000, 500)]
    ]
    others = {"work": "prefill", "tokens": 16, "shards": 4, "constant_weights": False}
    others |= {"launch": "eager", "chain": "head"}
    rows += [{**rows[0], key: value, "us": 9000} for key, value in others.items()]
    entries = {
        name: {"us": us, "captured": True, "agrees": True}
        for name, us in [("anywarp", 4500), ("torch", 8000), ("vllm", 6000)]
    }
    return (
        {**model, "device": {"name": "<A & B>"}, "quantise": "published", "results": rows},
        {**model, "device": "<A & B>", "shards": 1, "results": [{**token, "layers": entries}]},
    )


def draw(folder: Path, step: Json, peers: Json) -> subprocess.CompletedProcess[str]:
    (folder / "step").write_text(json.dumps(step))
    (folder / "peers").write_text(json.dumps(peers))
    return chart(*(f"--{name}={folder / name}" for name in ("step", "peers", "output")))


def test_the_committed_chart_is_that_of_the_committed_figures(tmp_path: Path) -> None:
    result = chart("--output", tmp_path / "step.svg")
    assert result.returncode == 0, result.stderr
    drawn, committed = ((folder / "step.svg").read_text() for folder in (tmp_path, ROOT / "docs"))
    assert drawn == committed, "run bench/chart.py"


def test_bars_and_floors_are_to_scale_and_labelled(tmp_path: Path) -> None:
    assert draw(tmp_path, *toy_figures()).returncode == 0
    svg = ElementTree.parse(tmp_path / "output").getroot()
    bars = [part.attrib for part in svg if part.get("class") in ("peer", "ours")]
    *floors, _legend = [part.attrib for part in svg if part.get("class") == "floor"]
    left, millisecond = float(bars[0]["x"]), float(bars[0]["width"]) / 8
    lengths = [float(bar["width"]) / millisecond for bar in bars]
    marks = [(float(mark["x"]) + float(mark["width"]) / 2 - left) / millisecond for mark in floors]
    assert lengths == pytest.approx([8, 6, 4, 2, 1], abs=0.01)
    assert marks == pytest.approx([3, 3, 3, 1.5, 0.5], abs=0.01)
    words = " | ".join(part.text for part in svg if part.tag.endswith("text") and part.text)
    assert "on <A & B> |" in words
    assert "vLLM, bf16 | cuBLAS and fused_experts | 6.00 ms | 2.00 times its floor of 3.00" in words
    assert "anywarp, int4 | routed experts only | 1.00 ms | 2.00 times its floor of 0.50" in words


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda step, _: step["results"][1].update(correct=False), "in fp8 was wrong"),
        (lambda step, _: step["results"].pop(2), "0 rows have"),
        (lambda step, _: step.pop("results"), "not the JSON of"),
        (lambda _, peers: peers.update(device="C"), "device is C for the peers"),
        (lambda _, peers: peers.update(shards=4), "shards is 4 for the peers"),
        (lambda _, peers: peers["results"][0].update(layers={}), "no peer"),
        (lambda _, peers: peers["results"][0]["layers"]["vllm"].update(agrees=False), "differed"),
        (lambda _, peers: peers["results"][0]["layers"]["torch"].update(captured=False), "graph"),
    ],
)
def test_figures_that_would_mislead_are_refused(
    tmp_path: Path, spoil: Callable[[Json, Json], object], words: str
) -> None:
    step, peers = toy_figures()
    spoil(step, peers)
    result = draw(tmp_path, step, peers)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert words in line
    assert not (tmp_path / "output").exists()
