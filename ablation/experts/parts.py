"""Divides a text into the part that ranks the experts and the part that measures the choice."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain, zip_longest

from ablation.windows import Windows

_LEAST_WINDOWS = 4  # a path with fewer counts for less, or a few tokens would decide as much as a book


@dataclass(frozen=True)
class Halves:
    fit: Windows
    measured: Windows

    @property
    def weights(self) -> list[float]:
        """Of each position of each window of `fit`, so that every path of the corpus counts alike."""
        sizes = Counter[int]()
        for window in self.fit:
            sizes[window.source] += len(window.ids)
        return [1 / max(sizes[window.source], _LEAST_WINDOWS * self.fit.ctx) for window in self.fit]


def divide(windows: Windows, fit_positions: int | None, positions: int | None) -> Halves:
    """Each path is halved. The paths take turns in `fit`, and `measured` is a fair sample of the whole."""
    windows = windows.distinct()
    windows.deal(2)  # refuses a text of one window
    fitting, lone = list[Windows](), 0
    for path in filter(None, windows.by_source().values()):
        if len(path) > 1:
            fitting.append(path.deal(2)[0])
        elif (lone := lone + 1) % 2:
            fitting.append(path)
    fit = dict.fromkeys(window for window in chain(*zip_longest(*fitting)) if window)
    ranking = windows.only(list(fit), "the ranking half")
    measuring = windows.only([window for window in windows if window not in fit], "the measuring half")
    return Halves(
        _take(ranking, positions) if fit_positions is None else ranking.take(fit_positions, "--fit-positions"),
        _take(measuring.apart_from(ranking), positions),
    )


def _take(half: Windows, positions: int | None) -> Windows:
    """Unless it is asked for, a third is left, on which `ablate score` can prove the file that is written."""
    return half.take(positions) if positions is not None else half[: len(half) - len(half) // 3].take(None)
