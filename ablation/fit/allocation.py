"""The best types for a structure within a limit, by the estimated costs, and with a GPU the best placement."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from ablation.fit.knapsack import Option, Relaxed, solve
from ablation.fit.menus import bits
from ablation.fit.rooms import MOST_BITS_IN_RAM, Pool, Room, rooms_for
from ablation.fit.sizes import Allowance, Layout, Limit, Sizes, Structure
from surgery.anatomy.memory import largest_borrowed
from surgery.anatomy.placement import TABLES

_FEWEST_BITS_WHOLE = 2.0  # a weight, below which a dense model is of little use
_SLOW_ON_A_CPU = ("IQ1_", "IQ2_", "IQ3_")  # every few weights are looked up in a table
_SLOWNESS = 2.0  # such a type goes in RAM only if it leaves this many times less error
_NEARLY_AS_CLOSE, _NEGLIGIBLE = 1.1, 0.1  # times the best placement's KLD, and times the bar
_NEXT_TO_NOTHING = 1e-12

_Menus = dict[str, list[Option]]


class Costs(Protocol):
    """As `Prices` has them."""

    @property
    def sizes(self) -> Sizes: ...

    @property
    def costs(self) -> Mapping[str, Mapping[str, float]]: ...

    def kld(self, cost: float) -> float: ...


@dataclass(frozen=True, eq=False)
class Candidate:
    structure: Structure
    types: Mapping[str, str]  # of the tensors that the structure leaves
    bytes: int  # of the file
    types_kld: float  # estimated
    label: str = "the estimate's best"
    outgrows_gpu: bool = False  # it is not both whole on the GPU and good enough there


class Allocator:
    def __init__(self, prices: Costs) -> None:
        self._sizes, self._prices = prices.sizes, prices

    def best(self, structure: Structure, limit: Limit, structure_kld: float = 0.0) -> Candidate | None:
        """None if nothing fits. `structure_kld` is what the structure adds by itself."""
        if not (rooms := rooms_for(self._sizes, structure, limit)):
            return None
        if not (isinstance(limit, Allowance) and limit.budget.vram):
            menus = self._menus(self._sizes.layout(structure), rooms[0].ram.names)
            return self._candidate(structure, _solved(menus, rooms[0].ram))
        if rooms[0].is_whole:
            whole = self._split(structure, rooms[0])
            if self._is_good_enough(whole, limit.max_kld - structure_kld):
                return whole
        return replace(self._split(structure, self._placed(structure, rooms, limit.max_kld)), outgrows_gpu=True)

    def _is_good_enough(self, whole: Candidate, max_kld: float) -> bool:
        """A dense model reads all that is in RAM for every token, so it loses far more speed by it than experts do."""
        layout = self._sizes.layout(whole.structure)
        if layout.child.expert_blocks:
            return whole.types_kld <= max_kld
        return layout.bits_per_weight(whole.types) >= _FEWEST_BITS_WHOLE

    def _placed(self, structure: Structure, rooms: list[Room], max_kld: float) -> Room:
        """The fastest that is nearly as close as any. There may be hundreds, so their knapsacks are only estimated."""
        layout = self._sizes.layout(structure)
        menus = self._menus(layout, layout.weights)
        on_gpu, in_ram = Relaxed(menus), Relaxed({name: _for_a_cpu(name, menu) for name, menu in menus.items()})

        def kld(room: Room) -> float:
            ram, gpu = room.ram, room.gpu
            return self._prices.kld(in_ram.cost(ram.names, ram.bytes) + on_gpu.cost(gpu.names, gpu.bytes))

        klds = list(map(kld, rooms))
        enough = max(_NEARLY_AS_CLOSE * min(klds), _NEGLIGIBLE * max_kld)
        return next(room for room, found in zip(rooms, klds, strict=True) if found <= enough)

    def _split(self, structure: Structure, room: Room) -> Candidate:
        """RAM is filled first, since the GPU must have room to borrow its largest matrix."""
        layout, tied = self._sizes.layout(structure), room.ram.names & room.gpu.names
        menus = self._menus(layout, room.ram.names)

        def in_ram(largest: int) -> _Menus:
            return {name: _for_a_cpu(name, menu, largest) for name, menu in menus.items()}

        chosen = _solved(in_ram(room.most_borrowed), room.ram)
        borrowed = largest_borrowed({name: option.size for name, option in chosen.items()}, chosen)
        # A tied embedding is in both pools. It gets no more than RAM has given it, and RAM gets back the rest.
        on_gpu = self._menus(layout, room.gpu.names)
        on_gpu |= {name: [option for option in menus[name] if option.size <= chosen[name].size] for name in tied}
        chosen |= _solved(on_gpu, replace(room.gpu, bytes=room.gpu.bytes + room.regained(borrowed)))
        if tied:
            chosen |= _solved(in_ram(borrowed) | {name: [chosen[name]] for name in tied}, room.ram)
        return self._candidate(structure, chosen)

    def _candidate(self, structure: Structure, chosen: Mapping[str, Option]) -> Candidate:
        """What is in no pool is never loaded, and has one type."""
        layout, costs = self._sizes.layout(structure), self._prices.costs
        types = {name: chosen[name].name if name in chosen else self._sizes.smallest[name] for name in layout.weights}
        cost = sum(costs[name][kind] for name, kind in types.items() if costs.get(name) and name not in layout.silent)
        return Candidate(structure, types, layout.file_bytes(types), self._prices.kld(cost))

    def _menus(self, layout: Layout, names: Collection[str]) -> _Menus:
        def costs(name: str) -> Mapping[str, float]:
            menu = self._sizes.menus[name]
            if name in layout.silent:
                return {menu[0]: 0.0}
            # One that was not priced has only float types to choose from, or one type. It gets what bytes are left.
            return self._prices.costs.get(name) or {kind: _NEXT_TO_NOTHING / bits(kind) for kind in menu}

        return {
            name: [Option(layout.tensor_bytes(name, kind), cost, kind) for kind, cost in costs(name).items()]
            for name in layout.weights
            if name in names
        }


def _for_a_cpu(name: str, menu: list[Option], largest: float = math.inf) -> list[Option]:
    """The menu of a tensor that is in RAM beside a GPU."""
    if name in TABLES:
        return menu
    small = [option for option in menu if bits(option.name) <= MOST_BITS_IN_RAM]
    usable = [option for option in small if option.size <= largest] or [min(menu)]
    return [
        option._replace(cost=_SLOWNESS * option.cost) if option.name.startswith(_SLOW_ON_A_CPU) else option
        for option in usable
    ]


def _solved(menus: _Menus, pool: Pool) -> dict[str, Option]:
    chosen = solve(menus, pool.bytes)
    assert chosen is not None, "a room holds the smallest types"
    return chosen
