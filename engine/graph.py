"""Which of a recorded token's kernels must wait for which."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any

Output = Annotated[Any, "written"]  # a pointer that a kernel writes through; a graph is ordered by these
Call = tuple[Callable[..., None], Sequence[Any]]  # a kernel, and an argument for each of its parameters


@cache
def written(kernel: Callable[..., None]) -> list[bool]:
    return [parameter.annotation is Output for parameter in inspect.signature(kernel).parameters.values()]


def dependencies(calls: Iterable[Call], owner_of: Callable[[Any], Hashable | None]) -> list[list[int]]:
    """For each call, the fewest that must end first. The rest, such as the projections, can run side by side.

    `owner_of` an argument is the same for all views of one array, and None for what is no array.
    """
    writer: dict[Hashable, int] = {}
    readers, needs = defaultdict[Hashable, list[int]](list), []
    ancestors: list[int] = []  # of each call, with a bit for each
    for index, (kernel, arguments) in enumerate(calls):
        earlier = set[int]()
        for owner, is_written in zip(map(owner_of, arguments), written(kernel), strict=True):
            if owner is None:
                continue
            earlier.add(writer.get(owner, index))
            if is_written:
                earlier.update(readers.pop(owner, ()))
                writer[owner] = index
            else:
                readers[owner].append(index)
        earlier.discard(index)
        implied = reduce(or_, (ancestors[other] for other in earlier), 0)
        ancestors.append(implied | sum(1 << other for other in earlier))
        needs.append(sorted(other for other in earlier if not implied >> other & 1))
    return needs
