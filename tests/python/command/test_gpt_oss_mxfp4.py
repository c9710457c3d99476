"""gpt-oss as it is published, with MXFP4 experts, beside transformers' reading of the same file."""

import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from anywarp import MoE
from families import Shape, assert_rows_close, run_block, unit_roundoff, with_lively_blocks
from program import anywarp, assert_one_line
from small_model import edit_json

SHAPE = Shape(hidden=160, width=96, shared_width=0, experts=4, top_k=4)
EXPERTS = "model.layers.0.mlp.experts."


@pytest.fixture(scope="module")
def published(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("gpt_oss")
    sizes = {"hidden_size": SHAPE.hidden, "intermediate_size": SHAPE.width, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = transformers.GptOssConfig(num_local_experts=SHAPE.experts, **sizes, **heads)
    model = with_lively_blocks(transformers.GptOssForCausalLM(config), torch.bfloat16)
    tensors = model.state_dict()
    torch.manual_seed(0)
    for name in ("gate_up_proj", "down_proj"):
        experts, columns, rows = tensors.pop(EXPERTS + name).shape
        shape = (experts, rows, columns // 32)
        tensors[f"{EXPERTS}{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{EXPERTS}{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
        tensors[f"{EXPERTS}{name}_bias"].normal_()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.quantization_config = transformers.Mxfp4Config().to_dict()
    config.save_pretrained(folder)
    return folder


def edited(published: Path, folder: Path, name: str, change: Any) -> Path:
    shutil.copy(published / "config.json", folder)
    tensors = {key: t.clone() for key, t in load_file(published / "model.safetensors").items()}
    old = tensors.pop(EXPERTS + name, None)
    new = {EXPERTS + name: change(old).contiguous()} if change else {}
    save_file(tensors | new, folder / "model.safetensors")
    return folder


@torch.no_grad()
def test_the_command_and_python_agree_with_transformers(published: Path, device: str) -> None:
    model = transformers.GptOssForCausalLM.from_pretrained(
        published,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        experts_implementation="eager",
    )
    theirs = model.model.layers[0].mlp.double()
    x = torch.randn(9, SHAPE.hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    y, report = run_block(published, x, "--device", device)
    assert "of mxfp4 experts" in report["weights"]
    assert "numerics" not in report
    assert_rows_close(y, theirs(x.double()[None])[0][0], 8 * unit_roundoff(x.dtype))

    block = MoE.from_pretrained(published, 0, device="cuda" if device == "gpu" else "cpu")
    both = theirs.experts.gate_up_proj.mT
    w1, w2 = (weight.dequantize(torch.float64).cpu() for weight in (block.w1, block.w2))
    assert torch.equal(w1, torch.cat([both[:, 0::2], both[:, 1::2]], 1))
    assert torch.equal(w2, theirs.experts.down_proj.mT)
    assert torch.equal(block(x.to(block.w1.device)).cpu(), y)


def at(index: tuple[int, ...], value: int) -> Any:
    def change(tensor: torch.Tensor) -> torch.Tensor:
        tensor[index] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("down_proj_blocks", None, "is missing"),
        ("gate_up_proj_scales", None, "is missing"),
        ("down_proj_blocks", lambda t: t.flatten(2), "calls for [4, 160, 3, 16]"),
        ("down_proj_blocks", lambda t: t.view(torch.int8), "has type I8"),
        ("gate_up_proj_scales", lambda t: t.mT, "has shape [4, 5, 192]"),
        ("gate_up_proj_scales", at((2, 7, 1), 255), "expert 2, in its odd rows: scales[3, 1] is"),
        ("down_proj_scales", at((3, 0, 0), 200), "2^73, above the limit"),
        ("down_proj", lambda _: torch.ones(4, 96, 160), "is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage(published: Path, tmp_path: Path, name: str, change: Any, words: str) -> None:
    folder = edited(published, tmp_path, name, change)
    assert_one_line(anywarp("run", "--device=cpu", "--model", folder), EXPERTS + name, words)


def test_a_width_inside_a_block_is_refused(published: Path, tmp_path: Path) -> None:
    folder = Path(shutil.copytree(published, tmp_path / "model"))
    tensors = load_file(published / "model.safetensors")
    narrow = {k: t[:, :176].contiguous() for k, t in tensors.items() if "gate_up_proj" in k}
    save_file(tensors | narrow, folder / "model.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(intermediate_size=88))
    assert_one_line(anywarp("run", "--model", folder), "down_proj_blocks holds a multiple of 32")


@pytest.mark.parametrize("name", ["gate_up_proj_blocks", "down_proj_scales"])
def test_an_expert_of_zeros_is_reported(published: Path, tmp_path: Path, name: str) -> None:
    with pytest.warns(UserWarning, match=f"{name}.* all zero"):
        MoE.from_pretrained(edited(published, tmp_path, name, at((2,), 0)), 0)
