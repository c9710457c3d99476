"""`anywarp run` as a command: its usage, its report, its files and its use of memory."""

import json
import os
import re
import resource
import stat
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from program import anywarp, assert_one_line, has_sanitizer, report_of
from small_model import (
    EXPERTS,
    HIDDEN,
    SHARED_WIDTH,
    WIDTH,
    SmallModel,
    pack,
    random_values,
    write_tensors,
)


def output_of(folder: Path, *options: object) -> bytes:
    path = folder.parent / "y.safetensors"
    report_of(anywarp("run", "--model", folder, "--output", path, *options))
    return path.read_bytes()


def numbers_in(line: str) -> list[float]:
    return [float(word) for word in re.findall(r"\d+(?:\.\d+)?(?:e[-+]\d+)?", line)]


# ---- Usage ----


def test_version() -> None:
    result = anywarp("--version")
    assert result.returncode == 0
    assert re.fullmatch(r"anywarp \d+\.\d+\.\d+\n", result.stdout)


def test_help_lists_the_commands() -> None:
    asked, bare = anywarp("--help"), anywarp()
    assert (asked.returncode, bare.returncode) == (0, 2)
    assert asked.stdout == bare.stderr
    assert re.search(r"^  run .*^  bench ", asked.stdout, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("command", "page", "required"),
    [
        ("run", "commands", {"--model", "--layer", "--tokens", "--input", "--output", "--device"}),
        ("bench", "benchmarks", {"--json"}),
    ],
)
def test_every_option_and_preset_is_documented(command: str, page: str, required: set[str]) -> None:
    result = anywarp(command, "--help")
    assert result.returncode == 0
    options = set(re.findall(r"--[a-z-]+", result.stdout))
    assert options >= required
    docs = Path(__file__).parents[3] / "docs"
    text = (docs / f"{page}.md").read_text(encoding="utf-8")
    section = text.split(f"\n## anywarp {command}\n")[1].split("\n## ")[0]
    for option in options:
        assert f"\n| `{option}" in section
    for preset in result.stdout.split("Presets: ")[1].strip().split(", "):
        assert f"\n| `{preset}`" in (docs / "models.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("walk", "unknown command 'walk'"),
        ("run --fast", "unknown option '--fast'"),
        ("run -x", "unknown option '-x'"),
        ("bench --json -xy", "unknown option '-x'"),
        ("bench --json=1", "unknown option '--json=1'"),
        ("run --d cpu", "unknown option '--d'"),
        ("run --tok 0", "--tokens takes a whole number"),
        ("bench --shap 8 gemm", "--shape takes N,K or M,N,K"),
        ("run --help --tokens 0", "not '0'"),
        ("run --tokens", "--tokens needs a value"),
        ("run --tokens 0", "not '0'"),
        ("run --tokens 4k", "not '4k'"),
        ("run --tokens 99999999999999999999", "--tokens takes a whole number"),
        ("run --layer -1", "not '-1'"),
        ("run --device cuda", "cpu, gpu or gpu:N"),
        ("run --device gpu:", "cpu, gpu or gpu:N"),
        ("run --device gpu:-1", "cpu, gpu or gpu:N"),
        ("run --dtype int8", "bf16, fp16 or fp32"),
        ("run --output=", "not empty"),
        ("run --tokens 3 --input x", "exclude each other"),
        ("run folder", "unexpected argument 'folder'"),
    ],
)
def test_wrong_usage(words: str, cause: str) -> None:
    result = anywarp(*words.split())
    assert_one_line(result, cause, status=2)
    assert result.stdout == ""


# ---- The report ----


def test_a_preset_takes_a_format(device: str) -> None:
    options = ["--model", "olmoe-1b-7b", "--tokens", 1, "--format", "int4", "--device", device]
    report = report_of(anywarp("run", *options))
    assert report["weights"] == "204 MiB of int4-g128 experts, the rest bf16"
    assert report["check"].startswith("passed")


def test_default_run(device: str) -> None:
    if has_sanitizer():
        pytest.skip("too slow under a sanitizer, which cannot start under a memory limit either")
    if device == "cpu":
        # One thread for each processor would take address space on a large machine.
        env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "4", "MALLOC_ARENA_MAX": "1"}
        result = anywarp("run", env=env, limits={resource.RLIMIT_AS: 2 << 30})
    else:
        result = anywarp("run")
    report = report_of(result)
    assert result.stderr == ""
    assert report["device"].startswith(device)
    assert report["model"] == "preset qwen3.6-35b-a3b, with seeded random weights"
    assert numbers_in(report["block"]) == [2048, 8, 256, 512, 512]
    assert report["weights"] == "1.51 GiB of bf16"
    assert re.fullmatch(r"\w+", report["kernel"])
    assert report["check"].startswith("passed on 16 of 16 tokens")
    assert 0 < numbers_in(report["check"])[2] < 2**-7


def test_rates_follow_from_the_time(model: SmallModel, device: str) -> None:
    tokens = 20000
    options = ("--tokens", tokens, "--device", device)
    report = report_of(anywarp("run", "--model", model.folder, *options))
    assert report["check"].startswith(f"passed on 256 of {tokens} tokens")
    time, unit = report["time"].split()[:2]
    seconds = float(time) * {"us": 1e-6, "ms": 1e-3}[unit]
    gigabytes, teraflops, experts = numbers_in(report["speed"])[:3]
    common_rows = EXPERTS + 3 * SHARED_WIDTH + 1
    moved = 4 * HIDDEN * (common_rows + EXPERTS * 3 * WIDTH + 2 * tokens)
    flops = 2 * tokens * HIDDEN * (common_rows + 2 * 3 * WIDTH)
    assert experts == EXPERTS
    assert gigabytes == pytest.approx(moved / seconds / 1e9, rel=0.02)
    assert teraflops == pytest.approx(flops / seconds / 1e12, rel=0.02)


