"""`anywarp.load_model`, beside transformers' own model of the exact dequantised weights."""

import copy
import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForCausalLM

import anywarp
import replayed
from families import Shape, assert_rows_close, make_model, make_vision_model, unit_roundoff
from gptq_writers import ASYMMETRIC, MARKS, words_of, written_by
from patched import fused_calls, make_prompt, pickled
from program import ROOT
from replayed import Graphs, generate
from small_model import edit_json

pytestmark = pytest.mark.filterwarnings("error:anywarp")
graphs = replayed.graphs

SHAPE = Shape(128, 128, 128, 4, 4)  # a token takes every expert, so no rounding changes its routes
WEIGHTS = "model.safetensors"
MATRICES = r"layers.*\.(\w_proj|gate_proj|up_proj|down_proj|w\d|in_proj_qkv)\.weight$"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
Written = tuple[Tensor, dict[str, Tensor]]  # the weights that are meant, and the tensors


def gptq(rows: int, columns: int, shuffled: bool = False) -> Written:
    exact, stored = written_by("gptqmodel", rows, columns, shuffled=shuffled)
    return exact, stored | {"bias": torch.zeros(rows).half()}  # as AutoGPTQ gave every layer


def gptq_int8(rows: int, columns: int) -> Written:
    numbers = torch.randint(256, (rows, columns), dtype=torch.uint8)
    scales = ((1 + torch.rand(1, rows)) / 1024).half()
    stored = {"qweight": numbers.view(torch.int32).T.contiguous(), "scales": scales}
    return (numbers.double() - 128) * scales.T, stored


def packed_int4(rows: int, columns: int) -> Written:
    numbers, scales = torch.randint(16, (rows, columns)), (1 + torch.rand(rows, 1)).bfloat16() / 64
    stored = {"weight_packed": words_of(numbers), "weight_shape": torch.tensor([rows, columns])}
    return (numbers - 8) * scales.double(), stored | {"weight_scale": scales}


def fp8_by_row(rows: int, columns: int) -> Written:
    values, scales = torch.randn(rows, columns).to(torch.float8_e4m3fn), torch.rand(rows, 1) / 8
    return values.double() * scales, {"weight": values, "weight_scale": scales}


def fp4_numbers(*shape: int) -> tuple[Tensor, Tensor]:
    codes = torch.randint(16, shape)
    return torch.cat([E2M1, -E2M1])[codes], (codes[..., ::2] | codes[..., 1::2] << 4).byte()


def nvfp4(rows: int, columns: int) -> Written:
    numbers, pairs = fp4_numbers(rows, columns)
    scales, whole = (
        (1 + torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn),
        torch.rand(()) / 32,
    )
    stored = {"weight": pairs, "weight_scale": scales, "weight_scale_2": whole}
    exact = numbers * scales.double().repeat_interleave(16, 1) * whole.double()
    return exact, stored | {"input_scale": torch.ones(())}


def compressed(format: str, **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights | {"strategy": "channel", "symmetric": True}}
    keys = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return keys | {"format": format, "config_groups": {"group_0": group}}


class Case(NamedTuple):
    family: str
    write: Callable[[int, int], Written]
    config: dict[str, Any]
    linears: int  # that are quantised, outside the blocks
    plain: str = "^$"  # the matrices that stay 16-bit


GPTQ = ASYMMETRIC | MARKS["gptqmodel"]
CASES = {
    "gptq": Case("qwen2_moe", gptq, GPTQ, 8),
    "int4": Case("vision", packed_int4, compressed("pack-quantized", type="int", num_bits=4), 5),
    "fp8": Case("mixtral", fp8_by_row, compressed("float-quantized", type="float", num_bits=8), 8),
    "nvfp4": Case("qwen3_moe", nvfp4, {"quant_algo": "NVFP4", "group_size": 16}, 8),
    "int8": Case("qwen2_moe", gptq_int8, GPTQ | {"bits": 8, "group_size": -1, "sym": True}, 8),
    "ordered": Case("qwen2_moe", partial(gptq, shuffled=True), GPTQ | {"desc_act": True}, 8),
    "mixed": Case("qwen2_moe", gptq, GPTQ, 8, r"layers\.1.*experts\.(1\.|3\.down)"),
    "dense": Case("llama", gptq, GPTQ, 14),
    "mxfp4": Case("gpt_oss", gptq, {"quant_method": "mxfp4"}, 0),
}


def new_model(family: str) -> Any:
    if family == "vision":
        kinds = ["linear_attention", "full_attention"]
        return make_vision_model(SHAPE, torch.bfloat16, layer_types=kinds)
    changes = {"num_local_experts": SHAPE.experts, "head_dim": 32} if family == "gpt_oss" else {}
    return make_model(family, SHAPE, torch.bfloat16, **changes)


