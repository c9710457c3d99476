"""Every family in `anywarp run` and `MoE.from_pretrained`, against transformers' own block."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from anywarp import MoE, patch
from families import assert_rows_close, run_block, unit_roundoff
from program import ROOT, anywarp, assert_one_line
from small_model import Json, edit_json, random_values, write_tensors

STORAGE = json.loads((ROOT / "checkpoint/family/storage.json").read_text())
SERVED = "qwen3_next qwen3_vl_moe deepseek_v2 deepseek_v3 glm4_moe minimax_m2 gpt_oss llama4 gemma4"
SERVED += " ernie4_5_moe hunyuan_v1_moe nemotron_h phimoe lfm2_moe granitemoe granitemoehybrid"
HIDDEN, EXPERTS, LAYERS = 72, 12, 4
SUMMING = 256 * unit_roundoff(torch.float32)

# Each family takes the keys that it has. No value that the block reads is its default.
SIZES = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 40,
    "moe_intermediate_size": 24,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts"], 3),
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], 3),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 56),
    "moe_shared_expert_intermediate_size": 56,
    **dict.fromkeys(["routed_scaling_factor", "moe_routed_scaling_factor", "route_scale"], 1.75),
    "router_scaling_factor": 1.75,
    "moe_router_logit_softcapping": 2.0,
    "n_group": 3,
    "topk_group": 2,
    "swiglu_limit": 1.5,
    "rms_norm_eps": 0.125,
}
OUTSIDE_THE_BLOCK = {
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "intermediate_size_mlp"], 8),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "index_n_heads"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"], 1),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "mamba_n_heads", "mamba_num_heads"], 8),
}
PECULIAR: dict[str, Json] = {
    "axk2": {"n_group": None, "topk_group": None},
    "bailing_hybrid": {"expert_swiglu_limit_list": [0, 0, 0, 0.5]}
    | {"share_expert_swiglu_limit_list": [0, 0, 1.0, 0.75]},
    "cohere2_moe": {"shared_expert_combination_strategy": "sum", "expert_selection_fn": "sigmoid"},
    "deepseek_v2": {"topk_method": "group_limited_greedy", "first_k_dense_replace": 1},
    "ernie4_5_moe": {"moe_layer_interval": 2, "moe_layer_end_index": 2},
    "gemma4": {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["attention"] * LAYERS},
    "hunyuan_v1_moe": {"num_experts_per_tok": [2, 1, 4, 3], "head_dim": 8},
    "lfm2_moe": {"layer_types": ["conv"] * LAYERS},
    "llama4": {"interleave_moe_layer_step": 2},
    "qwen4_exp": {"layer_types": ["linear_attention"] * LAYERS},
    "qwen4_moe": {"layer_types": ["linear_attention"] * LAYERS},
    "phimoe": {"num_experts_per_tok": 2, "router_jitter_noise": 0.3},
}


def inherited(family: str, section: str) -> Json:
    entry = STORAGE[family]
    base = inherited(entry["like"], section) if "like" in entry else {}
    return {k: v for k, v in (base | entry.get(section, {})).items() if v is not None}


def config_class(family: str) -> Any:
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    text = f"{family}_text"
    return transformers.CONFIG_MAPPING[text if text in transformers.CONFIG_MAPPING else family]


def configure(family: str, **changes: Any) -> Any:
    kind = config_class(family)
    keys = (SIZES | OUTSIDE_THE_BLOCK | PECULIAR.get(family, {}) | changes).items()
    own = {key if hasattr(kind, key) else kind.attribute_map.get(key): value for key, value in keys}
    return kind(**{key: value for key, value in own.items() if key and hasattr(kind, key)})


def build(family: str, dtype: torch.dtype = torch.float32, **changes: Any) -> Any:
    config = configure(family, **changes)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, dtype=dtype, experts_implementation="eager")
    # transformers' own start has even routing, no biases and a nearly linear activation.
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(0, 1 if tensor.ndim == 1 and "bias" not in name else HIDDEN**-0.5)
    return model.eval()


def block_of(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """None for a layer without experts."""
    if hasattr(layer, "experts"):  # Gemma 4

        def gemma(x: Tensor) -> Tensor:
            _, weights, ids = layer.router(x)
            return layer.experts(layer.pre_feedforward_layernorm_2(x), ids, weights)

        return gemma
    block = next((child for child in layer.children() if hasattr(child, "experts")), None)
    shared = getattr(layer, "shared_mlp", None) or torch.zeros_like  # Granite's

    def call(x: Tensor) -> Tensor:
        y = block(x[None])
        return (y[0] if isinstance(y, tuple) else y).view_as(x) + shared(x)

    return call if block else None


def last_block(model: Any) -> tuple[int, Callable[[Tensor], Tensor]]:
    return max((i, block) for i, layer in enumerate(model.layers) if (block := block_of(layer)))


def tokens(hidden: int = HIDDEN) -> Tensor:
    return torch.randn(33, hidden, generator=torch.Generator().manual_seed(2))


def edit_tensors(folder: Path, edit: Callable[[dict[str, Tensor]], object]) -> None:
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


def rename(folder: Path, old: str, new: str) -> None:
    def edit(tensors: dict[str, Tensor]) -> None:
        for name in list(tensors):
            tensors[name.replace(old, new, 1)] = tensors.pop(name)

    edit_tensors(folder, edit)


@torch.no_grad()
def assert_layers_match(model: Any, folder: Path) -> None:
    x = tokens(model.config.hidden_size)
    for index, layer in enumerate(model.layers):
        if block := block_of(layer):
            y, _ = run_block(folder, x, "--layer", index, "--device", "cpu")
            assert_rows_close(y, block(x), SUMMING)
            assert_rows_close(MoE.from_pretrained(folder, index)(x), block(x), SUMMING)
        else:
            result = anywarp("run", "--model", folder, "--layer", index)
            assert_one_line(result, f"layer {index} is dense")


@pytest.mark.parametrize("family", STORAGE)
def test_as_published_and_as_transformers_holds_it(tmp_path: Path, family: str) -> None:
    model = build(family)
    model.save_pretrained(tmp_path)
    names = " ".join(load_file(tmp_path / "model.safetensors"))
    assert all(name.strip("./") in names for name in inherited(family, "renames").values())
    assert_layers_match(model, tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    # Publishers give the rules from which transformers derives these lists.
    derived = ["mlp_layer_types", "moe_layers", "mlp_only_layers", "layers_block_type"]
    edit_json(tmp_path / "config.json", lambda config: [config.pop(key, 0) for key in derived])
    assert_layers_match(model, tmp_path)


@pytest.mark.parametrize("family", STORAGE)
def test_defaults_are_transformers_own(family: str) -> None:
    config, defaults = config_class(family)(), inherited(family, "defaults")
    for size, keys in inherited(family, "keys").items():
        known = [key for key in ([keys] if isinstance(keys, str) else keys) if hasattr(config, key)]
        if known and size not in ("types", "sparse_list", "last"):  # which follow from others
            assert (getattr(config, known[0]) or None) == (defaults.get(size) or None), size
    for key, value in STORAGE[family].get("dense", {}).items():
        assert getattr(config, key) == value


def make_routes_clear(model: Any, x: Tensor) -> None:
    """Each logit becomes one element of its token, and no two of a token's are near a tie."""
    for name, tensor in model.state_dict().items():
        if tensor.shape == (EXPERTS, HIDDEN) and name.endswith("weight"):
            tensor.copy_(torch.eye(EXPERTS, HIDDEN))
        elif name.endswith("router.scale"):
            tensor[:EXPERTS] = HIDDEN**0.5
    x[:, :EXPERTS] = x[:, :EXPERTS].argsort() / 4 - 1.5


