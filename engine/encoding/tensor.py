"""Whole tensors: what their inputs were like, and their bytes in another type.

Work is cut into tasks of a fixed shape, each on one thread, so the bytes do not depend on the number of cores.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import gguf
import numba
import numpy as np
from threadpoolctl import threadpool_limits

from engine.backend import Matrix
from engine.encoding import ggml
from engine.encoding.feedback import PANEL, Feedback, factor_count, factorise, panels
from engine.encoding.floats import FLOATS, nearest
from engine.encoding.grids import GRIDS
from engine.encoding.rows import LATTICES, encode_plainly, encode_rows

TILE_ROWS = 512
_SAMPLE_ROWS, _SAMPLE_EXPERTS = 16, 4
_LEAST_SHRINKAGE = 0.2
Each = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]  # a parallel `map`


def encodable_types() -> list[str]:
    return [*GRIDS, *LATTICES, *FLOATS] if ggml.is_available() else [*GRIDS, *FLOATS]


@contextmanager
def workers(most: int) -> Iterator[Each]:
    pool = ThreadPoolExecutor(max(1, min(most, numba.get_num_threads())))
    try:
        with threadpool_limits(1, "blas"):
            yield lambda function, tasks: list(pool.map(function, tasks))
    finally:
        pool.shutdown(cancel_futures=True)


def spans(columns: int, longest: int) -> list[slice]:
    """Runs of whole panels, nearly equal. A column makes up only for others in its span, to bound time and memory."""
    count, whole = -(-columns // longest), -(-columns // PANEL)
    return [slice(*ends) for ends in pairwise(min(columns, whole * i // count * PANEL) for i in range(count + 1))]


def guide_type(columns: int, span: int) -> np.dtype:
    """What encoding needs to know of the inputs of one matrix, or of one expert."""
    factors = sum(factor_count(part.stop - part.start) for part in spans(columns, span))
    return np.dtype([("energy", "<f4", (columns,)), ("order", "<i4", (columns,)), ("factors", "<f4", (factors,))])


@dataclass(frozen=True)
class Guide:
    records: np.ndarray  # of `guide_type`, one for each expert or one for all; it may be a map of a file
    span: int

    def feedback(self, expert: int) -> Iterator[tuple[slice, Feedback]]:
        order, factors = (np.asarray(self.records[name][expert % len(self.records)]) for name in ("order", "factors"))
        used = 0
        for part in spans(len(order), self.span):
            yield part, Feedback(order[part], factors[used : (used := used + factor_count(part.stop - part.start))])

    def importance(self, expert: int) -> np.ndarray:
        """Each input's mean square, as llama.cpp's importance matrix has it."""
        return self.records["energy"][expert % len(self.records)]


class Grams:
    """Sums of the products of each pair of a matrix's inputs."""

    def __init__(self, experts: int, columns: int, span: int) -> None:
        self._columns, self._span, self._spans = columns, span, spans(columns, span)
        self._sums = [np.zeros((experts, *[part.stop - part.start] * 2), np.float32) for part in self._spans]
        self.counts = np.zeros(experts, np.int64)

    def add(self, x: np.ndarray, starts: np.ndarray, each: Each) -> None:
        """Rows `starts[e]` to `starts[e + 1]` of x go to expert e. Only the upper triangle is summed."""

        def add(task: tuple[int, int, slice]) -> None:
            expert, index, panel = task
            rows = x[starts[expert] : starts[expert + 1], self._spans[index]]
            self._sums[index][expert, : panel.stop, panel] += rows[:, : panel.stop].T @ rows[:, panel]

        stripes = [(index, panel) for index, sums in enumerate(self._sums) for panel in panels(sums.shape[1])[::-1]]
        each(add, ((expert, *stripe) for expert in np.flatnonzero(np.diff(starts)) for stripe in stripes))
        self.counts += np.diff(starts)

    def are_finite(self) -> bool:
        return all(np.isfinite(sums.diagonal(0, 1, 2)).all() for sums in self._sums)

    def write_guide(self, records: np.ndarray, each: Each, evenness: float = 0.0) -> None:
        """`evenness` adds that share of the median input's energy to every input, for a matrix that is a table too."""
        guide = Guide(records, self._span)

        def write(task: tuple[int, int]) -> None:
            expert, index = task
            gram, count = self._sums[index][expert], int(self.counts[expert])
            for panel in panels(len(gram)):
                gram[panel, : panel.start] = gram[: panel.start, panel].T
            part, target = list(guide.feedback(expert))[index]
            records["energy"][expert, part] = gram.diagonal() / count if count else 1
            np.fill_diagonal(gram, gram.diagonal() + evenness * np.median(gram.diagonal()))
            factorise(gram, shrinkage(len(gram), count), target)

        each(write, product(range(len(self.counts)), range(len(self._spans))))


