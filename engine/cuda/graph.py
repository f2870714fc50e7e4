"""Which of a recorded token's launches must wait for which."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

from engine.cuda.device import DeviceArray, Launch
from engine.cuda.kernels.thread import Output


@cache
def _written(kernel: Callable[..., None]) -> list[bool]:
    return [parameter.annotation is Output for parameter in inspect.signature(kernel).parameters.values()]


def dependencies(launches: Sequence[Launch]) -> list[list[int]]:
    """For each launch, the fewest that must end first. The rest, such as the projections, can run side by side."""
    writer: dict[Any, int] = {}
    readers, needs = defaultdict[Any, list[int]](list), []
    ancestors: list[int] = []  # of each launch, with a bit for each
    for index, launch in enumerate(launches):
        earlier = set[int]()
        for argument, is_written in zip(launch.arguments, _written(launch.kernel), strict=True):
            if not isinstance(argument, DeviceArray):
                continue
            earlier.add(writer.get(argument.owner, index))
            if is_written:
                earlier.update(readers.pop(argument.owner, ()))
                writer[argument.owner] = index
            else:
                readers[argument.owner].append(index)
        earlier.discard(index)
        implied = reduce(or_, (ancestors[other] for other in earlier), 0)
        ancestors.append(implied | sum(1 << other for other in earlier))
        needs.append(sorted(other for other in earlier if not implied >> other & 1))
    return needs