@pytest.mark.parametrize("family", SERVED.split())
@torch.no_grad()
def test_in_16_bits(tmp_path: Path, device: str, family: str) -> None:
    model, x = build(family, torch.bfloat16), tokens().bfloat16()
    make_routes_clear(model, x)
    model.save_pretrained(tmp_path)
    layer, block = last_block(model)
    y, _ = run_block(tmp_path, x, "--layer", layer, "--device", device)
    assert y.dtype == torch.bfloat16
    assert_rows_close(
        MoE.from_pretrained(tmp_path, layer)(x), block(x), 12 * unit_roundoff(y.dtype)
    )
    assert_rows_close(y, block(x), 12 * unit_roundoff(y.dtype))


@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2", "hunyuan_v1_moe"])
@pytest.mark.parametrize("options", [(), ("--dtype", "bf16")], ids=["as-stored", "bf16"])
@torch.no_grad()
def test_fp32_router_is_never_rounded(tmp_path: Path, family: str, options: tuple[str]) -> None:
    """In 16 bits all its rows would be alike."""
    model, x = build(family, torch.bfloat16), tokens().bfloat16()
    for weight in model.parameters():
        if weight.shape == (EXPERTS, HIDDEN):
            weight.data = torch.zeros(weight.shape)
            weight.data[:, 0] = 1 + torch.arange(EXPERTS) * 2**-12
    x[:, 0] = x[:, 0].sign()
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.zero_()
    model.save_pretrained(tmp_path)
    layer, block = last_block(model)
    y, report = run_block(tmp_path, x, "--layer", layer, *options)
    assert report["weights"].endswith("of bf16 with an fp32 router")
    loaded = MoE.from_pretrained(tmp_path, layer, dtype=torch.bfloat16 if options else None)
    assert_rows_close(loaded(x), block(x), 12 * unit_roundoff(y.dtype))
    assert_rows_close(y, block(x), 12 * unit_roundoff(y.dtype))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])
