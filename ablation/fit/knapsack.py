"""One option for each item, at the least cost in all, within a size.

SciPy's integer solver would do, but it prints to the process's standard output, where the JSON goes.
"""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_MOST_STATES = 2048  # the result is exact unless more partial choices than this could still win
_WORST = 1e30  # in place of an infinite cost


class Option(NamedTuple):
    size: int
    cost: float
    name: str


def solve(menus: Mapping[str, list[Option]], room: int) -> dict[str, Option] | None:
    """None if even the smallest options do not fit."""
    fronts = [_front(options) for options in menus.values()]
    longest = max(map(len, fronts), default=1)
    padded = [front + front[-1:] * (longest - len(front)) for front in fronts]
    sizes = np.array([[option.size for option in front] for front in padded], np.int64).reshape(-1, longest)
    costs = np.array([[min(option.cost, _WORST) for option in front] for front in padded]).reshape(-1, longest)
    if sizes[:, 0].sum() > room:
        return None
    priced = costs + (price := _price_of_a_byte(sizes, costs, room)) * sizes
    items, start = np.arange(len(fronts)), priced.argmin(1)
    # Any choice costs a constant, plus its options' regrets, plus the price of the bytes that it leaves unused.
    regrets, spare = priced - priced.min(1, keepdims=True), room - sizes[items, start].sum()
    chosen = _best_changes(sizes - sizes[items, start, None], costs - costs[items, start, None], regrets, spare, price)
    return {item: front[index] for item, front, index in zip(menus, padded, chosen, strict=True)}


class Relaxed:
    """The least cost if an item could stop between two options. It is close to `solve`'s, and takes microseconds."""

    def __init__(self, menus: Mapping[str, list[Option]]) -> None:
        hulls = [_hull(_front(options)) for options in menus.values()]
        steps = [
            (item, larger.size - smaller.size, smaller.cost - larger.cost)
            for item, hull in enumerate(hulls)
            for smaller, larger in pairwise(hull)
        ]
        steps.sort(key=lambda step: -step[2] / step[1])
        self._names, self._steps = list(menus), np.array(steps, np.float64).reshape(-1, 3)
        self._ends = np.array([(hull[0].size, hull[-1].cost) for hull in hulls], np.float64).reshape(-1, 2)

    def cost(self, names: Collection[str], room: int) -> float:
        """Of those items alone, whose smallest options must fit."""
        taken = np.array([name in names for name in self._names], bool)
        least_size, least_cost = self._ends[taken].sum(0)
        _, sizes, gains = self._steps[taken[self._steps[:, 0].astype(int)]].T
        forgone = np.clip((least_size + sizes.cumsum() - room) / sizes, 0, 1)  # of each step
        return float(least_cost + forgone @ gains)


def _hull(front: list[Option]) -> list[Option]:
    """Those along which each byte gains less than the one before."""

    def gain(smaller: Option, larger: Option) -> float:
        return (smaller.cost - larger.cost) / (larger.size - smaller.size)

    hull: list[Option] = []
    for option in (option._replace(cost=min(option.cost, _WORST)) for option in front):
        while len(hull) > 1 and gain(hull[-2], hull[-1]) <= gain(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def _front(options: list[Option]) -> list[Option]:
    """By size, without those that cost no less than a smaller one."""
    front: list[Option] = []
    for option in sorted(options):
        if not front or option.cost < front[-1].cost:
            front.append(option)
    return front


def _price_of_a_byte(sizes: np.ndarray, costs: np.ndarray, room: int) -> float:
    """The least at which the items fit when each looks only to itself."""
    low, high = -100.0, 100.0  # logarithms
    for _ in range(50):
        middle = (low + high) / 2
        taken = np.take_along_axis(sizes, (costs + np.exp(middle) * sizes).argmin(1, keepdims=True), 1)
        low, high = (low, middle) if taken.sum() <= room else (middle, high)
    return float(np.exp(high))


def _best_changes(sizes: np.ndarray, costs: np.ndarray, regrets: np.ndarray, spare: int, price: float) -> list[int]:
    """Item by item, it keeps the partial choices that no other beats, and that could still beat changing nothing."""
    size, cost, regret, trail = np.zeros(1, np.int64), np.zeros(1), np.zeros(1), []
    for item in range(len(sizes)):
        pairs = ((size, sizes), (cost, costs), (regret, regrets))
        size, cost, regret = (np.add.outer(sums, values[item]).ravel() for sums, values in pairs)
        kept = np.flatnonzero(regret <= price * spare * (1 + 1e-9))
        kept = kept[np.lexsort((cost[kept], size[kept]))]
        kept = kept[np.append(True, cost[kept[1:]] < np.minimum.accumulate(cost[kept])[:-1])]
        if len(kept) > _MOST_STATES:  # the first is the smallest, so one always fits
            kept = kept[np.append(0, 1 + np.argsort(regret[kept[1:]], kind="stable")[:_MOST_STATES])]
        size, cost, regret = size[kept], cost[kept], regret[kept]
        trail.append(kept)
    state, chosen = int(np.where(size <= spare, cost, np.inf).argmin()), []
    for kept in reversed(trail):
        state, option = divmod(int(kept[state]), sizes.shape[1])
        chosen.append(option)
    return chosen[::-1]
