"""llama.cpp's routed experts on the CPU, through ggml's C interface."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import torch

TYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 26, torch.bfloat16: 30}
ARENA_MARGIN = 256 << 20  # for the graphs, their results and their scratch


class InitParams(ctypes.Structure):
    _fields_ = (
        ("bytes", ctypes.c_size_t),
        ("buffer", ctypes.c_void_p),
        ("no_alloc", ctypes.c_bool),
    )


class Ggml:
    """Two `ggml_mul_mat_id` with SwiGLU between them, on ggml's own copy of the weights."""

    def __init__(self, folder: Path, w1: torch.Tensor, w2: torch.Tensor, threads: int) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._threads = threads
        self._call("cpu_init")
        self._arena = self._call("init", InitParams(w1.nbytes + w2.nbytes + ARENA_MARGIN))
        self._w1 = self._copy(w1)
        self._w2 = self._copy(w2)
        self._hidden = w2.shape[1]

    def _call(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def instruction_sets(self) -> list[str]:
        """Those that it was built for. A packaged build may have no vector code."""
        names = ("sse3", "avx2", "avx512", "avx512_bf16", "amx_int8", "neon")
        return [name for name in names if getattr(self._library, f"ggml_cpu_has_{name}")()]

    def _copy(self, tensor: torch.Tensor) -> ctypes.c_void_p:
        sizes = (ctypes.c_int64 * tensor.dim())(*reversed(tensor.shape))
        copy = self._call("new_tensor", self._arena, TYPES[tensor.dtype], tensor.dim(), sizes)
        ctypes.memmove(self._call("get_data", copy), tensor.data_ptr(), tensor.nbytes)
        return copy

    def prepare(self, x: torch.Tensor, ids: torch.Tensor) -> Graph:
        inputs = self._copy(x.float().unsqueeze(1))
        routes = self._copy(ids.to(torch.int32).contiguous())
        gate_up = self._call("mul_mat_id", self._arena, self._w1, inputs, routes)
        activations = self._call("swiglu", self._arena, gate_up)
        outputs = self._call("mul_mat_id", self._arena, self._w2, activations, routes)
        graph = self._call("new_graph", self._arena)
        self._call("build_forward_expand", graph, outputs)
        shape = (*ids.shape, self._hidden)
        return Graph(self._library, graph, self._call("get_data", outputs), shape, self._threads)


class Plan(ctypes.Structure):
    # Later fields are ggml's own, and it is given room for them.
    _fields_ = (
        ("bytes", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("rest", ctypes.c_byte * 248),
    )


class Graph:
    """One call, planned ahead so that only its computing is timed."""

    def __init__(
        self,
        library: ctypes.CDLL,
        graph: ctypes.c_void_p,
        outputs: ctypes.c_void_p,
        shape: tuple[int, ...],
        threads: int,
    ) -> None:
        self._library = library
        self._graph = graph
        self._outputs = outputs
        self._shape = shape
        library.ggml_graph_plan.restype = Plan
        self._plan = library.ggml_graph_plan(graph, threads, None)
        self._scratch = ctypes.create_string_buffer(self._plan.bytes)
        self._plan.data = ctypes.addressof(self._scratch)

    def run(self) -> None:
        status = self._library.ggml_graph_compute(self._graph, ctypes.byref(self._plan))
        if status != 0:
            raise RuntimeError(f"ggml_graph_compute returned {status}")

    def route_outputs(self) -> torch.Tensor:
        """[T, k, H], before the weighted sum."""
        outputs = torch.empty(self._shape)
        ctypes.memmove(outputs.data_ptr(), self._outputs, outputs.nbytes)
        return outputs
