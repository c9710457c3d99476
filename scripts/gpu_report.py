#!/usr/bin/env python3
"""Runs the tests that need a GPU, and keeps a report of the sources on which they last passed.

run      writes the report if they all pass on a real card, with a build of today's sources.
         It needs that build and PyTorch, pytest and pytest-xdist, and no CMake, git or network.
status   says whether the report is of today's sources. Its exit status is 0 either way.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
REPORT = "tests/gpu-report.txt"

# These three are as in cmake/Tests.cmake.
SUFFIXES = {".c", ".h", ".cu", ".cuh"}
RECIPES = "GpuKernels.cmake Launcher.cmake Modules.cmake image.c.in launcher_module.cu.in"
WALKS_THE_TABLE = "fixture_run_all"
PICKS_A_DEVICE = re.compile(f"{WALKS_THE_TABLE}|ANYWARP_TEST_KERNEL=cpu")

PYTHON_TESTS = "(cuda or gpu) and not pretrained"
LACKS_A_PACKAGE = re.compile("No module named '(accelerate|hypothesis|safetensors|transformers)'")
MAY_BE_SKIPPED = {"allreduce_test", "netlib"}  # for lack of NCCL or of Netlib
SKIPPED = 77
SECONDS = 1800  # for each program


@dataclass
class Outcome:
    name: str
    verdict: str
    summary: str
    skips: Sequence[str] = ()

    def __str__(self) -> str:
        skips = "".join(f"\n        skipped {skip}" for skip in self.skips)
        return f"{self.verdict:7} {self.name}: {self.summary}{skips}"


def gpu_sources() -> list[Path]:
    """All that decides what runs on a GPU: the library less its CPU back end, and the recipes."""
    library = (path for folder in ("kernels", "src") for path in (ROOT / folder).rglob("*"))
    cpu = ROOT / "src/cpu"
    found = [path for path in library if path.suffix in SUFFIXES and cpu not in path.parents]
    return sorted([*found, *(ROOT / "cmake" / name for name in RECIPES.split())], key=str)


def digest() -> str:
    """As cmake/BuildId.cmake makes one."""
    each = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in gpu_sources())
    return hashlib.sha256(each.encode()).hexdigest()[:16]


def fields_of(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) +(.*)", text, re.MULTILINE))


def status(report: Path) -> str:
    advice = "Run `make test-gpu` on a GPU."
    if not report.is_file():
        return f"GPU tests: NO REPORT. None shows that today's sources pass on a GPU. {advice}"
    fields = fields_of(report.read_text(errors="replace"))
    if not {"sources", "card", "date"} <= fields.keys():
        return f"GPU tests: NO REPORT. {report} is damaged. {advice}"
    passed = f"passed on {fields['card']} on {fields['date']}"
    if fields["sources"] == digest():
        return f"GPU tests: up to date. Today's sources {passed}."
    return f"GPU tests: STALE. The GPU's sources have changed since they {passed}. {advice}"


def environment(build: Path) -> dict[str, str]:
    """Without the variables that would narrow the tests, or change what they run."""
    kept = ("ANYWARP_SDK", "ANYWARP_TEST_NCCL")
    env = {
        name: value
        for name, value in os.environ.items()
        if name in kept or not name.startswith(("ANYWARP_", "PYTEST_"))
    }
    nccl = Path(sysconfig.get_path("purelib"), "nvidia/nccl/lib/libnccl.so.2")  # PyTorch's
    if nccl.exists():
        env.setdefault("ANYWARP_TEST_NCCL", str(nccl))
    return env | {"ANYWARP_BIN": str(build / "anywarp")}


def c_programs(build: Path) -> list[Path]:
    sources = sorted(ROOT.glob("tests/*/*_test.c"))
    names = [source.stem for source in sources if PICKS_A_DEVICE.search(source.read_text())]
    return [build / "tests" / name for name in [*names, "allreduce_test"]]


def walks_the_table(name: str) -> bool:
    return any(WALKS_THE_TABLE in source.read_text() for source in ROOT.glob(f"tests/*/{name}.c"))


def ask(command: Sequence[str | Path], env: dict[str, str]) -> str:
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False).stdout


def kernel_sets(build: Path) -> list[str]:
    """Values of ANYWARP_TEST_KERNEL that together name all, since the reference takes minutes."""
    answer = ask([build / "tests/entries_test", "--list"], environment(build))
    ours, others = (re.findall(rf"^{kind} (\w+)", answer, re.M) for kind in ("kernel", "other"))
    return [*ours, ",".join([*others, "gpu_choice"])]


def identify(build: Path) -> dict[str, str]:
    """Ends the run unless the card is real, and every program is of today's sources."""
    env = environment(build)
    answer = ask([build / "tests/entries_test", "--list"], env)
    found = fields_of(answer)
    if not {"card", "driver", "build", "sources"} <= found.keys():
        sys.exit(f"gpu_report: entries_test names no card and build: {answer.strip()[:300]}")
    if re.search("simulated|fake", found["card"], re.IGNORECASE):
        sys.exit(f"gpu_report: {found['card']} is not a real GPU")
    if found["sources"] != digest():
        sys.exit(f"gpu_report: {build} was built from other sources than today's")
    libraries = build.glob("python/anywarp/libanywarp.so*")
    for program in [*c_programs(build), build / "anywarp", *libraries]:
        if found["build"].encode() not in program.read_bytes():
            sys.exit(f"gpu_report: {program} is from another build than entries_test")
    if shutil.which("nvidia-smi"):
        answer = ask(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], env)
        if release := re.match(r"[\d.]+", answer):
            found["driver"] = f"{release[0]}, {found['driver']}"
    found["date"] = f"{datetime.now(timezone.utc):%Y-%m-%d}"
    return {name: found[name] for name in ("sources", "card", "driver", "date")}


