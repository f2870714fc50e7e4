"""Decides when a row has seen enough windows to be sure that it fails the bar.

The claim under test is that the row would pass on all the windows. Then its total KLD, and its total of margin
misses, are each within an allowance, and the next window, drawn at random from those left, is expected to use at most
an equal share of what remains. A gambler stakes nearly everything on its using more. Neither total can fall, so no
bet loses more than the stake, and by Ville's inequality the gambler's wealth ever reaches 1 / alpha with probability
at most alpha. That holds for any distribution, however heavy its tail, and however often the wealth is looked at.

A window that was screened on the fast path counts for less than it showed, by more than that path errs on average.
Counting too little only slows the gambler down, so the bound stands.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ablation.settings import Bar
from ablation.sweep.metrics import Tally
from surgery.support.errors import SurgeryError

_STAKE = 0.98  # short of everything, so that one quiet window does not end the game
_SCREEN_SHARE, _SCREEN_RATE = 0.01, 2e-4  # taken off a screened sum: of itself, and for each position
_ROUNDING = 1e-9  # keeps a row that sits exactly on the bar in the race


def looks(windows: int) -> Iterator[int]:
    """The window counts at which rows may be stopped, and then all: 2, 3, ... 8, 10, 12, 14, 16, 20, 24, ..."""
    count = 2
    while count < windows:
        yield count
        count += 1 << max(0, count.bit_length() - 3)
    yield windows


@dataclass(frozen=True)
class Race:
    bar: Bar
    windows: int
    positions: int
    error_rate: float  # the most that a passing row risks being stopped; at 0, only certain failure stops one

    def __post_init__(self) -> None:
        if not 0 <= self.error_rate < 1:
            raise SurgeryError(f"--error-rate is a probability from 0 up to 1, not {self.error_rate}.")

    def has_failed(self, tallies: Sequence[Tally]) -> bool:
        """Whether these first windows show that the row fails."""
        wealth = self._log_wealth([least_usage(tally) for tally in tallies])
        return wealth == math.inf or (self.error_rate > 0 and wealth >= -math.log(self.error_rate))

    def expected_windows(self, tallies: Sequence[Tally]) -> int:
        """When the row will stop if it goes on as it began. It decides how to compute, and never whether to stop."""
        if not tallies:
            return self.windows
        usage = [least_usage(tally) for tally in tallies]
        excess = max(
            sum(used) / len(usage) * self.windows / allowed
            for used, allowed in zip(zip(*usage, strict=True), self._allowances(), strict=True)
        )
        if excess <= 1:
            return self.windows
        by_betting = -math.log(self.error_rate) / math.log(excess) if self.error_rate else math.inf
        return max(len(tallies) + 1, math.ceil(min(by_betting, self.windows / excess)))

    def _allowances(self) -> list[float]:
        return [self.positions * (rate + _ROUNDING) for rate in (self.bar.max_kld, 1 - self.bar.min_margin_top1)]

    def _log_wealth(self, usage: Sequence[tuple[float, float]]) -> float:
        allowances, wealth = self._allowances(), 0.0
        left = list(allowances)
        for seen, used in enumerate(usage):
            measure = 0 if left[0] / allowances[0] <= left[1] / allowances[1] else 1  # whichever is running out first
            share = left[measure] / (self.windows - seen)
            left = [remaining - spent for remaining, spent in zip(left, used, strict=True)]
            if min(left) <= 0:
                return math.inf
            wealth += math.log(1 - _STAKE + _STAKE * used[measure] / share)
        return wealth


def least_usage(tally: Tally) -> tuple[float, float]:
    """The KLD and the margin misses that a window is held to have, in exact arithmetic."""
    positions = tally.sums["positions"]
    share, less = (1 - _SCREEN_SHARE, _SCREEN_RATE * positions) if tally.screened else (1, 0)
    return max(0.0, share * tally.sums["kld"] - less), max(0.0, share * (positions - tally.sums["margin_top1"]) - less)
