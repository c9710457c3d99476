"""Model folders that llm-compressor, ModelOpt, AutoRound and GPTQModel quantised and saved."""

import copy
import io
import json
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file

from anywarp import MoE, QuantizedWeight
from families import assert_rows_close, run_block, unit_roundoff
from program import ROOT, Result, anywarp, assert_one_line
from small_model import BLOCK, Json, edit_json

MODELS = ROOT / "tests/data/models"
FORMATS = {
    "compressed_int4_g32": "int4-g32",
    "compressed_int4_asym_g64_channel": "int4-g64",
    "compressed_fp8_channel_tensor": "fp8-channel and fp8",
    "compressed_fp8_block_int4": "fp8 and int4-g128",
    "compressed_nvfp4": "nvfp4",
    "compressed_mxfp4": "mxfp4",
    "modelopt_nvfp4": "nvfp4",
    "modelopt_mxfp4": "mxfp4",
    "modelopt_fp8": "fp8",
    "modelopt_fp8_channel": "fp8-channel",
    "modelopt_fp8_block": "fp8",
    "auto_round_sym": "int4-g32",
    "auto_round_awq": "int4-g32",
    "auto_round_asym": "int4-g32",
    "gptqmodel_dynamic": "int4-g32",
    "compressed_int4_actorder": "int4-g32-ordered",
    "compressed_int8_channel_tensor": "int8-channel",
    "compressed_int8_packed_mixed": "fp16 experts (1), int8-g32",
    "modelopt_int8": "int8-channel",
    "modelopt_int8_activations": "int8-channel",
    "auto_round_int8_mixed": "int4-g32 experts (1), int8-g32",
    "gptqmodel_int8": "int8-g128",
    "gptqmodel_desc_act_mixed": "int4-g32-ordered experts (1), fp16",
}
WITH_ACTIVATIONS = {"compressed_fp8_channel_tensor", "modelopt_fp8", "modelopt_fp8_channel"}
WITH_ACTIVATIONS |= {"compressed_nvfp4", "compressed_mxfp4", "modelopt_nvfp4"}
WITH_ACTIVATIONS |= {"compressed_int8_channel_tensor", "modelopt_int8_activations"}
FP8_INPUTS = {"compressed_fp8_channel_tensor": "per_token", "modelopt_fp8_channel": "per_token"}
INT8, PACKED_INT8 = "compressed_int8_channel_tensor", "compressed_int8_packed_mixed"
NVFP4, MXFP4, MODELOPT_FP4 = "compressed_nvfp4", "compressed_mxfp4", "modelopt_nvfp4"
PACKED, ZEROS, MODELOPT = "compressed_int4_g32", "compressed_int4_asym_g64_channel", "modelopt_fp8"
UP = f"{BLOCK}experts.1.up_proj"


def copied(name: str, place: Path) -> Path:
    return Path(shutil.copytree(MODELS / name, place / name))


def assert_as_written(folder: Path, device: str = "cpu") -> dict[str, str]:
    expected = load_file(folder / "expected.safetensors")
    y, report = run_block(folder, expected["x"], "--device", device)
    assert_rows_close(y, expected["y"], 4 * unit_roundoff(torch.half))
    return report


def edit_tensor(folder: Path, name: str, change: Any) -> None:
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    old = tensors.pop(name, None)
    save_file(tensors | ({name: change(old)} if change else {}), folder / "model.safetensors")


@pytest.mark.parametrize("name", FORMATS)
def test_the_command(tmp_path: Path, device: str, name: str) -> None:
    report = assert_as_written(copied(name, tmp_path), device)
    assert f"of {FORMATS[name]} experts" in report["weights"]
    assert ("stay 16-bit" in report.get("numerics", "")) == (name in WITH_ACTIVATIONS)


def test_the_command_allows_fp8_activations_as_it_is_asked() -> None:
    def run(name: str, *options: str) -> Result:
        arguments = ["--model", MODELS / name, "--tokens", 1, "--device=cpu", *options]
        return anywarp("run", *arguments, env={"ANYWARP_LOG": "1" if name == MODELOPT else ""})

    assert "activations=fp8" in run(MODELOPT).stderr
    assert "activations=fp8" in run(MODELOPT, "--fp8-activations=static").stderr
    refused = run(MODELOPT, "--fp8-activations=none")
    assert refused.returncode == 0
    assert "activations=fp8" not in refused.stderr
    assert_one_line(run("modelopt_fp8_block", "--fp8-activations=static"), "no static scales")
    assert_one_line(run(PACKED, "--fp8-activations"), "needs FP8 experts")


