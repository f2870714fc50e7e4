"""The encoder that works on the CPU's cores. What it is given on another device, it copies back."""

from collections.abc import Sequence

import numpy as np

from engine.backend import Array, Backend, Routing
from engine.encoding.encoder import Encoding, HessianShape, InputTotals
from engine.encoding.hessians import HostFactors, HostHessians
from engine.encoding.peaks import Peak, highest, peak_of
from engine.encoding.tensor import encode, row_errors
from engine.encoding.workers import Each, runs

_METERED_ROWS = 64


class HostEncoder:
    def __init__(self, ops: Backend, each: Each) -> None:
        self._ops, self._each = ops, each

    def meter(self, experts: int, columns: int) -> "_HostMeter":
        return _HostMeter(self._ops, self._each, experts, columns)

    def hessians(self, shape: HessianShape) -> "_FetchedHessians":
        return _FetchedHessians(self._ops, HostHessians(shape, self._each))

    def encode(self, encodings: Sequence[Encoding], tries: int) -> list[np.ndarray]:
        return encode(encodings, tries, self._each)

    def errors(self, encodings: Sequence[Encoding], samples: Sequence[np.ndarray], tries: int) -> list[np.ndarray]:
        return self._each(lambda task: row_errors(task[0], task[1], tries), zip(encodings, samples, strict=True))


def _starts(ops: Backend, x: Array, routing: Routing | None) -> np.ndarray:
    return np.array([0, len(x)]) if routing is None else ops.download(routing.starts)


class _HostMeter:
    def __init__(self, ops: Backend, each: Each, experts: int, columns: int) -> None:
        self._ops, self._each, self._peak = ops, each, Peak()
        self._squares, self._counts = np.zeros((experts, columns), np.float32), np.zeros(experts, np.int64)

    def add(self, x: Array, routing: Routing | None) -> None:
        starts = _starts(self._ops, x, routing)
        by_expert = enumerate(np.split(self._ops.download(x), starts[1:-1]))
        tasks = [(expert, own[rows]) for expert, own in by_expert for rows in runs(len(own), _METERED_ROWS)]
        found = self._each(lambda task: (np.einsum("ij,ij->j", task[1], task[1]), peak_of(task[1])), tasks)
        for (expert, _), (squares, _) in zip(tasks, found, strict=True):
            self._squares[expert] += squares
        self._peak = highest([self._peak, *(peak for _, peak in found)])
        self._counts += np.diff(starts)

    def totals(self) -> InputTotals:
        return InputTotals(self._squares, self._counts, self._peak)


class _FetchedHessians:
    def __init__(self, ops: Backend, sums: HostHessians) -> None:
        self._ops, self._sums = ops, sums

    def add(self, x: Array, routing: Routing | None, weights: Array | None = None, misses: Array | None = None) -> None:
        download = self._ops.download
        weights, misses = (None if array is None else download(array) for array in (weights, misses))
        if routing is not None:
            by_token, sources, gates = download(routing.weights), download(routing.sources), np.empty(len(x), "f4")
            gates[download(routing.slots)] = by_token
            weights = np.square(gates) * (1 if weights is None else weights[sources])
            if misses is not None:
                totals = np.maximum(np.square(by_token).sum(1), np.finfo(np.float32).tiny)
                misses = misses[sources] * (gates / totals[sources])[:, None]
        self._sums.add(download(x), _starts(self._ops, x, routing), weights, misses)

    def rescale(self, scales: np.ndarray) -> None:
        self._sums.rescale(scales)

    def factorise(self) -> HostFactors:
        return self._sums.factorise()
