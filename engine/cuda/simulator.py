"""A `Device` for numba's CUDA simulator, which runs the kernels as Python. It is for tests, and very slow.

It does things as late and as far out of order as a real device may, and fills new memory with NaN, so that a missing
wait, dependency or write changes the result.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from graphlib import TopologicalSorter

import numpy as np

from engine.cuda.device import DeviceArray, Event, Launch
from engine.cuda.kernels import twins
from engine.options import PRECISIONS

_OFFSET_BITS = 40  # an address is an allocation's number above an offset


class Simulator:
    description = "numba simulator"
    product_rows, expert_rows, processors = 8, 4, 1
    precisions: Sequence[str] = PRECISIONS
    usable_bytes = 1 << 30

    def __init__(self) -> None:
        self._allocations: dict[int, np.ndarray] = {}
        self._numbers = itertools.count(1)

    def allocate(self, size: int) -> int:
        number = next(self._numbers)
        self._allocations[number] = np.full(size, 0xFF, np.uint8)
        return number << _OFFSET_BITS

    def free(self, address: int) -> None:
        del self._allocations[address >> _OFFSET_BITS]

    def _view(self, array: DeviceArray) -> np.ndarray:
        number, offset = divmod(array.address, 1 << _OFFSET_BITS)
        return self._allocations[number][offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)

    def copy_in(self, target: DeviceArray, values: np.ndarray) -> None:
        self._view(target)[...] = values

    def copy_out(self, source: DeviceArray, values: np.ndarray) -> np.ndarray:
        values[...] = self._view(source)
        return values

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def launch(self, launch: Launch) -> None:
        def passed(value: object) -> object:
            if isinstance(value, DeviceArray):
                return self._view(value).reshape(-1)
            return np.float32(value) if isinstance(value, float) else value

        twins.run(launch.kernel, launch.blocks, launch.threads, [passed(value) for value in launch.arguments])

    def multiply(self, x: DeviceArray, weights: DeviceArray, out: DeviceArray, precision: str) -> None:
        sides = [self._view(side).astype(np.float32) for side in (x, weights)]
        if precision == "tf32":  # ten bits of fraction
            sides = [((side.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for side in sides]
        self._view(out)[...] = np.einsum("rd,od->ro", *sides)

    def multiply_each(
        self, x: DeviceArray, weights: DeviceArray, owners: np.ndarray, out: DeviceArray, precision: str
    ) -> None:
        def one(stack: DeviceArray, index: int) -> DeviceArray:
            return stack[index : index + 1].reshape(*stack.shape[1:])

        for run, owner in enumerate(owners):
            self.multiply(one(x, run), one(weights, owner), one(out, run), precision)

    def graph(self, launches: Sequence[Launch], needs: Sequence[Sequence[int]]) -> Callable[[], None]:
        def replay() -> None:
            order, ready = TopologicalSorter(dict(enumerate(needs))), list[int]()
            order.prepare()
            while ready := sorted([*ready, *order.get_ready()]):
                self.launch(launches[ready[-1]])
                order.done(ready.pop())

        return replay

    def mark(self) -> Event:
        return []

    def upload(self, after: Event, parts: Iterable[tuple[np.ndarray, Callable[[DeviceArray], Launch]]]) -> Event:
        pending = []
        for rows, place in parts:
            staged = DeviceArray(self.allocate(rows.size), rows.shape, rows.dtype)
            self.copy_in(staged, rows)
            launch = place(staged)
            # A queue holds addresses, and keeps no memory alive.
            bare = (
                DeviceArray(a.address, a.shape, a.dtype) if isinstance(a, DeviceArray) else a for a in launch.arguments
            )
            pending.append((staged, launch._replace(arguments=tuple(bare))))
        return pending

    def wait(self, event: Event) -> None:
        for staged, launch in event:
            self.launch(launch)
            self.free(staged.address)
