"""The bytes that a limit leaves for the matrices in each pool of memory, under each placement."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from ablation.fit.sizes import Allowance, Limit, Sizes, Structure
from surgery.anatomy.budget import Budget
from surgery.anatomy.graph import BORROWED_AT_ONCE, Graph
from surgery.anatomy.memory import Usage, largest_borrowed, unloaded_tensors
from surgery.anatomy.placement import TABLES, TensorSplit

MOST_BITS_IN_RAM = 8.5  # Q8_0. A CPU's time goes with the bytes that it reads, and more would gain nothing.
_BITS_WITHOUT_RAM = 5.0  # about Q4_K_M's, at which a file is aimed if it must leave the GPU and no RAM is stated


@dataclass(frozen=True)
class Pool:
    names: frozenset[str] = frozenset()
    bytes: int = 0


@dataclass(frozen=True)
class Room:
    ram: Pool  # or the one pool, or the file
    gpu: Pool = Pool()
    is_whole: bool = True  # nothing that is multiplied was sent from the GPU to RAM
    most_borrowed: int = 0  # what a matrix in RAM may take, since the GPU has kept room for a copy of it
    regained: Callable[[int], int] = lambda borrowed: 0  # by the GPU's pool, if the largest of them takes only that


def rooms_for(sizes: Sizes, structure: Structure, limit: Limit) -> list[Room]:
    """The fastest placement first. Empty if not even the smallest types fit."""
    layout = sizes.layout(structure)
    if not isinstance(limit, Allowance):
        return [Room(Pool(frozenset(layout.weights), limit - layout.fixed))] if sizes.least(structure) <= limit else []
    budget = limit.budget
    ways = sizes.ways(structure, budget, sizes.smallest)
    if not budget.vram:
        least = sizes.least(structure) - layout.fixed
        return [Room(Pool(frozenset(layout.weights), least + way.ram.room_in(budget.ram or 0))) for way in ways]
    splitter = _Splitter(sizes, structure, budget)
    rooms = list(map(splitter.room, ways))
    return rooms if budget.ram or not rooms else splitter.without_stated_ram(rooms)


def most_bytes(sizes: Sizes, budget: Budget) -> int:
    """An upper bound on a file that runs in it."""
    layout = sizes.layout(Structure())
    unloaded = sum(sizes.file.tensors[name].nbytes for name in unloaded_tensors(layout.child))
    return (budget.vram or 0) + (budget.ram or layout.file_bytes(_unstated_types(sizes))) + unloaded


def _unstated_types(sizes: Sizes) -> dict[str, str]:
    """For their sizes only. A table costs no time, so it gets more."""
    return {
        name: sizes.at_most(name, MOST_BITS_IN_RAM if name in TABLES else _BITS_WITHOUT_RAM) for name in sizes.menus
    }


class _Splitter:
    def __init__(self, sizes: Sizes, structure: Structure, budget: Budget) -> None:
        self._layout, self._budget = sizes.layout(structure), budget
        self._least = self._bytes(sizes.smallest)
        self._most = self._bytes({name: sizes.at_most(name, MOST_BITS_IN_RAM) for name in sizes.menus})
        self._unstated = self._bytes(_unstated_types(sizes))
        self._stored = self._layout.stored(sizes.smallest).tensors
        self._split = TensorSplit(self._layout.child)
        self._graph = cache(lambda kv, micro_batch: Graph(self._layout.child, kv, micro_batch))

    def _bytes(self, types: Mapping[str, str]) -> dict[str, int]:
        return {name: self._layout.tensor_bytes(name, types[name]) for name in self._layout.weights}

    def room(self, way: Usage) -> Room:
        """`way` has the smallest types."""
        layout, settings, placement = self._layout, way.settings, way.settings.placement
        assert placement and way.gpu and self._budget.vram
        ram_side, gpu_side = self._split.under(placement)
        in_ram = frozenset(name for name, own in layout.names.items() if own in ram_side)
        on_gpu = frozenset(name for name, own in layout.names.items() if own in gpu_side)
        spare, least = way.gpu.room_in(self._budget.vram), largest_borrowed(self._stored, ram_side)
        # The copies may take up to half of what the GPU has to spare.
        borrowed = max(least, min(largest_borrowed(self._most, in_ram), least + spare // (2 * BORROWED_AT_ONCE)))
        graph = self._graph(settings.kv, settings.micro_batch)
        compute = graph.on_gpu(placement, borrowed)
        if self._budget.ram:
            ram = Pool(in_ram, _total(self._least, in_ram) + way.ram.room_in(self._budget.ram))
        else:
            ram = Pool(in_ram - on_gpu, _total(self._unstated, in_ram - on_gpu))
        gpu = Pool(on_gpu, _total(self._least, on_gpu) + spare - (compute - way.gpu.compute))

        def regained(largest: int) -> int:
            return compute - graph.on_gpu(placement, max(least, largest))

        return Room(ram, gpu, placement.is_whole(layout.child), borrowed, regained)

    def without_stated_ram(self, rooms: list[Room]) -> list[Room]:
        """The whole model on the GPU, and the first placement that leaves the GPU's tensors as many bits as RAM's."""

        def share(room: Room) -> float:
            return min(1.0, room.gpu.bytes / max(1, _total(self._unstated, room.gpu.names)))

        enough = max(rooms, key=share)
        return [room for room in rooms if room.is_whole or room is enough]


def _total(sizes: Mapping[str, int], names: Iterable[str]) -> int:
    return sum(sizes[name] for name in names)
