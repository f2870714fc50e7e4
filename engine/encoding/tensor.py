"""Whole tensors' bytes in other types, a tile of rows at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from operator import call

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
from engine.encoding.waves import one_wave, rows_of, within
from engine.encoding.workers import Each, runs

TILE_ROWS = 256  # whole bundles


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
    """By GPTQ. All the matrices' tiles are one list of tasks, so that a small one leaves no core idle."""
    rounders = [_Rounder(encoding, tries) for encoding in encodings]
    each(call, (partial(rounder.fill, *tile) for rounder in rounders for tile in rounder.tiles()))
    return [rounder.packed for rounder in rounders]


class _Rounder:
    def __init__(self, encoding: Encoding, tries: int) -> None:
        matrix, self._encoding, self._tries = encoding.matrix, encoding, tries
        self._stored, self.packed = by_expert(matrix.data), empty_packed(matrix, encoding.type_name)
        self._waves = encoding.waves or one_wave(matrix.rows)

    def tiles(self) -> Iterator[tuple[int, slice, SpanFactors]]:
        factors = _factors_of(self._encoding)
        for expert, rows in product(range(len(self._stored)), runs(self._encoding.matrix.rows, TILE_ROWS)):
            for span in factors[expert % len(factors)]:
                yield expert, rows, span

    def fill(self, expert: int, tile: slice, span: SpanFactors) -> None:
        own, kind = self._encoding.matrix.type_name, self._encoding.type_name
        values = decoded(self._stored[expert, tile, bytes_of(span.columns, own)], own)
        out = by_expert(self.packed)[expert, tile, bytes_of(span.columns, kind)]
        if kind in FLOATS:  # too fine for feedback to matter
            out[:] = encode_floats(values, kind)
            return
        aims = values if span.pull is None else values + span.feedback.solve(span.pull[tile])
        waves, errors = within(self._waves, tile), list[np.ndarray]()
        for wave, rows in zip(waves, rows_of(waves), strict=True):
            moved = aims[rows] + wave.gains @ np.concatenate(errors, 1) if errors else aims[rows]
            rounded, _ = round_rows(moved.reshape(rows.size, -1), kind, span.feedback, self._tries)
            out[rows.ravel()] = pack(rounded, kind)
            if wave is not waves[-1]:
                errors.append(aims[rows] - decoded(out[rows], kind))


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


def row_errors(encoding: Encoding, sample: np.ndarray, tries: int) -> np.ndarray:
    stored, factors, errors = by_expert(encoding.matrix.data), _factors_of(encoding), np.zeros(len(sample))
    for expert in np.unique(sample[:, 0]):
        own = sample[:, 0] == expert
        values = decoded(stored[expert, sample[own, 1]], encoding.matrix.type_name)
        for span in factors[expert % len(factors)]:
            errors[own] += round_rows(values[:, span.columns], encoding.type_name, span.feedback, tries)[1]
    return errors


def _factors_of(encoding: Encoding) -> HostFactors:
    return encoding.factors or even_factors(encoding.matrix.columns)


def bytes_of(columns: slice, type_name: str) -> slice:
    return slice(row_bytes(columns.start, type_name), row_bytes(columns.stop, type_name))
