"""The package under autograd, autocast, compilers, streams, graphs, threads and fork."""

import copy
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import anywarp
from program import LIBRARY
from tensors import assert_near, exact, experts, experts_call

# Decode, a small batch and prefill take different kernels.
TOKEN_COUNTS = [1, 40, 1500]
OPERATIONS = ["linear", "gemv", "matmul", "grouped_linear", "route", "fused_experts", "MoE"]


def operations(device: torch.device) -> dict[str, Callable[[Tensor], Tensor]]:
    """Each as a function of x [6, 256] in bf16."""
    _, w1, w2, weights, ids = experts_call(6, 0, device)
    block = anywarp.MoE(w1[0, :16], w1, w2, 4)
    offsets = torch.tensor([2, 6], device=device)
    return {
        "linear": lambda x: anywarp.linear(x, w1[0], w1[1, 0], activation="silu"),
        "gemv": lambda x: anywarp.gemv(x[0], w1[0]),
        "matmul": lambda x: anywarp.matmul(x.view(2, 1, 3, -1), w1[:2], transb=True, alpha=0.5),
        "grouped_linear": lambda x: anywarp.grouped_linear(x, w1[:2], offsets),
        "route": lambda x: anywarp.route(x, 3)[0],
        "fused_experts": lambda x: anywarp.fused_experts(x, w1, w2, weights, ids),
        "MoE": lambda x: block(x),
    }


def tokens(device: torch.device, seed: int = 1) -> Tensor:
    return experts_call(6, seed, device)[0]


def run_python(code: str) -> None:
    command = [sys.executable, "-c", f"import os, threading, torch, anywarp\n{code}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert result.returncode == 0, result.stderr


@pytest.fixture(autouse=True)
def fresh_compiler() -> None:
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_backward_pass_is_refused(torch_device: torch.device, name: str) -> None:
    operation, x = operations(torch_device)[name], tokens(torch_device)
    y = operation(x.clone().requires_grad_())
    assert torch.equal(y, operation(x))
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="inference only"):
        operation(forward_ad.make_dual(x, x.clone()))


@pytest.mark.parametrize("name", OPERATIONS)
def test_calls_keep_no_reference(name: str) -> None:
    operation, x = operations(torch.device("cpu"))[name], tokens(torch.device("cpu"))
    for given in x, x.clone().requires_grad_(), torch._neg_view(x):
        operation(given)
        count = sys.getrefcount(given)
        result = weakref.ref(operation(given))
        assert (result(), sys.getrefcount(given)) == (None, count)


def test_the_derivatives_of_torch_func_are_refused_in_the_same_words() -> None:
    x, weight = torch.ones(2, 8), torch.ones(3, 8)
    with pytest.raises(RuntimeError, match="inference only"):
        torch.func.grad(lambda x: anywarp.linear(x, weight).sum())(x)
    with pytest.raises(RuntimeError, match="inference only"):
        torch.func.jvp(lambda x: anywarp.linear(x, weight), (x,), (x,))
    trained = weight.requires_grad_()
    assert torch.func.vmap(lambda x: anywarp.linear(x, trained))(x).tolist() == [[8] * 3] * 2


def test_a_trained_weight_is_refused_too(torch_device: torch.device) -> None:
    x, w1, w2, *_ = experts_call(3, 0, torch_device)
    router = torch.nn.Parameter(w1[0, :16])
    out = x.new_empty(3, 16)
    for y in anywarp.MoE(router, w1, w2, 2)(x), anywarp.linear(x, router, None, out):
        with pytest.raises(RuntimeError, match="inference only"):
            y.sum().backward()


