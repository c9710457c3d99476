"""FP8 models through vLLM's own loaders on the CPU, beside the exact dequantised model."""

import functools
from collections.abc import Callable
from pathlib import Path

import fp8_models
import pytest
import torch
from on_cpu import assert_same, clear_ids, load, make_config, reasons, reload_weights, watching
from quantised_stand_ins import stand_in_for_fp8
from saved import errors
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization import fp8 as their_method

from anywarp import QuantizedWeight
from anywarp._parts import WeightParts
from anywarp.integrations.vllm import fp8 as plugin

DIFFERS = "it computes something else than anywarp does, as a trial call shows"
STATIC = [fp8_models.X_SCALE, fp8_models.DOWN_SCALE]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    stand_in_for_fp8(monkeypatch)


@pytest.fixture(scope="module")
def fp8(models, tmp_path_factory):
    @functools.cache
    def folder(format, model="wide glm", **options):
        return fp8_models.quantise(models[model], tmp_path_factory.mktemp("fp8"), format, **options)

    return folder


@functools.cache
def exact_model(folder):
    exact = load(make_config(folder / "exact"), plugin=False)
    return exact, clear_ids(exact, 20)


def allowed(block):
    """By the FP8 matrices of a call of the block or the experts."""
    found = [weight._activations for weight in block if isinstance(weight, WeightParts)]
    return [each.item() if isinstance(each, torch.Tensor) else each for each in found]


def calls_beside_exact(ours, folder):
    exact, ids = exact_model(folder)
    return assert_same(ours, exact, ids[:5])


@pytest.mark.parametrize("format", fp8_models.FORMATS)
def test_each_format_runs_in_place_and_allows_what_vllm_rounds(fp8, format):
    ours = load(make_config(fp8(format)))
    calls = calls_beside_exact(ours, fp8(format))
    assert reasons(ours) == []
    (block,), linears = calls["moe"], [call[1] for call in calls["linear"]]
    weights = [*block[2:7], *(w for w in linears if isinstance(w, QuantizedWeight))]
    read = {t.untyped_storage().data_ptr() for w in weights for t in (w._values, w._scales)}
    assert len(read) == 12
    # The routed experts' static scale would clip the shared one's inputs.
    assert allowed(block) == ["per_token" if format == "dynamic" else "per_128"] * 5
    assert read < {parameter.data_ptr() for parameter in ours.model.parameters()}


def test_a_compiled_graph_fuses_the_norms_and_leaves_many_tokens_to_vllm(fp8):
    folder = fp8("tensor", shared=False)
    ours, (exact, ids) = load(make_config(folder, compiles=True)), exact_model(folder)
    with watching() as calls:
        many = ours.logits(ids)
    assert (len(calls["moe"]), calls["linear"]) == (1, [])
    assert allowed(calls["moe"][0]) == STATIC
    assert 0.005 < errors(many, exact.logits(ids)).median() < 0.05
    normed = [call[6] is not None for call in calls_beside_exact(ours, folder)["linear"]]
    assert normed == [True, False, False]


@pytest.mark.usefixtures("invariant")
def test_in_vllms_invariant_mode_many_tokens_are_ours_too(fp8: Callable[[str], Path]) -> None:
    folder = fp8("tensor")
    ours, (exact, ids) = load(make_config(folder)), exact_model(folder)
    few, many = (assert_same(ours, exact, tokens)["linear"] for tokens in (ids[:5], ids))
    assert [call[1].shape[0] for call in many] == [call[1].shape[0] for call in few]


@pytest.mark.parametrize(("format", "mode"), [("tensor", "auto"), ("modelopt", "layerwise")])
def test_dummy_weights_are_replaced_where_they_lay(fp8, monkeypatch, format, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    folder = fp8(format, shared=False)
    ours = load(make_config(folder, load_format="dummy", dtype="bfloat16"))
    with watching() as before:
        ours.logits(torch.arange(3))
    reload_weights(ours, make_config(folder), is_direct=mode == "auto")
    assert allowed(before["moe"][0]) == STATIC  # where a captured graph would find them
    exact, ids = exact_model(folder)
    assert reasons(ours) == []
    assert errors(ours.logits(ids[:5]), exact.logits(ids[:5])).max() < 0.02


@pytest.mark.parametrize("call", ["moe", "experts"])
def test_scales_are_dynamic_where_a_routes_weight_multiplies_x(
    fp8: Callable[..., Path], call: str
) -> None:
    folder = fp8("compressed tensor", "llama4_text", shared=False)
    ours = load(make_config(folder, enable_return_routed_experts=call == "experts"))
    (made,) = calls_beside_exact(ours, folder)[call]
    assert allowed(made) == ["per_128"] * 2


def test_scales_are_dynamic_where_a_static_one_is_unusable(
    models: dict[str, Path], monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    monkeypatch.setattr(fp8_models, "DOWN_SCALE", 0.0)
    ours = load(
        make_config(fp8_models.quantise(models["wide glm"], tmp_path, "tensor", shared=False))
    )
    with watching() as calls:
        ours.logits(torch.arange(3))
    assert allowed(calls["moe"][0]) == ["per_128"] * 2


def test_where_vllm_would_keep_16_bit_activations_none_are_allowed(fp8, monkeypatch):
    marlin = Fp8MoeBackend.MARLIN
    monkeypatch.setattr(their_method, "select_fp8_moe_backend", lambda **_: (marlin, None))
    (block,) = calls_beside_exact(load(make_config(fp8("block"))), fp8("block"))["moe"]
    assert allowed(block) == [None] * 5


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
