"""Makes the files in this folder: int4 matrices that other projects' own code quantised and packed.

CI only reads them. To make them again, use a scratch environment that has torch and transformers:

    pip install --no-deps gptqmodel auto-gptq autoawq
    pip install --no-deps threadpoolctl device-smi pypcre tokenicer logbar defuser dill torchao
    pip install pillow protobuf requests
    python make_fixtures.py gptqmodel auto_gptq autoawq
    python make_fixtures.py vllm    # with vllm==0.35.0

A file holds matrices 0, 1, ...: `0.qweight`, `0.scales`, and where the packer gives them `0.qzeros`
and `0.g_idx`. `0.dequantized` is [N, K] in fp16, from the same project's reader, and so rounded.
The metadata has the `quantization_config`, the `packages`, and for a file that must be refused,
words of the message under `refused`. Three square matrices can be experts' gate, up and down in any
order.
"""

import importlib.metadata
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

Config = dict[str, Any]
Packer = Callable[[Tensor, Config], dict[str, Tensor]]


def skip_initialiser(package: str) -> None:
    """It imports every model, and so needs its own day's transformers. The packers do not."""
    spec = importlib.util.find_spec(package)
    assert spec is not None, f"{package} is not installed"
    sys.modules[package] = importlib.util.module_from_spec(spec)


