"""Makes the folders here: tiny Qwen3-MoE models that other projects quantised and saved.

CI only reads them. To make them again, use a scratch environment that has torch and transformers:

    pip install llmcompressor nvidia-modelopt auto-round gptqmodel
    GPTQMODEL_CPU_WORKERS=2 python make_fixtures.py [FOLDER ...]

Later releases no longer write the `actorder` "group", so compressed_int4_actorder needs
llmcompressor==0.8.1 and the transformers that goes with it, and is made only when it is named.

A folder keeps the writer's JSON files as they are, and the block's tensors of model.safetensors.
expected.safetensors has tokens `x`, and the block's `y` in float64 from the weights that the same
project's own code dequantises. Its metadata names the packages.
"""

import importlib.metadata
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

BLOCK = "model.layers.0.mlp."
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
EXPERTS = 2
IGNORED = ["lm_head", r"re:.*mlp\.gate$", "re:.*self_attn.*"]
Reader = Callable[[str, dict[str, Tensor]], Tensor]  # of a module's name and its stored tensors


def new_model(hidden: int, width: int) -> Any:
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "intermediate_size": 32}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "num_hidden_layers": 1}
    config = transformers.Qwen3MoeConfig(vocab_size=32, **sizes, **heads, **experts)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for weight in model.model.layers[0].mlp.parameters():
        # Scales differ between matrices, rows and columns, so that a misplaced one shows.
        *stack, rows, columns = weight.shape
        spread = torch.linspace(0.5, 1.5, rows)[:, None] * torch.linspace(1.5, 0.5, columns)
        spread = spread * (0.5 + torch.rand(*stack, 1, 1)) / columns**0.5
        weight.data = (torch.randn(weight.shape) * spread).half()
    return model.eval()


def reloaded(folder: Path, hidden: int, width: int) -> Any:
    new_model(hidden, width).save_pretrained(folder / "plain")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "plain", dtype=torch.float16)


def llmcompressor(
    folder: Path, hidden: int, width: int, *ignored: str, **groups: dict[str, Any]
) -> Reader:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = reloaded(folder, hidden, width)
    schemes = {name: QuantizationScheme(**group) for name, group in groups.items()}
    recipe = QuantizationModifier(config_groups=schemes, ignore=[*IGNORED, *ignored])
    inputs = [scheme.input_activations for scheme in schemes.values()]
    calibration = {}
    if any(args is not None and args.dynamic is not True for args in inputs):
        texts = torch.utils.data.DataLoader([{"input_ids": torch.arange(32)}])
        calibration = {"dataset": texts, "processor": tokenizer(), "pipeline": "basic"}
    oneshot(model=model, recipe=recipe, **calibration)
    model.save_pretrained(folder)

    def read(name: str, stored: dict[str, Tensor]) -> Tensor:
        scheme, scale = model.get_submodule(name).quantization_scheme, stored["weight_scale"]
        if scheme.weights.type == "float" and "weight_packed" in stored:
            # The steps of its FP4 compressors, which round their result to bf16.
            rows, pairs = stored["weight_packed"].shape
            numbers = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, torch.float32)
            scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
            divisor = stored.get("weight_global_scale")
            return dequantize(numbers, scale, args=scheme.weights, global_scale=divisor)
        kind = "pack-quantized" if "weight_packed" in stored else f"{scheme.weights.type}-quantized"
        stored["weight_scale"] = scale.float()
        return BaseCompressor.get_value_from_registry(kind).decompress(stored, scheme)["weight"]

    return read


def llmcompressor_gptq(folder: Path, hidden: int, width: int, **weights: Any) -> Reader:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    model = reloaded(folder, hidden, width)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    recipe = GPTQModifier(config_groups={"a": scheme}, ignore=IGNORED, actorder=weights["actorder"])
    texts = Dataset.from_dict({"input_ids": torch.randint(32, (4, 64)).tolist()})
    oneshot(model=model, recipe=recipe, dataset=texts, processor=tokenizer(), pipeline="basic")
    model.save_pretrained(folder)

    def read(_: str, stored: dict[str, Tensor]) -> Tensor:
        stored["weight_scale"] = stored["weight_scale"].float()
        packer = BaseCompressor.load_from_registry("pack-quantized")
        return packer.decompress_weight(stored, scheme.weights)

    return read


