"""What is known of each set of cuts on the selection text, and the measuring that adds to it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ablation.search.space import CutSet, named_variants
from ablation.study import Evaluator
from ablation.study.race import Score, scores
from ablation.sweep.racing import Race
from ablation.windows import Windows
from surgery.plan.edits import Replace

_GLANCES = 8  # up to this part of the windows is screened: most sets get no further, and the rest repeat little


class Trials:
    """Sets are measured on the same windows in the same order, so any two can be compared position by position.

    Only what this search has asked for is known, whatever else the store holds. A resumed search thus makes the same
    decisions as one that was never stopped.

    With `by_intervals` a set passes only if its 95% intervals clear the bar. The largest set whose estimate clears it
    is often one that this text flatters.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        windows: Windows,
        repairs: Mapping[int, Replace],
        error_rate: float,
        *,
        by_intervals: bool = False,
    ) -> None:
        self.bar, self.windows, self._by_intervals = evaluator.bar, windows, by_intervals
        self.known: dict[CutSet, Score] = {}
        self._evaluator, self._repairs = evaluator, repairs
        self._race = Race(evaluator.bar, len(windows), windows.positions, error_rate)
        self._difficulty = np.ones(len(windows))

    def windows_for(self, positions: int) -> int:
        return len(self.windows.take(min(positions, self.windows.positions)))

    def measure(self, sets: Sequence[CutSet], count: int, description: str) -> None:
        """Bring these sets up to the first `count` windows."""
        if not (sets := [cuts for cuts in sets if self.seen(cuts) < count]):
            return
        variants = named_variants(sets, self._repairs)
        is_glance = self._race.error_rate > 0 and count * _GLANCES <= len(self.windows)
        found = scores(self._evaluator, variants, self.windows[:count], description, screen=is_glance)
        for cuts, name in zip(sets, variants, strict=True):
            self.known[cuts], row = found[name], found[name].row
            if row["status"] == "complete" and count < len(self.windows):
                row |= {"status": "stopped", "passes": False}
            if row["passes"] and self._by_intervals:
                margin = row["margin_top1_low"] if count > 1 else 1.0  # one window gives it no interval
                row["passes"] = all(self.bar.checks(row["kld_high"] or 0, margin).values())
        self._weigh_windows()

    def _weigh_windows(self) -> None:
        """How the first n windows compare with all, going by the sets that have seen them all."""
        complete = [trial for trial in self.known.values() if trial.row["status"] == "complete" and trial.row["kld"]]
        if complete:
            sums = sum(np.cumsum(trial.by_window) / trial.kld for trial in complete)
            means = sums / np.cumsum([len(window.ids) for window in self.windows])
            self._difficulty = np.where(means > 0, means / means[-1], 1)

    def seen(self, cuts: CutSet) -> int:
        return len(self.known[cuts].tallies) if cuts in self.known else 0

    def kld(self, cuts: CutSet) -> float:
        """On all the windows: exact if it has seen them all, and otherwise an estimate."""
        trial = self.known[cuts]
        kld = trial.row["kld"]
        return math.inf if kld is None else float(kld / self._difficulty[len(trial.tallies) - 1])

    def passes(self, cuts: CutSet) -> bool:
        return self.known[cuts].row["passes"]

    def misses_bar(self, cuts: CutSet) -> bool:
        """Whether the windows so far show it."""
        trial = self.known[cuts]
        if trial.row["status"] == "stopped":
            return self._race.has_failed(trial.tallies)
        return not trial.row["passes"]

    def lead(self, first: CutSet, second: CutSet) -> float:
        """By how many standard errors the first has the lower KLD, on the windows that both have seen."""
        ours, theirs = self.known[first].runs, self.known[second].runs
        count = min(len(ours), len(theirs))
        gains = theirs[:count] - ours[:count]
        unseen = 1 - min(self.seen(first), self.seen(second)) / len(self.windows)
        error = float(gains.std()) * count * math.sqrt(unseen / max(1, count - 1))
        total = float(gains.sum())
        return total / error if error else math.copysign(math.inf, total) if total else 0.0