def execute(command: Sequence[str | Path], env: dict[str, str], log: Path) -> int | None:
    """The exit status, or None after a timeout."""
    with log.open("wb") as file:
        try:
            return subprocess.call(
                command, env=env, cwd=ROOT, stdout=file, stderr=file, timeout=SECONDS
            )
        except subprocess.TimeoutExpired:
            return None


def failure(name: str, code: int | None, log: Path) -> Outcome:
    end = "timed out" if code is None else f"exit status {code}"
    last = "".join(f"\n        {line}" for line in text_of(log).splitlines()[-12:])
    return Outcome(name, "FAILED", f"{end}; see {log}{last}")


def text_of(log: Path) -> str:
    return log.read_text(errors="replace")


def judge_c(name: str, runs: Sequence[tuple[int | None, Path]]) -> Outcome:
    """From each run's exit status and log. One may have nothing to test, if another has."""
    code, log = max(runs, key=lambda run: (run[0] != SKIPPED, run[0] != 0))
    text = "".join(text_of(own) for _, own in runs)
    if code == SKIPPED and name in MAY_BE_SKIPPED:
        return Outcome(name, "skipped", text.strip().rpartition("\n")[2].removeprefix("skipped: "))

    def total(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, text, re.MULTILINE)))

    counts = {
        "kernels": total(r"^(\d+) kernels passed"),
        "tests": total(r"^\[  PASSED  \] (\d+) test"),
        "cases": total(r"(\d+) cases passed") + total(r"^anywarp ran (\d+) calls"),
    }
    for own_code, own in runs:
        if "No GPU:" in text_of(own):  # which a run takes for a reason to skip
            return failure(name, own_code, own)
    if code != 0 or not any(counts.values()):
        return failure(name, code, log)
    summary = ", ".join(f"{count} {unit}" for unit, count in counts.items() if count)
    skips = re.findall(r"^skipped (.*)", text, re.MULTILINE)
    if refused := total(r"cases passed, \d+ failed, (\d+) skipped"):
        skips.append(f"{refused} cases that their kernel does not take")
    return Outcome(name, "passed", summary, skips)


