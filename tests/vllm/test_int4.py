"""int4 and int8 experts through vLLM's own loaders on the CPU, beside the exact model."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from on_cpu import assert_same, clear_ids, load, make_config, reasons, reload_weights, stand_ins
from quantised import FORMATS
from quantised_stand_ins import stand_in_for_fp8, stand_in_for_int4
from saved import TOP_K

from anywarp.integrations.vllm import forms
from anywarp.integrations.vllm import integers as plugin
from anywarp.integrations.vllm import packed as packing

DIFFERS = "it computes something else than anywarp does, as a trial call shows"


def calls_beside_exact(ours, folder: Path):
    """The counts of those that run experts, once the logits are seen to agree."""
    exact = load(make_config(folder / "exact"), plugin=False)
    calls = assert_same(ours, exact, clear_ids(exact, 5))
    return {name: len(made) for name, made in calls.items() if name != "linear"}


def changed(folder: Path, copy: Path, **changes) -> Path:
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (shutil.copytree(folder, copy) / "config.json").write_text(json.dumps(config))
    return copy


def routed_experts(loaded):
    return [m.routed_experts for m in loaded.model.modules() if hasattr(m, "routed_experts")]


@pytest.mark.parametrize("format", [*FORMATS, "gptq8", "auto-round8", "w8a16"])
def test_each_format_runs_as_whole_blocks_and_is_held_once(int4, monkeypatch, format):
    """vLLM converts only two experts, and the packed ones lie where the others were loaded."""
    theirs, loaded, restore = [], [], stand_ins.from_marlin

    def watched(*tensors, **options):
        theirs.extend(weakref.ref(t.untyped_storage()) for t in tensors if t is not None)
        assert len(tensors[0]) == TOP_K
        return restore(*tensors, **options)

    def noted(form, layer, matrices):
        loaded.extend(form.stored(layer, matrix)[0].untyped_storage() for matrix in matrices)

    monkeypatch.setattr(stand_ins, "from_marlin", watched)
    monkeypatch.setattr(packing, "BATCH_BYTES", 3 << 16)
    monkeypatch.setattr(forms, "check_loaded", lambda _, *rest: noted(*rest))
    ours = load(make_config(int4(format)))
    gc.collect()
    assert {storage() for storage in theirs} == {None}
    assert (calls_beside_exact(ours, int4(format)), reasons(ours)) == ({"moe": 2}, [])
    for layer in routed_experts(ours):
        matrices = layer.quant_method.matrices(layer)
        assert [w._values.data_ptr() for w in matrices] == [
            loaded.pop(0).data_ptr() for _ in range(2)
        ]
        packed = sum(weight.nbytes for weight in matrices)
        assert packed <= sum(p.nbytes for p in layer.parameters()) < 1.02 * packed


def test_w8a8_runs_in_place_with_16_bit_activations(int4, monkeypatch):
    stand_in_for_fp8(monkeypatch)
    ours = load(make_config(int4("w8a8")))
    assert (calls_beside_exact(ours, int4("w8a8")), reasons(ours)) == ({"moe": 2}, [])
    for layer in routed_experts(ours):
        weights = layer.quant_method.matrices(layer)
        read = {t.data_ptr() for weight in weights for t in (weight._values, weight._scales)}
        assert read == {parameter.data_ptr() for parameter in layer.parameters()}


@pytest.mark.parametrize(
    ("format", "mode"), [("gptq", "layerwise"), ("compressed", "auto"), ("gptq8", "auto")]
)
def test_dummy_weights_are_replaced_where_they_lay(int4, monkeypatch, format, mode):
    """As a trainer does. From 0.36 on, "auto" loads into the layer's own memory."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    ours = load(make_config(int4(format), load_format="dummy"))
    model = ours.model
    places = [parameter.data_ptr() for parameter in model.parameters()]
    for folder in (int4(format, seed=1), int4(format)):
        reload_weights(ours, make_config(folder), is_direct=mode == "auto")
    assert calls_beside_exact(ours, folder)["moe"] == 2
    assert [parameter.data_ptr() for parameter in model.parameters()] == places


