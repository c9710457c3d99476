"""Linear layers of a checkpoint that compressed-tensors wrote."""

from pathlib import Path
from typing import Any

import pytest
import torch

import anywarp
from families import Shape
from patched import fused_calls, make_prompt, model_and_reference

quantization = pytest.importorskip("compressed_tensors.quantization")
compressors = pytest.importorskip("compressed_tensors.compressors")

INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}
FP8 = {"type": "float", "num_bits": 8}
SCHEMES = {
    "q_proj": INT4 | {"group_size": 32},
    "0.self_attn.k_proj": INT4 | {"strategy": "channel"},
    "1.self_attn.k_proj": {"type": "int", "num_bits": 8, "strategy": "channel"},
    "shared_expert.*proj": INT4 | {"group_size": 64},
    "0.self_attn.v_proj": FP8 | {"strategy": "tensor"},
    "1.self_attn.v_proj": FP8 | {"strategy": "channel"},
    "0.self_attn.o_proj": FP8 | {"strategy": "block", "block_structure": [128, 128]},
    "1.self_attn.o_proj": INT4 | {"group_size": 256, "symmetric": False},
}


@torch.no_grad()
def compress(schemes: dict[str, Any]) -> tuple[Any, Any, dict[str, torch.Tensor]]:
    """A model, its compressor, and each layer's exact weights."""
    model = model_and_reference("qwen2_moe", Shape(256, 32, 64, 4, 2), torch.bfloat16)[0]
    groups = {key: {"targets": [f"re:.*{key}$"], "weights": own} for key, own in schemes.items()}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups)
    )
    exact = {}
    for name, layer in model.named_modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        scale, zero = layer.weight_scale, layer.weight_zero_point
        scale.data = (1 + torch.rand_like(scale)) * layer.weight.std().detach() / 3
        scheme = layer.quantization_scheme.weights
        if not scheme.symmetric:
            zero.data = torch.randint_like(zero, -8, 8)
        numbers = quantization.quantize(layer.weight, scale, zero, scheme).double()
        exact[name] = quantization.dequantize(numbers, scale.double(), zero.double(), scheme)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return model, compressor, exact


@pytest.mark.filterwarnings("error:anywarp")
@torch.no_grad()
def test_its_layers_load_compact(tmp_path: Path) -> None:
    model, compressor, exact = compress(SCHEMES)
    model.save_pretrained(tmp_path, save_original_format=False)
    compressor.update_config(tmp_path)
    model = anywarp.load_model(tmp_path)
    for name, weight in exact.items():
        assert torch.equal(
            model.get_submodule(name).weight.rounded.dequantize(torch.float64), weight
        )
    with fused_calls() as calls:
        model(make_prompt())
    assert calls == {"moe": 2, "linear": 8}


@torch.no_grad()
def test_blocks_stay_patched_when_the_layers_are_widened() -> None:
    model = compress({"q_proj": SCHEMES["q_proj"]})[0]
    with pytest.warns(UserWarning, match="use anywarp.load_model"):
        assert len(anywarp.patch(model, linear=True).left) == 2
    with fused_calls() as calls:
        model(make_prompt())
    assert calls == {"moe": 2, "linear": 7}
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
