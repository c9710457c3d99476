"""Fixtures that the tests share.

`import anywarp` needs no install, here or in a process that a test starts: its source comes from
python/, and its compiled part from python/ in the build folder, which is the folder of ANYWARP_BIN.
The target anywarp_programs builds both that and the command.
"""

import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

gc.set_threshold(100_000)  # at Python's 700, collecting takes a seventh of its time
sys.path.insert(0, str(Path(__file__).with_name("support")))
pytest.register_assert_rewrite("program", "families", "tensors")

from program import BINARY, anywarp  # noqa: E402
from small_model import SmallModel  # noqa: E402

FAKE_SDK = BINARY.parent / "tests/fake_driver/current"
SIM_SDK = BINARY.parent / "sim"

PACKAGE_FOLDERS = [str(Path(__file__).parents[2] / "python"), str(BINARY.parent / "python")]
sys.path[:0] = PACKAGE_FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [*PACKAGE_FOLDERS, os.environ.get("PYTHONPATH")])
)


def pytest_sessionstart() -> None:
    # The user's own tuning and settings must not change what is tested.
    os.environ["ANYWARP_TUNING"] = "none"
    os.environ.pop("ANYWARP_VENDOR", None)
    os.environ.pop("ANYWARP_BATCH_INVARIANT", None)
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or else it compiles a trial of each vector unit
    if not BINARY.is_file():
        raise pytest.UsageError(f"{BINARY} is missing: run make, or set ANYWARP_BIN")


def pytest_itemcollected(item: pytest.Item) -> None:
    """So that -k "cuda or gpu" also finds the GPU's tests whose names do not say so."""
    if "why_no_gpu" in getattr(item, "fixturenames", ()):
        item.extra_keyword_matches.add("gpu")


def pytest_collection_finish() -> None:
    """Spares each garbage collection a walk through PyTorch and transformers."""
    gc.freeze()


@pytest.fixture(scope="session")
def why_no_gpu(tmp_path_factory: pytest.TempPathFactory) -> str | None:
    """None where the GPU tests must run. A GPU that PyTorch can use and we cannot is a failure."""
    folder = SmallModel(tmp_path_factory.mktemp("probe") / "model").folder
    complaint = anywarp("run", "--model", folder, "--device", "gpu").stderr.strip()
    if "cannot use the GPU" not in complaint:
        gc.set_threshold(700)  # or garbage would hold the card's memory for long
        return None
    if "no GPU kernels" in complaint:
        return complaint
    import torch  # slow to load, and most tests do without it

    return None if torch.cuda.is_available() else complaint


@pytest.fixture
def invariant() -> Iterator[None]:
    import anywarp

    anywarp.set_batch_invariant(True)
    yield
    anywarp.set_batch_invariant(False)


@pytest.fixture(params=["cpu", "gpu"])
def device(request: pytest.FixtureRequest) -> str:
    if request.param == "gpu" and (reason := request.getfixturevalue("why_no_gpu")):
        pytest.skip(reason)
    return str(request.param)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def torch_device(request: pytest.FixtureRequest) -> Any:
    import torch

    if request.param == "cuda" and (reason := request.getfixturevalue("why_no_gpu")):
        pytest.skip(reason)
    return torch.device(request.param)


@pytest.fixture
def gpu(why_no_gpu: str | None) -> Any:
    import torch

    if why_no_gpu:
        pytest.skip(why_no_gpu)
    return torch.device("cuda:0")


@pytest.fixture
def model(tmp_path: Path) -> SmallModel:
    return SmallModel(tmp_path / "model")


@pytest.fixture
def fake_gpu() -> dict[str, str]:
    """The environment for a driver on which every launch takes 5 us, and our kernels do nothing."""
    if not FAKE_SDK.is_dir():
        pytest.skip("the fake driver is built with the C tests")
    env = {"ANYWARP_SDK": str(FAKE_SDK)}
    opened = anywarp("bench", "--device", "gpu", env={**env, "ANYWARP_KERNEL": "no such kernel"})
    if "no GPU kernels" in opened.stderr:
        pytest.skip("this build has no GPU kernels")
    return env


@pytest.fixture
def simulated() -> dict[str, str]:
    if not (SIM_SDK / "libcuda.so.1").is_file():
        pytest.skip("the simulated SDK is not built")
    return {"ANYWARP_SDK": str(SIM_SDK)}