def misread(monkeypatch, format):
    """GPTQ's bytes in another order, or AWQ's zero points as GPTQ's writers store them."""
    original = getattr(plugin.QuantizedWeight, f"from_{format}")

    def read(numbers, scales, zeros, **options):
        if format == "awq":
            return original(numbers, scales, zeros - 0x11111111, **options)
        swapped = numbers.view(torch.uint8).unflatten(-1, (-1, 4)).flip(-1).flatten(-2)
        return original(swapped.view(torch.int32), scales, zeros, **options)

    monkeypatch.setattr(plugin.QuantizedWeight, f"from_{format}", read)


def test_after_a_misread_layout_vllm_still_has_its_weights(int4, monkeypatch):
    misread(monkeypatch, "awq")
    ours = load(make_config(int4("awq")))
    assert (calls_beside_exact(ours, int4("awq")), reasons(ours)) == ({}, [DIFFERS])


def test_dummy_weights_do_not_hide_a_misread_layout(int4, monkeypatch):
    misread(monkeypatch, "gptq")
    monkeypatch.setattr(torch, "empty", torch.zeros)  # as fresh memory is
    assert reasons(load(make_config(int4("gptq"), load_format="dummy"))) == [DIFFERS]


def test_without_the_router_the_experts_run_alone(int4):
    ours = load(make_config(int4("awq"), enable_return_routed_experts=True))
    assert calls_beside_exact(ours, int4("awq")) == {"experts": 2}


def test_a_model_that_may_need_vllms_kernel_keeps_it(int4, monkeypatch):
    folder = int4("gptq")
    block = "vllm.model_executor.models.qwen3_next.Qwen3NextSparseMoeBlock"
    monkeypatch.setattr(f"{block}.process_weights_after_loading", lambda _: None, raising=False)
    ours = load(make_config(folder))
    assert calls_beside_exact(ours, folder) == {}
    assert reasons(ours) == ["its model works on the weights after they are loaded"]


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"enable_lora": True}, "LoRA is on"),
        ({}, {"moe_backend": "marlin"}, "--moe-backend is marlin"),
        (
            {"bits": 8, "group_size": 64},
            {},
            "anywarp's Hopper kernels take int8 in groups of 128, not 64",
        ),
    ],
)
def test_what_is_ruled_out_stays_vllms(int4, tmp_path, changes, options, reason):
    folder = changed(int4("gptq"), tmp_path / "model", **changes)
    ours = load(make_config(folder, load_format="dummy", **options))
    assert reasons(ours) == [reason]
    assert all(layer.quant_method.moe_kernel for layer in routed_experts(ours))


@pytest.mark.parametrize("format", ["compressed", "gptq8"])
def test_a_shared_expert_joins_the_block_and_other_linear_layers_stay(int4, monkeypatch, format):
    stand_in_for_int4(monkeypatch)
    folder = int4(format, "wide glm", linears=("shared_expert", "attn"))
    ours = load(make_config(folder))
    assert calls_beside_exact(ours, folder) == {"moe": 1}
    (reason,) = reasons(ours)
    assert reason.startswith("anywarp is not known to be faster at every size than")


def test_a_misread_shared_expert_stays_vllms(int4, monkeypatch):
    stand_in_for_int4(monkeypatch)
    pack = plugin._Form.pack

    def misread_alone(form, matrix, numbers, *rest):
        return pack(form, matrix, numbers if matrix else numbers.flip(0), *rest)

    monkeypatch.setattr(plugin._Form, "pack", misread_alone)
    folder = int4("gptq", "wide glm", linears=("shared_expert", "attn"))
    ours = load(make_config(folder))
    assert calls_beside_exact(ours, folder) == {"experts": 1}
    assert reasons(ours)[1:] == [
        DIFFERS,
        "its shared expert is quantised, but not as anywarp runs the routed ones",
    ]
