"""MXFP4 and NVFP4 weights in the package, beside the formats' definitions in float64."""

import copy
import pickle
import re
import threading

import pytest
import torch
from safetensors.torch import load, save

import anywarp
from anywarp import QuantizedWeight, _native
from anywarp.distributed import shard_expert_parallel, shard_tensor_parallel
from tensors import assert_near, exact, experts

each_format = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
from_fp4 = QuantizedWeight.from_fp4


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def stored(format, *shape):
    """NVFP4 has a global scale for each half of the rows, where those are whole row tiles."""
    *stack, rows, columns = shape
    numbers = torch.randint(256, (*stack, rows, columns // 2), dtype=torch.uint8)
    blocks = (*stack, rows, -(-columns // (32 if format == "mxfp4" else 16)))
    if format == "mxfp4":
        return [numbers, torch.randint(120, 124, blocks, dtype=torch.uint8)]
    scales = (torch.randn(blocks) * 64).to(torch.float8_e4m3fn)
    return [numbers, scales, (1 + torch.rand(*stack, 1 if rows % 16 else 2)) / 3000]


def meaning(numbers, scales, global_scale=None):
    codes = torch.stack([numbers % 16, numbers // 16], -1).flatten(-2).long()
    exponent, half = codes >> 1 & 3, (codes & 1).double() / 2
    values = torch.where(exponent == 0, half, (1 + half) * 2.0 ** (exponent - 1))
    values = values * (1 - codes // 8 * 2)
    column = torch.arange(values.shape[-1])
    if global_scale is None:
        return values * 2.0 ** (scales.double() - 127)[..., column // 32]
    run = torch.arange(values.shape[-2]) * global_scale.shape[-1] // values.shape[-2]
    return values * scales.double()[..., column // 16] * global_scale.double()[..., run, None]


def wide(weight):
    return weight.dequantize(torch.float64).cpu()


def block(format, hidden=160, width=80):
    w1, w2 = stored(format, 4, 2 * width, hidden), stored(format, 4, hidden, width)
    return anywarp.MoE(torch.randn(4, hidden).bfloat16(), from_fp4(*w1), from_fp4(*w2), 2)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(1, 256, 128), (70, 200, 40)])
def test_results(format, dtype, tokens, hidden, width, torch_device):
    tensors = stored(format, 3, 2 * width, hidden), stored(format, 3, hidden, width)
    w1, w2 = (from_fp4(*(t.to(torch_device) for t in own)) for own in tensors)
    first, second = (meaning(*own) for own in tensors)
    assert (w1.format, w1.shape, w1.device.type) == (format, first.shape, torch_device.type)
    assert torch.equal(wide(w1), first)
    assert torch.equal(w2.dequantize().cpu(), second.float())
    x = torch.randn(tokens, hidden).to(torch_device, dtype)
    assert_near(anywarp.linear(x, w1[1]), exact(x) @ first[1].T)
    offsets = torch.tensor([0, 0, tokens], device=torch_device)
    assert_near(anywarp.grouped_linear(x, w1, offsets), exact(x) @ first[2].T)
    routes = anywarp.route(x[:, :3], 2)
    assert_near(anywarp.fused_experts(x, w1, w2, *routes), experts(x, first, second, *routes))


@each_format
def test_joined_matrices_keep_their_own_scales(format):
    tensors = [stored(format, 24, 80) for _ in range(4)]
    parts = [from_fp4(*own) for own in tensors]
    joined = QuantizedWeight.stack([QuantizedWeight.cat(parts[:2]), QuantizedWeight.cat(parts[2:])])
    expected = torch.cat([meaning(*own) for own in tensors]).view(2, 48, 80)
    assert torch.equal(wide(pickle.loads(pickle.dumps(joined))), expected)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1), (3, 4)], ids=str)
def test_the_shapes_of_a_global_scale(shape):
    numbers, scales, _ = stored("nvfp4", 3, 32, 32)
    given = torch.rand(shape)
    expected = meaning(numbers, scales, given.view(len(given) if shape else 1, -1).expand(3, -1))
    assert torch.equal(wide(from_fp4(numbers, scales, given)), expected)


def test_gpt_oss_is_read_as_transformers_reads_it():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    numbers, scales = stored("mxfp4", 2, 48, 96)
    blocks = numbers.view(2, 48, 3, 16)
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float64).mT
    assert torch.equal(wide(from_fp4(blocks, scales)), theirs)
    apart = torch.cat([theirs[:, 0::2], theirs[:, 1::2]], 1)
    assert torch.equal(wide(from_fp4(blocks, scales, interleaved=True)), apart)
    if hasattr(torch, "float4_e2m1fn_x2"):
        typed = numbers.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
        assert torch.equal(wide(from_fp4(*typed)), theirs)


@each_format
def test_a_block_saves_loads_and_compiles(format, torch_device):
    first, other = (block(format).to(torch_device) for _ in range(2))
    x = torch.randn(3, 160).to(torch_device, torch.bfloat16)
    y = first(x)
    assert not torch.equal(other(x), y)
    for key, tensor in load(save(first.state_dict())).items():
        other.load_state_dict({key: tensor}, strict=False)
    torch.compiler.reset()
    compiled = torch.compile(first, fullgraph=True, dynamic=True, backend="aot_eager")
    for twin in (other, copy.deepcopy(first), pickle.loads(pickle.dumps(first)), compiled):
        assert torch.equal(twin(x), y)
    assert first.w1._values.cpu().numpy().tobytes()[:64] not in pickle.dumps(first)


def test_the_state_is_the_checkpoints_and_no_other_format_takes_it():
    numbers, scales = stored("mxfp4", 16, 96)
    state = from_fp4(numbers, scales).state_dict()
    torch.testing.assert_close(state, {"numbers": numbers, "scales": scales}, rtol=0, atol=0)
    mxfp4, nvfp4 = block("mxfp4"), block("nvfp4")
    for target, source in ((mxfp4, nvfp4), (nvfp4, mxfp4)):
        with pytest.raises(RuntimeError, match="cannot load w1: global_scale is"):
            target.load_state_dict(source.state_dict(), strict=False)


@each_format
@pytest.mark.parametrize("shard", [shard_tensor_parallel, shard_expert_parallel])
def test_shards(format, shard):
    whole, x = block(format, width=208), torch.randn(5, 160).bfloat16()
    shards = [shard(whole.w1, whole.w2, rank, 5) for rank in range(5)]
    shards = pickle.loads(pickle.dumps(shards))  # an empty one too
    downs = torch.cat([wide(s["w2"]) for s in shards], 2 if shard is shard_tensor_parallel else 0)
    assert torch.equal(downs, wide(whole.w2))
    total = sum(anywarp.MoE(whole.router, top_k=2, **s)(x).double() for s in shards)
    assert_near(whole(x), total)


def test_a_stack_is_packed_on_several_threads_and_any_may_refuse(monkeypatch):
    threads, pack = set(), _native.fp4_pack

    def watched(*arguments):
        threads.add(threading.get_ident())
        pack(*arguments)

    monkeypatch.setattr(_native, "fp4_pack", watched)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    numbers, scales = stored("mxfp4", 5, 8, 32)
    assert torch.equal(wide(from_fp4(numbers, scales)), meaning(numbers, scales))
    assert len(threads) > 1
    scales[4, 2] = 255
    with pytest.raises(ValueError, match=r"scales\[2, 0\] is NaN"):
        from_fp4(numbers, scales)


def test_wrong_calls_are_refused_by_name():
    numbers, exponents = stored("mxfp4", 24, 64)
    _, scales, one = stored("nvfp4", 24, 64)
    x, weight = torch.ones(1, 64).bfloat16(), from_fp4(numbers, exponents)
    types = {
        "numbers is torch.int8": lambda: from_fp4(numbers.char(), exponents),
        "scales is torch.float32": lambda: from_fp4(numbers, scales.float(), one),
        "global_scale must be a tensor": lambda: from_fp4(numbers, scales, 0.5),
        "weight is quantised, so the others": lambda: anywarp.linear(x.float(), weight),
        "weight is torch.uint8": lambda: anywarp.linear(x[:, :32], numbers),
        "input is torch.uint8": lambda: anywarp.linear(numbers, numbers),
    }
    values = {
        "global_scale is None, but scales is": lambda: from_fp4(numbers, scales),
        "global_scale is given, but scales is": lambda: from_fp4(numbers, exponents, one),
        "global_scale has shape [2]": lambda: from_fp4(numbers, scales, one.repeat(2)),
        "global_scales[0] is inf": lambda: from_fp4(numbers, scales, one / 0),
        "scales has shape [24, 4], but": lambda: from_fp4(numbers, scales.view(torch.uint8)),
        "numbers has shape [24, 4, 8]": lambda: from_fp4(numbers.view(24, 4, 8), exponents),
        "numbers has 20 output features": lambda: from_fp4(numbers[:20], exponents[:20]),
        "each half of numbers has 12": lambda: from_fp4(numbers, exponents, interleaved=True),
        "above the limit of 2^17": lambda: from_fp4(numbers, exponents + 100),
        "format is 'mxfp4', but must be": lambda: anywarp.quantize(x, "mxfp4"),
        "is [N, 64] nvfp4": lambda: QuantizedWeight.cat([weight, from_fp4(numbers, scales, one)]),
    }
    for kind, calls in ((TypeError, types), (ValueError, values)):
        for words, call in calls.items():
            with pytest.raises(kind, match=re.escape(words)):
                call()
