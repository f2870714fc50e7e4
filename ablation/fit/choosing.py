"""Settles each goal on measured KLD: a race among the closest plans for a size, or a search under the bar."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ablation.documents.fit import Lever, LeverRecord, RaceEntry
from ablation.fit.allocation import Allocator, Candidate
from ablation.fit.encodings import EncodingCache
from ablation.fit.inputs import FitInputs, Goal
from ablation.fit.levers import Levers
from ablation.fit.long_context import score_at_length
from ablation.fit.meter import measure_all
from ablation.fit.prices import Prices
from ablation.fit.sizes import Sizes, Structure
from ablation.fit.structures import smallest_structure
from ablation.fit.survey import Survey
from ablation.fit.work import WorkFolder
from ablation.study import Evaluator
from ablation.study.evaluator import open_evaluator
from ablation.study.passes import unreached_warning
from ablation.study.race import Score, race
from ablation.sweep.metrics import paired_difference
from ablation.windows import Window
from surgery.provenance.results import Metrics
from surgery.support.errors import SurgeryError

_STRUCTURES = 2  # raced against the estimate's best
_CLOSE = 1.25  # of its KLD
_MUST_EARN: tuple[tuple[Lever, ...], ...] = (("cuts", "repairs"), ("experts",))
_LEAST_GAIN = 1e-4  # nats; less would be printed as none
_MOST_TRIES = 8
_FIRST_BITS = 5.0
_NEAR_ENOUGH = 0.01  # of the size


@dataclass(frozen=True)
class Chosen:
    goal: Goal
    candidate: Candidate
    sizes: Sizes  # with the types that are safe
    row: Metrics  # on the selection text
    levers: list[LeverRecord]
    race: list[RaceEntry]
    warnings: list[str]


@dataclass(frozen=True)
class _Winner:
    candidate: Candidate
    survey: Survey
    score: Score  # on all of the selection text
    findings: dict[Lever, str]


def choose(
    inputs: FitInputs, goals: Sequence[Goal], prices: Prices, encodings: EncodingCache, work: WorkFolder
) -> list[Chosen]:
    study, allocator = inputs.study, Allocator(prices)
    with (
        open_evaluator(work.path / "prices", inputs.parent, None, study.text, study.settings) as on_parent,
        study.evaluator(work.path / "races") as evaluator,
    ):
        races = _Races(
            inputs, prices, encodings, allocator, Levers(inputs, prices, allocator, on_parent, work), evaluator
        )
        return races.within(goals) if goals[0].limit else [races.under_the_bar(goals[0])]


@dataclass(frozen=True)
class _Races:
    inputs: FitInputs
    prices: Prices
    encodings: EncodingCache
    allocator: Allocator
    levers: Levers
    evaluator: Evaluator  # it rounds as llama.cpp does

    def within(self, goals: Sequence[Goal]) -> list[Chosen]:
        """All sizes race side by side, so the parent is computed once. The text doubles as each field is halved."""
        limits, select = [goal.limit or 0 for goal in goals], self.inputs.text.select
        surveys = [self.levers.survey(limit) for limit in limits]
        fields = list(map(self._field, surveys, limits))
        scores: dict[Candidate, Score] = {}

        def measure(alive: list[Candidate], count: int) -> None:
            scores.update(zip(alive, self._measure(alive, select[:count], "Racing"), strict=True))

        def survivors(alive: list[Candidate], count: int) -> list[Candidate]:
            running = ([candidate for candidate in field if candidate in alive] for field in fields)
            return [candidate for field in running for candidate in _survivors(field, scores, select[:count])]

        counts = sorted({max(1, len(select) // share) for share in (4, 2, 1)})
        lasted, chosen = race([candidate for field in fields for candidate in field], counts, measure, survivors), []
        for goal, survey, field in zip(goals, surveys, fields, strict=True):
            finalists = (candidate for candidate in lasted if candidate in field)
            winner = self._earned(min(finalists, key=lambda candidate: scores[candidate].kld), survey)
            raced = {candidate: scores[candidate] for candidate in field} | {winner.candidate: winner.score}
            chosen.append(self._chosen(goal, winner, raced))
        return chosen

    def under_the_bar(self, goal: Goal) -> Chosen:
        """The smallest whose intervals clear the bar on the selection text, so that held-out text should pass too."""
        sizes = self.prices.sizes
        least = sizes.least(smallest_structure(self.inputs.parent.anatomy, self.inputs.options))
        layout, most = sizes.layout(Structure()), sizes.most(Structure())
        per_bit = sum(layout.weights.values()) / 8
        failing, passing, size = least - 1, most + 1, layout.fixed + int(_FIRST_BITS * per_bit)
        tried: list[_Winner] = []
        while len(tried) < _MOST_TRIES or (passing > most > failing):
            size = most if len(tried) >= _MOST_TRIES else min(max(size, least), most)
            survey = self.levers.survey(size)
            tried.append(self._earned(survey.ranked[0].candidate, survey))
            excess = self._excess(tried[-1].score)
            failing, passing = (failing, tried[-1].candidate.bytes) if excess <= 1 else (size, passing)
            if passing - failing <= max(1, _NEAR_ENOUGH * passing if passing <= most else 0):
                break
            # A bit for each weight quarters the cost.
            step = math.log(min(max(excess, 1 / 64), 64), 4) / self.prices.power * per_bit
            size += int(step + math.copysign(_NEAR_ENOUGH * size / 2, excess - 1))
            if not failing < min(max(size, least), most) < passing:
                size = (failing + passing) // 2
        if not (passed := [winner for winner in tried if self._excess(winner.score) <= 1]):
            raise SurgeryError(
                f"no file clears the bar: even the largest has a KLD of {tried[-1].score.kld:.4f}, so no model was "
                "written. Loosen --max-kld and --min-margin-top1, or give --file-size."
            )
        best = min(passed, key=lambda winner: winner.candidate.bytes)
        return self._chosen(goal, best, {winner.candidate: winner.score for winner in tried})

    def _earned(self, candidate: Candidate, survey: Survey) -> _Winner:
        """It keeps its cuts, and its fewer experts, only if each gains more than chance could, and costs no recall."""
        select, findings = self.inputs.text.select, dict[Lever, str]()
        for levers in _MUST_EARN:
            used = survey.of(candidate.structure).levers.intersection(levers)
            if not used or not (rival := survey.without(candidate.structure, levers)):
                continue
            ours, theirs = self._measure([candidate, rival], select, "Testing a gain")
            gain, low, high = _gain(ours, theirs, select)
            finding = f"Its measured gain is {gain:.4f} (95%: {low:.4f} to {high:.4f})"
            has_earned = low > _LEAST_GAIN
            if has_earned and levers[0] == "cuts" and (length := self._loses_recall_in(candidate.structure)):
                finding, has_earned = f"{finding}, but it recalls less in a text of {length:,} tokens", False
            findings |= dict.fromkeys(used, f"{finding}.")
            if not has_earned:
                candidate = rival
        return _Winner(candidate, survey, self._measure([candidate], select, "Trying a size")[0], findings)

    def _loses_recall_in(self, structure: Structure) -> int | None:
        if not any(edit.cut.covers("attn") for edit in structure.cuts):
            return None
        long = score_at_length(self.inputs, Structure(structure.cuts), self.encodings.work)
        return long["ctx"] if long and long["loses_recall"] else None

    def _chosen(self, goal: Goal, winner: _Winner, raced: dict[Candidate, Score]) -> Chosen:
        parent, structure, types = self.inputs.parent, winner.candidate.structure, winner.candidate.types
        levers = winner.survey.records(
            structure,
            self.inputs.options,
            winner.findings,
            retyped=any(kind != parent.file.tensors[name].type.name for name, kind in types.items()),
            has_experts=bool(parent.anatomy.experts),
        )
        entries = [_entry(candidate, score, candidate is winner.candidate) for candidate, score in raced.items()]
        gone, unreached = (
            {name for edit in structure.slices for name in edit.names},
            self.encodings.calibration.unreached,
        )
        dropped = f"{goal.out.name} lacks them, and nothing shows what other text loses by that"
        warnings = [
            *self.prices.warnings,
            *unreached_warning([name for name in unreached if name in gone], dropped),
            *unreached_warning([name for name in unreached if name not in gone], "they are rounded uncalibrated"),
        ]
        return Chosen(goal, winner.candidate, self.prices.sizes, winner.score.row, levers, entries, warnings)

    def _excess(self, score: Score) -> float:
        """By what factor the worse end of an interval misses the bar. One window gives none for the margin."""
        row, bar = score.row, self.evaluator.bar
        if row["kld_high"] is None or row["margin_top1"] is None:
            return math.inf
        margin = row["margin_top1_low"] if len(self.inputs.text.select) > 1 else row["margin_top1"]
        pairs = ((row["kld_high"], bar.max_kld), (1 - margin, 1 - bar.min_margin_top1))
        return max(found / allowed if allowed else math.inf if found else 0.0 for found, allowed in pairs)

    def _field(self, survey: Survey, limit: int) -> list[Candidate]:
        """All have one cache, since its price is from a long text, and a race on short windows would undo that."""
        best, *others = survey.ranked
        alike = [other for other in others if other.candidate.structure.kv_type == best.candidate.structure.kv_type]
        structures = [other.candidate for other in alike[:_STRUCTURES] if other.kld < _CLOSE * best.kld]
        return [best.candidate, *structures]

    def _measure(self, candidates: Sequence[Candidate], windows: Sequence[Window], doing: str) -> list[Score]:
        variants = (one.structure.variant(self.encodings.edits(one.types)) for one in candidates)
        return measure_all(self.evaluator, variants, windows, doing)


def _gain(ours: Score, theirs: Score, windows: Sequence[Window]) -> tuple[float, float, float]:
    """By how much our KLD is the lower, and its 95% interval. One window leaves that unbounded."""
    if math.isinf(ours.kld + theirs.kld):
        return (-math.inf,) * 3 if math.isinf(ours.kld) else (math.inf,) * 3
    gain, low, high = paired_difference(theirs.by_window - ours.by_window, np.array([len(w.ids) for w in windows]))
    return gain, -math.inf if low is None else low, math.inf if high is None else high


def _survivors(field: list[Candidate], scores: dict[Candidate, Score], windows: Sequence[Window]) -> list[Candidate]:
    """The favourite, since the estimate is evidence too, and of the rest the better half that may still beat it."""
    rest = sorted(field[1:], key=lambda candidate: scores[candidate].kld)[: len(field) // 2]
    return [field[0], *(one for one in rest if _gain(scores[one], scores[field[0]], windows)[2] >= 0)]


def _entry(candidate: Candidate, score: Score, won: bool) -> RaceEntry:
    row = score.row
    return RaceEntry(label=candidate.label, bytes=candidate.bytes, positions=row["positions"], kld=row["kld"], won=won)
