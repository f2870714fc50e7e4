"""Whole tensors' bytes in other types, a tile of rows at a time."""

from collections.abc import Sequence
from itertools import product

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
    """By GPTQ. All the matrices' tiles are one list of tasks, so that a small one leaves no core idle."""
    found = [empty_packed(one.matrix, one.type_name) for one in encodings]
    stored = [by_expert(one.matrix.data) for one in encodings]

    def fill(task: tuple[int, int, slice, SpanFactors]) -> None:
        number, expert, rows, span = task
        own, kind = encodings[number].matrix.type_name, encodings[number].type_name
        values = decoded(stored[number][expert, rows, bytes_of(span.columns, own)], own)
        if kind in FLOATS:  # too fine for feedback to matter
            packed = encode_floats(values, kind)
        else:
            aims = values if span.pull is None else values + span.feedback.solve(span.pull[rows])
            packed = pack(round_rows(aims, kind, span.feedback, tries)[0], kind)
        by_expert(found[number])[expert, rows, bytes_of(span.columns, kind)] = packed

    tasks = [
        (number, expert, rows, span)
        for number, factors in enumerate(map(_factors_of, encodings))
        for expert, rows in product(range(len(stored[number])), runs(stored[number].shape[1], TILE_ROWS))
        for span in factors[expert % len(factors)]
    ]
    each(fill, tasks)
    return found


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
