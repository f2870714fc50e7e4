"""Deals the columns of a few tokens' product to tasks.

Each task starts its streams of weights cold, which costs as much as reading 20 KB. So the first tasks are long, and
each later round of them is half as long, for threads of unequal speed to end together.
"""

from functools import lru_cache

import numpy as np

from engine.cpu.simd.vector import Pointer, inlined

_WHOLE = 1 << 20  # one slot's columns, in the units of the edges
_LEAST_BYTES = 1 << 18  # of a task, unless a thread would have none


@lru_cache(maxsize=256)
def task_edges(slots: int, slot_bytes: int, threads: int) -> np.ndarray:
    """int64 [tasks + 1], counting through all the slots. No task has columns of two."""
    halvings = max(0, (slots * slot_bytes // (threads * _LEAST_BYTES)).bit_length() - 1)
    rounds = [*(0.5**number for number in range(1, halvings + 1)), 0.5**halvings]
    ends = np.cumsum(np.repeat(rounds, threads)) * (slots * _WHOLE) // threads
    return np.union1d(ends.astype(np.int64), np.arange(slots + 1) * _WHOLE)


@inlined
def share_of(task: int, edges: Pointer, columns: int) -> tuple[int, int, int]:
    """Its slot, and its first and end columns."""
    slot, begin = divmod(edges[task], _WHOLE)
    return slot, begin * columns // _WHOLE, (edges[task + 1] - slot * _WHOLE) * columns // _WHOLE
