"""`anywarp run` and `MoE.from_pretrained` on FP8 and int4 blocks, put together tensor by tensor."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from anywarp import MoE, Norm, QuantizedWeight, rms_norm
from anywarp.distributed import shard_tensor_parallel
from families import (
    Shape,
    assert_rows_close,
    block_of,
    make_model,
    make_tokens,
    run_block,
    unit_roundoff,
)
from gptq_writers import ASYMMETRIC, MARKS, written_by
from program import anywarp, assert_one_line
from quantised_blocks import (
    EXPERTS,
    FP8,
    PROJECTIONS,
    UP,
    Checkpoint,
    awq,
    by_writer,
    fp8,
    fp8_blocks,
    fp8_by_matrix,
    int4,
    stack,
    symmetric,
)

# ---- What runs ----


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "mixtral"])
@pytest.mark.parametrize("stacked", [False, True], ids=["one-by-one", "stacked"])
def test_fp8_that_transformers_quantised_and_saved(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, device: str, family: str, stacked: bool
) -> None:
    plain, saved = tmp_path / "plain", tmp_path / "fp8"
    changes = {"num_hidden_layers": 1}
    make_model(family, Shape(256, 128, 256, 4, 2), torch.bfloat16, **changes).save_pretrained(plain)
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    method: Any = transformers.FineGrainedFP8Config
    # It asks for a GPU, which only running the model needs.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    skipped = ["lm_head", r".*attn.*", r".*shared_expert_gate"]
    model = load(plain, quantization_config=method(modules_to_not_convert=skipped))
    model.save_pretrained(saved, save_original_format=not stacked)
    names = load_file(saved / "model.safetensors")
    assert any(name.endswith("gate_up_proj_scale_inv") for name in names) == stacked

    block, quantised = block_of(load(plain, dtype=torch.float32), 0), model.model.layers[0].mlp
    stored = dict(quantised.named_parameters())
    reader: Any = Fp8Dequantize
    for name, weight in block.named_parameters():
        if (scales := stored.get(f"{name}_scale_inv")) is not None:
            weight.data = reader(None)._dequantize_one(stored[name], scales)
    x = make_tokens(block, 9).bfloat16()
    y, report = run_block(saved, x, "--device", device)
    assert "fp8 experts" in report["weights"]
    with torch.no_grad():
        assert_rows_close(y, block(x.float()[None])[0], 4 * unit_roundoff(torch.bfloat16))


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_fp8_with_partial_blocks(tmp_path: Path, device: str, scale_type: torch.dtype) -> None:
    line = fp8(tmp_path, scale_type=scale_type).assert_runs("--device", device)
    assert line.endswith("of fp8 experts, fp8 shared expert, the rest fp16")


@pytest.mark.parametrize("width", [40, 136])
def test_fp8_gate_and_up_quantised_apart_and_then_stacked(tmp_path: Path, width: int) -> None:
    stack(fp8(tmp_path, width)).assert_runs()


@pytest.mark.parametrize("width", [40, 136])
def test_fp8_gate_and_up_quantised_together(tmp_path: Path, width: int) -> None:
    model = stack(fp8(tmp_path, width))
    meant, numbers, scales = zip(*(fp8_blocks(2 * width, 200, torch.float32) for _ in EXPERTS))
    model.tensors["experts.gate_up_proj"] = torch.stack(numbers)
    model.tensors["experts.gate_up_proj_scale_inv"] = torch.stack(scales)
    for expert, both in zip(EXPERTS, meant):
        model.meant[f"{expert}.gate_proj"], model.meant[f"{expert}.up_proj"] = both.chunk(2)
    model.assert_runs()


def test_fp8_with_a_scale_for_each_matrix(tmp_path: Path, device: str) -> None:
    fp8_by_matrix(tmp_path).assert_runs("--device", device)
    model = stack(fp8_by_matrix(tmp_path, "weight_scale_inv", (1, 1)))
    model.tensors = {name: t for name, t in model.tensors.items() if "input_scale" not in name}
    model.tensors["experts.down_proj_activation_scale"] = torch.ones(len(EXPERTS))
    model.method["weight_block_size"] = None
    model.assert_runs("--device", device)


def activations_of(model: Checkpoint, **options: Any) -> list[Any]:
    """Those that w1, w2 and the shared up and down allow."""
    block = vars(MoE.from_pretrained(model.save(), **options))
    found = [block[n].fp8_activations for n in ("w1", "w2", "shared_up_proj", "shared_down_proj")]
    return [each.item() if isinstance(each, Tensor) else each for each in found]


def test_fp8_activations_are_allowed_as_the_config_asks(tmp_path: Path) -> None:
    model = fp8(tmp_path)
    assert activations_of(model) == ["per_128"] * 4
    assert activations_of(model, fp8_activations=False) == [None] * 4
    model.method["scale_fmt"] = "anywarp"  # as `patch` saves
    assert activations_of(model) == [None] * 4

    floats = {"type": "float", "num_bits": 8}
    blocks = {"weights": floats | {"strategy": "block", "block_structure": [128, 128]}}
    by_group = floats | {"dynamic": True, "strategy": "group", "group_size": 128}
    for inputs, expected in [
        ([by_group], "per_128"),
        ([floats | {"dynamic": True, "strategy": "tensor"}], "per_token"),
        ([by_group | {"group_size": 32}], None),
        ([by_group | {"type": "int"}], None),
        ([by_group, None], None),  # no tensor shows which matrices are in which group
    ]:
        groups = {str(i): blocks | {"input_activations": own} for i, own in enumerate(inputs)}
        method = {"quant_method": "compressed-tensors", "config_groups": groups}
        model.config["quantization_config"] = method
        assert activations_of(model) == [expected] * 4, inputs


def test_static_scales_of_activations_are_the_largest_or_else_dynamic(tmp_path: Path) -> None:
    model = fp8_by_matrix(tmp_path)
    scales = {UP: 5.0, "experts.0.up_proj": 0.0, "experts.2.down_proj": 4.0}
    for stem, scale in (scales | {"shared_expert.down_proj": 9.0}).items():
        model.tensors[f"{stem}.input_scale"] = torch.tensor(scale)
    assert activations_of(model) == [5, 4, 5, "per_128"]
    model.tensors["shared_expert.gate_proj.input_scale"] = torch.tensor([6.0])
    assert activations_of(model) == [6, 4, 6, "per_128"]
    model.tensors[f"{UP}.input_scale"] = torch.tensor(torch.nan)
    assert activations_of(model) == ["per_128"] * 4
    del model.tensors[f"{UP}.input_scale"]
    assert activations_of(model) == ["per_128"] * 4
    model.method["activation_scheme"] = "dynamic"
    assert activations_of(model) == ["per_token"] * 4


def test_static_scales_become_dynamic_where_a_routes_weight_multiplies_x(tmp_path: Path) -> None:
    model = fp8_by_matrix(tmp_path)
    model.config |= {"model_type": "llama4_text", "intermediate_size": model.width}
    model.config["num_local_experts"] = len(EXPERTS)
    model.block = "model.layers.0.feed_forward."
    model.tensors["router.weight"] = model.tensors.pop("gate.weight")
    del model.tensors["shared_expert_gate.weight"]
    assert activations_of(model) == ["per_128"] * 4
    asked = anywarp("run", "--device=cpu", "--model", model.folder, "--fp8-activations=static")
    assert_one_line(asked, "no static scales")


@pytest.mark.parametrize("shape", [(), (3,), (3, 1, 1)], ids=str)
def test_fp8_with_one_scale_for_gate_and_up(tmp_path: Path, shape: tuple[int, ...]) -> None:
    model = stack(fp8(tmp_path))
    model.config["quantization_config"] = {"quant_algo": "FP8", "quant_library": "modelopt"}
    for projection in PROJECTIONS:
        model.put_plain(f"shared_expert.{projection}")
    for name, halves in [("gate_up_proj", PROJECTIONS[:2]), ("down_proj", PROJECTIONS[2:])]:
        scales = model.tensors.pop(f"experts.{name}_scale_inv")[: 3 if shape else 1, 0, 0]
        model.tensors[f"experts.{name}_weight_scale"] = scales.reshape(shape)
        meant = model.tensors[f"experts.{name}"].double() * scales.view(-1, 1, 1)
        for expert, weight in zip(EXPERTS, meant):
            model.meant |= dict(zip([f"{expert}.{h}" for h in halves], weight.chunk(len(halves))))
    model.assert_runs()


@pytest.mark.parametrize("group", [-1, 96, 256])
def test_int4_in_groups_that_span_several_of_ours(tmp_path: Path, group: int) -> None:
    model = Checkpoint(tmp_path, 384, 32, ASYMMETRIC | MARKS["qllm"] | {"group_size": group})
    for stem in (f"{e}.{p}" for e in (*EXPERTS, "shared_expert") for p in PROJECTIONS):
        rows, columns = model.shape_of(stem)
        meant, stored = written_by("qllm", rows, columns, columns if group < 0 else group)
        model.put(stem, meant, **stored)
    assert f"int4-g{32 if group == 96 else 128} experts" in model.assert_runs()
    if group == 256:
        model.method["dynamic"] = {"+:.*attn": {"group_size": 192}}  # which also cuts 384 in two
        model.assert_refused("scales is ambiguous")


@pytest.mark.parametrize(("group", "desc_act"), [(-1, False), (32, True), (96, True), (256, True)])
def test_mixtral_in_gptq(tmp_path: Path, device: str, group: int, desc_act: bool) -> None:
    """Each matrix has a g_idx of its own."""
    torch.manual_seed(0)
    hidden, width, block = 328, 104, "model.layers.0.block_sparse_moe."
    method = ASYMMETRIC | MARKS["gptqmodel"] | {"group_size": group, "desc_act": desc_act}
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_local_experts": 3}
    config = {"model_type": "mixtral", **sizes, "quantization_config": method}
    (tmp_path / "config.json").write_text(json.dumps(config))
    router, x = (torch.randn(3, hidden) / 16).half(), torch.randn(5, hidden).half()
    odds = (x.double() @ router.double().T).softmax(1)
    odds[odds == odds.amin(1, keepdim=True)] = 0
    tensors, expected = {f"{block}gate.weight": router}, torch.zeros(x.shape, dtype=torch.double)
    matrices: dict[str, list[dict[str, Tensor]]] = {"w1": [], "w3": [], "w2": []}
    for expert, weights in enumerate((odds / odds.sum(1, keepdim=True)).T):
        meant = {}
        for name, own in matrices.items():
            rows, columns = (hidden, width) if name == "w2" else (width, hidden)
            size = group if group > 0 else columns
            meant[name], stored = written_by("gptqmodel", rows, columns, size, desc_act)
            tensors |= {f"{block}experts.{expert}.{name}.{key}": t for key, t in stored.items()}
            own.append(stored)
        gate, up = (x.double() @ meant[name].T for name in ("w1", "w3"))
        expected += weights[:, None] * (torch.nn.functional.silu(gate) * up @ meant["w2"].T)
    save_file(tensors, tmp_path / "model.safetensors")

    y, report = run_block(tmp_path, x, "--device", device)
    assert ("ordered" in report["weights"]) == desc_act
    blocks = [MoE.from_pretrained(tmp_path)]
    if group != 96:  # which only the reader takes
        read: Any = QuantizedWeight.from_gptq
        w1, w3, w2 = ([read(**m, config=method) for m in own] for own in matrices.values())
        stack = QuantizedWeight.stack
        blocks.append(MoE(router, stack([*map(QuantizedWeight.cat, zip(w1, w3))]), stack(w2), 2))
    place = "cpu" if device == "cpu" else "cuda"
    for result in (y, *(block.to(place)(x.to(place)).cpu() for block in blocks)):
        assert_rows_close(result, expected, 8 * unit_roundoff(torch.half))


def test_only_the_parts_in_activation_order_take_an_order(tmp_path: Path) -> None:
    model = by_writer(tmp_path)
    model.method["desc_act"] = True
    assert "ordered" not in model.assert_runs()
    for stem in (UP, "shared_expert.gate_proj"):
        meant, stored = written_by("qllm", *model.shape_of(stem), shuffled=True)
        model.put(stem, meant, **stored)
    both = "int4-g32-ordered and int4-g32"
    assert f"{both} experts, {both} shared expert" in model.assert_runs()


@pytest.mark.parametrize("stacked", [False, True], ids=["one-by-one", "stacked"])
def test_int8_in_groups(tmp_path: Path, stacked: bool) -> None:
    weights = {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 96}
    method = {"format": "int-quantized", "config_groups": {"a": {"weights": weights}}}
    model = Checkpoint(tmp_path, 200, 100, {"quant_method": "compressed-tensors", **method})
    for stem in (f"{e}.{p}" for e in (*EXPERTS, "shared_expert") for p in PROJECTIONS):
        rows, columns = model.shape_of(stem)
        numbers = torch.randint(-128, 128, (rows, columns), dtype=torch.int8)
        scales = (0.3 + torch.rand(rows, -(-columns // 96))) / 64 / columns**0.5
        meant = numbers * scales.double().repeat_interleave(96, 1)[:, :columns]
        model.put(stem, meant, weight=numbers, weight_scale_inv=scales)
    assert "of int8-g32 experts" in (stack(model) if stacked else model).assert_runs()


@pytest.mark.parametrize(
    "name", ["gptqmodel_sym_g128", "gptqmodel_asym_g32", "gptqmodel_v2_asym_g64", "autoawq_g128"]
)
def test_int4_that_others_packed(tmp_path: Path, device: str, name: str) -> None:
    line = int4(tmp_path, name).assert_runs("--device", device)
    assert f"int4-{name.rpartition('_')[2]} experts" in line


@pytest.mark.parametrize("make", [int4, awq])
def test_int4_that_is_not_square(tmp_path: Path, make: Callable[[Path], Checkpoint]) -> None:
    """Matrices side by side along N are one matrix. The wide hidden size is then down's alone."""
    model = make(tmp_path)
    model.hidden = model.config["hidden_size"] = 2 * model.width
    for expert, other in zip(EXPERTS, (*EXPERTS[1:], "shared_expert")):
        own, next_one = f"{expert}.down_proj", f"{other}.down_proj"
        model.meant[own] = torch.cat([model.meant[own], model.meant[next_one]])
        for name in (".qweight", ".qzeros", ".scales"):
            pair = [model.tensors[own + name], model.tensors[next_one + name]]
            model.tensors[own + name] = torch.cat(pair, dim=1)
    model.put_plain("gate", len(EXPERTS), model.hidden)
    model.put_plain("shared_expert_gate", 1, model.hidden)
    for stem in list(model.meant):
        if stem.endswith(("gate_proj", "up_proj", "shared_expert.down_proj")):
            model.put_plain(stem)
    assert "fp16 and int4" in model.assert_runs()


