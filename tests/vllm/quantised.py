"""A saved model with int4 or int8 routed experts, in the publishers' layouts. The packers are
vLLM's and compressed-tensors' own."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

OTHERS = ["attn", "shared_expert", "mlp.gate", "visual", "lm_head"]


def _compressed(**weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": group},
        "ignore": [f"re:.*{name}" for name in OTHERS],
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
AUTO_ROUND = {
    "quant_method": "auto-round",
    "bits": 4,
    "group_size": 32,
    "sym": True,
    "packing_format": "auto_round:auto_awq",
    "block_name_to_quantize": [f"model.layers.{layer}.mlp.experts" for layer in range(2)],
}
# Each one's packing, group size, whether it is symmetric, and config.
FORMATS = {
    "gptq": ("gptq", 128, True, GPTQ | {"dynamic": {f"-:.*{name}": {} for name in OTHERS}}),
    "awq": ("awq", 64, False, AWQ | {"modules_to_not_convert": OTHERS}),
    "auto-round": ("awq", 32, True, AUTO_ROUND),
    "compressed": ("compressed", 32, False, _compressed(group_size=32, symmetric=False)),
    "compressed by rows": ("compressed", -1, True, _compressed(group_size=-1)),
}
W8A8 = _compressed(num_bits=8, strategy="channel") | {"format": "int-quantized"}
TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
W8A8["config_groups"]["group_0"]["input_activations"] = TOKENS
INT8_FORMATS = {
    "gptq8": ("gptq", 128, True, FORMATS["gptq"][3] | {"bits": 8}),
    "auto-round8": (
        "gptq",
        128,
        True,
        AUTO_ROUND | {"bits": 8, "group_size": 128, "packing_format": "auto_round:auto_gptq"},
    ),
    "w8a16": ("compressed", -1, True, _compressed(num_bits=8, group_size=-1)),
    "w8a8": ("bytes", -1, True, W8A8),
}


def _packed(
    packing: str, bits: int, numbers: Any, scales: Any, zeros: Any
) -> dict[str, torch.Tensor]:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from vllm.model_executor.layers.quantization.utils import quant_utils as packers

    (rows, columns), middle = numbers.shape, 1 << bits - 1
    if packing == "bytes":
        return {"weight": (numbers - middle).to(torch.int8), "weight_scale": scales}
    if packing == "compressed":
        return {
            "weight_packed": pack_to_int32((numbers - middle).to(torch.int8), bits),
            "weight_scale": scales,
            "weight_zero_point": pack_to_int32((zeros - middle).to(torch.int8), bits, packed_dim=0),
            "weight_shape": torch.tensor(numbers.shape),
        }
    if packing == "awq":
        qweight, qzeros = (packers.awq_pack(t.T, 4, *t.T.shape) for t in (numbers, zeros))
        return {"qweight": qweight, "scales": scales.T, "qzeros": qzeros}
    return {
        "qweight": packers.gptq_pack(numbers.T, bits, columns, rows),
        "scales": scales.T,
        "qzeros": packers.pack_cols(zeros.T - 1, bits, *zeros.T.shape),
        "g_idx": torch.arange(columns, dtype=torch.int32) // (columns // scales.shape[1]),
    }


def expert_matrices(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Views, under the names that quantised checkpoints give them."""
    found = {}
    for name, tensor in tensors.items():
        start, _, last = name.rpartition(".")
        if re.search(r"\.experts\.\d+\.", name):
            found[start] = tensor
        elif start.endswith(".experts"):
            parts = last.split("_")[:-1]
            for expert, both in enumerate(tensor):
                for part, matrix in zip(parts, both.chunk(len(parts))):
                    found[f"{start}.{expert}.{part}_proj"] = matrix
    return found


def linear_matrices(tensors: dict[str, torch.Tensor], *modules: str) -> dict[str, torch.Tensor]:
    """The projections within those modules."""
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in tensors.items()
        if name.endswith("_proj.weight") and any(module in name for module in modules)
    }


def save_beside_exact(folder: Path, stored: Any, exact: Any, quantization: Any) -> Path:
    for place, saved in ((folder / "exact", exact), (folder, stored)):
        save_file({n: t.clone() for n, t in saved.items()}, place / "new", {"format": "pt"})
        (place / "new").replace(place / "model.safetensors")
    config = json.loads((folder / "exact/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def quantise(
    source: Path,
    folder: Path,
    format: str,
    seed: int = 0,
    spared: str = "",
    linears: tuple[str, ...] = (),
) -> Path:
    """Saves the model with random experts. Its folder "exact" holds them dequantised: with scales
    of three bits, or of one in int8, bf16 and fp16 round no weight. GPTQ can leave the `spared`
    layer in 16 bits. `linears` are those of OTHERS to be quantised too."""
    packing, group_size, is_symmetric, quantization = (FORMATS | INT8_FORMATS)[format]
    bits = 8 if format in INT8_FORMATS else 4
    tensors = load_file(shutil.copytree(source, folder / "exact") / "model.safetensors")
    stored = {n: t for n, t in tensors.items() if ".experts." not in n or (spared and spared in n)}
    if spared:
        quantization = quantization | {"dynamic": quantization["dynamic"] | {f"-:.*{spared}": {}}}
    for module in linears:
        quantization = json.loads(json.dumps(quantization).replace(module, f"{module}_gate"))
    torch.manual_seed(seed)
    experts = expert_matrices({n: tensors[n] for n in tensors if n not in stored})
    for name, matrix in (experts | linear_matrices(tensors, *linears)).items():
        stored.pop(f"{name}.weight", None)
        rows, columns = matrix.shape
        shape = rows, columns // group_size if group_size > 0 else 1
        numbers = torch.randint(1, 1 << bits, (rows, columns))
        zeros = torch.full(shape, 1 << bits - 1) if is_symmetric else torch.randint(16, shape)
        steps = torch.randint(4, 8, shape) if bits == 4 else torch.randint(1, 3, shape) / 4
        scales = (steps * (torch.randint(2, shape) * 2 - 1) / 512).half()
        by_group = (numbers.view(*shape, -1) - zeros[..., None]) * scales[..., None]
        matrix.copy_(by_group.flatten(1))
        for part, tensor in _packed(packing, bits, numbers, scales, zeros).items():
            if part != "weight_zero_point" or not is_symmetric:
                stored[f"{name}.{part}"] = tensor.contiguous()
    return save_beside_exact(folder, stored, tensors, quantization)
