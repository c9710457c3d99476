"""FP8 models through vLLM's own loaders on the CPU, beside the exact dequantised model."""

import functools

import fp8_models
import pytest
import torch
from on_cpu import assert_same, clear_ids, load, make_config, reasons, reload_weights, watching
from quantised_stand_ins import stand_in_for_fp8
from saved import errors

from anywarp import QuantizedWeight
from anywarp.integrations.vllm import fp8 as plugin

DIFFERS = "it computes something else than anywarp does, as a trial call shows"


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    stand_in_for_fp8(monkeypatch)


@pytest.fixture(scope="module")
def fp8(models, tmp_path_factory):
    @functools.cache
    def folder(format):
        return fp8_models.quantise(models["wide glm"], tmp_path_factory.mktemp("fp8"), format)

    return folder


@functools.cache
def exact_model(folder):
    exact = load(make_config(folder / "exact"), plugin=False)
    return exact, clear_ids(exact, 20)


def calls_beside_exact(ours, folder):
    exact, ids = exact_model(folder)
    return assert_same(ours, exact, ids[:5])


@pytest.mark.parametrize("format", fp8_models.FORMATS)
def test_each_format_runs_in_place_with_16_bit_activations(fp8, format):
    ours = load(make_config(fp8(format)))
    calls = calls_beside_exact(ours, fp8(format))
    assert reasons(ours) == []
    (block,), linears = calls["moe"], [call[1] for call in calls["linear"]]
    weights = [*block[2:7], *(w for w in linears if isinstance(w, QuantizedWeight))]
    read = {t.untyped_storage().data_ptr() for w in weights for t in (w._values, w._scales)}
    assert len(read) == 12
    assert read < {parameter.data_ptr() for parameter in ours.model.parameters()}


def test_a_compiled_graph_fuses_the_norms_and_leaves_many_tokens_to_vllm(fp8):
    folder = fp8("tensor")
    ours, (exact, ids) = load(make_config(folder, compiles=True)), exact_model(folder)
    with watching() as calls:
        many = ours.logits(ids)
    assert (len(calls["moe"]), calls["linear"]) == (1, [])
    assert 0.005 < errors(many, exact.logits(ids)).median() < 0.05
    normed = [call[6] is not None for call in calls_beside_exact(ours, folder)["linear"]]
    assert normed == [True, False, False]


@pytest.mark.parametrize(("format", "mode"), [("tensor", "auto"), ("dynamic", "layerwise")])
def test_dummy_weights_are_replaced_where_they_lay(fp8, monkeypatch, format, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    ours = load(make_config(fp8(format), load_format="dummy", dtype="bfloat16"))
    reload_weights(ours, make_config(fp8(format)), is_direct=mode == "auto")
    exact, ids = exact_model(fp8(format))
    assert reasons(ours) == []
    assert errors(ours.logits(ids[:5]), exact.logits(ids[:5])).max() < 0.02


@pytest.mark.parametrize(
    "misread", [lambda s: s * 1.125, lambda s: s.flip(-1)], ids=["larger", "mirrored"]
)
def test_the_trial_catches_misread_scales(fp8, monkeypatch, misread):
    monkeypatch.setattr(plugin, "in_place", lambda v, s: QuantizedWeight.from_fp8(v, misread(s)))
    ours = load(make_config(fp8("block")))
    with watching() as calls:
        ours.logits(torch.arange(3))
    assert reasons(ours) == [DIFFERS]
    assert (calls["moe"], calls["experts"]) == ([], [])
    assert not any(isinstance(call[1], QuantizedWeight) for call in calls["linear"])
