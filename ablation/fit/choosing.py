"""Picks a plan for each goal by the estimate. Where other levers than types are on, close plans are raced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ablation.documents.fit import BREAKS_ADAPTERS, Lever, LeverRecord, RaceEntry
from ablation.fit.allocation import Allocator, Candidate
from ablation.fit.bar import Attempt, next_size
from ablation.fit.drafts import plan_name
from ablation.fit.effort import EFFORTS
from ablation.fit.farm import Farm
from ablation.fit.inputs import FitInputs, Goal
from ablation.fit.levers import Levers
from ablation.fit.long_context import score_at_length
from ablation.fit.prices import Prices
from ablation.fit.sizes import Sizes, Structure
from ablation.fit.survey import LeverFacts, Survey
from ablation.fit.text import sample_of
from ablation.fit.trials import Entrant, RoughTrial, Tried, in_groups
from ablation.fit.work import WorkFolder
from ablation.study.evaluator import open_evaluator
from ablation.sweep.metrics import paired_difference
from ablation.windows import Window
from surgery.provenance.results import Metrics
from surgery.support.hashing import hashed_name

_RIVALS = 2  # raced against the estimate's best
_CLOSE = 1.25  # of its KLD
_MUST_EARN: tuple[tuple[Lever, ...], ...] = (("cuts", "repairs"), ("experts",))
_LEAST_GAIN = 1e-4  # nats; less would be printed as none
_RACED_AT_ONCE = 8


@dataclass(frozen=True)
class Chosen:
    goal: Goal
    candidate: Candidate
    sizes: Sizes  # with the types that are safe
    levers: list[LeverRecord]
    race: list[RaceEntry]
    warnings: list[str]


def choose(
    inputs: FitInputs, goals: Sequence[Goal], prices: Prices, attempts: Sequence[Attempt], farm: Farm, work: WorkFolder
) -> list[Chosen]:
    """`attempts` are the files that were made for the bar, and were too large or too far."""
    study = inputs.study
    with open_evaluator(work.path / "prices", inputs.parent, None, study.text, study.settings) as evaluator:
        levers = Levers(inputs, prices, Allocator(prices), evaluator, work)
        surveys = [levers.survey(goal.limit or next_size(inputs, prices, attempts)) for goal in goals]
    races, fields = _Races(inputs, farm, work), list(map(_field, surveys))
    races.measure([candidate for field in fields if len(field) > 1 for candidate in field])  # all sizes in one pass
    chosen = []
    for goal, survey, field in zip(goals, surveys, fields, strict=True):
        leader = field[0] if len(field) == 1 else min(field, key=lambda one: _kld(*races.measure([one])))
        winner, findings = races.earned(leader, survey)
        retyped = any(kind != inputs.parent.file.tensors[name].type.name for name, kind in winner.types.items())
        facts = LeverFacts(retyped, bool(inputs.parent.anatomy.experts), sum(map(len, inputs.fold_sites.values())))
        records = survey.records(winner.structure, inputs.options, findings, facts)
        entries = races.entries([weighed.candidate for weighed in survey.ranked])
        of_folds = [f"{goal.out.name} has folded scales, so {BREAKS_ADAPTERS}."] if facts.folds else []
        chosen.append(Chosen(goal, winner, prices.sizes, records, entries, [*prices.warnings, *of_folds]))
    return chosen


def _field(survey: Survey) -> list[Candidate]:
    """A race on short windows sees neither what a cache costs in a long text, nor what leaving the GPU does."""
    best, *others = survey.ranked

    def kind(candidate: Candidate) -> tuple[str, bool]:
        return candidate.structure.kv_type, candidate.outgrows_gpu

    alike = [other for other in others if kind(other.candidate) == kind(best.candidate)]
    return [best.candidate, *(other.candidate for other in alike[:_RIVALS] if other.kld < _CLOSE * best.kld)]


class _Races:
    def __init__(self, inputs: FitInputs, farm: Farm, work: WorkFolder) -> None:
        self._inputs, self._farm, self._work = inputs, farm, work
        self._measured: dict[Candidate, Tried] = {}

    def measure(self, candidates: Sequence[Candidate]) -> list[Tried]:
        """On the selection text."""
        inputs, work = self._inputs, self._work
        files = {one: f"race-{plan_name(one.structure, one.types.items())}.json" for one in candidates}
        groups = list(in_groups([one for one in files if not work.has(files[one])], _RACED_AT_ONCE, self._farm.workers))
        sample = sample_of(inputs.text, EFFORTS[inputs.options.effort])
        tasks = [
            RoughTrial(
                hashed_name(" ".join(files[one] for one in group)),
                [Entrant.of(inputs.parent, one.structure, one.types) for one in group],
                sample,
                inputs.text.select,
                inputs.study.ctx,
                inputs.study.bar,
            )
            for group in groups
        ]
        for group, found in zip(groups, self._farm.run(tasks), strict=True):
            for one, tried in zip(group, found, strict=True):
                work.write(files[one], tried)
        self._measured |= {one: work.read(file) for one, file in files.items()}
        return [self._measured[one] for one in candidates]

    def earned(self, candidate: Candidate, survey: Survey) -> tuple[Candidate, dict[Lever, str]]:
        """It keeps its cuts, and its fewer experts, only if each gains more than chance could, and costs no recall."""
        findings = dict[Lever, str]()
        for levers in _MUST_EARN:
            used = survey.of(candidate.structure).levers.intersection(levers)
            if not used or not (rival := survey.without(candidate.structure, levers)):
                continue
            ours, theirs = self.measure([candidate, rival])
            gain, low, high = _gain(ours, theirs, self._inputs.text.select)
            finding = f"Its measured gain is {gain:.4f} (95%: {low:.4f} to {high:.4f})"
            has_earned = low > _LEAST_GAIN
            if has_earned and levers[0] == "cuts" and (length := self._loses_recall_in(candidate.structure)):
                finding, has_earned = f"{finding}, but it recalls less in a text of {length:,} tokens", False
            findings |= dict.fromkeys(used, f"{finding}.")
            if not has_earned:
                candidate = rival
        return candidate, findings

    def _loses_recall_in(self, structure: Structure) -> int | None:
        if not any(edit.cut.covers("attn") for edit in structure.cuts):
            return None
        long = score_at_length(self._inputs, Structure(structure.cuts), self._work)
        return long["ctx"] if long and long["loses_recall"] else None

    def entries(self, candidates: Sequence[Candidate]) -> list[RaceEntry]:
        """Of those that were raced."""
        rows = {one: self._measured[one]["row"] for one in candidates if one in self._measured}
        return [
            race_entry(replace(one, label=f"{one.label}, encoded roughly"), row, False) for one, row in rows.items()
        ]


def race_entry(candidate: Candidate, row: Metrics, won: bool) -> RaceEntry:
    return RaceEntry(label=candidate.label, bytes=candidate.bytes, positions=row["positions"], kld=row["kld"], won=won)


def _kld(tried: Tried) -> float:
    return math.inf if tried["row"]["kld"] is None else tried["row"]["kld"]


def _gain(ours: Tried, theirs: Tried, windows: Sequence[Window]) -> tuple[float, float, float]:
    """By how much our KLD is the lower, and its 95% interval. One window leaves that unbounded."""
    if math.isinf(_kld(ours) + _kld(theirs)):
        return (-math.inf,) * 3 if math.isinf(_kld(ours)) else (math.inf,) * 3
    gaps = np.subtract(theirs["by_window"], ours["by_window"])
    gain, low, high = paired_difference(gaps, np.array([len(window.ids) for window in windows]))
    return gain, -math.inf if low is None else low, math.inf if high is None else high
