"""GPTQ's error feedback (arxiv.org/abs/2210.17323): later columns compensate for the rounding of earlier ones.

With H the Hessian and E the error of the weights, the error of the products is tr(E H E'). With H = R R' and R upper
triangular, that is a sum with one square for each column, which depends only on the columns before it. So they are
rounded in turn, each aiming at the value that cancels most of the error so far. Columns go in *panels*, so most of this
is one product.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

PANEL = 256  # the longest block of any type
_GROUPS = (PANEL, 32, 16, 8, 1)  # columns are reordered only within these: a scale's, or a code's, stay together
_FLOOR = 0.01  # of the median input's energy, for each input: other text may use what this text left idle


@dataclass(frozen=True)
class Panel:
    columns: slice  # of the order
    earlier: np.ndarray  # [earlier columns, its own]: the errors of those, times this, move its targets
    within: np.ndarray  # [its own, its own]; row j has what each earlier miss takes off target j, then j's own weight


@dataclass(frozen=True)
class Feedback:
    order: np.ndarray  # int32 [columns], those with most energy first
    factors: np.ndarray  # float32, flat: each panel's `earlier`, then its `within`

    def panels(self) -> Iterator[Panel]:
        used = 0
        for part in panels(len(self.order)):
            width = part.stop - part.start
            both = self.factors[used : (used := used + part.stop * width)].reshape(part.stop, width)
            yield Panel(part, both[: part.start], both[part.start :])


def panels(columns: int) -> list[slice]:
    return [slice(start, min(start + PANEL, columns)) for start in range(0, columns, PANEL)]


def factor_count(columns: int) -> int:
    return sum(part.stop * (part.stop - part.start) for part in panels(columns))


def factorise(hessian: np.ndarray, shrinkage: float, feedback: Feedback) -> None:
    """Fill `feedback` from a symmetric `hessian`, whose entries off the diagonal are lessened by the share `shrinkage`.

    Correlations seen in a short text are partly chance, and rounding that relies on them does worse on other text.
    """
    energy = hessian.diagonal().astype(np.float64)
    energy += _FLOOR * (np.median(energy) or energy.mean()) or 1
    feedback.order[:] = order = _order(energy)
    energy, columns = energy[order], len(order)
    root = np.empty((columns, columns), np.float32)
    for part in panels(columns):  # by panels, so that there is no third copy
        np.take(hessian[order[part]], order, 1, root[part])
    root *= (1 - shrinkage) / energy.mean()
    np.fill_diagonal(root, energy / energy.mean())
    for panel in reversed(list(feedback.panels())):
        part = panel.columns
        left = root[: part.stop, part] - root[: part.stop, part.stop :] @ root[part, part.stop :].T
        corner = np.linalg.cholesky(left[part][::-1, ::-1])[::-1, ::-1]
        inverse = lapack.strtri(corner)[0]
        root[: part.start, part] = left[: part.start] @ inverse.T
        panel.earlier[:] = root[: part.start, part] @ inverse
        panel.within[:] = (corner.diagonal()[:, None] * inverse).T
        np.fill_diagonal(panel.within, corner.diagonal() ** 2 * energy.mean())


def _order(energy: np.ndarray) -> np.ndarray:
    """A column that comes early has more columns left to take its error. A last panel that is short stays last."""
    columns = np.arange(len(energy))
    keys: list[np.ndarray] = [columns >= len(energy) // PANEL * PANEL]
    for size in _GROUPS:
        keys += [-np.bincount(columns // size, energy)[columns // size], columns // size]
    return np.lexsort(keys[::-1]).astype(np.int32)
