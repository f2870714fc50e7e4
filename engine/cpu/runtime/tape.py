"""Lays a token's kernels on a tape in levels. Those of one level need nothing of each other, and share the threads."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from engine.cpu.runtime import launch
from engine.graph import Call, dependencies, written


class KernelCall(NamedTuple):
    kernel: Callable[..., None]
    tasks: int
    arguments: tuple[Any, ...]

    def in_full(self) -> Call:
        """A kernel's first two parameters are its work and its scratch. Only a `range` has arguments in their place."""
        return self.kernel, (None, None, *self.arguments)[-len(written(self.kernel)) :]


def _owner(argument: Any) -> int | None:
    """NumPy gives a view of a view the first array as its base."""
    if not isinstance(argument, np.ndarray):
        return None
    return id(argument.base if isinstance(argument.base, np.ndarray) else argument)


def levels(calls: Sequence[KernelCall]) -> list[list[KernelCall]]:
    """Each is as early as it can be."""
    numbers: list[int] = []
    for needs in dependencies(map(KernelCall.in_full, calls), _owner):
        numbers.append(1 + max((numbers[other] for other in needs), default=0))
    order = sorted(range(len(calls)), key=numbers.__getitem__)
    return [[calls[index] for index in level] for _, level in groupby(order, numbers.__getitem__)]


def tape_of(calls: Sequence[KernelCall]) -> bytes:
    """The caller keeps the calls alive, since the tape holds only their arrays' addresses."""
    records, before = [], 0
    for level in levels(calls):
        records += [launch.record(kernel, tasks, *arguments, after=before) for kernel, tasks, arguments in level]
        before += sum(tasks for _, tasks, _ in level)
    return b"".join(records)