@torch.no_grad()
def test_on_a_simulated_gpu(tmp_path: Path, simulated: dict[str, str], family: str) -> None:
    """Repacked experts, biases and the router's own input all pass through copies there."""
    model, x = build(family), tokens()[:2]
    model.save_pretrained(tmp_path)
    y, report = run_block(tmp_path, x, "--device", "gpu", env=simulated)
    assert "simulated" in report["device"]
    assert_rows_close(y, block_of(model.layers[0])(x), SUMMING)


# ---- As the publishers store them ----


def nest(config: Json) -> None:
    text = dict(config)
    config.clear()
    config |= {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}


def turn_experts(tensors: dict[str, Tensor]) -> None:
    tensors |= {name: t.transpose(1, 2) for name, t in tensors.items() if ".experts." in name}


@pytest.mark.parametrize(
    ("family", "prefix"),
    [
        ("llama4", "language_model.model."),
        ("gemma4", "model.language_model."),
        ("qwen3_vl_moe", "model.language_model."),
    ],
)
def test_text_model_inside_another(tmp_path: Path, family: str, prefix: str) -> None:
    model = build(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    edit_json(tmp_path / "config.json", nest)
    rename(tmp_path, "layers.", f"{prefix}layers.")
    if family == "qwen3_vl_moe":
        edit_tensors(tmp_path, turn_experts)
    assert_layers_match(model, tmp_path)


def test_square_experts_in_an_order_that_cannot_be_told(tmp_path: Path) -> None:
    model = build("qwen3_vl_moe", moe_intermediate_size=HIDDEN // 2)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_layers_match(model, tmp_path)
    edit_tensors(tmp_path, turn_experts)
    assert_one_line(anywarp("run", "--model", tmp_path), "down_proj is transposed", "ambiguous")


def test_nemotrons_backbone_and_pattern(tmp_path: Path) -> None:
    model = build("nemotron_h", layers_block_type=["moe", "attention", "mlp", "moe"])
    model.save_pretrained(tmp_path)
    rename(tmp_path, "layers.", "backbone.layers.")
    keys = {"hybrid_override_pattern": "E*-E", "layers_block_type": None}
    edit_json(tmp_path / "config.json", lambda config: config.update(keys))
    assert_layers_match(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("gpt_oss", {"intermediate_size": HIDDEN}),  # square, as published
        ("olmoe", {"hidden_act": "gelu"}),
    ],
    ids=str,
)
def test_other_form_of_a_family(tmp_path: Path, family: str, changes: Json) -> None:
    model = build(family, **changes)
    model.save_pretrained(tmp_path)
    assert_layers_match(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "keys"),
    [("dots1", {"scoring_func": "noaux_tc"}), ("mimo_v2_flash", {"routed_scaling_factor": None})],
)
def test_publishers_odd_values(tmp_path: Path, family: str, keys: Json) -> None:
    build(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(keys))
    model = transformers.AutoModel.from_pretrained(tmp_path, experts_implementation="eager")
    assert_layers_match(model, tmp_path)