@pytest.mark.parametrize("name", OPERATIONS)
def test_modes_and_tracers_see_the_operator(torch_device: torch.device, name: str) -> None:
    operation = operations(torch_device)[name]
    x, other = tokens(torch_device), tokens(torch_device, 2)
    with Recorder() as recorder:
        y = operation(x)
    assert sum(seen.startswith("anywarp.") for seen in recorder.seen) == 1
    assert not [seen for seen in recorder.seen if "copy" in seen or "clone" in seen]
    with torch.inference_mode():
        assert torch.equal(operation(x.clone()), y)
    assert torch.equal(make_fx(lambda x: operation(x))(x)(other), operation(other))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_and_vmap(torch_device: torch.device) -> None:
    linear = operations(torch_device)["linear"]
    x, other = tokens(torch_device), tokens(torch_device, 2)
    assert torch.equal(torch.jit.trace(linear, x)(other), linear(other))
    both = torch.vmap(linear)(torch.stack([x, other]))
    assert torch.equal(both, torch.stack([linear(x), linear(other)]))


@pytest.mark.parametrize("name", OPERATIONS)
def test_compiling_gives_one_graph_and_the_same_bits(torch_device: torch.device, name: str) -> None:
    operation, x = operations(torch_device)[name], tokens(torch_device)
    compiled = torch.compile(operation, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), operation(x))
    y = compiled(x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()


def test_inductor_with_any_count_of_tokens_and_writes_in_place(torch_device: torch.device) -> None:
    _, w1, w2, *_ = experts_call(1, 0, torch_device)
    block = anywarp.MoE(w1[0, :16], w1, w2, 4)

    def layers(x: Tensor, out: Tensor) -> Tensor:
        y = block(x)
        anywarp.fused_experts(y, w1, w2, *anywarp.route(anywarp.linear(x, w1[1, :16]), 2), True)
        return anywarp.matmul(y, w1[2], out=out, transb=True, beta=1.0)

    # Inductor's own kernels for the CPU take a minute to build.
    backend = "inductor" if torch_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=backend)
    for count in (3, 7):
        x = experts_call(count, count, torch_device)[0]
        out = x.clone()
        compiled(x, out)
        assert torch.equal(out, layers(x, x.clone()))


def test_autocast(torch_device: torch.device) -> None:
    x, w1, w2, weights, ids = experts_call(5, 0, torch_device)
    wide, weight, bias = x.float(), w1[0].float(), w1[1, 0].float()
    block = anywarp.MoE(w1[0, :16], w1, w2, 4)
    with torch.autocast(torch_device.type, torch.bfloat16):
        assert F.linear(wide, weight, bias).dtype == torch.bfloat16
        cast = [
            anywarp.linear(wide, weight, bias),
            anywarp.matmul(wide, w2[0]),
            anywarp.fused_experts(wide, w1, w2, weights, ids),
            block(wide),
        ]
        kept = anywarp.linear(wide, weight, None, torch.empty_like(wide))
    plain = [
        anywarp.linear(x, w1[0], w1[1, 0]),
        anywarp.matmul(x, w2[0]),
        anywarp.fused_experts(x, w1, w2, weights, ids),
        block(x),
    ]
    torch.testing.assert_close(cast, plain, rtol=0, atol=0)
    with torch.autocast(torch_device.type, torch.bfloat16):
        for y in anywarp.linear(wide, weight), anywarp.linear(x.half(), weight.half()):
            assert y.dtype == torch.bfloat16
        assert torch.equal(anywarp.linear(x, w1[0], bias * 1.001), plain[0])
    assert torch.equal(kept, anywarp.linear(wide, weight))


