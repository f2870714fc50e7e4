"""Runs a function of many small operations as one CUDA graph, since launching them takes longer than their work."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_GRAPHS = 4  # each holds its inputs and results


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]


class Replayed:
    """`function(*tensors, *constants)` gives a list of tensors. It must not read a value, or change its inputs."""

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._recordings: dict[Hashable, _Recording] = {}  # the last used comes last
        self._streams: dict[torch.device, torch.cuda.Stream] = {}  # cuBLAS keeps a workspace for each

    def __call__(self, tensors: Sequence[Tensor], *constants: Hashable) -> Sequence[Tensor]:
        place = tensors[0].device
        if place.type != "cuda" or torch.version.hip:  # no AMD GPU has been tried
            return self._function(*tensors, *constants)
        key = place, tuple(x.shape for x in tensors), constants
        with self._lock, torch.cuda.device(place):
            self._recordings[key] = recording = self._recordings.pop(key, None) or self._record(tensors, constants)
            if len(self._recordings) > _MOST_GRAPHS:
                del self._recordings[next(iter(self._recordings))]
            for held, x in zip(recording.inputs, tensors, strict=True):
                held.copy_(x)
            recording.graph.replay()
            return [x.clone() for x in recording.results]  # the graphs share their memory

    def _record(self, tensors: Sequence[Tensor], constants: Sequence[Hashable]) -> _Recording:
        place, graph = tensors[0].device, torch.cuda.CUDAGraph()
        inputs = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        pool = next(
            (other.graph.pool() for other in self._recordings.values() if other.inputs[0].device == place), None
        )
        stream = self._streams.setdefault(place, torch.cuda.Stream())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._function(*inputs, *constants)  # which may compile, and upload tables
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                results = self._function(*inputs, *constants)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return _Recording(graph, inputs, results)