def quantise(folder: Path, model: Any, turned: bool) -> None:
    """Block FP8, as transformers makes it. The model is left with the weights that it means."""
    method = transformers.FineGrainedFP8Config()
    convert = Fp8Quantize(type("Quantizer", (), {"quantization_config": method})()).convert

    def quantised(name: str, weight: Tensor) -> dict[str, Tensor]:
        numbers, scales = convert({"w.weight": [weight]}).values()
        return {name: numbers, f"{name}_scale_inv": scales}

    def edit(tensors: dict[str, Tensor]) -> None:
        for name in [name for name in tensors if "experts." in name]:
            tensors |= quantised(name, tensors[name])
        if turned:
            turn_experts(tensors)

    edit_tensors(folder, edit)
    for name, weight in model.named_parameters():
        if "experts." in name:
            numbers, scales = quantised(name, weight).values()
            spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
            weight.data = numbers.float() * spread


@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2", "nemotron_h", "qwen3_vl_moe"])
@torch.no_grad()
def test_block_fp8(tmp_path: Path, device: str, family: str) -> None:
    widths = ["moe_intermediate_size", "intermediate_size", "moe_shared_expert_intermediate_size"]
    keys = dict.fromkeys(widths, 128) | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = build(family, torch.bfloat16, hidden_size=384, layers_block_type=["moe"], **keys)
    router = next(w for name, w in model.named_parameters() if name.endswith("gate.weight"))
    router.data = torch.eye(
        EXPERTS, 384, dtype=torch.float32 if family == "minimax_m2" else router.dtype
    )
    x = tokens(384).bfloat16()
    x[:, :EXPERTS] = x[:, :EXPERTS].argsort() / 4 - 1.5
    turned = family == "qwen3_vl_moe"
    model.save_pretrained(tmp_path, save_original_format=not turned)
    quantise(tmp_path, model, turned)
    fmt = "float8_e4m3fn" if family == "minimax_m2" else "e4m3"
    method = {"quant_method": "fp8", "fmt": fmt, "weight_block_size": [128, 128]}
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=method))
    y, report = run_block(tmp_path, x, "--device", device)
    assert "of fp8 experts" in report["weights"]
    assert_rows_close(y, last_block(model.float())[1](x.float()), 4 * unit_roundoff(y.dtype))


@pytest.mark.parametrize(("family", "format"), [("gpt_oss", "int4"), ("mixtral", "fp8")])
@torch.no_grad()
def test_what_a_patched_model_saves(tmp_path: Path, family: str, format: str) -> None:
    model, x = build(family, torch.bfloat16, num_hidden_layers=1), tokens().bfloat16()
    make_routes_clear(model, x)
    patch(model, quantize=format)
    model.save_pretrained(tmp_path)
    block = MoE.from_pretrained(tmp_path)
    assert block.w1.format == format
    assert_rows_close(block(x), last_block(model)[1](x), 4 * unit_roundoff(x.dtype))