@pytest.mark.parametrize("name", FORMATS)
def test_python_loads_it_and_saves_it(torch_device: torch.device, name: str) -> None:
    expected = load_file(MODELS / name / "expected.safetensors")
    block, x = MoE.from_pretrained(MODELS / name, 0, device=torch_device), expected["x"]
    y = block(x.to(torch_device))
    assert_rows_close(y.cpu(), expected["y"], 4 * unit_roundoff(torch.half))
    allowed = getattr(vars(block).get("w1"), "fp8_activations", None)
    assert torch.is_tensor(allowed) if name == MODELOPT else allowed == FP8_INPUTS.get(name)
    torch.save(block, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    block.load_state_dict(again.state_dict())
    assert torch.equal(again(x.to(torch_device)), y)
    assert torch.equal(block(x.to(torch_device)), y)


def test_patterns_leave_the_router_and_a_shared_expert_out(tmp_path: Path, device: str) -> None:
    def edit(config: Json) -> None:
        config |= {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 8}
        config["quantization_config"]["ignore"] = ["re:.*mlp.gate$", "re:.*shared_expert.*"]

    folder, expected = copied(PACKED, tmp_path), load_file(MODELS / PACKED / "expected.safetensors")
    edit_json(folder / "config.json", edit)
    torch.manual_seed(0)
    gate, up, down, odds = ((torch.randn(rows, 96) / 10).half() for rows in (8, 8, 8, 1))
    shared = {".gate_proj": gate, ".up_proj": up, ".down_proj": down.T.contiguous(), "_gate": odds}
    for name, weight in shared.items():
        edit_tensor(folder, f"{BLOCK}shared_expert{name}.weight", lambda _, weight=weight: weight)
    g, u, z = (expected["x"].double() @ weight.double().T for weight in (gate, up, odds))
    y = expected["y"] + z.sigmoid() * (torch.nn.functional.silu(g) * u @ down.double())
    save_file({"x": expected["x"], "y": y}, folder / "expected.safetensors")
    assert assert_as_written(folder, device)["weights"].endswith("int4-g32 experts, the rest fp16")


def test_from_gptq_reads_eight_bits_as_the_reader_does() -> None:
    folder = MODELS / "gptqmodel_int8"
    config = json.loads((folder / "quantize_config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    stored = [tensors[f"{UP}.{name}"] for name in ("qweight", "scales", "qzeros", "g_idx")]
    weight = QuantizedWeight.from_gptq(*stored, config=config)
    w1: Any = MoE.from_pretrained(folder).w1
    assert torch.equal(weight.dequantize(), w1[1].dequantize().chunk(2)[1])


def test_modelopts_own_file_alone_and_in_disagreement(tmp_path: Path) -> None:
    folder = copied(MODELOPT, tmp_path)
    shutil.copy(MODELS / "modelopt_fp8_block/hf_quant_config.json", folder)
    assert_one_line(anywarp("run", "--model", folder), "hf_quant_config.json disagrees")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    layers = {"attention": {"quant_algo": "NVFP4_AWQ"}, "experts": {"quant_algo": "FP8"}}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    assert_as_written(folder)
    edit_tensor(folder, f"{UP}.weight", lambda t: t.view(torch.uint8)[:, ::2].contiguous())
    assert_one_line(anywarp("run", "--model", folder), f"{UP}.weight is U8", "NVFP4_AWQ")


def test_fp4_among_other_schemes_and_with_a_scale_of_zero(tmp_path: Path) -> None:
    folder = copied(MODELOPT_FP4, tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    layers = {name: {"quant_algo": name} for name in ("FP8", "MXFP4", "NVFP4", "W4A16_AWQ")}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    assert "of nvfp4 experts" in assert_as_written(folder)["weights"]
    edit_tensor(folder, f"{UP}.weight_scale_2", torch.zeros_like)
    with pytest.warns(UserWarning, match="weight_scale_2.* all zero"):
        MoE.from_pretrained(folder, 0)


def test_a_refused_scheme_matters_only_where_the_block_has_it(tmp_path: Path) -> None:
    folder = copied(PACKED, tmp_path)

    def add_int2(config: Json) -> None:
        groups = config["quantization_config"]["config_groups"]
        groups["narrow"] = copy.deepcopy(next(iter(groups.values())))
        groups["narrow"]["weights"]["num_bits"] = 2

    edit_json(folder / "config.json", add_int2)
    assert_as_written(folder)
    edit_tensor(folder, f"{UP}.weight_packed", lambda t: t[:, ::2].contiguous())
    assert_one_line(anywarp("run", "--model", folder), f"{UP}.weight_packed", "int2, which is not")


def test_another_modules_zero_points_leave_symmetric_experts_alone(tmp_path: Path) -> None:
    """Their 7s stand for 8, though the format stores an asymmetric module's as they are."""

    def edit(config: Json) -> None:
        keys = config["quantization_config"]
        keys["packing_format"] = "auto_round"
        keys["extra_config"] |= {"lm_head": {"sym": False}}

    folder = copied("auto_round_sym", tmp_path)
    assert (load_file(folder / "model.safetensors")[f"{UP}.qzeros"] == 0x77777777).all()
    edit_json(folder / "config.json", edit)
    assert_as_written(folder)


@pytest.mark.parametrize(
    ("name", "level", "changes", "words"),
    [
        (PACKED, "weights", {"num_bits": 3}, "int3 is not supported"),
        (PACKED, "weights", {"num_bits": 8}, "[64, 12], but config.json calls for [64, 24]"),
        (INT8, "weights", {"symmetric": False}, "int8 with zero points, which is not supported"),
        (PACKED_INT8, "weights", {"group_size": 16}, "it also has int8 in groups of 16"),
        ("gptqmodel_int8", "", {"sym": False}, "int8 with zero points is not supported"),
        (PACKED, "weights", {"type": "float"}, "the format pack-quantized is not supported"),
        (NVFP4, "weights", {"group_size": 64}, "fp4 in groups of 64 is not supported"),
        (NVFP4, "weights", {"symmetric": False}, "fp4 with zero points is not supported"),
        (NVFP4, "weights", {"group_size": 32}, "the format nvfp4-pack-quantized is not"),
        (MXFP4, "weights", {"num_bits": 8}, "MXFP8 is not supported"),
        (PACKED, "weights", {"strategy": "tensor"}, "int4 with one scale for a matrix is not"),
        (PACKED, "weights", {"strategy": "token"}, 'strategy is "token"'),
        (PACKED, "weights", {"group_size": "32"}, 'group_size is "32"'),
        (PACKED, "weights", {"group_size": 64}, "[64, 3], but config.json calls for [64, 2]"),
        (PACKED, "weights", {"symmetric": False}, "weight_zero_point is missing"),
        (PACKED, "weights", {"actorder": "group"}, "weight_g_idx is missing"),
        (PACKED, "group", {"format": "marlin-24"}, "the format marlin-24 is not supported"),
        (PACKED, "", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config is not"),
        (PACKED, "", {"sparsity_config": {"format": "sparse-bitmask"}}, '"sparse-bitmask"'),
        (MODELOPT, "", {"quant_algo": "NVFP4_SVD"}, "NVFP4_SVD is not supported"),
        (MODELOPT_FP4, "", {"group_size": 32}, "nvfp4 in groups of 32 is not supported"),
        ("auto_round_awq", "", {"data_type": "mx_fp"}, "mx_fp is not supported"),
        ("auto_round_awq", "", {"packing_format": "auto_round:mlx"}, '"auto_round:mlx"'),
        ("auto_round_awq", "", {"rotation_config": {"block_size": 32}}, "rotation_config is not"),
        ("auto_round_sym", "", {"extra_config": {"a": {"bits": 8}}}, "fits no scheme"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_config(tmp_path: Path, name: str, level: str, changes: Json, words: str) -> None:
    def edit(config: Json) -> None:
        keys = config["quantization_config"]
        keys = next(iter(keys["config_groups"].values())) if level else keys
        keys.get(level, keys).update(changes)

    folder = copied(name, tmp_path)
    edit_json(folder / "config.json", edit)
    assert_one_line(anywarp("run", "--model", folder), words)


def with_a_nan(scales):
    spoilt = scales.clone()
    spoilt.view(-1)[-1] = torch.nan
    return spoilt


@pytest.mark.parametrize(
    ("name", "tensor", "change", "words"),
    [
        (PACKED, "weight_packed", None, "weight_packed is missing"),
        (PACKED, "weight_scale", None, "weight_scale is missing"),
        (PACKED, "weight_shape", lambda t: t - 1, "holds [63, 95], but config.json calls for [64,"),
        (PACKED, "weight_g_idx", lambda _: torch.arange(96).int() % 2, "group 0, which is full"),
        (PACKED, "weight_g_idx", lambda _: torch.full([96], -1).int(), "-1, which does not exist"),
        (PACKED, "weight_g_idx", lambda _: torch.arange(96).int() % 4, "3, which does not exist"),
        ("gptqmodel_int8", "g_idx", lambda t: t.flip(0), "which is not supported in int8"),
        ("gptqmodel_int8", "qzeros", lambda t: t - 1, "zero points other than 128"),
        (PACKED_INT8, "weight_packed", None, "weight_packed is missing"),
        (PACKED_INT8, "weight_scale", lambda t: t.T.contiguous(), "fits no scheme"),
        (INT8, "weight_scale", None, "weight_scale is missing"),
        (INT8, "weight_zero_point", lambda _: torch.ones(20, 1).char(), "point is not supported"),
        ("modelopt_int8_activations", "pre_quant_scale", lambda _: torch.ones(48), "e is not supp"),
        (PACKED, "weight_zero_point", lambda _: torch.ones(8, 3).int(), "point is not supported"),
        (ZEROS, "weight_zero_point", lambda t: t.T.contiguous(), "has shape [2, 9]"),
        ("gptqmodel_dynamic", "qzeros", None, "has none"),
        (MODELOPT, "weight_scale", None, "weight_scale is missing"),
        (MODELOPT, "weight_scale", lambda t: t.repeat(2), "weight_scale has shape [2]"),
        (MODELOPT, "pre_quant_scale", lambda _: torch.ones(136), "scale is not supported"),
        *(
            (name, tensor, with_a_nan, "nan, which cannot scale")
            for name, tensor in [
                *((name, "weight_scale") for name in (PACKED, PACKED_INT8, INT8, MODELOPT)),
                ("compressed_fp8_channel_tensor", "weight_scale"),
                ("gptqmodel_int8", "scales"),
                ("auto_round_awq", "scales"),
            ]
        ),
        (NVFP4, "weight_packed", None, "weight_packed is missing"),
        (NVFP4, "weight_global_scale", None, "weight_global_scale is missing"),
        (NVFP4, "weight_global_scale", lambda t: t * 0, "holds 0, which cannot scale"),
        (NVFP4, "weight_global_scale", lambda t: t / 0, "holds inf, which cannot scale"),
        (NVFP4, "weight_global_scale", lambda t: t.repeat(2), "has shape [2]"),
        (NVFP4, "weight_scale", lambda t: t.view(torch.uint8), "has type U8"),
        (MXFP4, "weight_packed", None, "weight_packed is missing"),
        (MXFP4, "weight_scale", lambda t: t | 255, "scales[0, 0] is NaN"),
        (MXFP4, "weight_scale", lambda t: t.T.contiguous(), "has shape [5, 32]"),
        (MXFP4, "weight_global_scale", lambda _: torch.ones(1), "scale is not supported"),
        (MODELOPT_FP4, "weight", None, "weight is missing"),
        (MODELOPT_FP4, "weight", lambda t: t[:, 1:].contiguous(), "has shape [48, 71]"),
        (MODELOPT_FP4, "weight_scale", None, "weight_scale is missing"),
        (MODELOPT_FP4, "pre_quant_scale", lambda _: torch.ones(144), "scale is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_tensor(tmp_path: Path, name: str, tensor: str, change: Any, words: str) -> None:
    folder = copied(name, tmp_path)
    edit_tensor(folder, f"{UP}.{tensor}", change)
    assert_one_line(anywarp("run", "--device=cpu", "--model", folder), UP, words)
