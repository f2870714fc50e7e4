"""Settles each goal on measured KLD: a race among the closest plans for a size, or a search under the bar."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ablation.fit.allocation import Allocator, Candidate
from ablation.fit.levers import Levers, Survey
from ablation.fit.meter import Reading, measure_all
from ablation.fit.sizes import Structure
from ablation.fit_records import RaceEntry
from ablation.study import Bench
from ablation.sweep.metrics import paired_difference
from ablation.windows import Window, Windows
from surgery.support.errors import SurgeryError

_EXCHANGES, _STRUCTURES = 3, 2  # raced against the estimate's best
_CLOSE = 1.25  # of its KLD
_MOST_TRIES = 8
_FIRST_BITS = 5.0
_NEAR_ENOUGH = 0.01  # of the size


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    survey: Survey
    reading: Reading  # on the selection text
    race: list[RaceEntry]


class Chooser:
    def __init__(self, allocator: Allocator, levers: Levers, bench: Bench, select: Windows) -> None:
        self._allocator, self._levers, self._bench, self._select = allocator, levers, bench, select

    def within(self, limits: Sequence[int], with_cache: bool) -> list[Outcome]:
        """All sizes race side by side, so the parent is computed once. The text doubles as each field is halved."""
        surveys = [self._levers.survey(limit) for limit in limits]
        fields = [self._field(survey, limit, with_cache) for survey, limit in zip(surveys, limits, strict=True)]
        readings, running = dict[Candidate, Reading](), fields
        for count in sorted({max(1, len(self._select) // share) for share in (4, 2, 1)}):
            windows, entered = self._select[:count], [candidate for field in running for candidate in field]
            readings |= zip(entered, self._measure(entered, windows, "Racing"), strict=True)
            running = [_survivors(field, readings, windows) for field in running]
        winners = [min(field, key=lambda candidate: readings[candidate].kld) for field in running]
        return [
            Outcome(winner, survey, readings[winner], [_entry(one, readings[one], one is winner) for one in field])
            for winner, survey, field in zip(winners, surveys, fields, strict=True)
        ]

    def under_the_bar(self, least: int) -> Outcome:
        """The smallest whose intervals clear the bar on the selection text, so that held-out text should pass too."""
        sizes = self._allocator.sizes
        layout, most = sizes.layout(Structure()), sizes.most(Structure())
        per_bit = sum(layout.weights.values()) / 8
        failing, passing, size = least - 1, most + 1, layout.fixed + int(_FIRST_BITS * per_bit)
        tried: list[Outcome] = []
        while len(tried) < _MOST_TRIES or (passing > most > failing):
            size = most if len(tried) >= _MOST_TRIES else min(max(size, least), most)
            candidate = (survey := self._levers.survey(size)).ranked[0].candidate
            (reading,) = self._measure([candidate], self._select, "Trying a size")
            tried.append(Outcome(candidate, survey, reading, []))
            excess = self._excess(reading)
            failing, passing = (failing, candidate.bytes) if excess <= 1 else (size, passing)
            if passing - failing <= max(1, _NEAR_ENOUGH * passing * (passing <= most)):
                break
            # A bit for each weight quarters the cost.
            step = math.log(min(max(excess, 1 / 64), 64), 4) / self._allocator.costs.power * per_bit
            size += int(step + math.copysign(_NEAR_ENOUGH * size / 2, excess - 1))
            if not failing < min(max(size, least), most) < passing:
                size = (failing + passing) // 2
        if not (passed := [outcome for outcome in tried if self._excess(outcome.reading) <= 1]):
            raise SurgeryError(
                f"no file clears the bar: even the largest has a KLD of {tried[-1].reading.kld:.4f}, so no model was "
                "written. Loosen --max-kld and --min-margin-top1, or give --file-size."
            )
        best = min(passed, key=lambda outcome: outcome.candidate.bytes)
        race = [_entry(outcome.candidate, outcome.reading, outcome is best) for outcome in tried]
        return Outcome(best.candidate, best.survey, best.reading, race)

    def _excess(self, reading: Reading) -> float:
        """By what factor the worse end of an interval misses the bar. One window gives none for the margin."""
        row, bar = reading.row, self._bench.bar
        if row["kld_high"] is None or row["margin_top1"] is None:
            return math.inf
        margin = row["margin_top1_low"] if len(self._select) > 1 else row["margin_top1"]
        pairs = ((row["kld_high"], bar.max_kld), (1 - margin, 1 - bar.min_margin_top1))
        return max(found / allowed if allowed else math.inf * (found > 0) if found else 0.0 for found, allowed in pairs)

    def _field(self, survey: Survey, limit: int, with_cache: bool) -> list[Candidate]:
        best, *others = survey.ranked
        structures = [other.candidate for other in others[:_STRUCTURES] if other.kld < _CLOSE * best.kld]
        return [best.candidate, *structures, *self._allocator.exchanges(best.candidate, limit, with_cache)[:_EXCHANGES]]

    def _measure(self, candidates: Sequence[Candidate], windows: Sequence[Window], doing: str) -> list[Reading]:
        edits = self._allocator.workshop.edits
        return measure_all(self._bench, (one.structure.variant(edits(one.types)) for one in candidates), windows, doing)


def _survivors(
    field: list[Candidate], readings: dict[Candidate, Reading], windows: Sequence[Window]
) -> list[Candidate]:
    """The favourite, since the estimate is evidence too, and of the rest the better half that may still beat it."""
    favourite, sizes = readings[field[0]], np.array([len(window.ids) for window in windows])

    def has_lost(reading: Reading) -> bool:
        if math.isinf(reading.kld + favourite.kld):
            return math.isinf(reading.kld)
        return (paired_difference(reading.by_window - favourite.by_window, sizes)[1] or 0) > 0

    rest = sorted(field[1:], key=lambda candidate: readings[candidate].kld)[: len(field) // 2]
    return [field[0], *(candidate for candidate in rest if not has_lost(readings[candidate]))]


def _entry(candidate: Candidate, reading: Reading, won: bool) -> RaceEntry:
    row = reading.row
    return RaceEntry(label=candidate.label, bytes=candidate.bytes, positions=row["positions"], kld=row["kld"], won=won)