def modelopt(folder: Path, hidden: int, width: int, recipe: str) -> Reader:
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import (
        FP8QTensor,
        INT8QTensor,
        MXFP4QTensor,
        NVFP4QTensor,
    )

    model = reloaded(folder, hidden, width)
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=folder)

    def read(_: str, stored: dict[str, Tensor]) -> Tensor:
        weight, scale = stored["weight"], stored["weight_scale"]
        if weight.dtype == torch.uint8:
            shape, second = torch.Size([len(weight), 2 * weight.shape[1]]), "weight_scale_2"
            kind, block = (NVFP4QTensor, 16) if second in stored else (MXFP4QTensor, 32)
            scale = scale if second in stored else scale.view(-1, 1)
            scales = {"scale": scale, "double_scale": stored.get(second)}
            return kind(shape, torch.float32, weight).dequantize(block_sizes={-1: block}, **scales)
        blocks = {-1: 128, -2: 128} if scale.dim() > 1 else None
        scale = scale[:, 0, :, 0] if scale.dim() == 4 else scale if blocks else scale.view(-1, 1)
        kind = INT8QTensor if weight.dtype == torch.int8 else FP8QTensor
        tensor = kind(weight.shape, torch.float32, weight)
        return tensor.dequantize(torch.float32, scale=scale, block_sizes=blocks)

    return read


def tokenizer() -> Any:
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(32)}, "0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="0", pad_token="0"
    )


def auto_round(folder: Path, hidden: int, width: int, form: str, **settings: Any) -> Reader:
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    rounder = AutoRound(
        reloaded(folder, hidden, width), tokenizer(), iters=0, disable_opt_rtn=True, **settings
    )
    rounder.quantize_and_save(str(folder / "out"), format=form)
    shutil.copytree(next(folder.glob("out/**/config.json")).parent, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]

    def read(name: str, stored: dict[str, Tensor]) -> Tensor:
        rows, columns = (hidden, width) if "down" in name else (width, hidden)
        group = columns // len(stored["scales"])
        if "awq" in config["packing_format"]:
            scales = stored["scales"].float()
            return dequantize_gemm(stored["qweight"], stored["qzeros"], scales, 4, group).T
        module = qlinear_torch_zp if "auto_gptq" in config["packing_format"] else qlinear_torch
        bits = 32 * len(stored["qweight"]) // columns
        layer = module.QuantLinear(bits, group, columns, rows, False)
        layer.load_state_dict(stored, strict=False)
        return layer.float()(torch.eye(columns)).T

    return read


def gptqmodel(folder: Path, hidden: int, width: int, **settings: Any) -> Reader:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    new_model(hidden, width).save_pretrained(folder / "plain")
    tokenizer().save_pretrained(folder / "plain")
    config = QuantizeConfig(
        device="cpu", offload_to_disk=False, act_group_aware=False, **{"bits": 4} | settings
    )
    model = GPTQModel.load(str(folder / "plain"), config, dtype=torch.float16)
    texts = [{"input_ids": torch.randint(1, 32, (64,)).tolist()} for _ in range(4)]
    model.quantize([t | {"attention_mask": [1] * 64} for t in texts], backend=BACKEND.TORCH)
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)

    def read(name: str, _: dict[str, Tensor]) -> Tensor:
        layer = loaded.model.get_submodule(name)
        layer.scales = layer.scales.float()
        return layer.dequantize_weight().T

    return read


def expected(tensors: dict[str, Tensor], read: Reader) -> dict[str, Tensor]:
    def weight_of(module: str) -> Tensor:
        start = f"{BLOCK}{module}."
        own = {k.removeprefix(start): t for k, t in tensors.items() if k.startswith(start)}
        return (own["weight"] if list(own) == ["weight"] else read(start[:-1], own)).double()

    router = weight_of("gate")
    x = torch.randn(3, router.shape[1]).half().double()
    y = torch.zeros_like(x)
    for expert, odds in enumerate((x @ router.T).softmax(1).T):
        gate, up, down = (weight_of(f"experts.{expert}.{name}").T for name in PROJECTIONS)
        y += odds[:, None] * ((torch.nn.functional.silu(x @ gate) * (x @ up)) @ down)
    return {"x": x.half(), "y": y}


def make(name: str, write: Callable[..., Reader], *sizes: Any, **settings: Any) -> None:
    if sys.argv[1:] and name not in sys.argv[1:]:
        return
    torch.manual_seed(sum(name.encode()))
    folder = Path(__file__).with_name(name)
    with tempfile.TemporaryDirectory() as scratch:
        read = write(Path(scratch), *sizes, **settings)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for config in ("config.json", "quantize_config.json", "hf_quant_config.json"):
            if Path(scratch, config).exists():
                shutil.copyfile(Path(scratch, config), folder / config)
        shards = [load_file(file) for file in Path(scratch).glob("model*.safetensors")]
        tensors = {k: t for shard in shards for k, t in shard.items() if k.startswith(BLOCK)}
        save_file(tensors, folder / "model.safetensors")
        writer = write.__name__.removesuffix("_gptq")
        package = {"modelopt": "nvidia-modelopt"}.get(writer, writer)
        packages = {p: importlib.metadata.version(p) for p in (package, "transformers", "torch")}
        with torch.no_grad():
            save_file(expected(tensors, read), folder / "expected.safetensors", packages)


