"""bench/block.py and bench/model.py, at toy sizes on the CPU."""

import importlib
from pathlib import Path
from typing import Any

import pytest

from patched import fused_calls


@pytest.fixture
def run(monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> Any:
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")

    def run_script(name: str, *options: str) -> tuple[Any, list[str]]:
        monkeypatch.setattr("sys.argv", [name, "--tiny", "--device=cpu", "--turns=1", *options])
        return importlib.import_module(name).main(), capsys.readouterr().out.splitlines()

    return run_script


def test_block(run: Any) -> None:
    with fused_calls() as calls:
        status, lines = run("block", "--tokens=3")
    assert status == 0
    assert calls.keys() == {"moe", "experts"}
    row = dict(zip(lines[2].split(), lines[3].split(), strict=True))
    fastest = min(float(row[name]) for name in ("eager", "batched_mm", "grouped_mm"))
    assert float(row["ratio"]) == pytest.approx(fastest / float(row["patch"]), abs=0.1)
    assert any(line.startswith("deepgemm is left out") for line in lines)


def test_block_reports_a_wrong_result(run: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("anywarp.integrations.transformers_blocks.run_fused", lambda _, x, *__: x)
    status, lines = run("block", "--tokens=3")
    assert status == 1
    assert "eager DISAGREES with patch at 3 tokens" in lines


def test_model(run: Any) -> None:
    with fused_calls() as calls:
        _, lines = run("model", "--layers=4", "--steps=1")
    blocks_a_setting = 4 * 4  # the prompt, two steps to warm up, and one timed
    assert (calls["experts"], calls["moe"]) == (blocks_a_setting, 2 * blocks_a_setting)
    assert lines[-1].startswith("patch(model, linear=True)")
