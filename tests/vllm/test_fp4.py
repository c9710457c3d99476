"""FP4 experts through vLLM's own loaders on the CPU, beside the exact dequantised model."""

import functools
import gc
import weakref

import fp4_models
import pytest
import quantised_stand_ins
import torch
from on_cpu import assert_same, clear_ids, load, make_config, reasons, reload_weights

from anywarp import QuantizedWeight
from anywarp.integrations.vllm import packed

SOURCES = {"mxfp4": "uneven gpt_oss", "modelopt": "glm4_moe", "compressed": "glm4_moe"}
DIFFERS = "it computes something else than anywarp does, as a trial call shows"
config_of = functools.partial(make_config, dtype="bfloat16")


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    quantised_stand_ins.stand_in_for_fp4(monkeypatch)


@pytest.fixture(scope="module")
def fp4(models, tmp_path_factory):
    @functools.cache
    def folder(format, **options):
        place = tmp_path_factory.mktemp("fp4")
        return fp4_models.quantise(models[SOURCES[format]], place, format, **options)

    return folder


@functools.cache
def exact_model(folder):
    exact = load(config_of(folder / "exact"), plugin=False)
    return exact, clear_ids(exact, 5)


def calls_beside_exact(ours, folder):
    return {name for name in assert_same(ours, *exact_model(folder)) if name != "linear"}


@pytest.mark.parametrize("format", SOURCES)
def test_each_format_runs_as_a_whole_block_and_is_held_once(fp4, monkeypatch, format):
    name = "from_triton" if format == "mxfp4" else "from_marlin"
    theirs, restore = [], getattr(quantised_stand_ins, name)

    def watched(numbers, scales, *rest):
        held = (
            (numbers, scales) if rest else (numbers.storage.data, scales.weight_scale.storage.data)
        )
        theirs.extend(weakref.ref(tensor.untyped_storage()) for tensor in held)
        return restore(numbers, scales, *rest)

    monkeypatch.setattr(quantised_stand_ins, name, watched)
    ours = load(config_of(fp4(format)))
    gc.collect()
    assert (reasons(ours), calls_beside_exact(ours, fp4(format))) == ([], {"moe"})
    assert {storage() for storage in theirs} == {None}
    assert any(line.endswith("FP4 routed experts") for line in ours.said)


@pytest.mark.parametrize(
    ("format", "mode"), [("mxfp4", "layerwise"), ("mxfp4", "auto"), ("compressed", "auto")]
)
def test_dummy_weights_are_replaced_where_they_lay(fp4, monkeypatch, format, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    unset = torch.empty_strided  # in which vLLM 0.26 would leave the padding of its own weights too
    monkeypatch.setattr(torch, "empty_strided", lambda *a, **k: unset(*a, **k).zero_())
    ours = load(config_of(fp4(format), load_format="dummy"))
    places = [parameter.data_ptr() for parameter in ours.model.parameters()]
    for folder in (fp4(format, seed=1), fp4(format)):
        reload_weights(ours, config_of(folder), is_direct=mode == "auto")
    assert calls_beside_exact(ours, folder) == {"moe"}
    assert [parameter.data_ptr() for parameter in ours.model.parameters()] == places


@pytest.mark.parametrize(("format", "mode"), [("modelopt", "layerwise"), ("compressed", "auto")])
def test_nvfp4_linear_layers_are_packed_and_reloaded(fp4, monkeypatch, format, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    monkeypatch.setattr(packed, "BATCH_BYTES", 1)
    folder = fp4(format, linears=True)
    ours = load(config_of(folder, load_format="dummy"))
    reload_weights(ours, config_of(folder), is_direct=mode == "auto")
    calls = assert_same(ours, *exact_model(folder))
    assert reasons(ours) == []
    assert [isinstance(call[1], QuantizedWeight) for call in calls["linear"]] == [True, True, False]
    assert len(calls["moe"]) == 1


def test_without_the_router_gpt_oss_s_experts_run_alone(fp4):
    ours = load(config_of(fp4("mxfp4"), enable_return_routed_experts=True))
    assert calls_beside_exact(ours, fp4("mxfp4")) == {"experts"}


def test_a_misread_layout_is_caught_and_vllm_keeps_its_weights(fp4, monkeypatch):
    original = QuantizedWeight.from_fp4
    monkeypatch.setattr(QuantizedWeight, "from_fp4", lambda *tensors, **_: original(*tensors))
    ours = load(config_of(fp4("mxfp4")))
    assert (reasons(ours), calls_beside_exact(ours, fp4("mxfp4"))) == ([DIFFERS], set())
    assert reasons(load(config_of(fp4("mxfp4"), load_format="dummy"))) == [DIFFERS]


def test_what_is_ruled_out_stays_vllms(fp4):
    assert reasons(load(config_of(fp4("modelopt", up_factor=2)))) == [
        "its parts differ in their global scales, and vLLM reads only one"
    ]
    assert reasons(load(make_config(fp4("modelopt")))) == [
        "anywarp's Hopper kernels take NVFP4 in bf16, not torch.float16"
    ]
