"""Quantised weights with coarser scales than the library's, and their shards."""

import pickle

import pytest
import torch

import anywarp
from anywarp import QuantizedWeight, quantize
from anywarp.distributed import shard_expert_parallel, shard_tensor_parallel
from gptq_writers import in_activation_order

E, H = 4, 128


def draw(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    # Rows and columns of many sizes, so that another block's scale would show.
    sizes = [torch.linspace(0.3, 3, n) for n in shape[-2:]]
    return (torch.randn(shape, generator=generator) * sizes[0][:, None] * sizes[1] / 16).bfloat16()


def quantized(weight, format):
    if format == "ordered":
        return in_activation_order(weight, 32)
    name, _, group = format.partition("-g")
    return (
        quantize(weight, name, **({"group_size": int(group)} if group else {})) if name else weight
    )


def block(width, first, down):
    gate, up = draw(E, 2 * width, H).chunk(2, 1)
    halves = [quantized(half, first) for half in (gate, up)]
    return {
        "w1": QuantizedWeight.cat(halves) if first else torch.cat(halves, 1),
        "w2": quantized(draw(E, H, width), down),
        "shared_gate_proj": quantized(draw(328, H), first),
        "shared_up_proj": quantized(-draw(328, H).flip(0), first),
        "shared_down_proj": quantized(draw(H, 328), down),
        "mlp": anywarp.Mlp(w1_bias=draw(E, 2 * width), w2_bias=draw(E, H)),
    }


def exact(weight):
    return (
        weight.dequantize(torch.float64) if isinstance(weight, QuantizedWeight) else weight.double()
    )


FORMATS = [
    ("fp8", "fp8"),
    ("fp8-channel", "fp8-channel"),
    ("int4-g128", "int4-g32"),
    ("fp8", "int4-g64"),
    ("", "fp8"),
    ("int8-channel", "int8-g32"),
    ("ordered", "ordered"),
    ("int8", "ordered"),
]


@pytest.mark.parametrize("shard", [shard_tensor_parallel, shard_expert_parallel])
@pytest.mark.parametrize(("width", "ranks"), [(768, 4), (200, 3), (128, 5)])
@pytest.mark.parametrize(("first", "down"), FORMATS)
def test_the_ranks_outputs_sum_to_the_blocks(shard, width, ranks, first, down):
    weights, router, x = block(width, first, down), draw(E, H), draw(5, H)
    shards = [shard(rank=rank, world_size=ranks, **weights) for rank in range(ranks)]
    # A rank may be sent its shard, an empty one too.
    blocks = [pickle.loads(pickle.dumps(anywarp.MoE(router, top_k=2, **s))) for s in shards]
    parts = [part(x).double() for part in blocks]
    whole = anywarp.MoE(router, top_k=2, **weights)(x).double()
    assert (sum(parts) - whole).norm() <= 2**-7 * sum(part.abs() for part in parts).norm()

    by_width = shard is shard_tensor_parallel
    downs = torch.cat([exact(s["w2"]) for s in shards], 2 if by_width else 0)
    ups = torch.cat([exact(s["w1"]).tensor_split(2, 1)[1] for s in shards], 1 if by_width else 0)
    order = torch.arange(width)[None]
    if by_width and down == "ordered":
        order = weights["w2"].state_dict()["g_idx"].argsort(stable=True)
    assert torch.equal(downs, exact(weights["w2"]).take_along_dim(order[:, None], 2))
    assert torch.equal(ups, exact(weights["w1"])[:, width:].take_along_dim(order[..., None], 1))


def test_a_down_in_activation_order_beside_other_rows():
    w1, w2, router, x = (
        draw(E, 256, H),
        quantized(draw(E, H, 128), "ordered"),
        draw(E, H),
        draw(5, H),
    )
    mlp = anywarp.Mlp(interleaved=True, w1_bias=draw(E, 256))
    shards = [shard_tensor_parallel(w1, w2, rank, 2, mlp=mlp) for rank in range(2)]
    assert shards[0]["w2"].format == "int4"
    parts = [anywarp.MoE(router, top_k=2, **shard)(x).double() for shard in shards]
    whole = anywarp.MoE(router, w1, w2, 2, mlp=mlp)(x).double()
    assert (sum(parts) - whole).norm() <= 2**-7 * sum(part.abs() for part in parts).norm()
    with pytest.raises(ValueError, match="beside fp8 rows"):
        shard_tensor_parallel(quantize(w1, "fp8"), w2, 0, 2)


def test_a_shard_keeps_none_of_the_whole_weight():
    weights = block(256, "fp8", "int4-g32")
    for shard in (shard_tensor_parallel, shard_expert_parallel):
        for name, part in shard(rank=1, world_size=2, **weights).items():
            if isinstance(part, QuantizedWeight):
                assert part._values.untyped_storage().nbytes() < weights[name]._values.nbytes


def test_a_block_of_scales_across_gate_and_up_is_refused():
    w1, w2 = quantize(draw(E, 2 * 192, H), "fp8"), quantize(draw(E, H, 192), "fp8")
    with pytest.raises(ValueError, match="both gate and up rows"):
        shard_tensor_parallel(w1, w2, 0, 2)
    assert shard_expert_parallel(w1, w2, 0, 2)["w1"].shape == (2, 384, H)


@pytest.mark.parametrize(
    ("stack", "shape"),
    [((), ()), ((), (1,)), ((), (1, 1)), ((3,), ()), ((3,), (3,)), ((3,), (3, 1, 1))],
)
def test_one_fp8_scale_for_each_matrix(stack, shape):
    values = (draw(*stack, 136, 200) * 16).to(torch.float8_e4m3fn)
    scales = torch.tensor([0.5, 3, 7])[: torch.Size(shape).numel()].reshape(shape)
    weight = QuantizedWeight.from_fp8(values, scales)
    assert weight.format == "fp8"
    assert torch.equal(exact(weight), values.double() * scales.reshape(-1, *[1] * (len(stack) + 1)))


@pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="this PyTorch lacks the type")
def test_scales_that_are_exponents():
    values = (draw(136, 128) * 16).to(torch.float8_e4m3fn)
    exponents = torch.tensor([[125], [130]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    wanted = values.double() * torch.tensor([0.25] * 128 + [8] * 8)[:, None]
    assert torch.equal(exact(QuantizedWeight.from_fp8(values, exponents)), wanted)


@pytest.mark.parametrize(("group_size", "groups"), [(-1, 1), (256, 3)])
def test_int4_groups_above_128(group_size, groups):
    rows, columns = 16, 520
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randint(16, (columns, rows), generator=generator)
    zeros = torch.randint(16, (groups, rows), generator=generator)
    scales = torch.rand(groups, rows, generator=generator).half()
    g_idx = torch.arange(columns, dtype=torch.int32) // (columns if groups == 1 else group_size)

    def words(values):
        return (values.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).to(torch.int32)

    stored = words(numbers.T).T, scales, words(zeros)
    config = {"bits": 4, "group_size": group_size, "sym": False, "format": "gptq_v2"}
    weight = QuantizedWeight.from_gptq(*stored, g_idx, config=config)
    assert torch.equal(exact(weight), ((numbers - zeros[g_idx]) * scales.double()[g_idx]).T)
    g_idx[0] = 1
    with pytest.raises(ValueError, match="g_idx must number the groups"):
        QuantizedWeight.from_gptq(*stored, g_idx, config=config)