def linear_of(weight: Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight
    return linear


def by_groups(quantizer: Any, weight: Tensor, config: Config) -> tuple[Any, Tensor, Tensor, Tensor]:
    """What GPTQ's loop gives its packer, without the error feedback that needs calibration data."""
    columns = weight.shape[1]
    order = torch.randperm(columns) if config["desc_act"] else torch.arange(columns)
    rounded, g_idx = torch.empty(weight.shape), torch.empty(columns, dtype=torch.int32)
    scales, zeros = [], []
    for group, members in enumerate(order.split(config["group_size"])):
        part = weight[:, members].float()
        quantizer.find_params(part, weight=True)
        rounded[:, members], g_idx[members] = quantizer.quantize(part), group
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return linear_of(rounded.half()), torch.cat(scales, 1), torch.cat(zeros, 1), g_idx


def tensors_of(layer: Any) -> dict[str, Tensor]:
    names = ("qweight", "scales", "qzeros", "g_idx")
    return {name: getattr(layer, name).clone() for name in names if hasattr(layer, name)}


def gptqmodel(weight: Tensor, config: Config) -> dict[str, Tensor]:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils import model

    settings = {key: config[key] for key in ("bits", "group_size", "sym", "desc_act")}
    theirs = QuantizeConfig(**settings)
    quantizer = Quantizer(theirs)
    quantizer.configure(perchannel=True)
    layer = TorchLinear(**settings, in_features=weight.shape[1], out_features=weight.shape[0])
    layer.pack_original(*by_groups(quantizer, weight, config))
    classic = config["checkpoint_format"] == "gptq"
    if classic:  # as it saves
        model.convert_gptq_v2_to_v1_format_module(layer, theirs)
    saved = tensors_of(layer)
    if classic:  # as it loads
        model.convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
    layer.optimize = lambda *_, **__: None  # it would compile the reader
    layer.post_init()
    return {**saved, "dequantized": layer.dequantize_weight().T}


def auto_gptq(weight: Tensor, config: Config) -> dict[str, Tensor]:
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import Quantizer

    quantizer = Quantizer()
    quantizer.configure(4, perchannel=True, sym=config["sym"])
    rows, columns = weight.shape
    layer = QuantLinear(4, config["group_size"], columns, rows, False)
    layer.pack(*by_groups(quantizer, weight, config))
    return {**tensors_of(layer), "dequantized": layer(torch.eye(columns).half()).T}


def autoawq(weight: Tensor, config: Config) -> dict[str, Tensor]:
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    # Its quantiser's module imports this for the calibration data alone.
    sys.modules.setdefault("awq.utils.calib_data", type("Unused", (), {"get_calib_dataset": None}))
    from awq.quantize.quantizer import AwqQuantizer

    size = config["group_size"]
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, size, True
    rounded, scales, zeros = quantizer.pseudo_quantize_tensor(weight)
    layer = WQLinear_GEMM.from_linear(
        linear_of(rounded), 4, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    read = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, size)
    return {**tensors_of(layer), "dequantized": read.T}


def vllm(weight: Tensor, config: Config) -> dict[str, Tensor]:
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import scalar_types

    awq = config["quant_method"] == "awq"
    kind = scalar_types.uint4 if awq else scalar_types.uint4b8
    read, numbers, scales, zeros = quant_utils.quantize_weights(
        weight.T.contiguous(), kind, config["group_size"], zero_points=awq
    )
    pack = quant_utils.awq_pack if awq else quant_utils.gptq_pack
    qzeros = {"qzeros": pack(zeros, 4, *zeros.shape)} if awq else {}
    qweight = pack(numbers, 4, *numbers.shape)
    return {"qweight": qweight, "scales": scales, **qzeros, "dequantized": read.T}


def gptq(size: int, sym: bool, form: str = "gptq", desc_act: bool = False) -> Config:
    settings = {"group_size": size, "sym": sym, "desc_act": desc_act, "checkpoint_format": form}
    return {"quant_method": "gptq", "bits": 4, **settings}


def awq(size: int) -> Config:
    settings = {"group_size": size, "zero_point": True, "version": "gemm"}
    return {"quant_method": "awq", "bits": 4, **settings}


def make(
    pack: Packer,
    name: str,
    config: Config,
    shape: tuple[int, int, int],
    positive_rows: Sequence[int] = (),
    refused: str = "",
) -> None:
    """A positive row has zero points of 0, and the negative row after the first has them of 15."""
    torch.manual_seed(sum(name.encode()))
    tensors = {}
    for index, weight in enumerate((torch.randn(shape) / shape[2] ** 0.5).half()):
        for row in positive_rows:
            weight[row] = weight[row].abs()
        for row in positive_rows[:1]:
            weight[row + 1] = -weight[row + 1].abs()
        packed = pack(weight.clone(), config)
        error = (packed["dequantized"] - weight).abs().max() / packed["scales"].max()
        assert refused or error < 1, f"{name} is {error} steps from its weights"
        tensors.update({f"{index}.{key}": t.contiguous() for key, t in packed.items()})
    packages = {p: importlib.metadata.version(p) for p in (pack.__name__, "torch")}
    metadata = {"quantization_config": json.dumps(config), "packages": json.dumps(packages)}
    path = Path(__file__).with_name(f"{pack.__name__}_{name}.safetensors")
    save_file(tensors, path, {**metadata, "refused": refused} if refused else metadata)


def main(packages: Sequence[str]) -> None:
    ends = (0, 11, 20, 21, 31)  # each end of a word, its middle, and two together
    if "gptqmodel" in packages:
        make(gptqmodel, "sym_g128", gptq(128, True), (3, 128, 128))
        make(gptqmodel, "asym_g32", gptq(32, False), (3, 64, 64), ends)
        make(gptqmodel, "partial_g64", gptq(64, False), (1, 32, 168))
        make(gptqmodel, "v2_asym_g64", gptq(64, False, "gptq_v2"), (3, 64, 64), (*ends, 6))
        make(gptqmodel, "v2_sym_g32", gptq(32, True, "gptq_v2"), (1, 32, 64))
        make(gptqmodel, "desc_act_g32", gptq(32, True, desc_act=True), (1, 64, 64))
    if "auto_gptq" in packages:
        skip_initialiser("auto_gptq")
        make(auto_gptq, "sym_g32", gptq(32, True), (1, 32, 64))
        make(auto_gptq, "asym_g64", gptq(64, False), (1, 32, 128))
        make(auto_gptq, "lost_zeros_g32", gptq(32, False), (1, 64, 64), ends, "ambiguous")
    if "autoawq" in packages:
        skip_initialiser("awq")
        make(autoawq, "g128", awq(128), (3, 128, 128))
        make(autoawq, "g32", awq(32), (1, 32, 160))
    if "vllm" in packages:
        make(vllm, "gptq_g64", gptq(64, True), (1, 16, 192))
        make(vllm, "awq_g64", awq(64), (1, 16, 192))


if __name__ == "__main__":
    main(sys.argv[1:])
