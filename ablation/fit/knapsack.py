"""One option for each item, at the least cost in all, within a size.

SciPy's integer solver would do, but it prints to the process's standard output, where the JSON goes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_MOST_STATES = 2048  # the result is exact unless more partial choices than this could still win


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
    costs = np.array([[min(option.cost, 1e30) for option in front] for front in padded]).reshape(-1, longest)
    if sizes[:, 0].sum() > room:
        return None
    priced = costs + (price := _price_of_a_byte(sizes, costs, room)) * sizes
    items, start = np.arange(len(fronts)), priced.argmin(1)
    # Any choice costs a constant, plus its options' regrets, plus the price of the bytes that it leaves unused.
    regrets, spare = priced - priced.min(1, keepdims=True), room - sizes[items, start].sum()
    chosen = _best_changes(sizes - sizes[items, start, None], costs - costs[items, start, None], regrets, spare, price)
    return {item: front[index] for item, front, index in zip(menus, padded, chosen, strict=True)}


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