def test_only_the_chosen_experts_count(model: SmallModel, device: str) -> None:
    report = report_of(anywarp("run", "--model", model.folder, "--tokens", 1, "--device", device))
    assert "uses 2 experts" in report["speed"]
    assert "cache" in report["note"]


def test_long_load_shows_progress_and_makes_no_copy(tmp_path: Path) -> None:
    """384 MiB of zeros, as a file of holes. A second layer is there to be left unread."""
    if has_sanitizer():
        pytest.skip("a sanitizer cannot start under a memory limit")
    shapes = {
        "gate.weight": (128, 1024),
        "experts.gate_up_proj": (128, 1024, 1024),
        "experts.down_proj": (128, 1024, 512),
    }
    header, end = {}, 0
    for layer in range(2):
        for name, shape in shapes.items():
            begin, end = end, end + 2 * int(np.prod(shape))
            entry = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
            header[f"model.layers.{layer}.mlp.{name}"] = entry
    start = pack(json.dumps(header).encode())
    (tmp_path / "model.safetensors").write_bytes(start)
    os.truncate(tmp_path / "model.safetensors", len(start) + end)
    config = {"model_type": "qwen3_moe", "hidden_size": 1024, "moe_intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = anywarp(
        *("run", "--model", tmp_path, "--tokens", 1, "--device", "cpu"),
        env={"OMP_NUM_THREADS": "2"},
        limits={resource.RLIMIT_AS: 512 << 20},
    )
    assert report_of(result)["check"].startswith("passed")
    assert result.stderr.startswith("anywarp: loading 384 MiB of weights: 0%\n")


# ---- Folders as people have them ----


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("{", r'{"a": "\u0000", "\u0000": "\\u0000",', 1).encode(),
        lambda text: text.replace(": 16", ": 16.0").encode(),
        lambda text: text.replace("{", '{"a": [NaN, Infinity, -Infinity],', 1).encode(),
        lambda text: text.replace(
            "{", f'{{"a": {10**30}, "quantization_config": null,', 1
        ).encode(),
        lambda text: text.replace("{", '{"a": "\\"' + "[" * 99 + '",', 1).encode(),
        lambda text: text.replace("{", '{"a": ' + "[" * 63 + "]" * 63 + ",", 1).encode(),
    ],
    ids=[
        "crlf",
        "nul",
        "reals",
        "non-finite",
        "unused",
        "brackets",
        "deepest",
    ],
)
def test_json_as_tools_save_it(model: SmallModel, save: Callable[[str], bytes]) -> None:
    expected = output_of(model.folder)
    model.split_into_shards()
    for path in (model.config_path, model.index_path):
        path.write_bytes(save(path.read_text()))
    assert output_of(model.folder) == expected


def test_hub_cache_of_links(model: SmallModel, tmp_path: Path) -> None:
    expected = output_of(model.folder)
    model.split_into_shards()
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "révision 1"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(model.folder.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert output_of(snapshot) == expected


def test_other_layers_shards_need_not_be_there(model: SmallModel) -> None:
    expected = output_of(model.folder, "--layer", 1)
    assert expected != output_of(model.folder, "--layer", 0)
    shards = model.split_into_shards()
    shards[0].unlink()
    shards[1].write_bytes(b"half a download")
    assert output_of(model.folder, "--layer", 1) == expected


def test_folder_with_a_presets_name(model: SmallModel, tmp_path: Path) -> None:
    model.folder.rename(tmp_path / "mixtral-8x7b")
    report = report_of(anywarp("run", "--model", "mixtral-8x7b", cwd=tmp_path))
    assert report["model"] == "mixtral-8x7b: Qwen2-MoE, layer 0 of 2"


# ---- The input and the output ----


@pytest.mark.parametrize("shape", [(2, 3, HIDDEN), (HIDDEN,), (0, HIDDEN)], ids=str)
def test_output_has_the_inputs_shape(
    model: SmallModel, tmp_path: Path, device: str, shape: tuple[int, ...]
) -> None:
    x, results = random_values(*shape), []
    for values in (x, x.reshape(-1, HIDDEN)):
        path = write_tensors(tmp_path / "x.safetensors", {"hidden_states": values})
        output_of(model.folder, "--input", path, "--device", device)
        results.append(load_file(tmp_path / "y.safetensors")["hidden_states"])
    assert results[0].shape == shape
    assert results[0].tobytes() == results[1].tobytes()


def test_same_bits_on_every_run(model: SmallModel, device: str) -> None:
    options = ("--tokens", 100, "--dtype", "bf16", "--device", device)
    assert output_of(model.folder, *options) == output_of(model.folder, *options)


def test_same_bits_on_any_number_of_threads(model: SmallModel) -> None:
    results = set()
    for threads in (1, 2, 7):
        path = model.folder.parent / f"y{threads}.safetensors"
        options = ("--model", model.folder, "--tokens", 300, "--device", "cpu", "--output", path)
        report = report_of(anywarp("run", *options, env={"OMP_NUM_THREADS": str(threads)}))
        assert f", {threads} thread" in report["device"]
        results.add(path.read_bytes())
    assert len(results) == 1


def test_output_replaces_a_links_target_and_keeps_its_mode(model: SmallModel) -> None:
    expected = output_of(model.folder)
    link, target = model.folder.parent / "y.safetensors", model.folder.parent / "kept"
    target.write_bytes(b"an earlier result")
    target.chmod(0o640)
    link.unlink()
    link.symlink_to(target)
    output_of(model.folder)
    assert link.is_symlink()
    assert target.read_bytes() == expected
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert {path.name for path in link.parent.iterdir()} == {"model", "y.safetensors", "kept"}
