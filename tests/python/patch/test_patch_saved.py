"""A model after `patch(quantize=...)`: its memory, its checkpoint and its adapters."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import anywarp
from families import Shape, blocks_of, make_tokens
from patched import fused_calls, make_prompt, model_and_reference, pickled
from program import anywarp as command

pytestmark = pytest.mark.filterwarnings("error:anywarp")

SHAPE = Shape(160, 96, 32, 4, 2)  # with partial blocks and groups
WEIGHTS = "model.safetensors"


def model_of(family: str = "qwen3_moe") -> Any:
    model = model_and_reference(family, SHAPE, torch.bfloat16)[0]
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # in fp32, as when loaded
    return model.eval()


@torch.no_grad()
def hidden(model: Any) -> Any:
    return model.base_model(make_prompt()).last_hidden_state


def resident_kib(folder: Path) -> list[int]:
    """Of each mapping of its weights."""
    pattern = rf"{re.escape(str(folder / WEIGHTS))}\n(?:.*\n)*?Rss: +(\d+)"
    return list(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


@pytest.mark.parametrize(
    ("family", "form", "size"),
    [("mixtral", "int4", 32), ("granitemoe", "fp8", 128), ("qwen2_moe", "fp8", 128)],
)
def test_a_checkpoint_loads_again(family: str, form: str, size: int, tmp_path: Path) -> None:
    model = model_of(family)
    count, wide = model.num_parameters(), model.get_memory_footprint()
    anywarp.patch(model, quantize=form, group_size=size)
    pickled(model).save_pretrained(tmp_path)
    loaded, faults = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(faults.values())
    assert resident_kib(tmp_path) == []
    with fused_calls() as calls:
        assert torch.equal(hidden(loaded), hidden(model))
    assert calls == {"moe": 4}
    assert loaded.num_parameters() == count
    assert loaded.get_memory_footprint() == pytest.approx(model.get_memory_footprint(), abs=256)
    stored = load_file(tmp_path / WEIGHTS)
    experts = 2 * 3 * SHAPE.experts * SHAPE.hidden * SHAPE.width
    assert sum(t.nbytes for t in stored.values()) < wide - experts * (1.4 if size == 32 else 0.99)

    halves = AutoModel.from_pretrained(tmp_path, dtype=torch.float16)
    assert {weight.dtype for weight in halves.parameters()} == {torch.float16}
    for name, weight in model.model.named_parameters():
        if hasattr(weight, "rounded"):
            again = halves.get_parameter(name).rounded
            assert torch.equal(again.dequantize(), weight.rounded.dequantize())
            assert (again.fp8_activations, weight.rounded.fp8_activations) == (None, None)

    loaded.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again" / WEIGHTS).read_bytes() == (tmp_path / WEIGHTS).read_bytes()
    anywarp.unpatch(loaded)
    loaded.save_pretrained(tmp_path / "wide")
    assert "quantization_config" not in (tmp_path / "wide/config.json").read_text()
    assert torch.equal(hidden(AutoModel.from_pretrained(tmp_path / "wide")), hidden(loaded))


@pytest.mark.parametrize("form", ["int4", "fp8"])
def test_other_readers(form: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    model, folder = model_of("mixtral"), tmp_path / "model"
    anywarp.patch(model, quantize=form)
    model.save_pretrained(folder)
    assert "model.layers.1.block_sparse_moe.experts.3.w3." in " ".join(load_file(folder / WEIGHTS))
    x, y = make_tokens(blocks_of(model)[1], 5), tmp_path / "y"
    save_file({"hidden_states": x}, tmp_path / "x")
    options = ["--layer", 1, "--device", "cpu", "--input", tmp_path / "x", "--output", y]
    result = command("run", "--model", folder, *options)
    assert result.returncode == 0, result.stderr
    with torch.no_grad():
        expected = blocks_of(model)[1](x[None])[0]
    assert torch.equal(load_file(y)["hidden_states"], expected)

    for method in ("awq", "fp8"):  # as without anywarp
        own = AUTO_QUANTIZATION_CONFIG_MAPPING[method].__base__
        config = {"quant_method": method, "bits": 4}
        assert type(AUTO_QUANTIZATION_CONFIG_MAPPING[method].from_dict(config)) is own
        monkeypatch.setitem(AUTO_QUANTIZATION_CONFIG_MAPPING, method, own)
    with pytest.raises(ValueError, match="'anywarp'"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_a_damaged_checkpoint_is_refused(tmp_path: Path) -> None:
    model = model_of()
    anywarp.patch(model, quantize="int4")
    model.save_pretrained(tmp_path)
    whole = {name: tensor.clone() for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    for lost, error in [("1.mlp.experts.2.up_proj.qz", RuntimeError), ("1.mlp.exp", ValueError)]:
        save_file({k: t for k, t in whole.items() if lost not in k}, tmp_path / WEIGHTS)
        with pytest.raises(error, match=r"conversion|lacks the quantised model.layers.1"):
            AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="need bf16 or fp16"):
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = "gemv"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has version 'gemv'"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("format", "numbers", "scales"),
    [("int4", "qweight", "scales"), ("fp8", "weight", "weight_scale_inv")],
)
def test_zeros_and_nans_in_a_checkpoint_are_reported(tmp_path, format, numbers, scales):
    def load_with(ending, value):
        key = f"model.layers.1.mlp.experts.2.up_proj.{ending}"
        save_file(whole | {key: torch.full_like(whole[key], value)}, tmp_path / WEIGHTS)
        AutoModelForCausalLM.from_pretrained(tmp_path)

    model = model_of()
    anywarp.patch(model, quantize=format)
    model.save_pretrained(tmp_path)
    whole = {name: tensor.clone() for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    for ending in (numbers, scales):
        with pytest.warns(UserWarning, match="layers.1.mlp.experts.gate_up_proj.* all zero"):
            load_with(ending, 0)
    with pytest.raises(RuntimeError, match="conversion"):
        load_with(scales, torch.nan)


def test_a_model_that_is_quantised_in_part(tmp_path: Path) -> None:
    model = model_of()
    wide = copy.deepcopy(blocks_of(model)[0].experts.state_dict())
    anywarp.patch(model.model, quantize="fp8")
    with pytest.raises(RuntimeError, match="quantised this weight"):
        model.save_pretrained(tmp_path)
    anywarp.patch(model)
    blocks_of(model)[0].experts.load_state_dict(wide, assign=True)
    del wide
    model.save_pretrained(tmp_path)
    assert torch.equal(hidden(AutoModelForCausalLM.from_pretrained(tmp_path)), hidden(model))
    anywarp.patch(blocks_of(model)[0], quantize="int4")
    with pytest.raises(ValueError, match="this model mixes them"):
        model.save_pretrained(tmp_path)


def test_a_given_state_is_saved_or_refused(tmp_path: Path) -> None:
    model, other = model_of(), model_of()
    down = "model.layers.0.mlp.experts.down_proj"
    for name in (down, "model.norm.weight"):
        other.get_parameter(name).data.neg_()
    for each in (model, other):
        anywarp.patch(each, quantize="int4")
    state = other.state_dict()
    same = down.replace("0", "1")
    state[same] = state[same].clone()  # as a trainer gathers it
    model.save_pretrained(tmp_path, state_dict=state)
    assert torch.equal(hidden(AutoModel.from_pretrained(tmp_path)), hidden(other))
    with pytest.raises(ValueError, match=f"state_dict's {down} is not rounded as"):
        model.save_pretrained(tmp_path, state_dict=state | {down: state[down].clone()})


def test_the_16_bit_file_is_let_go(tmp_path: Path) -> None:
    model_of("granitemoe").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    kept = model.model.norm.weight.detach()
    # A first read maps a whole folio of the page cache, which may be all of so small a file.
    for weight in model.parameters():
        weight.detach().sum()
    assert sum(resident_kib(tmp_path)) > 2 * 360
    anywarp.patch(model, quantize="int4")
    # One layer's experts are 360 KiB.
    assert 0 < sum(resident_kib(tmp_path)) < 360
    assert kept.data_ptr() == model.model.norm.weight.data_ptr()
    before = hidden(model)
    del kept
    anywarp.patch(model, quantize="int4")
    assert resident_kib(tmp_path) == []
    assert torch.equal(hidden(model), before)


def test_a_state_dict_takes_writes_and_is_never_written_wrong(tmp_path: Path) -> None:
    model, other = model_of("granitemoe"), model_of("granitemoe")
    blocks_of(other)[0].experts.down_proj.data.neg_()
    for each in (model, other):
        anywarp.patch(each, quantize="int4")
    state = model.state_dict()
    for name, tensor in other.state_dict().items():
        state[name].copy_(tensor)
    assert torch.equal(hidden(model), hidden(other))
    with pytest.raises(RuntimeError, match="quantised this weight"):
        save_file(state, tmp_path / WEIGHTS)


def test_gradients_pass_through_frozen_experts() -> None:
    block = blocks_of(model_of())[0].requires_grad_(False)
    anywarp.patch(block, quantize="int4")
    reference = copy.deepcopy(block)
    anywarp.unpatch(reference)
    inputs = [make_tokens(block, 5)[None].requires_grad_()]
    inputs.append(inputs[0].detach().clone().requires_grad_())
    for each, x in zip((block, reference), inputs):
        each(x).square().sum().backward()
    assert torch.equal(inputs[0].grad, inputs[1].grad)


def test_an_adapter_on_attention(tmp_path: Path) -> None:
    peft = pytest.importorskip("peft")
    model, source = model_of(), model_of()
    source.add_adapter(
        peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    source.save_pretrained(tmp_path / "adapter")
    for each in (model, source):
        anywarp.patch(each, quantize="int4")
    before = hidden(model)
    wrapped = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "adapter")
    model.load_adapter(tmp_path / "adapter")
    with fused_calls() as calls:
        assert torch.equal(hidden(model), hidden(source))
    assert calls == {"moe": 4}
    assert not torch.equal(hidden(model), before)
    ones = {name: torch.ones(1) for name in model.state_dict()}
    for state in (None, ones):
        model.save_pretrained(tmp_path / "again", state_dict=state)
        saved = load_file(tmp_path / "again/adapter_model.safetensors")
        assert {("lora" in name, t.numel() == 1) for name, t in saved.items()} == {
            (True, bool(state))
        }

    merged = wrapped.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(hidden(AutoModel.from_pretrained(tmp_path / "merged")), hidden(merged))
    assert not torch.equal(hidden(merged), before)
