"""Whole tensors' bytes in other types, a tile of rows at a time."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import gguf
import numpy as np

from engine.backend import Matrix
from engine.encoding.encoder import Encoding
from engine.encoding.floats import FLOATS, encode_floats
from engine.encoding.grids import GRIDS
from engine.encoding.hessians import HostFactors, SpanFactors, even_factors
from engine.encoding.lattices import LATTICES
from engine.encoding.rows import encode_plainly, pack, round_rows
from engine.encoding.trained import recover
from engine.encoding.waves import WAVES, Wave, one_wave
from engine.encoding.workers import Each, runs

TILE_ROWS = 256


def encodable_types() -> list[str]:
    return [*GRIDS, *LATTICES, *FLOATS]


def row_bytes(columns: int, type_name: str) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return columns // weights * size


def empty_packed(matrix: Matrix, type_name: str) -> np.ndarray:
    return np.empty((*matrix.shape[:-1], row_bytes(matrix.columns, type_name)), np.uint8)


def by_expert(array: np.ndarray) -> np.ndarray:
    """A plain matrix counts as one expert."""
    return array.reshape(-1, *array.shape[-2:])


def decoded(packed: np.ndarray, type_name: str) -> np.ndarray:
    return gguf.dequantize(np.ascontiguousarray(packed), gguf.GGMLQuantizationType[type_name])


def encode(encodings: Sequence[Encoding], tries: int, each: Each) -> list[np.ndarray]:
    """By GPTQ. All the matrices' tiles of a wave are one list of tasks, so that a small one leaves no core idle."""
    rounders = [_Rounder(encoding, tries) for encoding in encodings]
    for wave in range(WAVES):
        tasks = [(rounder, tile) for rounder in rounders for tile in rounder.tiles(wave)]
        for (rounder, tile), felt in zip(tasks, each(lambda task: task[0].fill(task[1]), tasks), strict=True):
            if felt is not None:
                rounder.felt[tile.expert, :, tile.span.columns] += felt
    return [rounder.packed for rounder in rounders]


class _RowTile(NamedTuple):
    wave: Wave
    expert: int
    rows: slice  # of the wave's
    span: SpanFactors


class _Rounder:
    def __init__(self, encoding: Encoding, tries: int) -> None:
        matrix, self._encoding, self._tries = encoding.matrix, encoding, tries
        self._stored, self.packed = by_expert(matrix.data), empty_packed(matrix, encoding.type_name)
        self._waves = encoding.waves or one_wave(matrix.rows)
        rank = self._waves[0].loadings.shape[1]
        self.felt = np.zeros((len(self._stored), rank, matrix.columns), np.float32)  # U' E of the waves so far

    def tiles(self, number: int) -> Iterator[_RowTile]:
        factors, experts = _factors_of(self._encoding), len(self._stored)
        height = TILE_ROWS // (len(self._waves) if experts == 1 else 1)  # so that a wave has tasks for many cores
        for wave, expert in product(self._waves[number : number + 1], range(experts)):
            for rows, span in product(runs(len(wave.rows), height), factors[expert % len(factors)]):
                yield _RowTile(wave, expert, rows, span)

    def fill(self, tile: _RowTile) -> np.ndarray | None:
        """Returns what it adds to `felt`, if a later wave needs that."""
        (wave, expert, part, span), own, kind = tile, self._encoding.matrix.type_name, self._encoding.type_name
        rows, place = wave.rows[part], (expert, wave.rows[part], bytes_of(span.columns, kind))
        values = decoded(self._stored[expert, rows, bytes_of(span.columns, own)], own)
        if kind in FLOATS:  # too fine for feedback to matter
            by_expert(self.packed)[place] = encode_floats(values, kind)
            return None
        aims = values if span.pull is None else values + span.feedback.solve(span.pull[rows])
        moved = aims if wave is self._waves[0] else aims + wave.gains[part] @ self.felt[expert, :, span.columns]
        by_expert(self.packed)[place] = packed = pack(round_rows(moved, kind, span.feedback, self._tries)[0], kind)
        return None if wave is self._waves[-1] else wave.loadings[part].T @ (aims - decoded(packed, kind))


def as_trained(matrix: Matrix, type_name: str) -> np.ndarray | None:
    """The bytes of a matrix that was trained on this type's grid, which no rounding can better."""
    if type_name != "Q4_0":
        return None
    stored, tiles = matrix.data.reshape(-1, matrix.shape[-1]), []
    for rows in runs(len(stored), TILE_ROWS):
        if (tile := recover(decoded(stored[rows], matrix.type_name))) is None:
            return None
        tiles.append(tile)
    return np.concatenate(tiles).reshape(*matrix.shape[:-1], -1)


def encode_as_ggml(matrix: Matrix, type_name: str, importance: np.ndarray | None, each: Each) -> np.ndarray:
    """llama-quantize's bytes. `importance` is each input's mean square, [experts, columns], as in its imatrix."""
    stored, out = by_expert(matrix.data), empty_packed(matrix, type_name)

    def fill(task: tuple[int, slice]) -> None:
        weights = None if importance is None else importance[task[0]]
        by_expert(out)[task] = encode_plainly(decoded(stored[task], matrix.type_name), type_name, weights)

    each(fill, product(range(len(stored)), runs(matrix.rows, TILE_ROWS)))
    return out


def sample_error(encoding: Encoding, sample: np.ndarray, tries: int) -> float:
    stored, factors, total = by_expert(encoding.matrix.data), _factors_of(encoding), 0.0
    for expert in np.unique(sample[:, 0]):
        values = decoded(stored[expert, sample[sample[:, 0] == expert, 1]], encoding.matrix.type_name)
        for span in factors[expert % len(factors)]:
            total += float(round_rows(values[:, span.columns], encoding.type_name, span.feedback, tries)[1].sum())
    return total / len(sample)


def _factors_of(encoding: Encoding) -> HostFactors:
    return encoding.factors or even_factors(encoding.matrix.columns)


def bytes_of(columns: slice, type_name: str) -> slice:
    return slice(row_bytes(columns.start, type_name), row_bytes(columns.stop, type_name))
