"""FP8 activations: the way of the permission to the library, and on Hopper what is rounded."""

import copy
import io
import itertools
import pickle
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import anywarp
from anywarp import MoE, QuantizedWeight, _native, quantize
from anywarp.distributed import shard_expert_parallel, shard_tensor_parallel
from tensors import experts_call

MOST = 448
SHARED = ("shared_gate_proj", "shared_up_proj", "shared_down_proj")
MATRICES = ("w1", "w2", *SHARED)
# Neither is a power of two, and each clips a few numbers.
X_SCALE, DOWN_SCALE = 3 / MOST, 5 / MOST
each_scaling = pytest.mark.parametrize("scaling", ["per_128", "per_token", "static"])
# The library refuses this, and so shows that a permission has reached it.
UNKNOWN, REFUSAL = "per_tensor", "fp8_activations.scaling"


@pytest.fixture(autouse=True)
def seed() -> None:
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch: pytest.MonkeyPatch) -> list[Any]:
    """What w1 and w2 allow, in each call of the extension's experts."""
    seen, experts = [], _native.experts

    def watched(*arguments: Any) -> Any:
        seen.append([each._activations for each in arguments[1:3]])
        return experts(*arguments)

    monkeypatch.setattr(_native, "experts", watched)
    return seen


def weight(*shape: int, device: Any = "cpu", format: str = "fp8") -> QuantizedWeight:
    return quantize((torch.randn(shape) / shape[-1] ** 0.5).bfloat16().to(device), format)


def allowing(plain: Any, scaling: str, static: float = X_SCALE) -> Any:
    scale = torch.tensor(static, device=plain.device)
    return plain.with_fp8_activations(scale if scaling == "static" else scaling)


def allowed(held: Any) -> Any:
    found = held.fp8_activations
    return pytest.approx(found.item()) if isinstance(found, Tensor) else found


def block_weights(hidden: int, width: int, count: int, **options: Any) -> dict[str, Any]:
    shapes = [(count, 2 * width, hidden), (count, hidden, width)]
    shapes += [(width, hidden), (width, hidden), (hidden, width)]
    return {name: weight(*shape, **options) for name, shape in zip(MATRICES, shapes)}


def all_allowing(weights: dict[str, Any], scaling: str) -> dict[str, Any]:
    return {
        name: allowing(own, scaling, DOWN_SCALE if name == "w2" else X_SCALE)
        for name, own in weights.items()
    }


def small_block(scaling: str | None) -> MoE:
    torch.manual_seed(0)
    weights, router = block_weights(128, 256, 2), torch.randn(2, 128).bfloat16()
    return MoE(router, top_k=1, **(all_allowing(weights, scaling) if scaling else weights))


# ---- On the CPU ----


@each_scaling
def test_it_changes_nothing_on_the_cpu(scaling: str) -> None:
    block, plain, x = small_block(scaling), small_block(None), torch.randn(40, 128).bfloat16()
    assert torch.equal(block(x), plain(x))
    first, second = (anywarp.linear(x, b.shared_up_proj) for b in (block, plain))  # type: ignore[arg-type]
    assert torch.equal(first, second)


@pytest.mark.parametrize("dispatched", [False, True])
def test_it_reaches_the_library_only_if_every_fp8_matrix_allows_it(dispatched: bool) -> None:
    x: Any = torch.randn(3, 128).bfloat16()
    x = torch._neg_view(x) if dispatched else x  # which the extension declines
    block: Any = small_block("per_128")
    routes = anywarp.route(x[:, :2], 1)
    block.w1 = block.w1._allowing(UNKNOWN)
    calls = (
        lambda: block(x),
        lambda: block(x, norm=anywarp.Norm(x[0])),
        lambda: anywarp.fused_experts(x, block.w1, block.w2, *routes),
        lambda: anywarp.linear(x, block.w1[0]),
    )
    for call in calls:
        with pytest.raises(ValueError, match=REFUSAL):
            call()
    for name in MATRICES[1:]:
        other = copy.copy(block)
        setattr(other, name, getattr(block, name).with_fp8_activations(None))
        assert other(x).isfinite().all()
    block.shared_down_proj = torch.nn.Parameter(block.shared_down_proj.dequantize(x.dtype), False)
    with pytest.raises(ValueError, match=REFUSAL):
        block(x)


