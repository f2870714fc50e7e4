"""The best types for a structure in a size, by the estimated costs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ablation.fit.encodings import EncodingCache
from ablation.fit.knapsack import Option, solve
from ablation.fit.menus import bits
from ablation.fit.pricing import Prices
from ablation.fit.sizes import Layout, Structure

_REACH_BITS = 1.1  # a type this far below what a tensor should get is not worth trying
_TILT = 1.7
_LEAST_EXCHANGE = 0.005  # of the file; less could not be told from chance


@dataclass(frozen=True, eq=False)
class Candidate:
    structure: Structure
    types: Mapping[str, str]  # of the tensors that the structure leaves
    bytes: int  # of the file
    types_kld: float  # estimated
    label: str = "the estimate's best"


class Allocator:
    def __init__(self, prices: Prices, encodings: EncodingCache) -> None:
        self._sizes, self._prices, self._encodings = prices.sizes, prices, encodings

    def best(self, structure: Structure, limit: int, tilts: Mapping[str, float] | None = None) -> Candidate | None:
        """None if nothing fits. `tilts` weigh some tensors' costs in the choice, but not in the estimate."""
        layout = self._sizes.layout(structure)
        room = self._sizes.room(structure, limit) - layout.fixed
        if self._sizes.least(structure) > limit:
            return None
        menus, tilt = self._menus(layout, room), defaultdict(lambda: 1.0, tilts or {})
        tilted = {name: [o._replace(cost=o.cost * tilt[name]) for o in menu] for name, menu in menus.items()}
        chosen = solve(tilted, room)
        assert chosen is not None
        types = {name: option.name for name, option in chosen.items()}
        cost = sum(option.cost / tilt[name] for name, option in chosen.items())
        return Candidate(structure, types, layout.file_bytes(types), self._prices.kld(cost))

    def exchanges(self, candidate: Candidate, limit: int) -> list[Candidate]:
        """What would be best had the estimates misjudged one kind of tensor; the closest to `candidate` first."""
        found = []
        for kind, members in self._kinds().items():
            for factor, word in ((_TILT, "more"), (1 / _TILT, "fewer")):
                other = self.best(candidate.structure, limit, dict.fromkeys(members, factor))
                if other and self._moved(candidate, other) >= _LEAST_EXCHANGE * candidate.bytes:
                    found.append(replace(other, label=f"{word} bits for {kind}"))
        distinct = {tuple(other.types.items()): other for other in found}
        return sorted(distinct.values(), key=lambda other: other.types_kld)

    def _kinds(self) -> dict[str, list[str]]:
        network = self._encodings.parent
        steps = [(step, [f"{name}.weight" for name in step.matrices]) for step in network.steps]
        middle = len(network.anatomy.blocks) / 2
        return {
            "the embedding and output": [name for name in self._sizes.menus if not name.startswith("blk.")],
            "attention": [name for step, names in steps if step.kind != "mlp" for name in names],
            "the early blocks": [name for step, names in steps if step.block < middle for name in names],
        }

    def _moved(self, one: Candidate, other: Candidate) -> int:
        size = self._sizes.layout(one.structure).tensor_bytes
        return sum(abs(size(name, kind) - size(name, other.types[name])) for name, kind in one.types.items())

    def _menus(self, layout: Layout, room: int) -> dict[str, list[Option]]:
        menus = {name: self._sizes.menus[name] for name in layout.weights}

        def at_most(name: str, level: float) -> str:
            return next((kind for kind in reversed(menus[name]) if bits(kind) <= level), menus[name][0])

        levels = sorted({bits(kind) for menu in menus.values() for kind in menu})
        fitting = [b for b in levels if sum(layout.tensor_bytes(name, at_most(name, b)) for name in menus) <= room]
        level = max(fitting, default=0.0)
        for name, menu in menus.items():
            if name in layout.silent:
                menus[name] = menu[:1]
            elif name not in self._prices.per_error:  # it has only float types to choose from, or one type
                menus[name] = [at_most(name, level)]
            else:
                floor = min(level - _REACH_BITS - self._prices.spare_bits[name], bits(at_most(name, level - 0.01)))
                menus[name] = [kind for kind in menu if bits(kind) >= floor]
        priced = [name for name in menus if name in self._prices.per_error and name not in layout.silent]
        errors = self._encodings.errors((name, kind) for name in priced for kind in menus[name])

        def option(name: str, kind: str) -> Option:
            cost = 0.0 if name in layout.silent else self._prices.cost(name, kind, errors.get((name, kind), 0))
            return Option(layout.tensor_bytes(name, kind), cost, kind)

        return {name: [option(name, kind) for kind in menu] for name, menu in menus.items()}
