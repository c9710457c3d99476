"""vLLM's published wheels are for CUDA. Their Python code runs on the CPU if it is told to."""

import functools
import gc
import os
from collections.abc import Iterator

import pytest

gc.set_threshold(100_000)  # at 700, collecting takes a seventh of the interpreter's time
pytest.register_assert_rewrite("experts", "on_cpu")
os.environ.update(
    ANYWARP_TUNING="none",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TORCHINDUCTOR_COMPILE_THREADS="1",
    TORCHINDUCTOR_VEC_ISA_OK="1",  # or else it takes half a minute to try each vector unit
    VLLM_DISABLE_COMPILE_CACHE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_MLA_DISABLE="1",  # so that DeepSeek has the same attention as the others
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)
for switch in ("ANYWARP_VLLM", "ANYWARP_BATCH_INVARIANT", "VLLM_BATCH_INVARIANT"):
    os.environ.pop(switch, None)


def pytest_runtest_setup() -> None:
    """vLLM collects garbage twice for each model. That need not walk what earlier tests left."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish() -> None:
    gc.freeze()


@pytest.fixture
def invariant(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """vLLM's switch, which leaves ours on."""
    import anywarp

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    yield
    anywarp.set_batch_invariant(False)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Saved before vLLM puts its own config classes in the place of transformers'."""
    import on_cpu  # which 0.6.3 cannot import
    from saved import BLOCKS, FAMILIES, WIDE, WIDE_GLM, save_as_published, save_model

    folder = tmp_path_factory.mktemp("models")
    saved = {family: save_model(folder / family, family) for family in FAMILIES | BLOCKS}
    for family in ("qwen3_next", "ernie4_5_moe", "gemma4_text"):
        saved[f"other {family}"] = save_model(folder / f"other_{family}", family, seed=1)
    saved["odd"] = save_model(folder / "odd", "qwen3_moe", moe_intermediate_size=40)
    saved["wide"] = save_model(folder / "wide", "qwen3_next", moe_intermediate_size=WIDE)
    sizes = {"hidden_size": 192, "intermediate_size": 96}  # vLLM pads the width, as under TP
    saved["uneven gpt_oss"] = save_model(folder / "uneven", "gpt_oss", **sizes)
    saved["wide glm"] = save_model(folder / "wide_glm", "glm4_moe", **WIDE_GLM)
    saved["published"] = save_as_published(folder / "published")
    on_cpu.join(on_cpu.make_config(saved["granitemoe"]), folder / "store")
    return saved


@pytest.fixture(scope="session")
def int4(models, tmp_path_factory):
    """Gives the folder of a model in one of `quantised.FORMATS`."""
    from quantised import quantise

    @functools.cache
    def folder(format, model="wide", **options):
        return quantise(models[model], tmp_path_factory.mktemp("int4"), format, **options)

    return folder