def run_python(build: Path, logs: Path, jobs: int) -> Outcome:
    log, results = logs / "pytest.log", logs / "pytest.xml"
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "tests/python", "-k", PYTHON_TESTS]
    command += [f"--junitxml={results}", "--continue-on-collection-errors"]
    command += [f"--numprocesses={jobs}", "--dist=worksteal"]
    code = execute(command, environment(build), log)
    if code not in (0, 1) or not results.exists():
        return failure("pytest", code, log)
    passed, wrong, unloaded = 0, 0, 0
    skips: Counter[str] = Counter()
    for case in ElementTree.parse(results).iter("testcase"):
        unloadable = case.findtext("error[@message='collection failure']", "")
        if lacking := LACKS_A_PACKAGE.search(unloadable):
            skips[f"files, for lack of {lacking[1]}"] += 1
            unloaded += 1
        elif case.find("failure") is not None or case.find("error") is not None:
            wrong += 1
        elif (skip := case.find("skipped")) is not None:
            skips[f"tests: {skip.get('message')}"] += 1
        else:
            passed += 1
    if wrong or not passed or (code != 0 and not unloaded):
        return failure("pytest", code, log)
    reasons = [f"{count} {reason}" for reason, count in sorted(skips.items())]
    return Outcome("pytest", "passed", f"{passed} tests", reasons)


def run(build: Path, report: Path, jobs: int, logs: Path | None) -> None:
    heading = identify(build)
    folder = (logs or Path(tempfile.mkdtemp(prefix="anywarp-gpu-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Testing on {heading['card']}; logs in {folder}", flush=True)

    commands: dict[str, list[str | Path]] = {path.name: [path] for path in c_programs(build)}
    commands["netlib"] = [ROOT / "tests/netlib/run.sh", "gpu", build / "tests/netlib"]

    sets = kernel_sets(build)
    alone = "stress_test"  # it watches the card's memory
    with ThreadPoolExecutor(jobs) as pool:

        def start(name: str) -> list[Future[tuple[int | None, Path]]]:
            def run_one(number: int, kernels: str) -> tuple[int | None, Path]:
                log, env = folder / f"{name}.{number}.log", {"ANYWARP_TEST_KERNEL": kernels}
                return execute(commands[name], environment(build) | env, log), log

            parts = sets if walks_the_table(name) and name != alone else ["gpu"]
            return [pool.submit(run_one, *part) for part in enumerate(parts)]

        def finish(name: str, runs: list[Future[tuple[int | None, Path]]]) -> Outcome:
            outcome = judge_c(name, [run.result() for run in runs])
            print(outcome, flush=True)
            return outcome

        python = pool.submit(run_python, build, folder, max(jobs // 3, 1))
        started = {name: start(name) for name in commands if name != alone}
        outcomes = [finish(name, runs) for name, runs in started.items()]
        last = python.result()
        outcomes += [finish(alone, start(alone)), last]
    print(outcomes[-1])

    if failed := [outcome.name for outcome in outcomes if outcome.verdict == "FAILED"]:
        sys.exit(f"gpu_report: no report was written, since these failed: {', '.join(failed)}")
    counts = Counter(outcome.verdict for outcome in outcomes)
    heading["result"] = f"{counts['passed']} programs passed, 0 failed, {counts['skipped']} skipped"
    lines = [f"{name:7} {value}" for name, value in heading.items()]
    text = ["# Written by `make test-gpu`.", *lines, "", *map(str, outcomes), ""]
    report.write_text("\n".join(text))
    print(f"Wrote {report}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["run", "status"])
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="default: build")
    parser.add_argument("--report", type=Path, default=ROOT / REPORT, help=f"default: {REPORT}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="programs at once")
    parser.add_argument("--logs", type=Path, help="a folder; default: a new temporary one")
    options = parser.parse_args()
    if options.action == "run":
        run(options.build.resolve(), options.report, max(options.jobs, 1), options.logs)
    print(status(options.report))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"gpu_report: {error}")