def preset(name: str) -> dict[str, Any]:
    from compressed_tensors.quantization import preset_name_to_scheme

    return dict(preset_name_to_scheme(name, ["Linear"]))


def main() -> None:
    widening, down = [r"re:.*\.(gate|up)_proj$"], [r"re:.*\.down_proj$"]
    int4, fp8 = {"num_bits": 4, "type": "int"}, {"num_bits": 8, "type": "float"}
    tokens = {"input_activations": fp8 | {"strategy": "token", "dynamic": True}}
    blocks = fp8 | {"strategy": "block", "block_structure": [128, 128]}

    def pair(first: dict[str, Any], second: dict[str, Any], **rest: Any) -> dict[str, Any]:
        return {
            "a": {"targets": widening, "weights": first, **rest},
            "b": {"targets": down, "weights": second, **rest},
        }

    whole = {"targets": ["Linear"], "weights": int4 | {"group_size": 32}}
    make("compressed_int4_g32", llmcompressor, 96, 64, a=whole)
    zeros = int4 | {"symmetric": False}
    groups = pair(zeros | {"group_size": 64}, zeros | {"strategy": "channel"})
    make("compressed_int4_asym_g64_channel", llmcompressor, 128, 72, **groups)
    groups = pair(fp8 | {"strategy": "channel"}, fp8 | {"strategy": "tensor"}, **tokens)
    make("compressed_fp8_channel_tensor", llmcompressor, 136, 24, **groups)
    groups = pair(blocks, int4 | {"strategy": "channel"})
    make("compressed_fp8_block_int4", llmcompressor, 136, 24, **groups)
    int8 = {"num_bits": 8, "type": "int"}
    tokens = {"input_activations": int8 | {"strategy": "token", "dynamic": True}}
    groups = pair(int8 | {"strategy": "channel"}, int8 | {"strategy": "tensor"}, **tokens)
    make("compressed_int8_channel_tensor", llmcompressor, 72, 20, **groups)
    groups = pair(int8 | {"group_size": 64}, int8 | {"strategy": "channel"})
    make("compressed_int8_packed_mixed", llmcompressor, 128, 22, r"re:.*experts\.0\..*", **groups)
    if "compressed_int4_actorder" in sys.argv:
        ordered = int4 | {"group_size": 32, "strategy": "group", "actorder": "group"}
        make("compressed_int4_actorder", llmcompressor_gptq, 96, 64, **ordered)
        return
    for name in ("nvfp4", "mxfp4"):
        make(f"compressed_{name}", llmcompressor, 160, 32, a=preset(name.upper()))

    make("modelopt_nvfp4", modelopt, 144, 48, "NVFP4_EXPERTS_ONLY_CFG")
    make("modelopt_mxfp4", modelopt, 160, 32, "MXFP4_MLP_WEIGHT_ONLY_CFG")
    make("modelopt_fp8", modelopt, 136, 16, "FP8_DEFAULT_CFG")
    make("modelopt_fp8_channel", modelopt, 48, 16, "FP8_PER_CHANNEL_PER_TOKEN_CFG")
    make("modelopt_fp8_block", modelopt, 256, 128, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG")
    make("modelopt_int8", modelopt, 48, 16, "INT8_WEIGHT_ONLY_CFG")
    make("modelopt_int8_activations", modelopt, 48, 16, "INT8_DEFAULT_CFG")

    finer = {"down_proj": {"group_size": 32}, "self_attn": {"bits": 8}}
    make("auto_round_sym", auto_round, 128, 64, "auto_round", group_size=64, layer_config=finer)
    make("auto_round_awq", auto_round, 64, 32, "auto_round", group_size=32, sym=False)
    make("auto_round_asym", auto_round, 64, 32, "auto_round:gptqmodel", group_size=32, sym=False)
    wider = {"experts.1": {"bits": 8}}
    make(
        "auto_round_int8_mixed", auto_round, 64, 32, "auto_round", group_size=32, layer_config=wider
    )

    dynamic = {r"-:.*self_attn.*": {}, r"+:.*\.1\.up_proj": {"group_size": 32, "sym": False}}
    make("gptqmodel_dynamic", gptqmodel, 160, 32, group_size=-1, dynamic=dynamic)
    dynamic = {r"-:.*self_attn.*": {}}
    make("gptqmodel_int8", gptqmodel, 160, 32, bits=8, group_size=128, dynamic=dynamic)
    dynamic |= {r"-:.*experts\.1\..*": {}}
    ordered = {"group_size": 32, "sym": False, "desc_act": True}
    make("gptqmodel_desc_act_mixed", gptqmodel, 64, 64, dynamic=dynamic, **ordered)


if __name__ == "__main__":
    main()