def test_static_scales_reach_it_and_one_alone_does_not() -> None:
    x, block = torch.randn(3, 128).bfloat16(), small_block("static")
    w1, w2 = (vars(block)[name] for name in ("w1", "w2"))
    routes, pair = anywarp.route(x[:, :2], 1), torch.ones(2)
    for name, both in (("x", (w1._allowing(pair), w2)), ("down", (w1, w2._allowing(pair)))):
        with pytest.raises(ValueError, match=f"fp8_activations.{name}_scale"):
            anywarp.fused_experts(x, *both, *routes)
    y = anywarp.fused_experts(x, w1._allowing(pair), w2._allowing("per_token"), *routes)
    assert y.isfinite().all()


@pytest.mark.parametrize("dispatched", [False, True])
def test_static_scales_do_not_reach_it_with_the_weight_on_the_input(dispatched: bool) -> None:
    x: Any = torch.randn(3, 128).bfloat16()
    x = torch._neg_view(x) if dispatched else x
    routes, held = anywarp.route(x[:, :2], 1), vars(small_block("static"))
    weights = {name: held[name] for name in MATRICES}
    refused = weights["w1"]._allowing(torch.ones(2))

    def block(on_input: bool) -> Any:
        made = MoE(x[:2].clone(), top_k=1, mlp=anywarp.Mlp(weight_on_input=on_input), **weights)
        made.w1 = refused
        return made(x)

    def experts(on_input: bool) -> Tensor:
        both = refused, weights["w2"]
        return anywarp.fused_experts(x, *both, *routes, apply_router_weight_on_input=on_input)

    for run in (block, experts):
        with pytest.raises(ValueError, match=r"fp8_activations\.x_scale"):
            run(False)
        assert run(True).isfinite().all()


@pytest.mark.parametrize(
    ("format", "options", "expected"),
    [
        ("fp8", {"block_shape": [128, 128], "a1_scale": torch.ones(())}, ["per_128"] * 2),
        ("fp8-channel", {"per_channel_quant": True}, ["per_token"] * 2),
        ("tensor", {}, ["per_token"] * 2),
        ("tensor", {"a1_scale": torch.tensor(2.0), "a2_scale": torch.tensor([3.0])}, [2, 3]),
        ("tensor", {"a1_scale": torch.tensor(2.0), "use_fp8_w8a8": False}, [None] * 2),
    ],
)
def test_vllms_keywords(calls: list[Any], format: str, options: Any, expected: Any) -> None:
    x, *wide, weights, ids = experts_call(3, 0, torch.device("cpu"))
    stored = [quantize(w, format.replace("tensor", "fp8")).state_dict().values() for w in wide]
    (w1, s1), (w2, s2) = stored
    if format == "tensor":
        s1, s2 = s1[:, 0, 0], s2[:, 0, 0]
    plain = [QuantizedWeight.from_fp8(*pair) for pair in ((w1, s1), (w2, s2))]
    exact = anywarp.fused_experts(x, plain[0], plain[1], weights, ids)
    options = {"use_fp8_w8a8": True, "w1_scale": s1, "w2_scale": s2} | options
    for tokens in (x, torch._neg_view(-x)):
        assert torch.equal(anywarp.fused_experts(tokens, w1, w2, weights, ids, **options), exact)
        assert calls[-1] == expected


def test_what_is_refused() -> None:
    fp8, (x, w1, w2, *routes) = weight(2, 128, 128), experts_call(3, 0, torch.device("cpu"))
    q1, q2 = quantize(w1, "fp8"), quantize(w2, "fp8")

    def static(scale: Any) -> Any:
        return anywarp.fused_experts(
            x, q1, q2, *routes, use_fp8_w8a8=True, a2_scale=scale, a1_scale=torch.ones(1)
        )

    faults: dict[str, Any] = {
        "this weight is int8": weight(8, 128, format="int8").with_fp8_activations,
        "scaling is 'static'": lambda: fp8.with_fp8_activations("static"),
        r"scaling has shape \[2\]": lambda: fp8.with_fp8_activations(torch.ones(2)),
        "scaling is torch.float16": lambda: fp8.with_fp8_activations(torch.ones(1).half()),
        "per_128 FP8 activations": lambda: fp8.cat([fp8, fp8.with_fp8_activations()]),
        "w1 is not FP8": lambda: anywarp.fused_experts(x, w1, w2, *routes, use_fp8_w8a8=True),
        r"a2_scale has shape \[16\]": lambda: static(torch.ones(16)),
        "w2's input scale is torch.float64": lambda: static(torch.ones(1).double()),
    }
    for message, call in faults.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@each_scaling
