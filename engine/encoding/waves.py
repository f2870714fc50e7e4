"""Error feedback across a matrix's rows: they are rounded in *waves*, and each cancels what it can of those before.

The loss feels an error E as tr(G E H E'), with G the Fisher matrix of the products (arxiv.org/abs/2505.22988). Rows are
felt together where they belong to one attention head. So G is kept only within *bundles* of neighbouring rows, and a
wave takes a few rows from every bundle.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.encoding.workers import runs

WAVES = 16
_LARGEST_BUNDLE = 128
_SHRINKAGE = 0.2  # of G, towards its diagonal. Less gains nothing on other text, and makes `felt` too hopeful.
_FLOOR = 1e-3  # of the median row's weight, for each row


@dataclass(frozen=True, eq=False)
class Wave:
    places: np.ndarray  # int [bundles, rows]: its rows, each within its bundle
    gains: np.ndarray  # float32 [bundles, rows, earlier rows]: times those rows' errors, what its own should grow by
    felt: np.ndarray  # [bundles, rows]: the weight of a row's error, once later waves have made up for it


def bundle_size(rows: int) -> int:
    return math.gcd(rows, _LARGEST_BUNDLE)


def one_wave(rows: int) -> list[Wave]:
    """With no feedback."""
    return [Wave(np.zeros((rows, 1), np.intp), np.zeros((rows, 1, 0), np.float32), np.ones((rows, 1)))]


def waves_of(fisher: np.ndarray) -> list[Wave]:
    """From G: [bundles, size, size]. The rows that are felt most come first, to be made up for."""
    (bundles, size, _), diagonal = fisher.shape, fisher.diagonal(0, 1, 2).astype(np.float64)
    order = np.argsort(-diagonal, 1, kind="stable")
    shrunk = (1 - _SHRINKAGE) * fisher.astype(np.float64)
    shrunk[:, range(size), range(size)] = diagonal + _FLOOR * (np.median(diagonal) or diagonal.mean() or 1e-30)
    last_first = shrunk[np.arange(bundles)[:, None, None], order[:, ::-1, None], order[:, None, ::-1]]
    root = np.linalg.cholesky(last_first)[:, ::-1, ::-1]  # upper triangular, as in `feedback.py`

    def wave(part: slice) -> Wave:
        own, earlier = root[:, part, part], root[:, : part.start, part]
        return Wave(order[:, part], np.linalg.solve(own.mT, earlier.mT).astype(np.float32), np.square(own).sum(2))

    return [wave(part) for part in runs(size, -(-size // WAVES))]


def size_of(waves: Sequence[Wave]) -> int:
    """The rows in a bundle."""
    return sum(wave.places.shape[1] for wave in waves)


def rows_of(waves: Sequence[Wave]) -> list[np.ndarray]:
    """For each wave, its rows of the matrix: int [bundles, rows]."""
    return [wave.places + size_of(waves) * np.arange(len(wave.places))[:, None] for wave in waves]


def within(waves: Sequence[Wave], rows: slice) -> list[Wave]:
    """The waves of some whole bundles, as if those rows were a matrix."""
    bundles = slice(rows.start // size_of(waves), rows.stop // size_of(waves))
    return [Wave(wave.places[bundles], wave.gains[bundles], wave.felt[bundles]) for wave in waves]


def felt_by_row(waves: Sequence[Wave]) -> np.ndarray:
    rows, felt = np.hstack(rows_of(waves)).ravel(), np.hstack([wave.felt for wave in waves]).ravel()
    return felt[np.argsort(rows)]
