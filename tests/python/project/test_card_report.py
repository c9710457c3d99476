"""scripts/gpu_report.py in a small tree, whose test programs are stand-ins.

No name here holds the words by which that script picks the Python tests that it runs.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from program import BINARY, ROOT, Result

SCRIPT = "scripts/gpu_report.py"
BUILD_ID = "0123456789abcdef"
KERNELS_PASS = """if [ "$ANYWARP_TEST_KERNEL" = two,gpu_choice ]; then
    echo 'skipped two: its device is not here'; exit 77
fi
echo 'passed  one: 7 cases passed, 0 failed, 2 skipped; errors up to 0.5'
echo '1 kernels passed, 0 failed, 0 skipped'"""
TESTS_PASS = "echo '[  PASSED  ] 4 test(s).' >&2"
PYTHON_PASSES = """import pytest
def test_on_cuda(): pass
def test_on_the_cpu(): assert False
def test_pretrained_on_cuda(): assert False
def test_on_two_gpus(): pytest.skip("needs 2")
"""


class Tree:
    """At first its build is of its sources, its card is real, and every test passes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.report = root / "tests/gpu-report.txt"
        shutil.copytree(ROOT / "cmake", root / "cmake")
        for name in (SCRIPT, "Makefile"):
            self.write(name, (ROOT / name).read_text())
        for name in ("kernels/a/b.cu", "src/cuda/c.c", "src/cpu/d.c", "tests/core/host_test.c"):
            self.write(name, "")
        for name in ("entries", "conformance", "stress"):
            self.write(f"tests/kernels/{name}_test.c", "fixture_run_all")
        for name in ("anywarp", "python/anywarp/libanywarp.so.0"):
            self.write(f"build/{name}", BUILD_ID)
        self.card("Stand-in H100")
        self.program("conformance_test", KERNELS_PASS)
        self.program("stress_test", TESTS_PASS)
        self.program("allreduce_test", "echo 'No NCCL: not found'; exit 77")
        self.write("tests/netlib/run.sh", "#!/bin/sh\necho 'anywarp ran 9 calls and refused 1'")
        self.write("tests/python/test_one.py", PYTHON_PASSES)

    def write(self, name: str, text: str) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)
        (self.root / name).chmod(0o755)

    def program(self, name: str, body: str) -> None:
        self.write(f"build/tests/{name}", f"#!/bin/sh\n# {BUILD_ID}\n{body}\n")

    def card(self, name: str) -> None:
        sources = runpy.run_path(str(self.root / SCRIPT))["digest"]()
        answer = f"card {name}\ndriver CUDA 13.0\nbuild {BUILD_ID}\nsources {sources}"
        answer += "\nkernel one\nother two"
        self.program("entries_test", f"[ -z \"$1\" ] || exec echo '{answer}'\n{KERNELS_PASS}")

    def start(self, *command: str, **variables: str) -> Result:
        env = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
        env |= {"TMPDIR": str(self.root), **variables}
        return subprocess.run(
            command, cwd=self.root, env=env, capture_output=True, text=True, check=False
        )

    def run(self, **variables: str) -> Result:
        return self.start(sys.executable, SCRIPT, "run", **variables)

    def status(self) -> str:
        result = self.start(sys.executable, SCRIPT, "status")
        assert result.returncode == 0, result.stderr
        return result.stdout

    def assert_refused(self, words: str, **variables: str) -> None:
        result = self.run(**variables)
        assert result.returncode == 1
        assert words in result.stderr
        assert not self.report.exists()


@pytest.fixture
def tree(tmp_path: Path) -> Tree:
    return Tree(tmp_path)