def test_it_stays_with_shards_and_copies(scaling: str) -> None:
    block = small_block(scaling)
    weights = {name: getattr(block, name) for name in MATRICES}
    others = [vars(pickle.loads(pickle.dumps(block))), vars(copy.deepcopy(block).half())]
    for shard in (shard_tensor_parallel, shard_expert_parallel):
        others.append(shard(rank=1, world_size=2, **weights))
    for other in others:
        for name, own in weights.items():
            assert other[name].fp8_activations == own.fp8_activations
            assert scaling != "static" or other[name].fp8_activations is not own.fp8_activations
    for assign in (False, True):
        block.load_state_dict(small_block(scaling).state_dict(), assign=assign)
        assert allowed(block.w2) == (DOWN_SCALE if scaling == "static" else scaling)


def test_a_static_scale_is_saved_and_joined() -> None:
    block: Any = small_block("static")
    state = block.state_dict()
    assert state.keys() - small_block(None).state_dict().keys() == {
        f"{name}.input_scale" for name in MATRICES
    }
    scale = block.w1.fp8_activations
    block.load_state_dict(state | {"w1.input_scale": torch.tensor([0.5])})
    assert scale.item() == 0.5
    assert allowed(QuantizedWeight.from_fp8(**block.w1.state_dict())) == 0.5
    with pytest.raises(RuntimeError, match=r"cannot load w1\.input_scale"):
        small_block(None).load_state_dict(state)
    parts = [allowing(weight(128, 128), "static", each) for each in (1.0, 3.0, 2.0)]
    assert allowed(QuantizedWeight.stack(parts)) == allowed(QuantizedWeight.cat(parts)) == 3


def static_block(*scales: Tensor) -> Any:
    """They are those of MATRICES, and are not checked on the way."""
    weights = block_weights(128, 128, 2).items()
    own: Any = {name: plain._allowing(scale) for (name, plain), scale in zip(weights, scales)}
    return MoE(torch.randn(2, 128).bfloat16(), top_k=1, **own)


def scales_state(*values: float) -> dict[str, Tensor]:
    return {f"{name}.input_scale": torch.tensor([v]) for name, v in zip(MATRICES, values)}


def test_w1_takes_a_larger_static_scale_of_the_shared_expert() -> None:
    given = scales_state(1.0, 2.0, 3.0, 4.0, 9.0)
    block = static_block(*given.values())
    assert (allowed(block.w1), allowed(block.w2), given["w1.input_scale"]) == (4, 2, 1)
    for assign in (False, True):
        for values, expected in (((1.0, 2.0, 6.0, 5.0), 6), ((3.0, 2.0, 1.0, 1.0), 3)):
            block.load_state_dict(scales_state(*values), strict=False, assign=assign)
            assert allowed(block.w1) == expected


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("values", "expected"), [((2, 1, 3, 4), 4), ((2, 1, 1, 1), 2)])
def test_static_scales_may_be_loaded_one_at_a_time(assign, values, expected) -> None:
    for order in itertools.permutations(scales_state(*map(float, values)).items()):
        block = static_block(*(torch.full((1,), 8.0) for _ in MATRICES))
        for key, scale in order:
            result = block.load_state_dict({key: scale.clone()}, strict=False, assign=assign)
            assert result.missing_keys.count("w1.input_scale") == (key != "w1.input_scale")
        assert allowed(block.w1) == expected


