"""A read-only map of a file that another program may write or shorten while it is in use.

Reading a map past the end of a shortened file raises SIGBUS, which would end the process without a word. The handler
here puts zeros in that map's place instead. The computation then runs to its end, and its caller, who must ask
`has_changed` before using any result, refuses it. Windows lets no program shorten a mapped file.
"""

import ctypes
import mmap
import os
import signal
import sys
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)


class MappedFile(mmap.mmap):
    """It follows the file that was opened, even once that is renamed or deleted."""

    _descriptor: int
    _as_opened: tuple[int, int]
    _release: Callable[[], object]
    _blanked = False

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            as_opened = _size_and_time(file.fileno())
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped._descriptor, mapped._as_opened = os.dup(file.fileno()), as_opened
        mapped._release = weakref.finalize(mapped, os.close, mapped._descriptor)
        _open_maps[id(mapped)] = mapped
        _catch_bus_errors()
        return mapped

    def close(self) -> None:
        super().close()
        _open_maps.pop(id(self), None)
        self._release()

    def has_changed(self) -> bool:
        if self.closed:
            return False
        try:
            return self._blanked or _size_and_time(self._descriptor) != self._as_opened
        except OSError:  # a network file system has lost it
            return True


_open_maps = weakref.WeakValueDictionary[int, MappedFile]()


def _size_and_time(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


@cache
def _catch_bus_errors() -> Any:
    """Returns the handler, so that the cache keeps it alive.

    Python's own handlers run only after the faulting instruction, which never ends, so this one is a C callback. It
    takes the GIL: code that reads a map on several threads must release that first, as our kernels and NumPy do.
    """
    if sys.platform == "win32":
        return None
    libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
    libc.signal.argtypes, libc.signal.restype = [ctypes.c_int, pointer], pointer
    libc.mmap.argtypes, libc.mmap.restype = [pointer, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long], pointer

    def blank(mapped: MappedFile) -> bool:
        mapped._blanked, address = True, np.frombuffer(mapped, np.uint8).ctypes.data
        return (
            libc.mmap(address, len(mapped), mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED, -1, 0)
            == address
        )

    faults = 0

    @_Handler
    def handler(number: int) -> None:
        nonlocal faults
        changed = [mapped for ref in _open_maps.valuerefs() if (mapped := ref()) and mapped.has_changed()]
        # Each thread that was reading faults once. A fault that keeps coming back is not one of these maps'.
        faults = faults + 1 if all(mapped._blanked for mapped in changed) else 0
        if not changed or not all(list(map(blank, changed))) or faults > 4096:
            libc.signal(number, previous)

    previous = libc.signal(signal.SIGBUS, ctypes.cast(handler, pointer))
    return handler
