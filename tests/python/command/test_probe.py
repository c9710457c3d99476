"""`anywarp probe`: devices, behaviour, the verdict and the report as a whole."""

import json
from pathlib import Path
from typing import Any

import pytest

from program import BINARY, anywarp, assert_one_line

SDK = BINARY.parent / "sim"
QUICK = ("--no-compile", "--no-python", "--timeout", "120")  # a busy machine is not a hang
SECTIONS = ["devices", "behaviour", "libraries", "tools", "python", "verdict"]
SEED_TILING = "128,128,16,64,128,4,4,4,128"

Findings = dict[str, dict[str, Any]]


def probe(*arguments: object, **env: str) -> Findings:
    result = anywarp("probe", "--json", *QUICK, *arguments, env={"ANYWARP_TUNING": "none", **env})
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["schema"], report["schema_version"]) == ("anywarp-probe", 1)
    listed = [finding for section in report["sections"] for finding in section["findings"]]
    findings = {finding["id"]: finding for finding in listed}
    assert len(findings) == len(listed)
    for finding in listed:
        assert finding["answer"] in ("ok", "absent", "failed", "not tried")
        assert finding["text"]
    if "--tiling" not in arguments:
        assert [section["id"] for section in report["sections"]] == SECTIONS
        assert listed[-1]["id"] == "verdict.advice"
    return findings


def simulated(*arguments: object, plant: str = "", **env: str) -> Findings:
    needed = SDK / (f"planted/libsim_probe_{plant}.so" if plant else "libcuda.so.1")
    if not needed.is_file():
        pytest.skip("the simulated SDK is not built")
    if plant:
        env["LD_PRELOAD"] = str(needed)
    return probe("--sdk", SDK, *arguments, **env)


def nvidia(**env: str) -> Findings:
    found = simulated(ANYWARP_SIM_LANES="32", **env)
    if "no GPU kernels" in found["device.context"]["text"]:
        pytest.skip("this build has no images for an NVIDIA card")
    return found


def not_ok(found: Findings) -> dict[str, str]:
    """Among the kernels' findings, without the prefix."""
    return {
        name.removeprefix("kernel."): finding["answer"]
        for name, finding in found.items()
        if name.startswith("kernel.") and finding["answer"] != "ok"
    }


def chosen(found: Findings, operation: str) -> list[str]:
    cases = found[f"verdict.{operation}"]["details"]["cases"]
    return [case["kernel"] for case in cases if case["dtype"] == "bf16"]


def advice(found: Findings) -> str:
    return " ".join(found["verdict.advice"]["details"]["lines"])


HAZARDS = {"syncwarp": "failed", "double": "failed"}


def test_a_bi_v100_answers_as_its_users_found() -> None:
    found = simulated("--device", "gpu:2", ANYWARP_SIM_DEVICES="4")
    assert found["device.driver"]["details"]["api_version"] == 10020
    assert found["device.runtime"]["details"]["api_version"] == 10020
    for index in range(4):
        assert f"BI-V100 (simulated GPU {index}" in found[f"device.gpu{index}"]["details"]["name"]
    expected = {
        "major": 7,
        "multiprocessors": 16,
        "warp_lanes": 64,
        "shared_bytes_per_sm": 128 << 10,
        "threads_per_block": 4096,
        "memory_clock_khz": 1200000,
        "memory_bus_bits": 4096,
        "unified_addressing": 0,
    }
    assert expected.items() <= found["device.gpu2"]["details"].items()
    assert found["device.bandwidth"]["details"]["gb_per_second"] > 0
    assert found["device.launch"]["details"]["queued_us"] > 0

    assert not_ok(found) == HAZARDS
    assert found["kernel.warp_size"]["details"]["warp_size"] == 64
    assert found["kernel.cuda_arch"]["details"]["cuda_arch"] == 300
    assert list(found["kernel.shuffles"]["details"]["down_by_one"].values())[:3] == [1, 32, 33]
    assert found["kernel.syncwarp"]["details"]["wrong_sums_with_syncthreads"] == 0
    assert "gives 0 for" in found["kernel.double"]["text"]
    layout = found["kernel.matrix_layout.fp16"]["details"]
    assert layout["a"][17] == layout["b"][17] == "2,1 3,1 10,1 11,1"
    assert layout["sums"][17] == "1,1 5,1 9,1 13,1"

    assert "simulated GPU 2" in found["verdict.device"]["text"]
    assert chosen(found, "moe") == ["moe_portable_direct", "moe_portable_128x256"]
    assert "Hopper" in found["verdict.ruled_out"]["details"]["kernels"]["moe_sm90_stream"]
    assert "Hopper" in found["verdict.ruled_out"]["details"]["kernels"]["moe_sm90_lone"]
    assert "moe_portable_direct" not in found["verdict.ruled_out"]["details"]["kernels"]
    assert "__syncwarp" in advice(found)