@pytest.mark.parametrize("value", [0.0, -1.0, torch.nan, torch.inf])
def test_an_unusable_static_scale_is_refused(value: float) -> None:
    bad, plain, block = torch.tensor([value]), weight(128, 128), small_block("static")
    faults = {
        "scaling": lambda: plain.with_fp8_activations(bad),
        "input_scale": lambda: plain.from_fp8(**plain.state_dict(), input_scale=bad),
        "w2's input scale": lambda: static_block(torch.ones(1), bad),
        "w1: input_scale": lambda: block.load_state_dict(scales_state(value), strict=False),
    }
    for name, call in faults.items():
        with pytest.raises((ValueError, RuntimeError), match=f"{name} is {value}, but a static"):
            call()
    assert allowed(block.w1) == X_SCALE


@torch.no_grad()
def test_a_static_scale_is_not_read_while_tracing() -> None:
    plain, x, scale = weight(128, 128), torch.randn(3, 128).bfloat16(), torch.ones(1)

    def layer(x: Tensor, scale: Tensor) -> Any:
        return anywarp.linear(x, plain.with_fp8_activations(scale))

    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for program in (compiled, make_fx(layer)(x, scale)):
        assert torch.equal(program(x, scale), layer(x, scale))


def test_static_scales_in_one_tensor_load_only_one_value() -> None:
    one = torch.ones(1)
    block = static_block(one, one.view(1))
    for values in ((2.0, 3.0), (2.0,)):
        with pytest.raises(RuntimeError, match="differs from w2's, but the two are one tensor"):
            block.load_state_dict(scales_state(*values), strict=False)
        assert one == 1
    block.load_state_dict(scales_state(4.0, 4.0), strict=False)
    assert one == 4
    block.load_state_dict(scales_state(2.0, 3.0), strict=False, assign=True)
    assert (allowed(block.w1), allowed(block.w2)) == (2, 3)


@torch.no_grad()
def test_programs_keep_it(calls: list[Any]) -> None:
    x, first, second, *routes = experts_call(3, 0, torch.device("cpu"))
    w1, w2 = (
        allowing(quantize(first, "fp8"), "per_token"),
        allowing(quantize(second, "fp8"), "static"),
    )

    class Experts(torch.nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return anywarp.fused_experts(x, w1, w2, *routes)

    expected = Experts()(x)
    torch.export.save(torch.export.export(Experts(), (x,)), file := io.BytesIO())
    compiled = torch.compile(Experts(), fullgraph=True, backend="eager")
    for program in (compiled, torch.export.load(file).module()):
        calls.clear()
        assert torch.equal(program(x), expected)
        assert calls == [["per_token", w2.fp8_activations]]


# ---- On Hopper, at sizes where the kernels that round are the faster ----

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 2000, 2048, 512, 8, 2
each_format = pytest.mark.parametrize("format", ["fp8", "fp8-channel"])
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def hopper(gpu: torch.device) -> torch.device:
    if torch.cuda.get_device_capability(gpu) != (9, 0):
        pytest.skip("only Hopper's kernels round")
    return gpu


def rounded(x: Tensor, scaling: str | None, static: float) -> Tensor:
    """As anywarp.h says, and then in float64."""
    if scaling is None:
        return x.double()
    groups = x.float().view(len(x), -1, 128 if scaling == "per_128" else x.shape[1])
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-10)
    # By tensors, since PyTorch multiplies by a number's reciprocal.
    scales = (
        torch.full_like(largest, static)
        if scaling == "static"
        else largest / torch.full_like(largest, MOST)
    )
    numbers = (groups / scales).clamp(-MOST, MOST).to(torch.float8_e4m3fn)
    return (numbers.float().double() * scales).view(x.shape)


def expert(x: Tensor, first: Tensor, down: Tensor, scaling: str | None, routed: bool) -> Tensor:
    gate, up = (rounded(x, scaling, X_SCALE) @ first.T).chunk(2, 1)
    hidden = torch.nn.functional.silu(gate) * up
    if scaling is not None:
        own = "static" if scaling == "static" and routed else "per_128"
        hidden = rounded(hidden.bfloat16(), own, DOWN_SCALE)
    return hidden @ down.T


