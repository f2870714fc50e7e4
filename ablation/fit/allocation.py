"""The best types for a structure in a size, by the estimated costs."""

from collections.abc import Mapping
from dataclasses import dataclass

from ablation.fit.knapsack import Option, solve
from ablation.fit.menus import bits
from ablation.fit.prices import Prices
from ablation.fit.sizes import Layout, Structure


@dataclass(frozen=True, eq=False)
class Candidate:
    structure: Structure
    types: Mapping[str, str]  # of the tensors that the structure leaves
    bytes: int  # of the file
    types_kld: float  # estimated
    label: str = "the estimate's best"


class Allocator:
    def __init__(self, prices: Prices) -> None:
        self._sizes, self._prices = prices.sizes, prices

    def best(self, structure: Structure, limit: int) -> Candidate | None:
        """None if nothing fits."""
        layout = self._sizes.layout(structure)
        room = self._sizes.room(structure, limit) - layout.fixed
        if self._sizes.least(structure) > limit:
            return None
        chosen = solve(self._menus(layout, room), room)
        assert chosen is not None
        types = {name: option.name for name, option in chosen.items()}
        cost = sum(option.cost for option in chosen.values())
        return Candidate(structure, types, layout.file_bytes(types), self._prices.kld(cost))

    def _menus(self, layout: Layout, room: int) -> dict[str, list[Option]]:
        menus = {name: self._sizes.menus[name] for name in layout.weights}

        def at_most(name: str, level: float) -> str:
            return next((kind for kind in reversed(menus[name]) if bits(kind) <= level), menus[name][0])

        levels = sorted({bits(kind) for menu in menus.values() for kind in menu})
        fitting = [b for b in levels if sum(layout.tensor_bytes(name, at_most(name, b)) for name in menus) <= room]

        def costs(name: str) -> Mapping[str, float]:
            if name in layout.silent:
                return {menus[name][0]: 0.0}
            # One that was not priced has only float types to choose from, or one type.
            return self._prices.costs.get(name) or {at_most(name, max(fitting, default=0.0)): 0.0}

        return {
            name: [Option(layout.tensor_bytes(name, kind), cost, kind) for kind, cost in costs(name).items()]
            for name in menus
        }