@torch.no_grad()
def test_kimi_k2_and_code_of_a_models_own(tmp_path: Path) -> None:
    """from_pretrained runs its own class wherever it has one, unless told to trust the model's."""
    build("deepseek_v3").save_pretrained(tmp_path)
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    keys = {"auto_map": code, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    edit_json(tmp_path / "config.json", lambda config: config.update(keys))
    model = transformers.AutoModel.from_pretrained(tmp_path, experts_implementation="eager")
    edit_json(tmp_path / "config.json", lambda config: config.update(model_type="kimi_k2"))
    y, report = run_block(tmp_path, tokens())
    assert "not the one that auto_map names" in report["code"]
    assert_rows_close(y, last_block(model)[1](tokens()), SUMMING)


# ---- Presets, bench and tune ----


@pytest.mark.parametrize(
    ("preset", "size"),
    [
        ("deepseek-v3-tp8", 257 * 3 * 256 * 7168),
        ("glm-4.5-air", 129 * 3 * 1408 * 4096),
        ("gpt-oss-20b", 32 * 3 * 2880 * 2880),
        ("llama-4-scout", 17 * 3 * 8192 * 5120),
    ],
)
def test_presets_size(preset: str, size: int) -> None:
    """They are too large to run here, so their size is read from a refusal."""
    result = anywarp("run", "--model", preset, "--tokens", 10**13, "--device", "cpu")
    assert_one_line(result, "not enough memory", f"and {2 * size / 2**30:.2f} GiB of weights")


@pytest.mark.parametrize(
    ("family", "routed", "shared", "fp32_values"),
    [
        ("nemotron_h", 2 * 24, 2 * 56, EXPERTS),
        ("gpt_oss", 3 * 40, 0, EXPERTS + 3 * (2 * 40 + HIDDEN)),
    ],
)
def test_bench_and_tune_count_a_familys_work(
    tmp_path: Path, device: str, family: str, routed: int, shared: int, fp32_values: int
) -> None:
    """routed and shared are an expert's rows of the hidden size."""
    configure(family).save_pretrained(tmp_path)
    options = ("--tokens", 1, "--replays", 1, "--device", device)
    result = anywarp("bench", "moe", "--shape", tmp_path, "--op", "block", "--json", *options)
    (row,) = json.loads(result.stdout)["results"]
    products = (3 * routed + shared + EXPERTS) * HIDDEN
    assert (row["correct"], row["flops"]) == (True, 2 * products)
    assert row["bytes"] == 2 * (products + 2 * HIDDEN) + 4 * fp32_values
    if family == "nemotron_h":
        tuned = anywarp("tune", "--model", tmp_path, "--tuning", tmp_path / "tuning", *options)
        assert "Saved 2 rankings" in tuned.stdout
        assert_one_line(anywarp("bench", "step", "--model", tmp_path), "no chain", "Nemotron-H")


# ---- Refusals ----


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit is 0, but must be a finite number above"),
        ("gpt_oss", {"swiglu_limit": float("inf")}, "swiglu_limit is Infinity, but"),
        ("deepseek_v3", {"routed_scaling_factor": float("nan")}, "routed_scaling_factor is NaN"),
        ("deepseek_v3", {"routed_scaling_factor": None}, "routed_scaling_factor is null"),
        ("deepseek_v3", {"n_group": 7}, "n_group is 7, but must cut the 256 experts"),
        ("deepseek_v3", {"n_group": 64}, "at most 32 equal groups"),
        ("deepseek_v3", {"topk_group": 9}, "topk_group is 9, but must be at most n_group, 8"),
        ("deepseek_v3", {"n_routed_experts": 16, "topk_group": 3}, "leave 8 experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func is "softmax", but must be "sig'),
        ("deepseek_v3", {"n_shared_experts": 2**20}, "n_shared_experts is 1048576"),
        ("deepseek_v3", {"first_k_dense_replace": 61}, "dense, the last by first_k_dense_replace"),
        ("deepseek_v32", {"mlp_layer_types": ["sparse"]}, "a list with a name for each layer"),
        ("deepseek_v2", {}, "num_experts_per_tok is absent"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob is true, but must be false"),
        ("nemotron_h", {"moe_latent_size": 1024}, "moe_latent_size is 1024, but must be null"),
        ("nemotron_h", {"hybrid_override_pattern": "M*-"}, "every layer is dense"),
        ("nemotron_h", {"hybrid_override_pattern": 3}, "a string with a letter for each layer"),
        ("hunyuan_v1_moe", {"moe_topk": []}, "a list of one for each layer"),
        ("ernie4_5_moe", {"moe_k": 2, "num_experts_per_tok": 3}, "moe_k and num_experts_per_tok"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok is 3, but must be 2"),
        ("lfm2_moe", {"use_expert_bias": 1}, "use_expert_bias is 1, but must be true or false"),
        ("llama4", {"text_config": {"moe_layers": []}}, "dense, the last by moe_layers"),
        ("gemma4", {"text_config": {}}, "dense, the last by enable_moe_block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_config(tmp_path: Path, family: str, keys: Json, cause: str) -> None:
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | keys))
    assert_one_line(anywarp("run", "--model", tmp_path), "config.json", cause)


@pytest.mark.parametrize(
    ("family", "name", "shape", "cause"),
    [
        ("deepseek_v3", "mlp.gate.e_score_correction_bias", None, "is missing"),
        ("deepseek_v3", "mlp.gate.e_score_correction_bias", (EXPERTS + 1,), "calls for [12]"),
        ("ernie4_5_moe", "mlp.gate.moe_statics.e_score_correction_bias", (EXPERTS,), ""),
        ("gpt_oss", "mlp.experts.gate_up_proj", (EXPERTS, 80, HIDDEN), "transposed experts"),
        ("gpt_oss", "mlp.experts.down_proj_bias", None, "is missing"),
        ("nemotron_h", "mixer.shared_experts.up_proj.bias", (56,), "is not supported"),
        ("granitemoeshared", "shared_mlp.input_linear.bias", (112,), "is not supported"),
        ("granitemoeshared", "shared_mlp.input_linear.weight", (56, HIDDEN), "calls for [112, 72]"),
        ("gemma4", "router.norm.weight", (HIDDEN,), "is not supported"),
        ("gemma4", "pre_feedforward_layernorm_2.weight", None, "is missing"),
    ],
    ids=str,
)
def test_refused_tensor(
    tmp_path: Path, family: str, name: str, shape: tuple[int, ...] | None, cause: str
) -> None:
    model = build(family)
    model.save_pretrained(tmp_path)
    layer = last_block(model)[0]
    name = f"layers.{layer}.{name}"
    change = {name: torch.ones(shape)} if shape else {}
    edit_tensors(tmp_path, lambda tensors: (tensors.pop(name, 0), tensors.update(change)))
    result = anywarp("run", "--model", tmp_path, "--layer", layer)
    assert_one_line(result, *([name, cause] if cause else ["moe_statics", "is not supported"]))


@pytest.mark.parametrize(
    ("family", "module"),
    [("llama4", "feed_forward.router"), ("granitemoehybrid", "shared_mlp.input_linear")],
)
def test_adapter_on_a_block_of_another_name(tmp_path: Path, family: str, module: str) -> None:
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    name = f"base_model.model.model.layers.0.{module}.lora_A.weight"
    write_tensors(tmp_path / "adapter_model.safetensors", {name: random_values(4, 8)})
    assert_one_line(anywarp("run", "--model", tmp_path), name, "merge")
