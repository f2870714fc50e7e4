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
        found, passed = None, []
        while _spare and found is None:
            buffer = _spare.pop()  # newest first: those are still in the processor's cache
            if len(buffer) == size:
                found = buffer
            else:
                passed.append(buffer)
        _spare.extend(reversed(passed))
        while sum(map(len, _spare)) > KEPT_BYTES:
            _spare.popleft()
    if found is not None:
        return found
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].data
