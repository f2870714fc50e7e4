"""Threads for encoding. A task has a fixed shape and one thread, so bytes do not depend on the number of cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numba
from threadpoolctl import threadpool_limits

Each = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]  # a parallel `map`


@contextmanager
def workers(most: int | None = None) -> Iterator[Each]:
    pool = ThreadPoolExecutor(min(filter(None, (most, numba.get_num_threads()))))
    try:
        with threadpool_limits(1, "blas"):
            yield lambda function, tasks: list(pool.map(function, tasks))
    finally:
        pool.shutdown(cancel_futures=True)


def runs(count: int, longest: int) -> list[slice]:
    return [slice(start, min(start + longest, count)) for start in range(0, count, longest)]