def test_writes_in_place_are_counted(torch_device: torch.device) -> None:
    x, w1, w2, weights, ids = experts_call(5, 0, torch_device)
    for write in (
        lambda out: anywarp.linear(x, w1[0], None, out),
        lambda out: anywarp.matmul(x, w1[0], out=out),
        lambda out: anywarp.fused_experts(out, w1, w2, weights, ids, inplace=True),
    ):
        out = x.clone()
        product = out * torch.ones_like(x, requires_grad=True)
        write(out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()
        with torch.inference_mode():
            assert torch.equal(write(x.clone()), out)


def test_an_output_may_be_an_input_or_empty(torch_device: torch.device) -> None:
    x, w1, *_ = experts_call(5, 0, torch_device)
    expected = anywarp.linear(x, w1[0])
    assert torch.equal(anywarp.linear(x, w1[0], None, x.new_empty(0)), expected)
    rows = torch.cat([x, x[:1]])
    assert torch.equal(anywarp.linear(rows[:5], w1[0], None, rows[1:]), expected)
    assert torch.equal(anywarp.linear(x, w1[0], None, x), expected)


def test_unusual_but_valid_operands(torch_device: torch.device) -> None:
    class Tagged(Tensor):
        pass

    values = torch.arange(-12.0, 12, device=torch_device).view(4, 6)
    lazy = torch.complex(values, values).conj().imag
    assert lazy.is_neg()
    for x, weight in [
        (lazy, values),
        (values, lazy),
        (values, values[0]),
        (values.view(2, 1, 1, 1, 1, 1, 1, 1, 2, 6), values),
        (values.as_subclass(Tagged), values),
        (values.flatten().unfold(0, 6, 1), values),
    ]:
        assert torch.equal(anywarp.linear(x, weight), F.linear(x, weight))


def test_equal_shapes_may_need_a_larger_workspace(torch_device: torch.device) -> None:
    x, w1, w2, *_ = experts_call(300, 0, torch_device)
    for top_k in 1, 16:
        y = anywarp.MoE(w1[0, :16], w1, w2, top_k)(x)
        routes = anywarp.route(anywarp.linear(x.float(), w1[0, :16].float()), top_k)
        assert_near(y, experts(x, w1, w2, *routes))


def test_a_broadcast_weight_is_not_copied() -> None:
    x, weight = torch.ones(300, 2, 1, 64), torch.ones(2, 64, 64)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = anywarp.matmul(x, weight)
    assert torch.equal(y, x @ weight)
    assert max(event.cpu_memory_usage for event in profile.events()) < 300 * weight.nbytes / 4


def test_the_module_follows_its_parameters(torch_device: torch.device) -> None:
    x, w1, w2, *_ = experts_call(2, 0, torch_device)
    block = anywarp.MoE(w1[0, :16].clone(), w1, w2.clone(), 4)
    assert list(block.state_dict()) == ["router", "w1", "w2"]
    y = block(x)
    assert torch.equal(copy.deepcopy(block)(x), y)
    for _ in range(3):
        block.w2.neg_()
        y = -y
        assert torch.equal(block(x), y)
    torch.nn.utils.parametrize.register_parametrization(block, "w2", torch.nn.Identity())
    assert torch.equal(block(x), y)
    assert_near(y, exact(block.float()(x.float())))


@pytest.mark.parametrize("name", ["router", "w1", "w2"])
@torch.no_grad()
def test_the_module_can_be_pruned(torch_device: torch.device, name: str) -> None:
    x, w1, w2, *_ = experts_call(2, 0, torch_device)
    block = anywarp.MoE(w1[0, :16].clone(), w1.clone(), w2.clone(), 4)
    before = block(x)
    mask = torch.arange(getattr(block, name).shape[-1], device=torch_device) % 2
    prune.custom_from_mask(block, name, mask.expand_as(getattr(block, name)))
    y = block(x)
    assert not torch.equal(y, before)
    assert torch.equal(prune.remove(block, name)(x), y)


@pytest.mark.parametrize("count", TOKEN_COUNTS)
def test_a_side_stream_keeps_its_order(gpu: torch.device, count: int) -> None:
    call = experts_call(count, 1, gpu)
    late_x = torch.full_like(call[0], torch.nan)
    anywarp.fused_experts(*call)  # making the context could wait for the stream
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # A call on any other stream would run ahead of the copy, and read NaN.
        torch.cuda._sleep(100_000_000)
        late_x.copy_(call[0])
        y = anywarp.fused_experts(late_x, *call[1:]).clone()
    side.synchronize()
    assert_near(y, experts(*call))


@pytest.mark.parametrize("count", TOKEN_COUNTS)
def test_a_graph_replays_on_new_inputs(gpu: torch.device, count: int) -> None:
    captured = experts_call(count, 2, gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = anywarp.fused_experts(*captured)
    for seed in (3, 4, 5):
        call = experts_call(count, seed, gpu)
        for old, new in zip(captured, call):
            old.copy_(new)
        y.fill_(torch.nan)
        graph.replay()
        assert_near(y, experts(*call))
        assert torch.equal(y, anywarp.fused_experts(*call))


def test_every_operation_can_be_captured(gpu: torch.device) -> None:
    functions, x = operations(gpu).values(), tokens(gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(x) for function in functions]
    x.copy_(tokens(gpu, 2))
    graph.replay()
    torch.testing.assert_close(results, [function(x) for function in functions], rtol=0, atol=0)


@pytest.mark.parametrize("vendor", ["0", "1"])
def test_the_very_first_call_can_be_captured(
    gpu: torch.device, vendor: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("ANYWARP_VENDOR", vendor)
    run_python("""
x, graph = torch.ones(64, 64, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = anywarp.linear(x, x)
x.fill_(2)
graph.replay()
assert (y == 256).all()
""")


def test_mixed_devices_are_named(gpu: torch.device) -> None:
    x, w1, w2, weights, ids = experts_call(2, 0, gpu)
    with pytest.raises(ValueError, match=r"^weight is on cpu"):
        anywarp.linear(x, w1[0].cpu())
    with pytest.raises(ValueError, match=r"^output is on cuda"):
        anywarp.linear(x.cpu(), w1[0].cpu(), None, x)
    with pytest.raises(ValueError, match=r"^topk_ids is on cpu"):
        anywarp.fused_experts(x, w1, w2, weights, ids.cpu())


def test_threads_share_the_contexts(torch_device: torch.device) -> None:
    calls = [experts_call(count, count, torch_device) for count in (1, 2, 9, 20)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: anywarp.fused_experts(*call), calls))
    for call, y in zip(calls, results):
        assert torch.equal(y, anywarp.fused_experts(*call))


def test_other_threads_run_during_a_call() -> None:
    def sees_it_half_written() -> bool:
        x, out = torch.ones(1500, 1500), torch.zeros(1500, 1500)
        watched, seen = out.numpy()[::50, ::50], False
        worker = threading.Thread(target=anywarp.linear, args=(x, x, None, out))
        worker.start()
        while worker.is_alive() and not seen:
            samples = watched.flatten().tolist()
            seen = 0 in samples and any(samples)
        worker.join()
        return seen

    assert any(sees_it_half_written() for _ in range(10))  # a busy machine may miss a call


def test_the_pool_follows_pytorch_and_survives_fork_and_exit() -> None:
    run_python("""
x = torch.ones(64, 64)

def threads_added(count):
    torch.set_num_threads(count)
    before = set(os.listdir("/proc/self/task"))
    assert anywarp.linear(x, x)[9, 9].item() == 64
    return len(set(os.listdir("/proc/self/task")) - before)

added = [threads_added(count) for count in (1, 3, 3, 2, 4, 5, 6)]
assert added == [0, 2, 0, 1, 3, 4, 5], added
if os.fork() == 0:
    os._exit(threads_added(6))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 5

def work(started, x=torch.ones(3000, 3000)):
    started.set()
    anywarp.linear(x, x, None, out)

out, started = torch.zeros(3000, 3000), threading.Event()
threading.Thread(target=work, args=(started,), daemon=True).start()
started.wait()
while not out.numpy()[::100, ::100].any():
    pass
""")


def test_host_time_is_reported() -> None:
    script = os.path.join(os.path.dirname(__file__), "../../../bench/host_time.py")
    command = [sys.executable, script, "--bursts", "1", "--library", LIBRARY]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    ours, theirs, more = map(float, result.stdout.splitlines()[3].split()[2:])
    assert more == pytest.approx(ours - theirs, abs=0.02)
    assert "MoE 1 " in result.stdout
