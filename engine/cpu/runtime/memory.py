"""Arrays for activations. Freed ones are used again, since fresh pages cost more than a pass over them does."""

import math
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

KEPT_BYTES = 128 << 20
_KEPT_BUFFERS = 16
CACHE_LINE = 64

_spare: deque[memoryview] = deque(maxlen=_KEPT_BUFFERS)
_taking = threading.Lock()


def empty(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = _take(size)
    array = np.frombuffer(buffer, dtype)  # every later view keeps this one alive
    if size <= KEPT_BYTES:
        weakref.finalize(array, _spare.append, buffer).atexit = False
    return array.reshape(shape)


def _take(size: int) -> memoryview:
    with _taking:
        spare = [_spare.pop() for _ in range(len(_spare))]  # newest first: those are still in the processor's cache
        found, kept = None, 0
        for buffer in spare:
            if found is None and buffer.nbytes == size:
                found = buffer
            elif kept + buffer.nbytes <= KEPT_BYTES:
                kept += buffer.nbytes
                _spare.appendleft(buffer)
    if found is not None:
        return found
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].data