@pytest.mark.parametrize("make", [fp8, awq])
def test_weights_are_staged_for_a_gpu(
    tmp_path: Path, simulated: dict[str, str], make: Callable[[Path], Checkpoint]
) -> None:
    with_plain(make(tmp_path), "experts.1").assert_runs("--device", "gpu", env=simulated)


@pytest.mark.parametrize("word", [0x88888888 - 2**32, None], ids=["eights", "absent"])
def test_symmetric_zero_points_of_other_writers(tmp_path: Path, word: int | None) -> None:
    model = symmetric(tmp_path)
    for name in [name for name in model.tensors if name.endswith("qzeros")]:
        qzeros = model.tensors.pop(name)
        if word:
            model.tensors[name] = torch.full_like(qzeros, word)
    model.assert_runs()


@pytest.mark.parametrize("writer", MARKS)
def test_asymmetric_zero_points_of_each_writer(tmp_path: Path, device: str, writer: str) -> None:
    model = by_writer(tmp_path, writer)
    (tmp_path / "quantize_config.json").write_text(json.dumps(model.method))
    model.assert_runs("--device", device)


def test_a_zero_point_of_0_needs_its_writer_named(tmp_path: Path) -> None:
    model = by_writer(tmp_path, "qllm-compatible")
    named, model.config["quantization_config"] = model.method, ASYMMETRIC
    model.assert_refused("qzeros is ambiguous", "meta.quantizer or COMPATIBLE_WITH_AUTOGPTQ")
    (tmp_path / "quantize_config.json").write_text(json.dumps(named))
    model.assert_runs()
    model.config["quantization_config"] = ASYMMETRIC | MARKS["gptqmodel"]
    model.assert_refused("quantize_config.json disagrees")