def emulated(x: Tensor, weights: Any, routes: Any, scaling: str | None) -> Tensor:
    w1, w2, *shared = (own.dequantize(torch.float64) for own in weights)
    y = expert(x, torch.cat(shared[:2]), shared[2], scaling, False) if shared else 0
    for index, matrices in enumerate(zip(w1, w2)):
        share = (routes[0] * (routes[1] == index)).sum(1, keepdim=True)
        y = y + share * expert(x, *matrices, scaling, True)
    return y  # type: ignore[return-value]


def distance(y: Tensor, expected: Tensor) -> float:
    return float((y.double() - expected).norm() / expected.norm())


def assert_rounded(y: Tensor, emulation: Tensor, unrounded: Tensor) -> None:
    """Sums that differ in their last bits round about one activation in a hundred the other way.
    Activations that were not rounded, or with other scales, would give over half."""
    near, far = distance(y, emulation), distance(emulation, unrounded)
    print(f"{near:.4f} from the emulation, which is {far:.4f} from the unrounded result")
    assert near < 0.4 * far


def tokens(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(TOKENS, HIDDEN).to(device, dtype)


@each_scaling
@each_format
@both_types
def test_linear_rounds(hopper: Any, scaling: str, format: str, dtype: torch.dtype) -> None:
    x, plain = tokens(hopper, dtype), weight(2176, HIDDEN, device=hopper, format=format)
    emulation, unrounded = (
        rounded(x, how, X_SCALE) @ plain.dequantize(torch.float64).T for how in (scaling, None)
    )
    assert_rounded(anywarp.linear(x, allowing(plain, scaling)), emulation, unrounded)
    assert distance(anywarp.linear(x, plain), unrounded) < 4e-3


@each_scaling
@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8", torch.bfloat16), ("fp8-channel", torch.float16)], ids=str
)
def test_experts_and_blocks_round(
    hopper: Any, scaling: str, format: str, dtype: torch.dtype
) -> None:
    x, plain = (
        tokens(hopper, dtype),
        block_weights(HIDDEN, WIDTH, EXPERTS, device=hopper, format=format),
    )
    router = (torch.randn(EXPERTS, HIDDEN) / HIDDEN**0.5).to(hopper, dtype)
    routes = anywarp.route((x.double() @ router.double().T).float(), TOP_K)
    weights = all_allowing(plain, scaling)
    for count, run in (
        (2, lambda own: anywarp.fused_experts(x, own["w1"], own["w2"], *routes)),
        (5, lambda own: MoE(router, top_k=TOP_K, **own)(x)),
    ):
        emulation, unrounded = (
            emulated(x, [*plain.values()][:count], routes, how) for how in (scaling, None)
        )
        assert_rounded(run(weights), emulation, unrounded)
        assert distance(run(plain), unrounded) < 8e-3


def routed_call(device: torch.device) -> tuple[list[Any], tuple[Tensor, Tensor]]:
    weights = [*block_weights(HIDDEN, WIDTH, EXPERTS, device=device).values()][:2]
    return weights, anywarp.route(torch.randn(TOKENS, EXPERTS).to(device), TOP_K)


def test_routes_that_overflow_fp16_still_add_up(hopper: torch.device) -> None:
    x, ((w1, w2), (shares, ids)) = tokens(hopper, torch.float16), routed_call(hopper)
    x[::97] *= 400  # whose routes' outputs are about 100,000
    shares[::97] /= 256
    y = anywarp.fused_experts(x, w1, w2, shares, ids, use_fp8_w8a8=True)
    exact = emulated(x, (w1, w2), (shares, ids), None)
    errors = (y.double() - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.max() < 0.1
    assert errors.median() > 0.02  # the others were rounded


def test_a_static_scale_of_zero_gives_nan(hopper: torch.device) -> None:
    x, ((w1, w2), routes) = tokens(hopper), routed_call(hopper)
    assert (
        anywarp.linear(x, allowing(weight(2176, HIDDEN, device=hopper), "static", 0.0))
        .isnan()
        .all()
    )
    for first, second in ((0.0, DOWN_SCALE), (X_SCALE, 0.0)):
        weights = allowing(w1, "static", first), allowing(w2, "static", second)
        assert anywarp.fused_experts(x, *weights, *routes).isnan().all()
