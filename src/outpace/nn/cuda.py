"""Pinned memory and CUDA graphs, which make small networks fast on a GPU.

A small kernel takes less time to run than Python takes to launch it. A graph launches many at once.
"""

from __future__ import annotations

import gc
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from outpace.utils.jit import Array

_WARM_UP_RUNS = 2  # Libraries choose kernels and allocate on first use, which cannot be recorded.
# Before PyTorch 2.7, no graph can be replayed while any thread is recording one.
_GRAPH_LOCK = threading.Lock()


def to_device(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda" and tensor.numel():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_numpy(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Array]:
    """Copy the tensors to the CPU, and wait only once for all of them."""
    is_cuda = device.type == "cuda"
    copies = {k: t.detach().to("cpu", copy=True, non_blocking=is_cuda) for k, t in tensors.items()}
    if is_cuda:
        torch.cuda.current_stream(device).synchronize()
    return {name: tensor.numpy() for name, tensor in copies.items()}


def _record(
    work: Callable[[], Tensor], stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Record a graph. Graphs that run at once need a stream each, or they share cuBLAS's memory."""
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_RUNS):
            work()
        stream.synchronize()
        with _GRAPH_LOCK, _no_garbage_collection():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
    return graph, result


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an old graph in the middle of a recording would break the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphedStep:
    """A gradient step, padded to `rows` rows. Its first input is the row weights: 0 for padding."""

    def __init__(self, step: Callable[..., Tensor], rows: int, written: Iterable[Tensor]) -> None:
        """`written` lists the tensors that a step writes to. They are restored after recording."""
        self._step, self._rows, self._written = step, rows, list(written)
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not self._inputs or len(inputs[0]) > len(self._inputs[0]):
            self._record_for(inputs)
        self._inputs[0].zero_()
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed[: len(given)].copy_(given)
        with _GRAPH_LOCK:
            self._graph.replay()
        return self._result.clone()

    def _record_for(self, inputs: Sequence[Tensor]) -> None:
        if self._inputs:  # Rollouts vary in size, so leave room for a larger one.
            self._rows = len(inputs[0]) * 5 // 4
        padding = max(0, self._rows - len(inputs[0]))
        self._inputs = [t.new_zeros(len(t) + padding, *t.shape[1:]) for t in inputs]
        originals = [tensor.detach().clone() for tensor in self._written]
        stream = torch.cuda.Stream(inputs[0].device)
        self._graph, self._result = _record(partial(self._step, *self._inputs), stream)
        for tensor, saved in zip(self._written, originals, strict=True):
            tensor.detach().copy_(saved)


class GraphedForward:
    """A forward pass from NumPy to NumPy, with a graph for each of a few batch sizes."""

    def __init__(
        self,
        forward: Callable[..., Tensor],
        examples: Sequence[Array],
        outputs: int,
        stream: torch.cuda.Stream,
    ) -> None:
        """The `examples` have as many rows as the largest call."""
        most = len(examples[0])
        self._sizes = sorted({min(4**power, most) for power in range(most.bit_length() + 1)})
        self._stream = stream
        inputs = [torch.from_numpy(np.zeros_like(example)).pin_memory() for example in examples]
        result = torch.zeros(most, outputs, dtype=torch.float32, device="cpu").pin_memory()

        def work(size: int) -> Tensor:
            on_device = (t[:size].to(stream.device, non_blocking=True) for t in inputs)
            return result[:size].copy_(forward(*on_device), non_blocking=True)

        self._graphs = [_record(partial(work, size), stream)[0] for size in self._sizes]
        self._inputs, self._result = [tensor.numpy() for tensor in inputs], result.numpy()

    def __call__(self, arrays: Sequence[Array]) -> Array:
        """The caller must be on the graph's stream. The result is valid until the next call."""
        rows = len(arrays[0])
        for pinned, array in zip(self._inputs, arrays, strict=True):
            pinned[:rows] = array
        with _GRAPH_LOCK:
            self._graphs[bisect_left(self._sizes, rows)].replay()
        self._stream.synchronize()
        return self._result[:rows]
