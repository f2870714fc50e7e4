"""The Hessian of a matrix's squared error (the sum of x x' over its inputs), and the factors that GPTQ needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from engine.encoding.feedback import PANEL, Feedback, factor_count, factorise, panels
from engine.encoding.workers import Each

_LEAST_SHRINKAGE = 0.2


def spans(columns: int, longest: int) -> list[slice]:
    """Runs of whole panels, nearly equal. Error feedback stays within one, to bound time and memory."""
    count, whole = -(-columns // longest), -(-columns // PANEL)
    return [slice(*ends) for ends in pairwise(min(columns, whole * i // count * PANEL) for i in range(count + 1))]


def factors_type(columns: int, span: int) -> np.dtype:
    """The factorised Hessian of one matrix, or of one expert."""
    factors = sum(factor_count(part.stop - part.start) for part in spans(columns, span))
    return np.dtype([("energy", "<f4", (columns,)), ("order", "<i4", (columns,)), ("factors", "<f4", (factors,))])


@dataclass(frozen=True)
class HessianFactors:
    records: np.ndarray  # of `factors_type`, one for each expert or one for all; it may be a map of a file
    span: int

    def feedback(self, expert: int) -> Iterator[tuple[slice, Feedback]]:
        order, factors = (np.asarray(self.records[name][expert % len(self.records)]) for name in ("order", "factors"))
        used = 0
        for part in spans(len(order), self.span):
            yield part, Feedback(order[part], factors[used : (used := used + factor_count(part.stop - part.start))])

    def importance(self, expert: int) -> np.ndarray:
        """Each input's mean square, as llama.cpp's importance matrix has it."""
        return self.records["energy"][expert % len(self.records)]


class Hessians:
    """One for each expert and span: sums of the products of each pair of inputs."""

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

    def factorise(self, records: np.ndarray, each: Each, evenness: float = 0.0) -> None:
        """`evenness` adds that share of the median input's energy to every input, for a matrix that is a table too."""
        factors = HessianFactors(records, self._span)

        def write(task: tuple[int, int]) -> None:
            expert, index = task
            hessian, count = self._sums[index][expert], int(self.counts[expert])
            for panel in panels(len(hessian)):
                hessian[panel, : panel.start] = hessian[: panel.start, panel].T
            part, target = list(factors.feedback(expert))[index]
            records["energy"][expert, part] = hessian.diagonal() / count if count else 1
            np.fill_diagonal(hessian, hessian.diagonal() + evenness * np.median(hessian.diagonal()))
            factorise(hessian, shrinkage(len(hessian), count), target)

        each(write, product(range(len(self.counts)), range(len(self._spans))))


def shrinkage(columns: int, samples: int) -> float:
    return _LEAST_SHRINKAGE + (1 - _LEAST_SHRINKAGE) * columns / (columns + samples)
