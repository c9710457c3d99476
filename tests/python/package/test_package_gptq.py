"""`from_gptq` reads zero points as their writer meant them, or refuses."""

from typing import Any

import pytest
import torch

from anywarp import QuantizedWeight, linear
from gptq_writers import ASYMMETRIC, GPTQMODEL, MARKS, written_by


@pytest.mark.parametrize("writer", MARKS)
def test_each_writer(writer: str, torch_device: torch.device) -> None:
    meant, stored = written_by(writer, 24, 64)
    stack: dict[str, Any] = {k: torch.stack([t, t]).to(torch_device) for k, t in stored.items()}
    weight = QuantizedWeight.from_gptq(**stack, config=ASYMMETRIC | MARKS[writer])
    assert torch.equal(weight.dequantize(torch.float64).cpu(), torch.stack([meant, meant]))
    assert torch.equal(stack["qzeros"][0].cpu(), stored["qzeros"])


@pytest.mark.parametrize("word", [0x77777777, 0x88888888 - 2**32])
@pytest.mark.parametrize("writer", MARKS)
def test_symmetric(writer: str, word: int) -> None:
    qweight, scales, qzeros, _ = written_by(writer, 16, 64)[1].values()
    config = ASYMMETRIC | MARKS[writer] | {"sym": True}
    weight = QuantizedWeight.from_gptq(qweight, scales, qzeros.fill_(word), config=config)
    eights = QuantizedWeight.from_gptq(qweight, scales, None, None, group_size=32)
    assert torch.equal(weight.dequantize(), eights.dequantize())


def test_a_state_dict_is_read_only_as_what_it_is() -> None:
    meant, stored = written_by("qllm", 16, 64)
    given: dict[str, Any] = {**stored, "config": ASYMMETRIC | MARKS["qllm"]}
    state: dict[str, Any] = QuantizedWeight.from_gptq(**given).state_dict()
    back = QuantizedWeight.from_gptq(**state, group_size=32, checkpoint_format="gptq_v2")
    assert torch.equal(back.dequantize(torch.float64), meant)
    with pytest.raises(ValueError, match=r"^qzeros does not show"):
        QuantizedWeight.from_gptq(**state, group_size=32)


def test_the_classic_name_does_not_stand_for_a_config() -> None:
    stored: dict[str, Any] = written_by("qllm", 16, 64)[1]
    stored["qzeros"] &= 0x77777777  # with no 15, nothing else would refuse them
    with pytest.raises(ValueError, match=r"^qzeros does not show"):
        QuantizedWeight.from_gptq(**stored, group_size=32, checkpoint_format="gptq")


def test_only_a_shuffled_g_idx_gives_an_order() -> None:
    config = ASYMMETRIC | MARKS["qllm"] | {"desc_act": True}
    read: Any = QuantizedWeight.from_gptq
    meant, stored = zip(*(written_by("qllm", 16, 72, shuffled=i > 0) for i in range(3)))
    plain, one, other = (read(**tensors, config=config) for tensors in stored)
    assert (plain.format, one.format) == ("int4", "int4-ordered")
    assert torch.equal(one.state_dict()["g_idx"], stored[1]["g_idx"])
    pairs = [QuantizedWeight.cat(pair) for pair in ([plain, plain], [one, one], [plain, other])]
    assert [list(pair.state_dict())[-1] for pair in pairs] == ["qzeros", "g_idx", "up_g_idx"]
    expected = torch.cat([meant[i] for i in (0, 0, 1, 1, 0, 2)]).view(3, 32, 72)
    assert torch.equal(QuantizedWeight.stack(pairs).dequantize(torch.float64), expected)
    with pytest.raises(ValueError, match="join only in one activation order"):
        QuantizedWeight.cat([one, one, other])
    with pytest.raises(ValueError, match="joins two activation orders"):
        linear(torch.ones(1, 72).half(), pairs[2])


@pytest.mark.parametrize(("group_size", "held"), [(-1, 134), (64, 32), (128, 128)])
def test_eight_bits(group_size: int, held: int, torch_device: torch.device) -> None:
    numbers = torch.randint(256, (2, 136, 5))
    g_idx = (torch.arange(134) // (134 if group_size < 0 else group_size)).expand(2, -1)
    scales = torch.rand(2, int(g_idx.max()) + 1, 5).half()
    words = (numbers.unflatten(1, (-1, 4)) << torch.arange(0, 32, 8)[:, None]).sum(2).int()
    stored = words.to(torch_device), scales, None, g_idx
    weight = QuantizedWeight.from_gptq(*stored, group_size=group_size, bits=8)
    assert (weight.group_size, weight.device.type) == (held, torch_device.type)
    meant = (numbers[:, :134] - 128) * scales.double()[:, g_idx[0]]
    assert torch.equal(weight.dequantize(torch.float64).cpu(), meant.mT)
    if group_size > 0:
        with pytest.raises(ValueError, match="int8 in activation order"):
            QuantizedWeight.from_gptq(*stored[:3], g_idx.flip(1), group_size=group_size, bits=8)


COMPATIBLE = ASYMMETRIC | MARKS["qllm-compatible"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"config": ASYMMETRIC}, "qzeros is ambiguous"),
        ({"group_size": 32, "checkpoint_format": "gptq"}, "qzeros does not show"),
        ({"group_size": 32, "qzeros": None}, "g_idx is missing, and without it or config"),
        ({"config": COMPATIBLE | {"desc_act": True}}, "g_idx is missing, but config has desc_act"),
        ({"config": COMPATIBLE, "qzeros": None}, "qzeros is None, but config is not sym"),
        ({"config": COMPATIBLE | {"sym": True}}, "qzeros holds zero points other than 8"),
        ({"config": COMPATIBLE, "group_size": 64}, "group_size is 64, but config calls for 32"),
        ({"config": COMPATIBLE, "checkpoint_format": "gptq_v2"}, "checkpoint_format is 'gptq_v2'"),
        ({"config": ASYMMETRIC | MARKS["qllm"] | GPTQMODEL}, "config does not tell who wrote"),
        ({"config": COMPATIBLE | {"version": "GEMM"}}, "config has version 'GEMM'"),
        ({"config": COMPATIBLE | {"version": None, "format": "gptq_v2"}}, "config has COMPATIBLE"),
        ({"config": COMPATIBLE | {"sym": "false"}}, "config has sym 'false'"),
        ({"config": COMPATIBLE | {"bits": 3}}, "config has bits 3"),
        ({"config": COMPATIBLE | {"bits": 8}}, "config is not sym, but int8 with zero points"),
        ({"config": COMPATIBLE, "bits": 8}, "bits is 8, but config calls for 4"),
        ({"group_size": 32, "bits": 8}, "qzeros is not all 128"),
        ({"config": COMPATIBLE, "g_idx": torch.arange(64) % 3}, "g_idx must number the groups"),
        (
            {"group_size": 32, "bits": 8, "qzeros": None, "g_idx": torch.ones(32).int()},
            "g_idx must number the groups",
        ),
        ({"config": COMPATIBLE | {"quant_method": "awq"}}, "config has quant_method 'awq'"),
        ({"config": COMPATIBLE | {"rotation": "hadamard"}}, "config has rotation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(arguments: dict[str, Any], words: str) -> None:
    stored: dict[str, Any] = written_by("qllm-compatible", 16, 64)[1]
    del stored["g_idx"]
    with pytest.raises(ValueError, match=f"^{words}"):
        QuantizedWeight.from_gptq(**stored | arguments)
