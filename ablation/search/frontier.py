"""Finds the least KLD for each saving, by local search from the best single cuts.

Each round lists the sets that lie one addition, removal or swap from the frontier, picks a short list of those that
might improve it, and races them. Sets without repairs have a frontier of their own, which a repaired set cannot enter.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from ablation.search.forecast import forecast
from ablation.search.space import CutSet, Space, extended, repaired_blocks
from ablation.search.trials import Trials
from ablation.study.race import race
from surgery.plan.edits import Remove, Replace
from surgery.support.console import say

_FIRST_LOOK = 512  # positions
_CLEAR_LEAD = 2.0  # standard errors
_OPTIMISM = 1.5  # standard deviations of a forecast
_IDLE_ROUNDS = 2
_POOL_PER_PLACE = 5  # single cuts that may join a set, for each place on the short list


class Explorer:
    def __init__(self, space: Space, trials: Trials, shortlist: int) -> None:
        self._space, self._trials, self._shortlist = space, trials, shortlist
        self._target = space.target
        self.lanes = [False, True] if space.objective.repair == "linear" else [False]  # whether repairs are allowed
        self._finalists: list[CutSet] = []  # measured in full, or until they were seen to miss the bar

    def explore(self) -> None:
        self._race(self._screen(), "Racing single cuts")
        idle, number = dict.fromkeys(self.lanes, 0), 1
        while lanes := [lane for lane in self.lanes if idle[lane] < _IDLE_ROUNDS]:
            before = {lane: self.frontier(lane) for lane in lanes}
            self._race(list(dict.fromkeys(chain(*map(self._propose, lanes)))), f"Round {number}")
            for lane in lanes:
                idle[lane] = idle[lane] + 1 if self.frontier(lane) == before[lane] else 0
            if best := self.choice(self.lanes[-1]):
                share = self._space.saving(best) / self._space.total
                say(f"After round {number}, the best set frees {share:.1%} at KLD {self._trials.kld(best):.4f}.")
            number += 1

    def frontier(self, repairs: bool) -> list[CutSet]:
        return self._unbeaten(_in_lane(self._finalists, repairs))

    def _unbeaten(self, sets: Sequence[CutSet]) -> list[CutSet]:
        """By rising saving. Of two equal sets the one with fewer repairs, and then with fewer cuts, is kept."""
        kld, saving = self._trials.kld, self._space.saving
        ranked = sorted(sets, key=lambda cuts: (-saving(cuts), kld(cuts), len(repaired_blocks(cuts)), len(cuts), cuts))
        kept: list[CutSet] = []
        for cuts in ranked:
            passes = self._trials.passes(cuts)
            if all(kld(cuts) < kld(other) or (passes and not self._trials.passes(other)) for other in kept):
                kept.append(cuts)
        return kept[::-1]

    def choice(self, repairs: bool) -> CutSet | None:
        saving, kld = self._space.saving, self._trials.kld
        meeting = [cuts for cuts in self.frontier(repairs) if self._meets_goal(cuts)]
        if self._target is None:
            return min(meeting, key=lambda cuts: (-saving(cuts), kld(cuts)), default=None)
        return min(meeting, key=kld, default=None)

    def nearest_miss(self, repairs: bool) -> CutSet | None:
        choice, frontier, saving = self.choice(repairs), self.frontier(repairs), self._space.saving
        if self._target is not None:
            return None if choice else max(frontier, key=saving, default=None)
        beyond = [cuts for cuts in frontier if not choice or saving(cuts) > saving(choice)]
        return min(beyond, key=self._trials.kld, default=None)

    def _meets_goal(self, cuts: CutSet) -> bool:
        return self._trials.passes(cuts) if self._target is None else self._space.saving(cuts) >= self._target

    def _screen(self) -> list[CutSet]:
        """Glance at every single cut, look longer at the cheaper ones, and return the best few."""
        trials, alive = self._trials, list[CutSet]((move,) for move in self._space.moves)
        for positions, places in ((_FIRST_LOOK, 2 * self._shortlist), (2 * _FIRST_LOOK, self._shortlist)):
            trials.measure(alive, trials.windows_for(positions), "Mapping single cuts")
            alive = [cuts for cuts in alive if not trials.known[cuts].failed]
            lanes = [_in_lane(alive, lane) for lane in self.lanes]
            alive = list(dict.fromkeys(chain(*(self._cheapest(sets, places) + self._unbeaten(sets) for sets in lanes))))
        return alive

    def _cheapest(self, sets: Sequence[CutSet], count: int) -> list[CutSet]:
        """By turns, the least KLD for what it saves and the least KLD: a small cut may fit where a better cannot."""
        by_rate = sorted(sets, key=lambda cuts: self._trials.kld(cuts) / self._space.saving(cuts))
        return _by_turns(by_rate, sorted(sets, key=self._trials.kld))[:count]

    def _propose(self, repairs: bool) -> list[CutSet]:
        """The unmeasured neighbours of the frontier that are most likely to extend it or to lower it."""
        trials, saving, frontier = self._trials, self._space.saving, self.frontier(repairs)
        measured = {cuts: trials.kld(cuts) for cuts, trial in trials.known.items() if not trial.failed}
        singles = _in_lane([cuts for cuts in measured if len(cuts) == 1], repairs)
        neighbours = {near for cuts in frontier for near in self._neighbours(cuts, singles)}
        if not (sets := sorted(cuts for cuts in neighbours if len(cuts) > 1 and cuts not in trials.known)):
            return []
        mean, deviation = forecast(measured, sets)
        ceiling, rivals = self._ceiling(frontier), [cuts for cuts in frontier if self._is_rival(cuts)]
        further, lower = [], []
        for cuts, hope in zip(sets, (mean - _OPTIMISM * deviation).tolist(), strict=True):
            if hope > ceiling or saving(cuts) <= 0:
                continue
            to_beat = min((measured[rival] for rival in rivals if saving(rival) >= saving(cuts)), default=None)
            if to_beat is None:
                further.append((hope / min(saving(cuts), self._target or math.inf), cuts))
            elif hope < to_beat > 0:
                lower.append((hope / to_beat, cuts))
        ranked = ([cuts for _, cuts in sorted(scored)] for scored in (further, lower))
        return _by_turns(*ranked)[: self._shortlist]

    def _neighbours(self, cuts: CutSet, singles: list[CutSet]) -> Iterator[CutSet]:
        others = [single for single in singles if single[0] not in cuts]
        pool = [move for (move,) in self._cheapest(others, _POOL_PER_PLACE * self._shortlist)]
        toggled = ((Remove if move.repaired else Replace)(move.cut) for move in cuts)
        pool += [move for move in toggled if (move,) in singles]
        may_grow = self._meets_goal(cuts) == (self._target is None)
        for base in [cuts, *_without_one(cuts)] if may_grow else _without_one(cuts):
            yield base
            yield from (extended(base, move) for move in pool)

    def _ceiling(self, frontier: list[CutSet]) -> float:
        """The KLD above which a set is of no use. There is none until the frontier shows where the goal ends."""
        if self._target is not None:
            return min((self._trials.kld(cuts) for cuts in frontier if self._meets_goal(cuts)), default=math.inf)
        return math.inf if self._trials.passes(frontier[-1]) else self._trials.bar.max_kld

    def _is_rival(self, cuts: CutSet) -> bool:
        """A set that misses the bar on its margin alone says nothing against one of higher KLD, which may pass."""
        trials = self._trials
        return self._target is not None or not trials.misses_bar(cuts) or trials.kld(cuts) > trials.bar.max_kld

    def _race(self, alive: list[CutSet], description: str) -> None:
        """A set drops out when one that saves as much is clearly ahead, or several are ahead."""
        trials, total = self._trials, len(self._trials.windows)
        counts = [trials.windows_for(2 * _FIRST_LOOK)]
        while counts[-1] < total:
            counts.append(min(total, 2 * counts[-1]))

        def survivors(alive: list[CutSet], count: int) -> list[CutSet]:
            alive = [cuts for cuts in alive if not trials.known[cuts].failed]
            if count < total:
                rivals = [cuts for cuts in {*alive, *chain(*map(self.frontier, self.lanes))} if self._is_rival(cuts)]
                quota = math.ceil(self._shortlist / 2 ** (1 + counts.index(count)))
                places = 1 if 2 * count >= total else max(2, quota)
                alive = [cuts for cuts in alive if not self._is_beaten(cuts, rivals, places)]
            done = [cuts for cuts in alive if count == total or (self._target is None and trials.misses_bar(cuts))]
            self._finalists += done
            return [cuts for cuts in alive if cuts not in done]

        race(
            alive,
            counts,
            lambda sets, count: trials.measure(sets, count, f"{description}, {len(sets)} left"),
            survivors,
        )

    def _is_beaten(self, cuts: CutSet, rivals: Sequence[CutSet], places: int) -> bool:
        trials, saving = self._trials, self._space.saving
        leads = [
            trials.lead(rival, cuts)
            for rival in _in_lane(rivals, bool(repaired_blocks(cuts)))
            if rival != cuts and saving(rival) >= saving(cuts)
        ]
        return any(lead > _CLEAR_LEAD for lead in leads) or sum(lead > 0 for lead in leads) >= places


def _in_lane(sets: Iterable[CutSet], repairs: bool) -> list[CutSet]:
    return [cuts for cuts in sets if repairs or not repaired_blocks(cuts)]


def _without_one(cuts: CutSet) -> Iterator[CutSet]:
    return (cuts[:index] + cuts[index + 1 :] for index in range(len(cuts)))


def _by_turns(*rankings: list[CutSet]) -> list[CutSet]:
    return list(dict.fromkeys(filter(None, chain(*zip_longest(*rankings)))))