def test_only_the_user_narrows_a_quantised_blocks_other_tensors(tmp_path: Path) -> None:
    model = int4(tmp_path)
    model.tensors["gate.weight"] = model.tensors["gate.weight"].float()
    model.assert_runs()
    model.tensors["gate.weight"][-1, -1] *= 1 + 2**-20
    model.assert_refused("gate.weight is F32", "which fp16 does not", "--dtype")
    model.config["dtype"] = "float32"
    model.assert_refused("dtype is float32", "--dtype")
    model.assert_runs("--dtype", "fp16")


def test_fp8_scales_that_are_powers_of_two(tmp_path: Path) -> None:
    model = fp8(tmp_path)
    model.method["scale_fmt"] = "ue8m0"
    model.assert_refused("weight_scale_inv holds", "ue8m0")
    for stem in (name.removesuffix(".weight_scale_inv") for name in model.tensors if "inv" in name):
        model.tensors[f"{stem}.weight_scale_inv"].fill_(2**-10)
        model.meant[stem] = model.tensors[f"{stem}.weight"].double() * 2**-10
    model.assert_runs()


@pytest.mark.parametrize(
    ("make", "name", "stacked"),
    [(fp8, "weight_scale_inv", False), (fp8, "weight_scale_inv", True), (int4, "scales", False)],
)
def test_scales_of_zero_are_reported(
    tmp_path: Path, make: Callable[[Path], Checkpoint], name: str, stacked: bool
) -> None:
    model = make(tmp_path)
    model.tensors[f"{UP}.{name}"] = torch.zeros_like(model.tensors[f"{UP}.{name}"])
    folder = (stack(model) if stacked else model).save()
    _, report = run_block(folder, torch.randn(2, model.hidden), "--device=cpu")
    assert "all zero in 1 of 3 experts," in report["warning"]


