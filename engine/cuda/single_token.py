"""One token at a time: kernels that suit a single row, recorded once as a graph and replayed with one call."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from engine.backend import Backend, Batch, Heads, Matrix, Past, Routing
from engine.cuda.backend import CudaBackend
from engine.cuda.device import DeviceArray as Array
from engine.cuda.device import Launch
from engine.cuda.kernels import attention, weights
from engine.cuda.kernels.thread import Output
from engine.cuda.layout import MAX_THREADS, TILE, WARP, round_up
from surgery.support.console import human_bytes, say

_MOST_PARTS = 256


def capture(ops: CudaBackend, step: Callable[[Backend], Array]) -> Callable[[], np.ndarray]:
    """A graph needs every weight at a fixed address. Where they do not fit, each token is queued anew."""
    try:
        return _Recorder(ops).record(step)
    except MemoryError:
        pass  # left before going on, so that the exception lets go of the recorder and of what it holds
    say(
        f"The model does not fit in {human_bytes(ops.memory.budget)} of GPU memory. Its first blocks stay there and "
        "the rest are sent again for every token, so --device cpu may be faster."
    )
    single = _SingleRow(ops.device, ops.memory)
    return lambda: single.download(step(single))


class _SingleRow(CudaBackend):
    def matmul(self, x: Array, matrix: Matrix, routing: Routing | None = None) -> Array:
        out, panels = self.empty((len(x), matrix.rows)), self.memory.panels(matrix)
        x = self._padded(x, len(x), panels[0].depth)
        for panel in panels:
            bias = None if matrix.bias is None else matrix.bias[panel.first :]
            rounds = -(-panel.blocks // (MAX_THREADS // TILE))  # as few slices as finish in this many leave none idle
            with self.memory.using(panel) as tiles:
                self._launch(
                    weights.multiply_vector,
                    len(x) * -(-panel.rows // TILE),
                    round_up(-(-panel.blocks // rounds) * TILE, WARP),
                    *(panel.type_name, tiles, x, routing and routing.experts, bias, out.flat(panel.first)),
                    *(len(x), panel.rows, matrix.rows, panel.blocks, panel.block_bytes, panel.block_weights),
                )
                self._keep(panel.holders)
        return out

    def _keep(self, holders: Any) -> None:
        """Nothing outlasts the token."""

    def attend(self, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None) -> Array:
        """One row has too few heads to fill a GPU, so each head's keys are dealt out too."""
        assert past is not None
        parts = min(_MOST_PARTS, math.isqrt(2 * past.keys.shape[1]))
        sums, states = self.empty((heads.count, parts, heads.size)), self.empty((heads.count, parts, 2))
        self._attend(q, k, v, batch, heads, past, sums, states, parts)
        out = self.empty(q.shape)
        self._launch_threads(attention.merge, out.size, sums, states, out, heads.count, parts, heads.size)
        return out


class _Recorder(_SingleRow):
    """Keeps launches instead of queueing them. Their arrays and weights stay in place for as long as it lives."""

    def __init__(self, ops: CudaBackend) -> None:
        super().__init__(ops.device, ops.memory)
        self._launches: list[Launch] = []
        self._lookups: list[Callable[[], None]] = []

    def _queue(self, launch: Launch) -> None:
        self._launches.append(launch)

    def _keep(self, holders: Any) -> None:
        holders.add(self)

    def _fill_rows(self, rows: Array, table: Matrix, ids: Array) -> None:
        self._lookups.append(partial(CudaBackend(self.device, self.memory)._fill_rows, rows, table, ids))

    def record(self, step: Callable[[Backend], Array]) -> Callable[[], np.ndarray]:
        result = step(self)
        queue_all = self.device.graph(self._launches, dependencies(self._launches))

        def replay() -> np.ndarray:
            for look_up in self._lookups:
                look_up()
            queue_all()
            return self.download(result)

        return replay


@cache
def _written(kernel: Callable[..., None]) -> list[bool]:
    return [parameter.annotation is Output for parameter in inspect.signature(kernel).parameters.values()]


def dependencies(launches: Sequence[Launch]) -> list[list[int]]:
    """For each launch, those that must end first. The rest, such as the three projections, can run side by side."""
    writer: dict[Any, int] = {}
    readers, needs = defaultdict[Any, list[int]](list), []
    for index, launch in enumerate(launches):
        earlier = set[int]()
        for argument, is_written in zip(launch.arguments, _written(launch.kernel), strict=True):
            if not isinstance(argument, Array):
                continue
            earlier.add(writer.get(argument.owner, index))
            if is_written:
                earlier.update(readers.pop(argument.owner, ()))
                writer[argument.owner] = index
            else:
                readers[argument.owner].append(index)
        needs.append(sorted(earlier - {index}))
    return needs
