"""Small checkpoints of one quantised block, each with its exact weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from anywarp import MoE
from families import (
    assert_rows_close,
    run_block,
    unit_roundoff,
)
from gptq_writers import ASYMMETRIC, MARKS, fixture_config, written_by
from program import anywarp, assert_one_line
from small_model import BLOCK

PACKED = Path(__file__).parents[2] / "data/int4"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
EXPERTS = ("experts.0", "experts.1", "experts.2")
UP = "experts.1.up_proj"


class Checkpoint:
    """One Qwen2-MoE block whose tokens take two of three experts, and the weights that it means."""

    block = BLOCK

    def __init__(self, folder: Path, hidden: int, width: int, method: dict[str, Any]) -> None:
        torch.manual_seed(hidden + width)
        self.folder, self.hidden, self.width, self.method = folder, hidden, width, dict(method)
        self.config: dict[str, Any] = {
            "model_type": "qwen2_moe",
            "hidden_size": hidden,
            "moe_intermediate_size": width,
            "shared_expert_intermediate_size": width,
            "num_experts": len(EXPERTS),
            "num_experts_per_tok": 2,
            "num_hidden_layers": 1,
            "quantization_config": self.method,
        }
        self.tensors: dict[str, Tensor] = {}
        self.meant: dict[str, Tensor] = {}
        self.put_plain("gate", len(EXPERTS), hidden)
        self.put_plain("shared_expert_gate", 1, hidden)

    def put(self, stem: str, meant: Tensor, **stored: Tensor) -> None:
        self.tensors = {n: t for n, t in self.tensors.items() if not n.startswith(f"{stem}.")}
        self.tensors |= {f"{stem}.{name}": tensor for name, tensor in stored.items()}
        self.meant[stem] = meant.double()

    def shape_of(self, stem: str) -> tuple[int, int]:
        return (self.hidden, self.width) if "down" in stem else (self.width, self.hidden)

    def put_plain(self, stem: str, *shape: int) -> None:
        rows, columns = shape or self.shape_of(stem)
        weight = (torch.randn(rows, columns) / columns**0.5).half()
        self.put(stem, weight, weight=weight)

    def save(self) -> Path:
        (self.folder / "config.json").write_text(json.dumps(self.config))
        tensors = {self.block + name: t.clone().contiguous() for name, t in self.tensors.items()}
        save_file(tensors, self.folder / "model.safetensors")
        return self.folder

    def expected(self, x: Tensor) -> Tensor:
        def expert(name: str) -> Tensor:
            gate, up, down = (self.meant[f"{name}.{p}"].T for p in PROJECTIONS)
            return (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down

        odds = (x @ self.meant["gate"].T).softmax(dim=1)
        odds[odds == odds.amin(dim=1, keepdim=True)] = 0
        y = (x @ self.meant["shared_expert_gate"].T).sigmoid() * expert("shared_expert")
        return y + sum(odds[:, [i]] * expert(name) for i, name in enumerate(EXPERTS))

    def assert_runs(self, *options: object, env: dict[str, str] | None = None) -> str:
        """Returns the report's line on the weights."""
        x = torch.randn(9, self.hidden).half()
        y, report = run_block(self.save(), x, *options, env=env)
        # Twice the usual tolerance, since the int4 files hold dequantised weights in fp16.
        assert_rows_close(y, self.expected(x.double()), 8 * unit_roundoff(torch.half))
        block = MoE.from_pretrained(self.folder, dtype=torch.half if "--dtype" in options else None)
        assert_rows_close(block(x), self.expected(x.double()), 8 * unit_roundoff(torch.half))
        return report["weights"]

    def assert_refused(self, *parts: str) -> None:
        assert_one_line(anywarp("run", "--device=cpu", "--model", self.save()), *parts)


def fp8_blocks(rows: int, columns: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The meant weights, the numbers and their scales. transformers makes no partial blocks."""
    numbers = (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
    blocks = torch.rand(-(-rows // 128), -(-columns // 128))
    scales = ((0.3 + blocks) / 64 / columns**0.5).to(scale_type)
    spread = scales.double().repeat_interleave(128, 0).repeat_interleave(128, 1)
    return numbers.double() * spread[:rows, :columns], numbers, scales


def fp8(folder: Path, width: int = 136, scale_type: torch.dtype = torch.float32) -> Checkpoint:
    model = Checkpoint(folder, 200, width, FP8)
    for stem in (f"{e}.{p}" for e in (*EXPERTS, "shared_expert") for p in PROJECTIONS):
        meant, numbers, scales = fp8_blocks(*model.shape_of(stem), scale_type)
        model.put(stem, meant, weight=numbers, weight_scale_inv=scales)
    return model


def stack(model: Checkpoint) -> Checkpoint:
    for ending, stacked in [("weight", ""), ("weight_scale_inv", "_scale_inv")]:
        gate, up, down = (
            torch.stack([model.tensors.pop(f"{e}.{p}.{ending}") for e in EXPERTS])
            for p in PROJECTIONS
        )
        model.tensors[f"experts.gate_up_proj{stacked}"] = torch.cat([gate, up], dim=1)
        model.tensors[f"experts.down_proj{stacked}"] = down
    return model


def int4(folder: Path, name: str = "gptqmodel_asym_g32") -> Checkpoint:
    """Each expert takes the file's square matrices in another order."""
    with safe_open(PACKED / f"{name}.safetensors", "pt") as file:
        method = fixture_config(file.metadata())
    packed = load_file(PACKED / f"{name}.safetensors")
    count = len({key.split(".")[0] for key in packed})
    model = Checkpoint(folder, *packed["0.dequantized"].shape, method)
    for e, expert in enumerate((*EXPERTS, "shared_expert")):
        for p, projection in enumerate(PROJECTIONS):
            start = f"{(e + p) % count}."
            own = {k.removeprefix(start): t for k, t in packed.items() if k.startswith(start)}
            model.put(f"{expert}.{projection}", own.pop("dequantized"), **own)
    return model


def by_writer(folder: Path, writer: str = "qllm") -> Checkpoint:
    model = Checkpoint(folder, 64, 32, ASYMMETRIC | MARKS[writer])
    for stem in (f"{e}.{p}" for e in (*EXPERTS, "shared_expert") for p in PROJECTIONS):
        meant, stored = written_by(writer, *model.shape_of(stem))
        model.put(stem, meant, **stored)
    return model


def fp8_by_matrix(
    folder: Path, scale: str = "weight_scale", shape: tuple[int, ...] = ()
) -> Checkpoint:
    model = Checkpoint(folder, 200, 136, {"quant_method": "fp8", "activation_scheme": "static"})
    for stem in (f"{e}.{p}" for e in (*EXPERTS, "shared_expert") for p in PROJECTIONS):
        _, numbers, scales = fp8_blocks(*model.shape_of(stem), torch.float32)
        stored = {scale: scales[0, 0].view(shape), "input_scale": torch.tensor(3.0)}
        model.put(stem, numbers.double() * scales[0, 0], weight=numbers, **stored)
    return model


def awq(folder: Path) -> Checkpoint:
    return int4(folder, "autoawq_g128")


def symmetric(folder: Path) -> Checkpoint:
    return int4(folder, "gptqmodel_sym_g128")