def test_only_the_routed_experts_quantised_and_biases_of_zero(tmp_path: Path) -> None:
    model = int4(tmp_path)
    for projection in PROJECTIONS:
        model.put_plain(f"shared_expert.{projection}")
    model.tensors[f"{UP}.bias"] = torch.zeros(model.width).half()
    assert model.assert_runs().endswith("of int4-g32 experts, the rest fp16")


def with_plain(model: Checkpoint, *stems: str) -> Checkpoint:
    for stem in list(model.meant):
        if stem.startswith(stems):
            model.put_plain(stem)
    return model


@pytest.mark.parametrize(
    ("make", "plain", "words"),
    [
        (fp8, ["experts.1"], "of fp8 experts (2), fp16 experts (1), fp8 shared"),
        (int4, ["experts.0"], "of fp16 experts (1), int4-g32 experts (2), int4-g32 shared"),
        (awq, ["experts.1", "experts.2.down"], "(1), int4-g128 and fp16 experts (1), int4-g128 sh"),
    ],
)
def test_experts_that_differ_in_format(
    tmp_path: Path, device: str, make: Callable[[Path], Checkpoint], plain: list[str], words: str
) -> None:
    assert words in with_plain(make(tmp_path), *plain).assert_runs("--device", device)


def test_a_block_of_mixed_formats_is_a_block_like_any(
    tmp_path: Path, torch_device: torch.device
) -> None:
    model = with_plain(int4(tmp_path), "experts.1", "experts.2.down")
    block = MoE.from_pretrained(model.save(), device=torch_device)
    x, other = torch.randn(2, 3, 2, model.hidden).half().to(torch_device)
    y = block(x)
    assert isinstance(block, MoE)
    assert [own.w2.shape[0] for own in block.expert_sets] == [1, 1, 1]
    assert "experts=3" in repr(block)
    assert block(x[:0]).shape == (0, 2, model.hidden)
    assert_rows_close(block(x[0, 0]), y[0, 0], 4 * unit_roundoff(torch.half))
    with torch.autocast(torch_device.type, torch.bfloat16):
        assert torch.equal(block(x.float()), y)
    norm = Norm(torch.rand(model.hidden, device=torch_device))
    normed, total = rms_norm(x, norm, other)
    assert all(map(torch.equal, block(x, norm=norm, residual=other), (block(normed), total)))
    assert not torch.equal(block(x, router_input=other), y)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), y)
    with pytest.raises(RuntimeError, match="inference only"):
        block(x.clone().requires_grad_()).sum().backward()
    with pytest.raises(AttributeError, match="expert_sets"):
        shard_tensor_parallel(block.w1, block.w2, 0, 2)
    if torch_device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = block(other)
        other.copy_(x)
        graph.replay()
        assert torch.equal(replayed, y)

    swapped = with_plain(int4(tmp_path), "experts.2", "experts.1.down").save()
    with pytest.raises(RuntimeError, match=r"cannot load expert_sets\.1\.w1"):
        MoE.from_pretrained(swapped).load_state_dict(block.state_dict(), strict=False)
    uniform = MoE.from_pretrained(int4(tmp_path).save())
    for one, another in [(uniform, block), (copy.deepcopy(block), uniform)]:
        with pytest.raises(RuntimeError, match="mixed formats"):
            one.load_state_dict(another.state_dict(), strict=False)
    moved = MoE.from_pretrained(with_plain(int4(tmp_path), "experts.0.down", "experts.2").save())
    assert moved.to("meta", torch.bfloat16).expert_sets[2].w1.dtype == torch.bfloat16
    assert {t.device.type for t in (moved.expert_sets[1].w1, *moved.buffers())} == {"meta"}


