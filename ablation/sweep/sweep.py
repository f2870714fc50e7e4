"""Measures named variants on a list of windows: races them, saves as it goes, and resumes from what is stored."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from ablation.settings import Bar
from ablation.sweep.lockstep import Outcome, SweepJob
from ablation.sweep.metrics import Tally, is_at_chance, row_of
from ablation.sweep.racing import Race, least_usage, looks
from ablation.sweep.runner import Runner
from ablation.sweep.sizing import Sizer
from ablation.sweep.store import Store, window_key
from ablation.windows import Window
from engine.network import Variant
from surgery.provenance.results import Metrics
from surgery.support.console import human_bytes, progress, say


class Sweep:
    """A row's name must always mean the same variant in one store. With an `error_rate` of None, no row is raced.

    What a row reports depends only on the windows, the bar and the error rate: decisions are made at fixed window
    counts from stored values, and whatever else the store holds is not used.

    With `screen`, rows take the fast path where there is one, though an exact result that is stored will do instead.
    In a race only those that look like being stopped take it, and one that lasts is measured again, exactly.
    """

    def __init__(
        self,
        variants: Mapping[str, Variant],
        windows: Sequence[Window],
        bar: Bar,
        error_rate: float | None,
        store: Store,
        sizer: Sizer,
        screen: bool = False,
    ) -> None:
        self.variants, self.windows, self.bar, self.store, self.sizer = variants, windows, bar, store, sizer
        self._keys = [window_key(window.ids) for window in windows]
        self._positions = np.cumsum([0, *(len(window.ids) for window in windows)])
        self._race = None if error_rate is None else Race(bar, len(windows), int(self._positions[-1]), error_rate)
        self._looks = list(looks(len(windows))) if self._race else [len(windows)]
        self._costs = {name: sizer.cost(variant) for name, variant in variants.items()}
        self._seen = dict.fromkeys(variants, 0)  # how many of the first windows count
        self._expected = dict.fromkeys(variants, len(windows))
        self._unfinished = set(variants)
        # At an error rate of 0 a stop is a proof, which the fast path cannot give.
        self._may_screen = (
            screen and sizer.can_screen and (error_rate is None or (error_rate > 0 and len(self._looks) > 1))
        )
        self._screening = set(variants) if self._may_screen else set()  # the rows whose next windows take the fast path
        self._screened: dict[str, set[int]] = {name: set() for name in variants}  # the windows that count, and took it
        self._catch_up(variants)

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    def has_finished(self, name: str) -> bool:
        return name not in self._unfinished

    def remaining_flops(self) -> float:
        """An upper bound at first, and an estimate once rows have some results."""
        spans = {name: self._positions[[self._seen[name], self._expected[name]]] for name in self._unfinished}
        if not spans:
            return 0.0
        parent = max(end for _, end in spans.values()) - min(start for start, _ in spans.values())
        return float(
            parent * self.sizer.parent_cost
            + sum((end - start) * self._costs[name] for name, (start, end) in spans.items())
            + sum(len(self._to_confirm(name)) * self.sizer.ctx * self._costs[name] for name in spans)
        )

    def run(self, runner: Runner, description: str, saved: Callable[[], None] = lambda: None) -> None:
        """Compute what is missing. `saved` is called after each save."""
        with progress(description, self.remaining_flops()) as advance:
            while self._unfinished:
                indices, jobs = zip(*self._next_round(), strict=True)
                try:
                    for job, outcomes, runtime in runner.run(jobs):
                        keys = [self._keys[index] for index in indices[job]]
                        if not self.store.has_results():
                            self._doubt_parent(outcomes)
                        self.store.save(((o.row, keys[o.window], o.tally, o.kld) for o in outcomes), runtime)
                        self._catch_up(rows := {outcome.row for outcome in outcomes})
                        cost = self.sizer.parent_cost / len(jobs[job].groups) + sum(self._costs[row] for row in rows)
                        advance(cost * sum(map(len, jobs[job].windows)), self.remaining_flops())
                        saved()
                except MemoryError:
                    self.sizer = self.sizer.halved()
                    say(f"Out of memory, so going on with {human_bytes(self.sizer.memory)} of working memory.")

    def _doubt_parent(self, outcomes: Sequence[Outcome]) -> None:
        """From the first results, while there is still a night to save."""
        parent = self.sizer.reference or self.sizer.network
        nats, targets = (sum(o.tally.sums.get(name, 0) for o in outcomes) for name in ("parent_nll", "targets"))
        if targets and is_at_chance(math.exp(min(nats / targets, 700)), parent.anatomy.vocabulary_size):
            say(
                f"{parent.file.path.name} predicts this text no better than chance. Unless it is a toy, it is damaged "
                "or has the wrong tokenizer, and agreement with it means nothing."
            )

    def tallies(self, name: str) -> list[Tally]:
        return [tally for place in self._counted(name) if (tally := self.store.tally(*place))]

    def kld_by_position(self, name: str) -> Iterator[np.ndarray]:
        """For each window that counts."""
        return (self.store.kld(*place) for place in self._counted(name))

    def _counted(self, name: str) -> list[tuple[str, str, bool]]:
        return [(name, key, index in self._screened[name]) for index, key in enumerate(self._keys[: self._seen[name]])]

    def overrates_when_screened(self) -> bool:
        """Whether the windows that were measured both ways belie the race's allowance for the fast path."""
        screened = ((name, key, self.store.tally(name, key, True)) for name in self.variants for key in self._keys)
        both = [(fast, self.store.tally(name, key)) for name, key, fast in screened if fast and not fast.failed]
        return sum(least_usage(fast)[0] - exact.sums["kld"] for fast, exact in both if exact and not exact.failed) > 0

    def row(self, name: str) -> Metrics | None:
        """The row's metrics and `status`: complete, stopped (early), failed or partial. None if it has no results."""
        if not (tallies := self.tallies(name)):
            return None
        row = row_of(tallies, list(self.kld_by_position(name)), self.windows, self.bar)
        if row["status"] == "failed":
            return row
        if len(tallies) < len(self.windows) or name in self._unfinished:
            row |= {"status": "partial" if name in self._unfinished else "stopped", "passes": False}
        if self._screened[name]:
            row |= {"screened": True, "passes": False}
        return row

    def _stored(self, name: str, index: int) -> Tally | None:
        """The result that would count for a window. Only the exact path can say that a variant fails to run."""
        screened = self.store.tally(name, self._keys[index], True) if name in self._screening else None
        return screened if screened and not screened.failed else self.store.tally(name, self._keys[index])

    def _to_confirm(self, name: str) -> set[int]:
        """The screened windows of a row that has lasted the whole race."""
        return self._screened[name] if self._race and self._seen[name] == len(self.windows) else set()

    def _catch_up(self, names: Iterable[str]) -> None:
        """Take each row through the stored windows in order, as far as the first gap or its end."""
        total = len(self.windows)
        for name in self._unfinished.intersection(names):
            while (
                name in self._unfinished and (seen := self._seen[name]) < total and (tally := self._stored(name, seen))
            ):
                self._seen[name] += 1
                if tally.screened:
                    self._screened[name].add(seen)
                if tally.failed:
                    self._unfinished.remove(name)
                elif self._race and seen + 1 in self._looks[:-1]:
                    self._look_at(name, self._race)
            if self._seen[name] == total:
                self._screened[name] -= {i for i in self._to_confirm(name) if self.store.has(name, self._keys[i])}
                if not self._to_confirm(name):
                    self._unfinished.discard(name)
            self._expected[name] = max(self._expected[name], self._next_look(self._seen[name]))

    def _look_at(self, name: str, race: Race) -> None:
        tallies = self.tallies(name)
        self._expected[name] = race.expected_windows(tallies)
        if race.has_failed(tallies):
            self._unfinished.remove(name)
        elif self._may_screen and self._expected[name] <= max(len(tallies) + 1, len(self.windows) // 2) < len(
            self.windows
        ):
            self._screening.add(name)
        else:
            self._screening.discard(name)

    def _next_look(self, seen: int) -> int:
        return next((look for look in self._looks if look > seen), seen)

    def _next_round(self) -> Iterator[tuple[list[int], SweepJob]]:
        """Jobs, with the indices of their windows, that bring the rows which are furthest behind to their next look.

        Once all have seen every window, they are the jobs that measure the screened windows again.
        """
        first = min(self._seen[name] for name in self._unfinished)
        names = [name for name in self.variants if name in self._unfinished]
        batch_windows = self.sizer.shape(len(names))[0]

        def lacking(index: int) -> dict[str, bool]:
            """The rows, and whether to screen each."""
            if first == len(self.windows):
                return {name: False for name in names if index in self._screened[name]}
            return {
                name: name in self._screening and not self.store.tally(name, self._keys[index], True)
                for name in names
                if self._seen[name] <= index and not self._stored(name, index)
            }

        # A round is kept short even with no look ahead, so that a row that fails is soon dropped.
        end = min(self._next_look(first), first + 16 * batch_windows * self.sizer.workers)
        for rows, run in groupby(range(first if first < end else 0, end), lacking):
            indices, screened = list(run) if rows else [], {name for name, is_fast in rows.items() if is_fast}
            for start in range(0, len(indices), batch_windows):
                batch, variants = indices[start : start + batch_windows], {name: self.variants[name] for name in rows}
                yield batch, self.sizer.job([self.windows[i].ids for i in batch], variants, screened)
