"""Successive halving: plans are measured on more and more of the same windows, and drop out as they fall behind."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from ablation.study.evaluator import Evaluator
from ablation.sweep.metrics import Tally
from ablation.windows import Window
from engine.network import Variant
from surgery.provenance.results import Metrics

_RUN = 32  # positions that count as one draw, where windows are too few to compare two plans by
_Entry = TypeVar("_Entry")


@dataclass(frozen=True, eq=False)
class Score:
    """One variant on some windows."""

    row: Metrics
    tallies: Sequence[Tally]
    by_position: Sequence[np.ndarray]  # the KLD, for each window

    @property
    def failed(self) -> bool:
        return self.row["kld"] is None

    @property
    def kld(self) -> float:
        return math.inf if self.row["kld"] is None else self.row["kld"]

    @property
    def by_window(self) -> np.ndarray:
        """The sums of the KLD, unless it failed."""
        return np.array([tally.sums["kld"] for tally in self.tallies])

    @cached_property
    def runs(self) -> np.ndarray:
        """The same for each run of positions."""
        sums = (np.add.reduceat(kld, range(0, len(kld), _RUN), dtype=np.float64) for kld in self.by_position)
        return np.concatenate(list(sums))


def scores(
    evaluator: Evaluator,
    variants: Mapping[str, Variant],
    windows: Sequence[Window],
    doing: str,
    *,
    screen: bool = False,
) -> dict[str, Score]:
    """By the variants' names, which must always mean the same in one store."""
    sweep = evaluator.sweep(variants, windows, None, is_stage=True, screen=screen)
    sweep.run(evaluator.runner, doing)
    rows = {name: row for name in variants if (row := sweep.row(name))}
    return {name: Score(row, sweep.tallies(name), list(sweep.kld_by_position(name))) for name, row in rows.items()}


def race(
    alive: list[_Entry],
    counts: Iterable[int],
    measure: Callable[[list[_Entry], int], None],
    survivors: Callable[[list[_Entry], int], list[_Entry]],
) -> list[_Entry]:
    """Those that last through every count of windows. Both functions take those that are left, and the count."""
    for count in counts:
        if alive:
            measure(alive, count)
            alive = survivors(alive, count)
    return alive