def test_the_report_holds_until_a_source_of_the_card_changes(tree: Tree) -> None:
    assert "NO REPORT" in tree.status()
    result = tree.start("make", "test-gpu", "PREBUILT=1", "BUILD=build", f"PYTHON={sys.executable}")
    assert result.returncode == 0, result.stdout + result.stderr
    report = tree.report.read_text()
    assert re.search(r"card +Stand-in H100\ndriver .*CUDA 13.0\ndate +\d{4}-\d\d-\d\d\n", report)
    for words in (
        "5 programs passed, 0 failed, 1 skipped",
        "passed  conformance_test: 1 kernels, 7 cases",
        "skipped two: its device is not here",
        "skipped 2 cases",
        "passed  stress_test: 4 tests",
        "skipped allreduce_test: No NCCL",
        "passed  pytest: 1 tests",
        "skipped 1 tests: needs 2",
    ):
        assert words in report
    tree.write("src/cpu/d.c", "changed")
    assert "up to date" in tree.status()
    for name in ("kernels/a/b.cu", "src/cuda/c.c", "cmake/GpuKernels.cmake"):
        before = (tree.root / name).read_text()
        tree.write(name, "changed")
        assert "STALE" in tree.status()
        tree.write(name, before)
    tree.write("src/corex/new.cuh", "")
    assert "STALE" in tree.status()
    tree.report.write_text(report[:40])
    assert "damaged" in tree.status()


def test_no_variable_narrows_the_run_and_a_lacking_package_is_named(tree: Tree) -> None:
    check = '[ "$ANYWARP_TEST_KERNEL$ANYWARP_TEST_QUICK" = gpu ] || exit 1'
    tree.program("stress_test", f"{check}\n{TESTS_PASS}")
    tree.write("tests/python/test_two.py", "raise ImportError(\"No module named 'transformers'\")")
    result = tree.run(ANYWARP_TEST_KERNEL="cpu", ANYWARP_TEST_QUICK="1", PYTEST_ADDOPTS="--co")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped 1 files, for lack of transformers" in tree.report.read_text()


def test_a_program_that_fails_or_tests_nothing_leaves_no_report(tree: Tree) -> None:
    tree.program("conformance_test", f"{KERNELS_PASS}; exit 77")
    tree.program("allreduce_test", f"{TESTS_PASS}; kill -SEGV $$")
    tree.program("stress_test", "exit 0")
    tree.write("tests/python/test_one.py", PYTHON_PASSES.replace("pass", "pytest.skip('none')"))
    tree.assert_refused("failed: conformance_test, allreduce_test, stress_test, pytest\n")


@pytest.mark.parametrize("end", ["exit 1", "echo 'No GPU: out of memory'; exit 77"])
def test_one_run_that_fails_or_misses_the_card_fails_its_program(tree: Tree, end: str) -> None:
    tree.program("conformance_test", KERNELS_PASS.replace("exit 77", end))
    tree.assert_refused("failed: conformance_test\n")


@pytest.mark.parametrize(
    "text", ["def test_cuda(): assert False", "import absent_module"], ids=["wrong", "unloadable"]
)
def test_a_failure_in_python_leaves_no_report(tree: Tree, text: str) -> None:
    tree.write("tests/python/test_two.py", text)
    tree.write("tests/python/test_three.py", "raise ImportError(\"No module named 'hypothesis'\")")
    tree.assert_refused("failed: pytest\n")


def test_only_a_whole_build_of_todays_sources_is_run(tree: Tree) -> None:
    tree.write("build/anywarp", "another build")
    tree.assert_refused("anywarp is from another build")
    (tree.root / "build/tests/conformance_test").unlink()
    tree.assert_refused("conformance_test")
    tree.write("kernels/a/b.cu", "changed")
    tree.assert_refused("other sources")


def test_no_card_or_a_fake_one_is_refused(tree: Tree) -> None:
    tree.card("Fake GPU 0")
    tree.assert_refused("not a real GPU")
    tree.program("entries_test", "echo 'No GPU: no driver'; exit 1")
    tree.assert_refused("no driver")


def test_the_simulation_is_refused(tree: Tree, simulated: dict[str, str]) -> None:
    tree.program("entries_test", f'exec "{BINARY.parent}/tests/sim/checks/sim_entries_test" "$1"')
    tree.assert_refused("on the CPU) is not a real GPU", **simulated)


def test_cmake_takes_the_same_digest(tmp_path: Path) -> None:
    inputs = BINARY.parent / "gpu_sources_id_inputs.cmake"
    if not inputs.exists():
        pytest.skip("this build has no C tests")
    options = ["-DNAME=id", f"-DINPUTS={inputs}", f"-DOUTPUT={tmp_path / 'id.c'}"]
    subprocess.run(["cmake", *options, "-P", ROOT / "cmake/BuildId.cmake"], check=True)
    assert runpy.run_path(str(ROOT / SCRIPT))["digest"]() in (tmp_path / "id.c").read_text()
