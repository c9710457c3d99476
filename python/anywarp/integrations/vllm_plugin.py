"""The switch that puts vLLM's unquantised experts on anywarp."""

from __future__ import annotations

import importlib
import importlib.metadata
import os

SWITCH = "ANYWARP_VLLM"
# vLLM's layer code changes with every release.
MODULES = {"0.35.0": "vllm_0_35", "0.6.3": "vllm_0_6"}


def enable_vllm() -> None:
    """Runs vLLM's unquantised MoE layers on anywarp, here and in the workers started from here.

    Call it before the model is built. A second call does nothing. It raises RuntimeError unless
    vLLM is 0.35.0 or 0.6.3.
    """
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError("vLLM is not installed") from None
    release = version.partition("+")[0]  # a vendor's build, such as 0.6.3+corex.3.2.3
    if release not in MODULES:
        raise RuntimeError(f"vLLM is {version}, and anywarp knows {' and '.join(MODULES)}")
    importlib.import_module(f"{__package__}.{MODULES[release]}").install()
    os.environ[SWITCH] = "1"


def register() -> None:
    """The entry point in `vllm.general_plugins`, which vLLM calls in each of its processes."""
    setting = os.environ.get(SWITCH, "")
    if setting == "1":
        enable_vllm()
    elif setting not in ("", "0"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not '{setting}'")
