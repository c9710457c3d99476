"""The package's results beside PyTorch's in float64, over shapes, strides and types."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import anywarp
import tensors
from tensors import LAYOUTS, Drawer, assert_near, exact, floats, leading_sizes, seeded, sizes

ACTIVATIONS = {
    None: lambda y: y,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
integers = st.sampled_from([torch.int32, torch.int64])


def assert_rounded(y: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    torch.testing.assert_close(y.detach().cpu(), expected.to(dtype), rtol=0, atol=0)


def draw_out(d: Drawer, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor | None:
    out_dtype = d.draw(st.sampled_from([None, dtype, torch.float32]))
    return d.whole(list(shape), out_dtype, [*LAYOUTS, "negated"]) if out_dtype else None


@seeded
@given(data=st.data(), dtype=floats, leading=leading_sizes, n=sizes, k=sizes, grad=st.booleans())
def test_linear(
    torch_device: torch.device,
    data: st.DataObject,
    dtype: torch.dtype,
    leading: list[int],
    n: int,
    k: int,
    grad: bool,
) -> None:
    d = Drawer(data, torch_device)
    x, weight = d.whole([*leading, k], dtype), d.whole([n, k], dtype)
    bias_shape = d.draw(st.sampled_from([None, [n], [n], [1], []]))
    bias_dtype = d.draw(st.sampled_from([dtype, torch.float32]))
    bias = None if bias_shape is None else d.whole(bias_shape, bias_dtype)
    activation = d.draw(st.sampled_from([None, *ACTIVATIONS]))
    sums = exact(x) @ exact(weight).T
    expected = ACTIVATIONS[activation](sums if bias is None else sums + exact(bias))
    out = draw_out(d, expected.shape, dtype)
    with torch.set_grad_enabled(grad):
        y = anywarp.linear(x, weight, bias, out, activation=activation)
        assert_rounded(anywarp.gemv(x, weight), sums, dtype)
    assert y is out or (out is None and y.is_contiguous() and y.dtype == dtype)
    assert y.device == x.device
    if activation in (None, "relu"):
        assert_rounded(y, expected, y.dtype)
    else:
        torch.testing.assert_close(y.detach().cpu(), expected.to(y.dtype))


@seeded
@given(data=st.data(), dtype=floats, batch=leading_sizes, m=sizes, n=sizes, k=sizes)
def test_matmul(
    torch_device: torch.device,
    data: st.DataObject,
    dtype: torch.dtype,
    batch: list[int],
    m: int,
    n: int,
    k: int,
) -> None:
    d = Drawer(data, torch_device)

    def factor(matrix: list[int]) -> tuple[torch.Tensor, bool, torch.Tensor]:
        transposed = d.draw(st.booleans())
        if d.draw(st.integers(0, 5)) == 5:
            vector = d.whole([k], dtype)
            return vector, transposed, exact(vector)
        own = batch[d.draw(st.integers(0, len(batch))) :]
        own = [d.draw(st.sampled_from([size, size, 1])) for size in own]
        tensor = d.whole(own + (matrix[::-1] if transposed else matrix), dtype)
        return tensor, transposed, exact(tensor).mT if transposed else exact(tensor)

    (a, transa, left), (b, transb, right) = factor([m, k]), factor([k, n])
    alpha = d.draw(st.sampled_from([1.0, -2, 0.5, 0.0]))
    expected = alpha * (left @ right)
    out = draw_out(d, expected.shape, dtype)
    beta = 0.0 if out is None else d.draw(st.sampled_from([0.0, 1, -0.25]))
    if out is not None:
        expected = expected + beta * exact(out)
        if beta == 0:
            out.fill_(torch.nan)
    y = anywarp.matmul(a, b, out=out, transa=transa, transb=transb, alpha=alpha, beta=beta)
    assert out is None or y is out
    assert_rounded(y, expected, dtype if out is None else out.dtype)


@seeded
@given(data=st.data(), dtype=floats, counts=st.lists(sizes, max_size=4), n=sizes, k=sizes)
def test_grouped_linear(
    torch_device: torch.device,
    data: st.DataObject,
    dtype: torch.dtype,
    counts: list[int],
    n: int,
    k: int,
) -> None:
    d = Drawer(data, torch_device)
    x, weight = d.whole([sum(counts), k], dtype), d.whole([len(counts), n, k], dtype)
    offsets = d.place(torch.tensor(counts).cumsum(0), d.draw(integers), [*LAYOUTS, "negated"])
    groups = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts, dtype=torch.int64))
    expected = torch.einsum("mk,mnk->mn", exact(x), exact(weight)[groups])
    assert_rounded(anywarp.grouped_linear(x, weight, offsets), expected, dtype)


def routes_of(logits: torch.Tensor, top_k: int, renormalize: bool) -> list[torch.Tensor]:
    ids = logits.sort(dim=-1, descending=True, stable=True).indices[..., :top_k]
    weights = logits.softmax(dim=-1).gather(-1, ids)
    return [weights / weights.sum(dim=-1, keepdim=True) if renormalize else weights, ids]


@seeded
@given(data=st.data(), dtype=floats, leading=leading_sizes, count=sizes, renormalize=st.booleans())
def test_route(
    torch_device: torch.device,
    data: st.DataObject,
    dtype: torch.dtype,
    leading: list[int],
    count: int,
    renormalize: bool,
) -> None:
    d = Drawer(data, torch_device)
    logits, top_k = d.whole([*leading, count], dtype), d.draw(st.integers(0, count))
    weights, ids = anywarp.route(logits, top_k, renormalize=renormalize)
    expected = routes_of(exact(logits), top_k, renormalize)
    torch.testing.assert_close(weights.detach().cpu(), expected[0].float())
    assert_rounded(ids, expected[1], torch.int32)


def draw_experts(
    d: Drawer, dtype: torch.dtype, hidden: int, width: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, int]:
    count = d.draw(st.integers(1, 5))
    w1, w2 = d.normal([count, 2 * width, hidden], dtype), d.normal([count, hidden, width], dtype)
    if d.draw(st.booleans()):
        return w1, w2, None, count
    places = d.draw(st.permutations([*range(count), -1, -1]))
    return w1, w2, d.place(torch.tensor(places), d.draw(integers)), len(places)


@seeded
@given(data=st.data(), dtype=floats, leading=leading_sizes, hidden=sizes, width=sizes)
def test_fused_experts(
    torch_device: torch.device,
    data: st.DataObject,
    dtype: torch.dtype,
    leading: list[int],
    hidden: int,
    width: int,
) -> None:
    d = Drawer(data, torch_device)
    w1, w2, expert_map, count = draw_experts(d, dtype, hidden, width)
    inplace, top_k = d.draw(st.booleans()), d.draw(st.integers(0, 3))
    x = d.normal([*leading, hidden], dtype, LAYOUTS if inplace else tensors.INPUT_LAYOUTS)
    tokens = torch.Size(leading).numel()
    shape = d.draw(st.sampled_from([[tokens, top_k], [*leading, top_k]]))
    ids = d.place(torch.randint(-1, count + 1, shape, generator=d.generator), d.draw(integers))
    weights = d.place(torch.rand(shape, generator=d.generator), d.draw(floats))
    routes = [tensor.reshape(tokens, top_k) for tensor in (weights, ids)]
    expected = tensors.experts(x.reshape(tokens, hidden), w1, w2, *routes, expert_map)
    known = d.draw(st.sampled_from([-1, count]))
    with torch.set_grad_enabled(d.draw(st.booleans())):
        y = anywarp.fused_experts(
            x, w1, w2, weights, ids, inplace, global_num_experts=known, expert_map=expert_map
        )
    assert (y is x) == inplace
    assert y.dtype == dtype
    assert_near(y, expected.view(x.shape))


@seeded
@given(data=st.data(), dtype=floats, leading=leading_sizes, hidden=sizes.filter(bool))
def test_moe(
    torch_device: torch.device,
    data: st.DataObject,
    dtype: torch.dtype,
    leading: list[int],
    hidden: int,
) -> None:
    d = Drawer(data, torch_device)
    w1, w2, expert_map, count = draw_experts(d, dtype, hidden, d.draw(sizes.filter(bool)))
    # The logits are exact, so no near tie can go either way.
    x = d.place(torch.randint(-4, 5, [*leading, hidden], generator=d.generator) / 4, dtype)
    router = d.whole([count, hidden], dtype)
    top_k, renormalize = d.draw(st.integers(1, count)), d.draw(st.booleans())
    rows = exact(x).reshape(-1, hidden)
    routes = routes_of(rows @ exact(router).T, top_k, renormalize)
    expected = tensors.experts(rows, w1, w2, *routes, expert_map)
    shared = {}
    if width := d.draw(sizes):
        shared = {
            "shared_gate_proj": d.normal([width, hidden], dtype),
            "shared_up_proj": d.normal([width, hidden], dtype),
            "shared_down_proj": d.normal([hidden, width], dtype),
        }
        addition = tensors.expert(rows, *shared.values())
        if d.draw(st.booleans()):
            shared["shared_gate"] = d.normal([1, hidden], dtype)
            addition *= torch.sigmoid(rows @ exact(shared["shared_gate"]).T)
        expected += addition
    block = anywarp.MoE(
        router, w1, w2, top_k, renormalize=renormalize, expert_map=expert_map, **shared
    )
    assert (block.w1.data_ptr(), block.w2.data_ptr()) == (w1.data_ptr(), w2.data_ptr())
    with torch.set_grad_enabled(d.draw(st.booleans())):
        for _ in range(2):  # the second call finds its weights constant
            assert_near(block(x), expected.view(x.shape))


@pytest.mark.parametrize(
    ("dtype", "form", "hidden", "shared_width"),
    [
        (torch.bfloat16, None, 7168, 128),
        (torch.float16, None, 4104, 0),
        (torch.float16, "fp8", 4224, 128),
        (torch.bfloat16, "int4", 7168, 256),
    ],
)
def test_a_block_whose_outputs_exceed_the_workspace(
    gpu: torch.device, dtype: torch.dtype, form: str | None, hidden: int, shared_width: int
) -> None:
    """Hopper then takes y's columns in passes, which parts of the batch do not need."""
    tokens, count, width = 16384, 16, 128
    torch.manual_seed(0)

    def weight(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, device=gpu) / shape[-1] ** 0.5).to(dtype)

    def whole(*shape: int) -> torch.Tensor:  # so that the logits are exact in any order
        return torch.randint(-1, 2, shape, device=gpu).to(dtype)

    shapes = {"gate": (shared_width, hidden), "up": (shared_width, hidden)}
    shapes["down"] = hidden, shared_width
    shared = {f"shared_{name}_proj": weight(*s) for name, s in shapes.items() if shared_width}
    routed = [weight(count, 2 * width, hidden), weight(count, hidden, width)]
    routed = [w if form is None else anywarp.quantize(w, form) for w in routed]
    mlp = anywarp.Mlp(w2_bias=weight(count, hidden) * 16)
    block = anywarp.MoE(whole(count, hidden) / 64, *routed, 8, mlp=mlp, **shared)
    x = whole(tokens, hidden)
    routes = torch.rand(tokens, count, device=gpu).topk(8)

    def in_place(x: torch.Tensor, *routes: torch.Tensor) -> torch.Tensor:
        return anywarp.fused_experts(x.clone(), *routed, *routes, inplace=True, mlp=mlp)

    for call, inputs in ((block, [x]), (in_place, [x, *routes])):
        parts = zip(*(tensor.split(2048) for tensor in inputs))
        expected = torch.cat([call(*part) for part in parts]).float()
        errors = (call(*inputs) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() <= tensors.TOLERANCES[dtype]