def shrinkage(columns: int, samples: int) -> float:
    return _LEAST_SHRINKAGE + (1 - _LEAST_SHRINKAGE) * columns / (columns + samples)


def packed_shape(matrix: Matrix, type_name: str) -> tuple[int, ...]:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return (*matrix.data.shape[:-1], matrix.columns // weights * size)


def encode(matrix: Matrix, type_name: str, guide: Guide, out: np.ndarray, each: Each) -> None:
    """Fill `out`, which has the `packed_shape`."""

    def tile(values: np.ndarray, expert: int) -> np.ndarray:
        return np.hstack([encode_rows(values[:, part], type_name, way)[0] for part, way in guide.feedback(expert)])

    _by_tiles(matrix, tile, out, each)


def encode_as_ggml(matrix: Matrix, type_name: str, guide: Guide | None, out: np.ndarray, each: Each) -> None:
    """The same with llama-quantize's bytes: those that it gives with an importance matrix, if there is a guide."""
    _by_tiles(
        matrix, lambda values, e: encode_plainly(values, type_name, guide.importance(e) if guide else None), out, each
    )


def _by_tiles(matrix: Matrix, tile: Callable[[np.ndarray, int], np.ndarray], out: np.ndarray, each: Each) -> None:
    stored, out = (array.reshape(-1, *array.shape[-2:]) for array in (matrix.data, out))

    def fill(task: tuple[int, int]) -> None:
        expert, rows = task[0], slice(task[1], task[1] + TILE_ROWS)
        out[expert, rows] = tile(_decoded(stored[expert, rows], matrix.type_name), expert)

    each(fill, product(range(len(stored)), range(0, matrix.rows, TILE_ROWS)))


def sample_error(matrix: Matrix, type_name: str, guide: Guide) -> float:
    """The squared error of the products of a few rows, spread over the matrix. Only ratios between types mean much.

    It is infinite where any weight at all is beyond the range of F16, the one float type that has a short range.
    """
    if type_name == "F16" and not _fits_in_f16(matrix):
        return np.inf
    stored = matrix.data.reshape(-1, *matrix.data.shape[-2:])
    rows, total = _spread(matrix.rows, _SAMPLE_ROWS), 0.0
    for expert in _spread(len(stored), _SAMPLE_EXPERTS):
        values = _decoded(stored[expert, rows], matrix.type_name)
        total += sum(
            float(encode_rows(values[:, part], type_name, way)[1].sum()) for part, way in guide.feedback(expert)
        )
    return total


def _fits_in_f16(matrix: Matrix) -> bool:
    stored = matrix.data.reshape(-1, matrix.data.shape[-1])
    tiles = np.array_split(stored, -(-len(stored) // TILE_ROWS))
    peaks = np.array([np.abs(_decoded(tile, matrix.type_name)).max() for tile in tiles])
    return bool(np.isfinite(nearest(peaks, "F16")).all())


def _spread(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(count).permutation(count)[:most])


def _decoded(packed: np.ndarray, type_name: str) -> np.ndarray:
    return gguf.dequantize(np.ascontiguousarray(packed), gguf.GGMLQuantizationType[type_name])
