"""The Hessian of a matrix's squared error (the sum of x x' over its inputs), and the factors that GPTQ needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, pairwise, product
from typing import Any

import numpy as np

from engine.encoding.encoder import HessianShape
from engine.encoding.feedback import PANEL, Feedback, even_feedback, factorise, panels
from engine.encoding.operands import Operand, add_product
from engine.encoding.workers import Each, runs

LEAST_SHRINKAGE = 0.2
ABSORBED = 0.75  # of the misses that the inputs can explain; the rest of that is chance, on other text
# Times the median weight: the most that a row counts for when samples are counted. The token that attention rests on
# can outweigh the rest of its window together, and a whole text would then seem one sample for each window.
HEAVIEST = 100
# A row with this many times the median row's energy is a *massive activation*. It is nearly the same in every text, so
# its correlations are no chance. Were they shrunk, its loud inputs could not make up for each other's rounding, and the
# quiet ones' weights would be moved far to do so.
MASSIVE = 1e4
LOUDEST = 1e6  # times the median row's weighted energy: the most that one counts for, so that the rest still count
_LEAST_SHRUNK = 0.01  # of each input's energy, to keep the Hessian positive definite in float32
FACTORISED_AT_ONCE = 1 << 26  # entries; each is copied meanwhile
_TILE = 2 * PANEL  # the side of one task's sums; a square reads least for its work
_BORROWED_ROWS, _MEASURED_ROWS = 64, 128  # of one task


def spans(columns: int, longest: int) -> list[slice]:
    """Runs of whole panels, nearly equal. Error feedback stays within one, to bound time and memory."""
    count, whole = -(-columns // longest), -(-columns // PANEL)
    return [slice(*ends) for ends in pairwise(min(columns, whole * i // count * PANEL) for i in range(count + 1))]


def shrinkage(columns: int, samples: float) -> float:
    """Correlations seen in a short text are partly chance, and rounding that trusts them does worse on other text."""
    return LEAST_SHRINKAGE + (1 - LEAST_SHRINKAGE) * columns / (columns + samples)


def unshrunk(energy: Any, massive: Any) -> Any:
    """The part of each input's energy whose correlations are trusted, given the part that massive activations made."""
    return massive.clip(max=(1 - _LEAST_SHRUNK) * energy)


def sample_count(weights: Any) -> Any:
    """How many equal rows would be as good as the weighted ones.

    `weights` is [..., 3], on any device: the sums of the rows' weights, of those capped, and of their squares.
    """
    capped, squares = weights[..., 1], weights[..., 2]
    return capped * capped / (squares + (squares == 0))


def borrowed_shares(weights: Any, columns: int) -> Any:
    """Of all experts' sums. Each expert gets as many more rows as there are columns, of its own usual weight."""
    own, pooled = (sums[..., 0] / sample_count(sums).clip(1) for sums in (weights, weights.sum(0)))
    total = weights[:, 0].sum()
    return columns * (own + (own == 0) * pooled) / (total + (total == 0))


def absorbed_share(shrunk_by: Any, span_count: int) -> Any:
    """A shrunk Hessian would overshoot where inputs move together, and no span sees what the others make up for."""
    return ABSORBED * (1 - shrunk_by) / span_count


@dataclass(frozen=True)
class SpanFactors:
    """Of one expert's Hessian over one span, scaled so that the traces of all its spans add up to 1."""

    columns: slice
    feedback: Feedback
    pull: np.ndarray | None = None  # [rows, columns]: times the inverse Hessian, it is what the weights should grow by


HostFactors = Sequence[Sequence[SpanFactors]]  # by expert, or one for all, and by span


def even_factors(columns: int) -> HostFactors:
    return [[SpanFactors(part, even_feedback(part.stop - part.start, 1 / columns)) for part in panels(columns)]]