def test_a_card_of_32_lanes_answers_as_nvidias() -> None:
    found = nvidia()
    assert not_ok(found) == {}
    assert list(found["kernel.shuffles"]["details"]["down_by_one"].values()) == [1, 31, 33, 63]
    layout = found["kernel.matrix_layout.bf16"]["details"]
    assert layout["a"][5] == "1,2 1,3 9,2 9,3 1,10 1,11 9,10 9,11"
    assert layout["sums"][5] == "1,2 1,3 9,2 9,3"
    assert "__syncwarp" not in advice(found)


def test_a_machine_with_nothing_gets_the_cpu(tmp_path: Path) -> None:
    found = probe("--sdk", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "absent" in (found["device.driver"]["answer"], found["device.gpus"]["answer"])
    assert list(not_ok(found).values()) == ["not tried"] * 10
    assert found["verdict.device"]["details"]["device"] == "cpu"
    assert [name[:8] for name in chosen(found, "moe")] == ["moe_cpu_"] * 2
    assert found["cpu.bandwidth"]["details"]["gb_per_second"] > 0
    assert "If there is a GPU" in advice(found)


def test_absent_failed_and_not_tried_differ_under_a_hostile_name(tmp_path: Path) -> None:
    sdk = tmp_path / "a 'b' \"c\" \x1b[2J\udcff"
    sdk.mkdir()
    (sdk / "libcuda.so.1").write_bytes(b"\x7fELF")
    found = probe("--sdk", sdk)
    assert found["device.driver"]["answer"] == "failed"
    assert "does not load" in found["device.driver"]["text"]
    assert found["device.runtime"]["answer"] == "absent"
    assert found["device.gpus"]["answer"] == "not tried"

    text = anywarp("probe", *QUICK, "--sdk", sdk).stdout
    assert "a 'b' \"c\" \\x1b[2J\\xff" in text
    assert "\x1b" not in text
    assert text.splitlines()[-1].strip().startswith("Repair the GPU driver")


@pytest.mark.parametrize(
    ("defect", "failures"),
    [
        ("factor_layout", ["matrix_layout.fp16", "matrix_layout.bf16", "matrix_gemm"]),
        ("bf16_sum_layout", ["matrix_layout.bf16", "matrix_gemm"]),
        ("narrow_sums", ["matrix_gemm"]),
    ],
)
def test_a_defect_of_the_matrix_unit_is_seen(defect: str, failures: list[str]) -> None:
    found = simulated(ANYWARP_SIM_DEFECT=defect)
    assert not_ok(found) == HAZARDS | dict.fromkeys(failures, "failed")
    if defect == "factor_layout":
        layout = found["kernel.matrix_layout.fp16"]["details"]
        assert layout["a"] == layout["sums"]


def test_a_card_that_gives_no_context_is_still_watched() -> None:
    found = simulated(ANYWARP_SIM_DEFECT="narrow_shuffles")
    assert found["device.context"]["answer"] == found["verdict.device"]["answer"] == "failed"
    assert found["kernel.shuffles"]["answer"] == "failed"
    assert found["kernel.shuffles"]["details"]["down_by_one"]["31"] == 0
    assert found["kernel.cuda_arch"]["answer"] == "ok"
    assert found["verdict.moe"]["answer"] == "not tried"


@pytest.mark.parametrize(
    ("plant", "step", "words"),
    [
        ("crash", "double", "crashed: Aborted"),
        ("hang", "syncwarp", "hung: no answer in 5 s"),
        ("warp_size", "warp_size", "warpSize is 32, the driver says 64"),
        ("gemm", "warp_tiled_gemm", "gemm_portable_simt is wrong"),
    ],
)
def test_a_fault_is_pinned_on_its_step_and_the_report_goes_on(
    plant: str, step: str, words: str
) -> None:
    found = simulated("--timeout", 5 if plant == "hang" else 120, plant=plant)
    assert not_ok(found) == HAZARDS | {step: "failed"}
    assert words in found[f"kernel.{step}"]["text"]
    assert found["verdict.moe"]["answer"] == "ok"


def test_the_verdict_follows_the_settings() -> None:
    found = simulated(ANYWARP_VENDOR="1", ANYWARP_KERNEL="moe_portable_64x128")
    assert chosen(found, "moe") == ["moe_portable_64x128"] * 2
    assert chosen(found, "linear") == ["gemv_portable_direct", "dense_cublas"]
    assert "ANYWARP_VENDOR" not in advice(found)


def test_a_tiling_is_judged_at_each_width() -> None:
    found = probe("--tiling", SEED_TILING)
    assert found["tiling.lanes64"]["details"] == {"warps": 2, "wm_iter": 2, "sums_per_lane": 128}
    assert found["tiling.lanes32"]["answer"] == "failed"
    assert "number of warps" in found["tiling.lanes32"]["text"]
    assert list(probe("--tiling", SEED_TILING, "--lanes", 48)) == ["tiling.lanes48"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--tiling", "128,128"],
        ["--tiling", "0,1,1,1,1,1,1,1,1"],
        ["--lanes", "64"],
        ["--timeout", "0"],
        ["--device", "cpu"],
        ["--sdk", __file__],
        ["stray"],
    ],
)
def test_wrong_usage_is_one_line(arguments: list[str]) -> None:
    assert_one_line(anywarp("probe", *arguments), arguments[0], status=2)
