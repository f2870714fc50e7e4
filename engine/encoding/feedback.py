"""GPTQ's error feedback (arxiv.org/abs/2210.17323): later columns compensate for the rounding of earlier ones.

With H the Hessian and E the error of the weights, the error of the products is tr(E H E'). With H = R R' and R upper
triangular, that is a sum with one square for each column, which depends only on the columns before it. So they are
rounded in turn, each aiming at the value that cancels most of the error so far. Columns go in *panels*, so most of this
is one product.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call

import numpy as np
from scipy.linalg import lapack

from engine.encoding.workers import Each, runs

PANEL = 256  # the longest block of any type
GROUPS = (PANEL, 32, 16, 8, 1)  # columns are reordered only within these: a scale's, or a code's, stay together
_STRIPE = PANEL // 2  # the rows of one task
FLOOR = 0.01  # of the median input's energy, for each input: other text may use what this text left idle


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

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """Those rows times the inverse of the Hessian that was factorised."""
        found, ordered = rows.T[self.order], list(self.panels())
        for panel in reversed(ordered):
            found[: panel.columns.start] -= panel.earlier @ found[panel.columns]
        for panel in ordered:
            part, unit = panel.columns, panel.within.copy()
            np.fill_diagonal(unit, 1)
            found[part] = unit @ (unit.T @ found[part] / panel.within.diagonal()[:, None])
            found[part] -= panel.earlier.T @ found[: part.start]
        return found[np.argsort(self.order)].T


def panels(columns: int) -> list[slice]:
    return runs(columns, PANEL)


def even_feedback(columns: int, energy: float) -> Feedback:
    """For one panel whose inputs are unrelated, and all have that energy."""
    return Feedback(np.arange(columns, dtype=np.int32), energy * np.eye(columns, dtype=np.float32).ravel())


def factorise(
    hessians: Sequence[np.ndarray], scales: Sequence[float], shrinkages: Sequence[float], each: Each
) -> list[Feedback]:
    """Of each Hessian times its scale, with the entries off the diagonal lessened by the share `shrinkage`.

    They need only their upper panels, and are overwritten. All go in step, so that few large ones fill the cores as
    well as many small ones.
    """
    roots = list(map(_Root, hessians, scales, shrinkages))
    for prepare in (_Root.mirror, _Root.reorder):
        each(call, (partial(prepare, root, rows) for root in roots for rows in root.stripes))
    while pending := [root for root in roots if root.panels]:
        stripes = [(root, rows) for root in pending for rows in runs(root.panels[-1].columns.start, _STRIPE)]
        # A corner is one core's work, so it starts first and the stripes go on beside it.
        each(call, [*(root.invert_corner for root in pending), *(partial(root.update, rows) for root, rows in stripes)])
        each(call, (partial(root.finish, rows) for root, rows in stripes))
        for root in pending:
            root.panels.pop()
    return [root.feedback for root in roots]


class _Root:
    """R while it is worked out, a panel at a time from the last."""

    def __init__(self, hessian: np.ndarray, scale: float, shrinkage: float) -> None:
        energy, columns = hessian.diagonal().astype(np.float64), len(hessian)
        energy += FLOOR * (np.median(energy) or energy.mean()) or 1 / columns
        size = sum(part.stop * (part.stop - part.start) for part in panels(columns))
        self.feedback = Feedback(order_of(energy), np.empty(size, np.float32))
        self.panels, self.stripes = list(self.feedback.panels()), runs(columns, _STRIPE)
        self._hessian, self._root = hessian, np.empty_like(hessian)
        self._diagonal, self._off_diagonal = energy / energy.mean(), (1 - shrinkage) / energy.mean()
        self._unit = energy.mean() * scale

    def mirror(self, rows: slice) -> None:
        start = rows.start // PANEL * PANEL
        self._hessian[rows, :start] = self._hessian[:start, rows].T

    def reorder(self, rows: slice) -> None:
        order, stripe = self.feedback.order, self._root[rows]
        np.take(self._hessian[order[rows]], order, 1, stripe, "clip")
        stripe *= np.float32(self._off_diagonal)
        np.fill_diagonal(stripe[:, rows], self._diagonal[order[rows]])

    def update(self, rows: slice) -> None:
        root, part = self._root, self.panels[-1].columns
        root[rows, part] -= root[rows, part.stop :] @ root[part, part.stop :].T

    def invert_corner(self) -> None:
        panel = self.panels[-1]
        self.update(panel.columns)
        corner = np.linalg.cholesky(self._root[panel.columns, panel.columns][::-1, ::-1])[::-1, ::-1]
        self._inverse = lapack.strtri(corner)[0]
        panel.within[:] = (corner.diagonal()[:, None] * self._inverse).T
        np.fill_diagonal(panel.within, corner.diagonal() ** 2 * self._unit)

    def finish(self, rows: slice) -> None:
        panel = self.panels[-1]
        self._root[rows, panel.columns] = found = self._root[rows, panel.columns] @ self._inverse.T
        np.matmul(found, self._inverse, panel.earlier[rows])


def order_of(energy: np.ndarray) -> np.ndarray:
    """A column that comes early has more columns left to take its error. A last panel that is short stays last."""
    columns = np.arange(len(energy))
    keys: list[np.ndarray] = [columns >= len(energy) // PANEL * PANEL]
    for size in GROUPS:
        keys += [-np.bincount(columns // size, energy)[columns // size], columns // size]
    return np.lexsort(keys[::-1]).astype(np.int32)