class HostHessians:
    def __init__(self, shape: HessianShape, each: Each) -> None:
        self._shape, self._each, self._spans = shape, each, spans(shape.columns, shape.span)
        widths, experts = [part.stop - part.start for part in self._spans], range(shape.experts)
        self._sums = {(e, i): np.zeros((n, n), np.float32) for e in experts for i, n in enumerate(widths)}
        self._pulls = np.zeros((shape.experts, shape.rows, shape.columns), np.float32)
        self._weights = np.zeros((shape.experts, 3))  # as `sample_count` takes them
        self._massive = np.zeros((shape.experts, shape.columns), np.float32)  # their part of the diagonal

    def add(self, x: np.ndarray, starts: np.ndarray, weights: np.ndarray | None, misses: np.ndarray | None) -> None:
        """Rows `starts[e]` to `starts[e + 1]` go to expert e. Each has a weight and a miss."""
        if not len(x):
            return
        owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        weights = self._set_apart_massive(x, owners, np.ones(len(x), np.float32) if weights is None else weights)
        capped = np.minimum(weights, HEAVIEST * np.median(weights) or np.inf)
        for totals, own in zip(self._weights.T, (weights, capped, np.square(capped)), strict=True):
            totals += np.bincount(owners, own, len(totals))
        rows = {
            expert: slice(starts[expert], starts[expert + 1]) for expert in np.flatnonzero(np.diff(starts)).tolist()
        }
        inputs = Operand.of_each(x, weights, rows, self._each)
        missed = {} if misses is None else Operand.of_each(misses, weights, rows, self._each)

        def tasks(expert: int) -> Iterator[tuple[np.ndarray, Operand, Operand]]:
            own = inputs[expert]
            for index, part in enumerate(self._spans):
                sums, within = self._sums[expert, index], own[part]
                tiles = [(tile, within[tile]) for tile in runs(len(sums), _TILE)]
                for (up, left), (across, right) in combinations_with_replacement(tiles, 2):  # the upper triangle
                    yield sums[up, across], left, right
            if missed:
                for up, across in product(runs(self._shape.rows, _TILE), runs(self._shape.columns, _TILE)):
                    yield self._pulls[expert, up, across], missed[expert][up], own[across]

        self._each(lambda task: add_product(*task), (task for expert in rows for task in tasks(expert)))

    def _set_apart_massive(self, x: np.ndarray, owners: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the weights, with theirs held to `LOUDEST`."""
        lengths = np.concatenate(self._each(lambda rows: np.vecdot(x[rows], x[rows]), runs(len(x), _MEASURED_ROWS)))
        weights = weights.copy()
        rows = np.flatnonzero(lengths > (MASSIVE * np.median(lengths) or np.inf))
        weights[rows] = np.minimum(weights[rows], (LOUDEST * np.median(weights * lengths) or np.inf) / lengths[rows])
        np.add.at(self._massive, owners[rows], np.square(x[rows]) * weights[rows, None])
        return weights

    def rescale(self, scales: np.ndarray) -> None:
        self._massive *= np.square(scales)

        def multiply(task: tuple[int, int, slice]) -> None:
            expert, index, rows = task
            own = scales[expert % len(scales), self._spans[index]]
            self._sums[expert, index][rows] *= own[rows, None] * own

        self._each(multiply, ((*key, rows) for key, sums in self._sums.items() for rows in runs(len(sums), PANEL)))

    def factorise(self) -> HostFactors:
        """Each sum is dropped as soon as it is factorised."""
        shape, samples = self._shape, sample_count(self._weights)
        if shape.pooled:
            self._borrow(borrowed_shares(self._weights, shape.columns))
            samples += shape.columns
        traces = np.zeros(shape.experts)
        for (expert, _), sums in self._sums.items():
            np.fill_diagonal(sums, sums.diagonal() + shape.evenness * np.median(sums.diagonal()))
            traces[expert] += sums.trace(dtype=np.float64)
        scales, found = 1 / np.where(traces, traces, 1), dict[tuple[int, int], Feedback]()
        at_once = max(1, FACTORISED_AT_ONCE // max(sums.size for sums in self._sums.values()))
        while keys := list(self._sums)[:at_once]:
            hessians = [self._sums.pop(key) for key in keys]
            shrinkages = [shrinkage(len(sums), samples[e]) for sums, (e, _) in zip(hessians, keys, strict=True)]
            for sums, shrunk_by, (expert, index) in zip(hessians, shrinkages, keys, strict=True):
                trusted = unshrunk(sums.diagonal(), self._massive[expert, self._spans[index]])
                np.fill_diagonal(sums, sums.diagonal() - shrunk_by * trusted)
            made = factorise(hessians, [scales[expert] for expert, _ in keys], shrinkages, self._each)
            found.update(zip(keys, made, strict=True))
        for expert, part in product(range(shape.experts), self._spans):
            share = absorbed_share(shrinkage(part.stop - part.start, samples[expert]), len(self._spans))
            self._pulls[expert, :, part] *= np.float32(scales[expert] * share)
        return [
            [
                SpanFactors(part, found[expert, index], self._pulls[expert, :, part] if shape.rows else None)
                for index, part in enumerate(self._spans)
            ]
            for expert in range(shape.experts)
        ]

    def _borrow(self, shares: np.ndarray) -> None:
        def borrow(task: tuple[int, slice]) -> None:
            parts = [self._sums[expert, task[0]][task[1]] for expert in range(len(shares))]
            pool = sum(parts[1:], parts[0].copy())
            for part, share in zip(parts, shares.tolist(), strict=True):
                part += share * pool

        stripes = (runs(part.stop - part.start, _BORROWED_ROWS) for part in self._spans)
        self._each(borrow, ((index, rows) for index, stripe in enumerate(stripes) for rows in stripe))