def test_a_set_that_overflows_fp16_is_not_finite(tmp_path: Path) -> None:
    """Two sets' outputs of about 170,000 cancel, but each is rounded before their sum."""
    model = fp8(tmp_path)
    ones = torch.ones(model.width, model.hidden).half()
    for stem in (f"{e}.{p}" for e in EXPERTS[:2] for p in PROJECTIONS[:2]):
        model.put(stem, ones, weight=ones)
    model.put("experts.0.down_proj", ones.T, weight=ones.T)
    scales = {"weight_scale_inv": torch.ones(2, 2)}
    model.put("experts.1.down_proj", -ones.T, weight=(-ones.T).to(torch.float8_e4m3fn), **scales)
    model.tensors["gate.weight"].fill_(1)[2] = 0
    x = torch.full((1, model.hidden), 0.25).half()
    assert not MoE.from_pretrained(model.save())(x).isfinite().any()
    save_file({"hidden_states": x}, tmp_path / "x")
    done = anywarp("run", "--device=cpu", "--model", tmp_path, "--input", tmp_path / "x")
    assert_one_line(done, "token 0 is not finite")


def test_mixed_formats_in_other_families(tmp_path: Path) -> None:
    model = with_plain(fp8(tmp_path), "experts.1")
    own = {name: t for name, t in model.tensors.items() if name.startswith("experts.")}
    router, token = model.tensors["gate.weight"], (0.5 + torch.rand(model.hidden)).half()
    gemma = {"model_type": "gemma4_text", "top_k_experts": 2, "enable_moe_block": True}
    (tmp_path / "config.json").write_text(json.dumps(model.config | gemma))
    tensors = own | {"router.proj.weight": router, "router.per_expert_scale": torch.rand(3)}
    tensors |= {"router.scale": token, "pre_feedforward_layernorm_2.weight": token.flip(0)}
    save_file({f"layers.0.{n}": t for n, t in tensors.items()}, tmp_path / "model.safetensors")
    x = torch.randn(9, model.hidden).half()
    y, report = run_block(tmp_path, x, "--device=cpu")
    assert "fp8 experts (2), fp16 experts (1)" in report["weights"]
    assert_rows_close(MoE.from_pretrained(tmp_path)(x), y, 4 * unit_roundoff(torch.half))

    model.config |= {"model_type": "gpt_oss", "intermediate_size": model.width}
    model.tensors = own | {"router.weight": router, "router.bias": torch.zeros(3)}
    for name, rows in [("gate_up", 2 * model.width), ("down", model.hidden)]:
        model.tensors[f"experts.{name}_proj_bias"] = torch.zeros(3, rows)
    model.assert_refused("mixed formats", "experts that have biases")


