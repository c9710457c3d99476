"""The vLLM plugin's switch, without vLLM. `make test-vllm` tests the rest."""

import importlib.metadata
import os
import sys

import pytest

import anywarp
from anywarp.integrations.vllm_plugin import register


@pytest.mark.parametrize("setting", ["", "0"])
def test_inert_unless_asked_for(monkeypatch: pytest.MonkeyPatch, setting: str) -> None:
    monkeypatch.setenv("ANYWARP_VLLM", setting)
    register()
    assert not {"anywarp.integrations.vllm_0_35", "anywarp.integrations.vllm_0_6"} & {*sys.modules}


def test_a_wrong_setting_is_an_error(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ANYWARP_VLLM", "yes")
    with pytest.raises(ValueError, match="ANYWARP_VLLM must be 0 or 1, not 'yes'"):
        register()


@pytest.mark.parametrize("version", ["0.34.0", "0.35.1", "0.6.3.post1", "0.6.30"])
def test_other_versions_are_refused(monkeypatch: pytest.MonkeyPatch, version: str) -> None:
    monkeypatch.delenv("ANYWARP_VLLM", raising=False)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    with pytest.raises(RuntimeError, match=f"vLLM is {version}, and anywarp knows"):
        anywarp.enable_vllm()
    assert "ANYWARP_VLLM" not in os.environ
