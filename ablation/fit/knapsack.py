"""One option for each item, at the least cost in all, within a size."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

_GAP = 1e-3  # far inside the costs' own error
_MOST_NODES = 500
_ROUNDING = 2e-6  # of the room; the solver may overstep a constraint by a tolerance


class Option(NamedTuple):
    size: int
    cost: float
    name: str


def solve(menus: Mapping[str, list[Option]], room: int) -> dict[str, Option] | None:
    """None if even the smallest options do not fit."""
    fronts = {item: _front(options) for item, options in menus.items()}
    spare = room - sum(front[0].size for front in fronts.values())
    if spare < 0:
        return None
    chosen = {item: front[0] for item, front in fronts.items()}
    flat = [(number, item, option) for number, (item, front) in enumerate(fronts.items()) for option in front]
    if spare and len(flat) > len(fronts):
        sizes = np.array([(option.size - fronts[item][0].size) / spare for _, item, option in flat])
        costs = np.array([option.cost for _, _, option in flat])
        one_each = csr_array((np.ones(len(flat)), ([number for number, _, _ in flat], np.arange(len(flat)))))
        found = milp(
            np.minimum(costs / np.quantile(costs[costs > 0], 0.25), 1e9),
            integrality=np.ones(len(flat)),
            bounds=Bounds(0, sizes <= 1),
            constraints=[LinearConstraint(one_each, 1, 1), LinearConstraint(sizes, ub=1 - _ROUNDING)],
            options={"mip_rel_gap": _GAP, "node_limit": _MOST_NODES},
        )
        if found.x is not None:
            best = {item: option for (_, item, option), taken in zip(flat, found.x, strict=True) if taken > 0.5}
            chosen = best if sum(option.size for option in best.values()) <= room else chosen
    return _filled(chosen, fronts, room)


def _front(options: list[Option]) -> list[Option]:
    """By size, without those that cost no less than a smaller one."""
    front: list[Option] = []
    for option in sorted(options):
        if not front or option.cost < front[-1].cost:
            front.append(option)
    return front


def _filled(chosen: dict[str, Option], fronts: Mapping[str, list[Option]], room: int) -> dict[str, Option]:
    """Spend what the solver's tolerances left, on whatever gains most for each byte."""
    while True:
        spare = room - sum(option.size for option in chosen.values())
        gains = [
            ((now.cost - option.cost) / (option.size - now.size), item, option)
            for item, now in chosen.items()
            for option in fronts[item]
            if 0 < option.size - now.size <= spare
        ]
        if not gains:
            return chosen
        _, item, chosen[item] = max(gains)
