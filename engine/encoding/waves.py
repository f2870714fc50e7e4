"""Error feedback across a matrix's rows: they are rounded in *waves*, and each cancels what it can of those before.

The loss feels an error E as tr(G E H E'), with G the Fisher matrix of the products (arxiv.org/abs/2505.22988). G is
taken to be a diagonal plus U U', where U has few columns, so the earlier waves matter only through U' E. U comes from a
Nystrom sketch, which is G times fixed probes, so nothing as large as G is ever summed or kept.
"""

from dataclasses import dataclass

import numpy as np

WAVES = 4
RANK = 64
_SHRINKAGE = 0.2  # of U U', towards the diagonal
_FLOOR = 1e-3  # of the median row's weight, for each row
_FAINTEST = 1e-5  # of the sketch's directions, beside the strongest; float32 cannot tell fainter ones


@dataclass(frozen=True, eq=False)
class Wave:
    rows: np.ndarray  # rising
    loadings: np.ndarray  # float32 [rows, rank]: their part of U
    gains: np.ndarray  # the same shape: times the earlier waves' U' E, it is what their weights should grow by


def one_wave(rows: int) -> list[Wave]:
    """With no feedback."""
    return [Wave(np.arange(rows), *np.zeros((2, rows, 0), np.float32))]


def probes(rows: int) -> np.ndarray:
    """float32 [rows, rank]."""
    return np.random.default_rng(rows).choice(np.array([-1, 1], np.float32), (rows, min(RANK, rows // 2)))


def waves_of(diagonal: np.ndarray, sketch: np.ndarray) -> list[Wave]:
    """From G's diagonal, and G times the probes. The rows that are felt most come first, to be made up for."""
    if not (unit := float(diagonal.max())) or len(diagonal) < WAVES:
        return one_wave(len(diagonal))
    diagonal, sketch = diagonal.astype(np.float64) / unit, sketch.astype(np.float64) / unit
    core = probes(len(diagonal)).T @ sketch
    strengths, directions = np.linalg.eigh((core + core.T) / 2)
    seen = strengths > _FAINTEST * strengths[-1]
    loadings = sketch @ directions[:, seen] * np.sqrt((1 - _SHRINKAGE) / strengths[seen])
    rest = np.maximum(diagonal - np.square(loadings).sum(1), _SHRINKAGE * diagonal)
    rest += _FLOOR * (np.median(diagonal) or diagonal.mean())
    waves, coupling = list[Wave](), np.eye(seen.sum())
    for rows in map(np.sort, reversed(np.array_split(np.argsort(-diagonal, kind="stable"), WAVES))):
        freedom = loadings[rows] / rest[rows, None]
        coupling += loadings[rows].T @ freedom  # of this wave and all that follow it, which share the work
        gains = np.linalg.solve(coupling, freedom.T).T
        waves.insert(0, Wave(rows, loadings[rows].astype(np.float32), gains.astype(np.float32)))
    return waves