def test_the_other_places_of_the_config(tmp_path: Path) -> None:
    model = int4(tmp_path, "gptqmodel_v2_asym_g64")
    plain = {key: value for key, value in model.config.items() if key != "quantization_config"}
    model.config = {"model_type": "qwen2_moe", "text_config": model.config}
    model.assert_runs()
    model.config = {"model_type": "qwen2_moe", "text_config": plain}
    model.assert_refused("experts.0.down_proj.g_idx is not supported")
    own_file = tmp_path / "quantize_config.json"
    own_file.write_text(json.dumps({k: v for k, v in model.method.items() if k != "quant_method"}))
    model.assert_runs()
    model.config["quantization_config"] = model.method | {"checkpoint_format": "gptq"}
    model.assert_refused("quantize_config.json disagrees")

    own_file.unlink()
    model = awq(tmp_path)
    del model.config["quantization_config"]
    own = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(own))
    model.assert_runs()


# ---- What is refused ----


@pytest.mark.parametrize(
    ("make", "changes", "words"),
    [
        (fp8, {"quant_method": "compressed-tensors"}, "config_groups is absent"),
        (fp8, {"quant_method": "mxfp4"}, "has type F8_E4M3, which is not supported"),
        (fp8, {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        (fp8, {"quant_method": None}, "quant_method is null"),
        (fp8, {"weight_block_size": None}, "has shape [2, 2], but config.json calls for [1, 1]"),
        (fp8, {"weight_block_size": [64, 64]}, "fp8 in blocks of 64 x 64 is not supported"),
        (fp8, {"weight_block_size": 128}, "must be [128, 128]"),
        (fp8, {"fmt": "e5m2"}, 'fmt is "e5m2"'),
        (fp8, {"activation_scheme": "other"}, 'activation_scheme is "other"'),
        (fp8, {"weight_scale_semantics": "inverse"}, "GPTQModel's fp8"),
        (fp8, {"quant_method": "gptq", "bits": 4, "group_size": 32}, "has type F8_E4M3"),
        (int4, FP8, "is not supported"),
        (int4, {"bits": 8}, "int8 with zero points is not supported"),
        (int4, {"group_size": 0}, "group_size is 0"),
        (int4, {"group_size": 16}, "int4 in groups of 16 is not supported"),
        (int4, {"group_size": 64}, "scales has shape [2, 64], but config.json calls for [1, 64]"),
        (int4, {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        (int4, {"format": "gptq_v2"}, 'format is "gptq_v2"'),
        (int4, {"is_marlin_format": True}, "is_marlin_format is true"),
        (int4, {"sym": True}, "zero points other than 8"),
        (int4, {"quant_method": "awq", "checkpoint_format": None}, "qweight has shape [8, 64]"),
        (int4, {"rotation": "hadamard"}, "rotation is not supported"),
        (int4, {"adapter": {"name": "lora"}}, "adapter is not supported"),
        (by_writer, {"checkpoint_format": "gptq"}, "cannot tell who wrote the zero points"),
        (by_writer, {"COMPATIBLE_WITH_AUTOGPTQ": "0"}, 'COMPATIBLE_WITH_AUTOGPTQ is "0"'),
        (by_writer, {"version": "GEMM"}, 'version is "GEMM"'),
        (fp8, {"scale_fmt": "e5m2"}, 'scale_fmt is "e5m2"'),
        (awq, {"version": "gemv"}, 'version is "gemv"'),
        (awq, {"backend": "llm-awq"}, "llm-awq is not supported"),
        (awq, {"zero_point": False}, "zero_point is false"),
    ],
)
def test_refused_config(
    tmp_path: Path, make: Callable[[Path], Checkpoint], changes: dict[str, Any], words: str
) -> None:
    model = make(tmp_path)
    model.method |= changes
    model.assert_refused(words)


@pytest.mark.parametrize(
    ("make", "name", "change", "words"),
    [
        (fp8, "weight_scale_inv", None, "is missing"),
        (fp8, "weight", None, "is missing"),
        (fp8, "weight_scale_inv", lambda t: t[:1], "has shape [1, 2]"),
        (fp8, "weight_scale_inv", lambda t: t[0, 0], "has shape []"),
        (fp8, "weight_scale_inv", lambda t: t.to(torch.uint8), "has type U8"),
        (fp8, "weight", lambda t: t.float().to(torch.float8_e5m2), "has type F8_E5M2"),
        (int4, "scales", None, "is missing"),
        (int4, "qzeros", None, "is missing"),
        (awq, "qzeros", None, "is missing"),
        (int4, "scales", lambda t: t.T, "has shape [64, 2]"),
        (int4, "scales", lambda t: t.float(), "has type F32"),
        (int4, "qweight", lambda t: t.repeat(2, 1), "has shape [16, 64]"),
        (int4, "qweight", lambda t: t.short(), "has type I16"),
        (int4, "g_idx", lambda t: t[1:], "has shape [63]"),
    ],
)
def test_refused_tensor(
    tmp_path: Path, make: Callable[[Path], Checkpoint], name: str, change: Any, words: str
) -> None:
    model = make(tmp_path)
    tensor = model.tensors.pop(f"{UP}.{name}")
    if change:
        model.tensors[f"{UP}.{name}"] = change(tensor)
    model.assert_refused(f"{UP}.{name} {words}")


def test_activation_order_needs_its_g_idx(tmp_path: Path) -> None:
    model = int4(tmp_path, "gptqmodel_desc_act_g32")
    assert "int4-g32-ordered experts, int4-g32-ordered shared" in model.assert_runs()
    w1: Any = MoE.from_pretrained(tmp_path).w1
    assert "g_idx" in w1.state_dict()  # one for gate and up, which have the same
    model.tensors = {name: t for name, t in model.tensors.items() if "g_idx" not in name}
    model.assert_refused("g_idx is missing")


def test_a_bias_is_refused(tmp_path: Path) -> None:
    model = int4(tmp_path)
    model.tensors[f"{UP}.bias"] = torch.eye(model.width)[-1].half()
    model.assert_refused(f"{UP}.bias is not supported")


def test_stacked_scales_that_have_two_readings_are_refused(tmp_path: Path) -> None:
    stack(fp8(tmp_path, width=96)).assert_refused("gate_up_proj_scale_inv is ambiguous")


@pytest.mark.parametrize("make", [fp8, int4])
@pytest.mark.parametrize("stem", [UP, "shared_expert.up_proj"])
def test_a_gate_and_an_up_of_two_formats_are_refused(
    tmp_path: Path, make: Callable[[Path], Checkpoint], stem: str
) -> None:
    model = make(tmp_path)
    model.put_plain(stem)
    model.assert_refused(f"{stem}.weight is not quantised", "gate and up")


def test_a_quantised_router_is_refused(tmp_path: Path) -> None:
    model = fp8(tmp_path)
    meant, numbers, scales = fp8_blocks(len(EXPERTS), model.hidden, torch.float32)
    model.put("gate", meant, weight=numbers, weight_scale_inv=scales)
    model.assert_refused("gate.weight is fp8", "quantised router")
    model = int4(tmp_path)
    model.put("gate", meant, qweight=model.tensors[f"{UP}.qweight"])
    model.assert_refused("gate.qweight is packed", "quantised router")


def test_options_that_do_not_suit_a_checkpoint(tmp_path: Path) -> None:
    folder = fp8(tmp_path).save()
    assert_one_line(anywarp("run", "--model", folder, "--dtype", "fp32"), "bf16 or fp16")
    assert_one_line(anywarp("run", "--model", folder, "--format", "int4"), "is for presets")
