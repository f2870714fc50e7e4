"""A whole tensor's bytes in another type, a tile of rows at a time."""

from collections.abc import Callable
from itertools import product

import gguf
import numpy as np

from engine.backend import Matrix
from engine.encoding.floats import FLOATS, nearest
from engine.encoding.grids import GRIDS
from engine.encoding.hessians import HessianFactors
from engine.encoding.lattices import LATTICES
from engine.encoding.rows import encode_plainly, pack, round_rows
from engine.encoding.workers import Each

TILE_ROWS = 512
_SAMPLE_ROWS, _SAMPLE_EXPERTS = 16, 4


def encodable_types() -> list[str]:
    return [*GRIDS, *LATTICES, *FLOATS]


def packed_shape(matrix: Matrix, type_name: str) -> tuple[int, ...]:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return (*matrix.data.shape[:-1], matrix.columns // weights * size)


def encode(matrix: Matrix, type_name: str, factors: HessianFactors, out: np.ndarray, each: Each) -> None:
    """Fill `out`, which has the `packed_shape`, by GPTQ."""

    def tile(values: np.ndarray, expert: int) -> np.ndarray:
        rounded = (round_rows(values[:, part], type_name, way)[0] for part, way in factors.feedback(expert))
        return np.hstack([pack(span, type_name) for span in rounded])

    _by_tiles(matrix, tile, out, each)


def encode_as_ggml(matrix: Matrix, type_name: str, factors: HessianFactors | None, out: np.ndarray, each: Each) -> None:
    """The same with llama-quantize's bytes: those that it gives with an importance matrix, if there are factors."""
    _by_tiles(
        matrix,
        lambda values, e: encode_plainly(values, type_name, factors.importance(e) if factors else None),
        out,
        each,
    )


def _by_tiles(matrix: Matrix, tile: Callable[[np.ndarray, int], np.ndarray], out: np.ndarray, each: Each) -> None:
    stored, out = (array.reshape(-1, *array.shape[-2:]) for array in (matrix.data, out))

    def fill(task: tuple[int, int]) -> None:
        expert, rows = task[0], slice(task[1], task[1] + TILE_ROWS)
        out[expert, rows] = tile(_decoded(stored[expert, rows], matrix.type_name), expert)

    each(fill, product(range(len(stored)), range(0, matrix.rows, TILE_ROWS)))


def sample_error(matrix: Matrix, type_name: str, factors: HessianFactors) -> float:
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
            float(round_rows(values[:, part], type_name, way)[1].sum()) for part, way in factors.feedback(expert)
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
