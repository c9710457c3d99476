"""vLLM's own models on the CPU, with and without the plugin. For the releases from 0.26 on."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import fp8_models
import pytest
import torch
from on_cpu import assert_same, clear_ids, compare, load, make_config, reasons, stand_ins, watching
from vllm import envs, ir
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import linear
from vllm.model_executor.model_loader import get_model_loader, reload

import anywarp
from anywarp.integrations import fused
from anywarp.integrations.vllm import block, decisions, fusion, operators


@pytest.mark.parametrize(
    ("family", "tokens", "calls"),
    [
        ("qwen3_next", 1, {"linear": 6, "moe": 2}),
        ("qwen3_next", 16, {"linear": 6, "moe": 2}),
        ("qwen3_next", 17, {"moe": 2}),
        ("qwen3_moe", 5, {"linear": 5, "moe": 2}),
        ("llama", 5, {"linear": 9}),
    ],
)
def test_the_logits_stay_the_same(models, family, tokens, calls):
    ours, made = compare(models[family], tokens)
    assert (made, reasons(ours)) == (calls, [])


def test_the_compiled_graph_merges_linears_and_fuses_norms(int4):
    """One layer's experts are in int4, and the other's in 16 bits."""
    folder = int4("gptq", "published", spared="layers.1.")
    stock, ours = (
        load(make_config(model, compiles=on, language_model_only=True), plugin=on)
        for model, on in ((folder / "exact", False), (folder, True))
    )
    ids = clear_ids(stock, 40)
    assert not [line for line in ours.said if "leaves" in line]
    for tokens in (40, 3, 1):
        calls = assert_same(ours, stock, ids[:tokens])
    assert [isinstance(call[2], torch.Tensor) for call in calls["moe"]] == [False, True]
    place = {"linear": 6, "moe": 12}  # of the norm's weight
    normed = {name: [call[place[name]] is not None for call in calls[name]] for name in calls}
    assert normed == {"linear": [True, False, True, False, False], "moe": [True, True]}


@pytest.mark.usefixtures("invariant")
@pytest.mark.parametrize(("family", "linears"), [("qwen3_moe", 5), ("qwen3_next", 6)])
def test_in_vllms_invariant_mode_every_batch_is_ours(
    models: dict[str, Path], family: str, linears: int
) -> None:
    for tokens in (1, 17):
        ours, made = compare(models[family], tokens)
        assert (made, reasons(ours)) == ({"linear": linears, "moe": 2}, [])
    assert anywarp.is_batch_invariant()
    assert "anywarp runs in its batch-invariant mode" in ours.said


@pytest.mark.usefixtures("invariant")
def test_in_that_mode_one_token_is_not_merged() -> None:
    anywarp.set_batch_invariant(True)
    weights = list(torch.randn(128, 64).half().chunk(2))
    with watching() as calls:
        operators.LINEARS(torch.randn(1, 64).half(), weights, None, None, 0.0, False, None)
    assert [len(call[1]) for call in calls["linear"]] == [64, 64]


def test_no_graph_is_cached_for_other_layers_than_its_own(models):
    def key(plugin):
        config = load(make_config(models["qwen3_moe"], compiles=True), plugin).config
        return tuple(aot_compile_hash_factors(config))

    keys = [key(False), key(True), key(True)]
    with mock.patch.object(block.MoERunner, "_why_different", return_value="it differs"):
        keys.append(key(True))
    with mock.patch.object(anywarp._native, "is_batch_invariant", return_value=True):
        keys.append(key(True))
    assert keys[1] == keys[2]
    assert len(set(keys)) == 4


@pytest.mark.parametrize("family", ["qwen3_next", "ernie4_5_moe", "gemma4_text"])
def test_reloaded_weights_are_used_where_they_lay(models, family):
    stock = load(make_config(models[f"other {family}"]), plugin=False)
    ours = load(make_config(models[family], compiles=True))
    places = [parameter.data_ptr() for parameter in ours.model.parameters()]
    weights = get_model_loader(stock.config.load_config).get_all_weights(
        stock.config.model_config, ours.model
    )
    with ours.running():
        reload.initialize_layerwise_reload(ours.model)
        ours.model.load_weights(weights)
        reload.finalize_layerwise_reload(ours.model, ours.config.model_config)
    ours.model.model.do_not_compile = True
    assert "moe" in assert_same(ours, stock, clear_ids(stock, 5))
    assert [parameter.data_ptr() for parameter in ours.model.parameters()] == places


@pytest.mark.parametrize(("family", "routed"), [("qwen3_moe", 0), ("gemma4_text", -2)])
def test_padding_causes_no_expert_to_be_read(models, monkeypatch, family, routed):
    """`routed` is the place of the tokens that the router reads."""
    ours, ids = load(make_config(models[family])), torch.arange(3, 8)
    expected = ours.logits(ids)
    monkeypatch.setattr(envs, "VLLM_MOE_SKIP_PADDING", True, raising=False)
    with watching() as calls:
        logits = ours.logits(ids, is_padding=torch.arange(5) > operators.UNPADDED_TOKENS)
    assert torch.equal(logits[:3], expected[:3])
    assert {len(call[routed].unique(dim=0)) for call in calls["moe"]} == {3}


def test_two_ranks_with_tensor_and_expert_parallelism(models, int4, tmp_path):
    expected = {}
    exact = {models[family]: models[family] for family in ("qwen3_next", "gpt_oss", "llama4_text")}
    exact[int4("compressed")] = int4("compressed") / "exact"
    static = fp8_models.quantise(models["wide glm"], tmp_path / "fp8", "tensor")
    exact[static] = static / "exact"
    for folder, reference in exact.items():
        stock = load(make_config(reference), plugin=False)
        ids = clear_ids(stock, 5)
        expected[str(folder)] = ids, stock.logits(ids)
    torch.save(expected, tmp_path / "expected")
    command = [sys.executable, Path(__file__).with_name("rank.py"), tmp_path]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, timeout=300, check=True)


@pytest.mark.parametrize(
    ("options", "calls", "reason"),
    [
        ({"dtype": "float32"}, set(), "its type is torch.float32, not bf16 or fp16"),
        ({"enable_lora": True}, set(), "LoRA is on"),
        ({"moe_backend": "flashinfer_cutlass"}, {"linear"}, "--moe-backend is flashinfer_cutlass"),
        (
            {"enable_return_routed_experts": True},
            {"linear", "experts"},
            "the routed experts are being captured",
        ),
    ],
)
def test_what_a_setting_rules_out_is_left_with_one_line(models, options, calls, reason):
    ours, made = compare(models["qwen3_moe"], **options)
    assert (set(made), reasons(ours)) == (calls, [reason])


def test_with_lora_every_class_is_vllms_own(models):
    """Or vLLM would leave out a part of an adapter."""
    both = [load(make_config(models["qwen3_next"], enable_lora=True), on) for on in (False, True)]
    stock, ours = ([type(module) for module in each.model.modules()] for each in both)
    assert (ours, both[1].replaced) == (stock, set())


def test_a_kernel_that_is_hooked_after_the_trial_runs(models):
    ours = load(make_config(models["qwen3_moe"]))
    method = ours.model.model.layers[0].mlp.experts.routed_experts.quant_method
    method.moe_kernel.fused_experts.post_gemm2_hook = print
    with watching() as calls:
        ours.logits(torch.arange(3))
    assert (len(calls["moe"]), calls["experts"]) == (1, [])


def test_another_gpu_runs_vllm_as_it_is(models, monkeypatch):
    monkeypatch.setattr(fused, "is_hopper", lambda device: False)
    ours, made = compare(models["qwen3_moe"])
    assert (made, reasons(ours)) == ({}, ["anywarp is known to be faster only on Hopper GPUs"])


def test_sizes_that_would_be_slow_are_left(models):
    ours, made = compare(models["odd"])
    assert (set(made), reasons(ours)) == ({"linear"}, ["its sizes are not multiples of 64"])


def with_activation(kernel):
    return lambda _self, _name, output, both: kernel(output, both)


def scaled(original):
    return lambda *args, **kwargs: original(*args, **kwargs) * 1.125


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "calls"),
    [
        (stand_ins.Experts, "activation", with_activation(torch.ops._C.gelu_and_mul), {"linear"}),
        (stand_ins.Experts, "activation", with_activation(stand_ins.stepped), {"linear"}),
        (block.Theirs, "forward", scaled(block.Theirs.forward), {"linear", "experts"}),
        (
            linear.UnquantizedLinearMethod,
            "apply",
            scaled(linear.UnquantizedLinearMethod.apply),
            {"linear", "experts"},  # the head; the block's router differs too
        ),
    ],
    ids=["gelu", "clamped", "block", "linear"],
)
def test_a_release_that_computes_something_else_is_left_alone(
    models, monkeypatch, owner, name, stand_in, calls
):
    monkeypatch.setattr(owner, name, stand_in)
    ours, made = compare(models["qwen3_next"])
    assert set(made) == calls
    assert reasons(ours) == ["it computes something else than anywarp does, as a trial call shows"]


def test_a_release_with_another_norm_keeps_it(models, monkeypatch):
    native = ir.ops.rms_norm.impls["native"]
    monkeypatch.setattr(native, "impl_fn", scaled(native.impl_fn))
    monkeypatch.setattr(fusion, "_why_other_norms", fusion._why_other_norms.__wrapped__)
    ours = load(make_config(models["llama"], compiles=True))
    assert not fusion.is_installed(ours.config)
    assert "computes something else" in "".join(reasons(ours))


def test_a_check_that_fails_does_not_stop_the_start(models, monkeypatch):
    monkeypatch.setattr(block, "_captures_routes", lambda config: config.renamed)
    ours, made = compare(models["qwen3_moe"])
    assert set(made) == {"linear", "experts"}
    assert reasons(ours)[0].startswith("checking it raised AttributeError")


def said_by_enabling():
    decisions._said.clear()
    with mock.patch.object(decisions, "_logger") as logger:
        anywarp.enable_vllm()
    return [call.args[2] for call in logger.warning.call_args_list]


def test_a_seam_with_another_argument_is_left_alone(monkeypatch):
    monkeypatch.delitem(op_registry_oot, "MoERunner")
    monkeypatch.setattr(block.Theirs, "forward", lambda self, hidden_states, scale: None)
    (reason,) = said_by_enabling()
    assert reason.endswith("also takes scale")
    assert "MoERunner" not in op_registry_oot


def test_another_plugins_layer_is_not_displaced(monkeypatch):
    monkeypatch.setitem(op_registry_oot, "MoERunner", torch.nn.Identity)
    assert said_by_enabling() == ["torch.nn.modules.linear has already replaced vLLM's MoERunner"]
    assert op_registry_oot["MoERunner"] is torch.nn.Identity