def write_stacks(stored: dict[str, Tensor], exact: dict[str, Tensor]) -> None:
    """gpt-oss's, which are [E, K, N] in the model."""
    for key in [key for key in exact if re.search(r"experts\.\w+_proj$", key)]:
        count, columns, rows = stored.pop(key).shape
        numbers, stored[f"{key}_blocks"] = fp4_numbers(count, rows, columns // 32, 32)
        stored[f"{key}_scales"] = powers = torch.randint(120, 124, numbers.shape[:-1]).byte()
        exact[key] = (numbers * 2 ** (powers.double() - 127)[..., None]).flatten(2).mT.contiguous()


def write_checkpoints(case: Case, folder: Path) -> None:
    """In its publisher's layout, and beside it with the exact weights."""
    torch.manual_seed(0)
    model = new_model(case.family)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.25)
    model.save_pretrained(folder / "exact")
    exact = {key: t.clone() for key, t in load_file(folder / "exact" / WEIGHTS).items()}
    stored = dict(exact)
    if case.family == "gpt_oss":
        write_stacks(stored, exact)
    for key in [key for key in exact if case.linears and re.search(MATRICES, key)]:
        if re.search(case.plain, key):
            continue
        exact[key], tensors = case.write(*stored.pop(key).shape)
        stored = {key.removesuffix("weight") + end: t for end, t in tensors.items()} | stored
    if case.write is nvfp4:
        stored["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    save_file(exact, folder / "exact" / WEIGHTS, {"format": "pt"})
    save_file(stored, folder / WEIGHTS, {"format": "pt"})
    shutil.copy(folder / "exact/config.json", folder)
    if "quant_algo" in case.config:  # transformers reads only config.json
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": case.config}))
    else:
        edit_json(folder / "config.json", lambda keys: keys.update(quantization_config=case.config))


@pytest.fixture(scope="module")
def published(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    root = tmp_path_factory.mktemp("published")

    def folder_of(name: str) -> Path:
        if not (root / name).exists():
            write_checkpoints(CASES[name], root / name)
        return root / name

    return folder_of


def exact_model(folder: Path) -> Any:
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder / "exact", **options)


@torch.no_grad()
def logits(model: Any) -> Any:
    return model(make_prompt(model.device)).logits.cpu()


def assert_close(actual: Tensor, expected: Tensor) -> None:
    """Each of two layers rounds about a dozen times."""
    assert_rows_close(actual, expected, 24 * unit_roundoff(torch.bfloat16))


def quantised(model: Any) -> dict[str, Any]:
    return {name: p for name, p in model.named_parameters() if hasattr(p, "rounded")}


@pytest.mark.parametrize("name", CASES)
def test_it_is_the_exact_model(published: Any, name: str, torch_device: torch.device) -> None:
    folder, case = published(name), CASES[name]
    model, faults = anywarp.load_model(folder, device_map=torch_device, output_loading_info=True)
    assert [key for keys in faults.values() for key in keys if "visual" not in key] == []
    reference = exact_model(folder)
    assert dict(model.named_buffers()).keys() == dict(reference.named_buffers()).keys()
    for key, weight in model.named_parameters():
        assert (weight.dtype, weight.device.type) == (torch.bfloat16, torch_device.type), key
    for key, weight in quantised(model).items():
        held = weight.arrangement.restore(weight.rounded.dequantize(torch.float64))
        assert torch.equal(held.cpu(), reference.get_parameter(key)), key
    with fused_calls() as calls:
        assert_close(logits(model), logits(reference.float()))
    assert (calls["moe"], calls["linear"]) == (0 if name == "dense" else 2, case.linears)
    assert model.num_parameters() == reference.num_parameters()
    if name != "int4":  # whose vision tower is not loaded
        assert model.get_memory_footprint() == pytest.approx((folder / WEIGHTS).stat().st_size, 0.2)


@pytest.mark.parametrize(
    "name", ["compressed_fp8_block_int4", "compressed_mxfp4", "modelopt_fp8", "auto_round_awq"]
)
@torch.no_grad()
def test_what_the_quantisers_own_packages_wrote(name: str, tmp_path: Path) -> None:
    """These folders hold only a block, so the rest of the model is made up."""
    folder = Path(shutil.copytree(ROOT / "tests/data/models" / name, tmp_path / name))
    config = transformers.AutoConfig.from_pretrained(folder)
    whole = AutoModelForCausalLM.from_config(config).state_dict()
    rest = {key: t for key, t in whole.items() if ".mlp." not in key}
    save_file(rest | load_file(ROOT / "tests/data/models" / name / WEIGHTS), folder / WEIGHTS)
    block = anywarp.load_model(folder).model.layers[0].mlp
    x, y = map(load_file(folder / "expected.safetensors").get, "xy")
    assert len(quantised(block)) == 2
    assert_rows_close(block(x[None])[0], y, 4 * unit_roundoff(torch.half))


def test_fp8_activations_follow_the_checkpoint(published: Any, tmp_path: Path) -> None:
    def allowed(folder: Path, **options: Any) -> list[Any]:
        weights = quantised(anywarp.load_model(folder, **options)).values()
        return [weight.rounded.fp8_activations for weight in weights]

    assert allowed(published("fp8")) == [None] * 12
    folder = shutil.copytree(published("fp8"), tmp_path / "static")
    method = copy.deepcopy(CASES["fp8"].config)
    method["config_groups"]["group_0"]["input_activations"] = {"type": "float", "num_bits": 8}
    edit_json(folder / "config.json", lambda keys: keys.update(quantization_config=method))
    tensors = {key: t.clone() for key, t in load_file(folder / WEIGHTS).items()}
    scales = {k.replace("weight_", "input_"): torch.tensor(0.5) for k in tensors if "scale" in k}
    save_file(tensors | scales, folder / WEIGHTS, {"format": "pt"})
    assert allowed(folder) == [0.5] * 12
    assert allowed(folder, fp8_activations=False) == [None] * 12


def test_generate_replays_its_step(published: Any, graphs: Graphs) -> None:
    """Its first layer has one format, and its second three."""
    model = anywarp.load_model(published("mixed")).to(graphs.device)
    expected = generate(model, 3, **graphs.prompt())
    assert anywarp.patch(model, graph=True).left == {}
    tokens = iter(expected.sequences[:, -3:].T)  # so that a near tie cannot part the two

    def force(_: Tensor, scores: Tensor) -> Tensor:
        return scores.scatter(1, next(tokens)[:, None], torch.inf)

    actual = generate(model, 3, logits_processor=[force], **graphs.prompt())
    assert graphs.replays == 2
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


def test_copies_and_saving(published: Any, tmp_path: Path) -> None:
    model = anywarp.load_model(published("fp8"))
    before = logits(model)
    for other in (pickled(model), copy.deepcopy(model)):
        assert torch.equal(logits(other), before)
    assert_close(logits(other.to(torch.float16)), before)
    with pytest.raises(RuntimeError, match="read-only"), torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight.copy_(torch.zeros(()))
    with pytest.raises(ValueError, match="unpatch first"):
        model.save_pretrained(tmp_path)
    anywarp.unpatch(model)
    model.save_pretrained(tmp_path)
    again = anywarp.load_model(tmp_path)
    assert quantised(again) == {}
    with fused_calls() as calls:
        assert_close(logits(again), before)
    assert calls == {"moe": 2}


def test_an_adapter_on_quantised_attention(published: Any, tmp_path: Path) -> None:
    peft = pytest.importorskip("peft")
    model, reference = (
        anywarp.load_model(published("nvfp4")),
        exact_model(published("nvfp4")).float(),
    )
    before = logits(model)
    reference.add_adapter(
        peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    reference.save_pretrained(tmp_path)
    model.load_adapter(tmp_path, is_trainable=True)
    assert_close(logits(model), logits(reference))
    with pytest.raises(AssertionError):
        assert_close(logits(model), before)
    gradients = []
    for each in (model, reference):
        each(make_prompt(), labels=make_prompt()).loss.backward()
        gradients.append(each.model.layers[0].self_attn.v_proj.lora_A.default.weight.grad)
    assert_close(*gradients)
    model.save_pretrained(tmp_path / "again")
    assert len(load_file(tmp_path / "again/adapter_model.safetensors")) == 8


def test_nothing_is_made_but_the_weights(published: Any) -> None:
    made = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            if type(result) is Tensor and not (result.is_meta or func.is_view):
                made.append(result.nbytes)
            return result

    folder = published("gptq")
    with Watch():
        size = anywarp.load_model(folder, AutoModel).get_memory_footprint()
    assert 0.9 * size < sum(made) < 1.5 * size  # of two layers


def test_device_map_counts_the_stored_size(published: Any) -> None:
    pytest.importorskip("accelerate")
    folder = published("gptq")
    size = (folder / WEIGHTS).stat().st_size
    assert quantised(anywarp.load_model(folder, device_map="auto", max_memory={"cpu": size}))
    with pytest.raises(ValueError, match="cannot offload"):
        anywarp.load_model(folder, device_map="auto", max_memory={"cpu": size // 2})


Q = "model.layers.1.self_attn.q_proj"
UP = "model.layers.1.mlp.experts.2.up_proj"
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("key", "tensor", "words"),
    [
        (f"{Q}.weight_scale", None, "is missing"),
        (f"{Q}.weight", None, "is missing"),
        (f"{UP}.weight_scale_2", None, "is missing"),
        (f"{Q}.weight", torch.ones(128, 32).byte(), r"has shape \[128, 32\]"),
        (f"{Q}.pre_quant_scale", torch.ones(128), "is not supported"),
        (f"{Q}.bias", torch.ones(128), "is not supported"),
        ("model.embed_tokens.weight", torch.ones(32, 128).to(FP8), ".* a quantised Embedding"),
        ("model.layers.0.input_layernorm.scales", torch.ones(128), "is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_is_refused(
    published: Any, tmp_path: Path, key: str, tensor: Tensor | None, words: str
) -> None:
    shutil.copytree(published("nvfp4"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(published("nvfp4") / WEIGHTS) | {key: tensor}
    save_file({k: t for k, t in tensors.items() if t is not None}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=f"{key} {words}"):
        anywarp.load_model(tmp_path)


@pytest.mark.parametrize("folder", ["", "exact"])
@pytest.mark.parametrize("lost", ["1.mlp.experts", "1.self_attn.o_proj", "embed_tokens", "lm_head"])
def test_a_missing_part_is_not_made_up(published, tmp_path, folder, lost):
    shutil.copytree(published("nvfp4") / folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(published("nvfp4") / folder / WEIGHTS)
    save_file({k: t for k, t in tensors.items() if lost not in k}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=f"the checkpoint lacks .*{lost}"):
        anywarp.load_model(tmp_path)


def test_a_new_tasks_head_may_be_missing(published):
    kind = transformers.AutoModelForSequenceClassification
    _, faults = anywarp.load_model(published("nvfp4"), kind, output_loading_info=True)
    assert list(faults["missing_keys"]) == ["score.weight"]


@pytest.mark.parametrize("name", ["fp8", "gptq", "mxfp4"])
def test_quantised_weights_need_their_config(published, tmp_path, name):
    def rename(keys):
        keys["compression_config"] = keys.pop("quantization_config")

    shutil.copytree(published(name), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", rename)
    with pytest.raises(ValueError, match=r"is quantised, as .* has no quantization_config"):
        anywarp.load_model(tmp_path)


def test_a_file_that_holds_no_weights_is_named(published, tmp_path):
    exact_model(published("fp8")).bfloat16().save_pretrained(tmp_path, max_shard_size="500KB")
    anywarp.load_model(tmp_path)
    shard = max(tmp_path.glob("*.safetensors"))
    for content, words in [
        (shard.read_bytes()[:-8], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ]:
        shard.unlink()
        shard.write_bytes(content)
        with pytest.raises(ValueError, match=f"{shard.name} is {words}"):
            anywarp.load_model(tmp_path)
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    with pytest.raises(ValueError, match="only an adapter"):
        anywarp.load_model(tmp_path)


@torch.no_grad()
def test_experts_that_differ_in_format_stay_so(published: Any) -> None:
    model, untouched = (anywarp.load_model(published("mixed")) for _ in range(2))
    before, experts = logits(model), model.model.layers[1].mlp.experts
    assert "(int4, torch.bfloat16, int4," in repr(experts.gate_up_proj)
    assert torch.equal(logits(pickled(model)), before)
    assert_close(logits(copy.deepcopy(model).to(torch.float16)), before)
    anywarp.patch(model.model)
    experts.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hook"):  # so that the experts run without their block
        assert_close(logits(model), before)
    anywarp.unpatch(model)
    assert_close(logits(model), before)
    name = "model.layers.1.mlp.experts.down_proj"
    untouched.load_state_dict({name: model.get_parameter(name)}, strict=False, assign=True)
    with pytest.raises(ValueError, match="only one of their two weights"):
        logits(untouched)


def test_options_may_change_the_config(published: Any) -> None:
    changes = {"num_experts_per_tok": 1, "use_cache": False}
    model = anywarp.load_model(published("gptq"), dtype=torch.float16, **changes)
    assert (model.dtype, model.config.use_cache) == (torch.float16, False)
    assert model.model.layers[0].mlp.gate.top_k == 1


def test_options_and_methods_are_refused(published: Any, tmp_path: Path) -> None:
    folder = Path(shutil.copytree(published("gptq"), tmp_path / "model"))
    with pytest.raises(ValueError, match="need bf16 or fp16"):
        anywarp.load_model(folder, dtype=torch.float32)
    with pytest.raises(ValueError, match="does not take variant"):
        anywarp.load_model(folder, variant="fp16")
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(quant_method="hqq"))
    with pytest.raises(ValueError, match="'hqq' is not supported"):
        anywarp.load_model(folder)


def test_others_load_as_before(published: Any) -> None:
    anywarp.load_model(published("mxfp4"))
    config = transformers.Mxfp4Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(published("mxfp4"), quantization_config=config)
    assert type(model.model.layers[0].mlp.experts.down_proj) is torch.nn.Parameter
