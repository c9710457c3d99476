"""vLLM's published wheels are for CUDA. Their Python code runs on the CPU if it is told to."""

import os

import pytest

pytest.register_assert_rewrite("experts")
os.environ["VLLM_TARGET_DEVICE"] = "cpu"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["ANYWARP_TUNING"] = "none"
os.environ.pop("ANYWARP_VLLM", None)
