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
_MOST_DESCRIPTORS = 16
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)


class MappedFile(mmap.mmap):
    """It keeps the bytes of the file that was opened, even once that is renamed or deleted.

    The first few keep a descriptor, through which they see a change to a file that has lost its name. The rest go by
    the name, so that any number can be open: macOS gives a process 256 descriptors.
    """

    _watched: int | Path
    _as_opened: os.stat_result
    _release: Callable[[], object] | None = None
    _blanked = False

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            as_opened = os.fstat(file.fileno())
            mapped = cls._without_descriptor(file.fileno(), as_opened.st_size)
            mapped._watched, mapped._as_opened = path.absolute(), as_opened
            if len(_open_maps) < _MOST_DESCRIPTORS:
                mapped._watched = descriptor = os.dup(file.fileno())
                mapped._release = weakref.finalize(mapped, os.close, descriptor)
        _open_maps[id(mapped)] = mapped
        _catch_bus_errors()
        return mapped

    @classmethod
    def _without_descriptor(cls, descriptor: int, size: int) -> "MappedFile":
        """Before 3.13, Python's map of a file keeps a copy of its descriptor. So the file is laid over an empty map."""
        if sys.platform == "win32":
            return cls(descriptor, 0, access=mmap.ACCESS_READ)
        mapped = cls(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        if not _lay_over(mapped, mmap.MAP_SHARED, descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return mapped

    def close(self) -> None:
        super().close()
        _open_maps.pop(id(self), None)
        if self._release:
            self._release()

    def has_changed(self) -> bool:
        if self.closed:
            return False
        if self._blanked:
            return True
        try:
            now, then = os.stat(self._watched), self._as_opened  # noqa: PTH116 - it may be a descriptor
        except OSError:  # it was deleted, which does no harm; or else a network file system has lost it
            return isinstance(self._watched, int)
        return os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)


_open_maps = weakref.WeakValueDictionary[int, MappedFile]()


def mapped_array(path: Path) -> np.ndarray:
    """A `.npy` file, read-only. NumPy's own map of one keeps a descriptor for as long as the array lives."""
    stored = np.load(path, mmap_mode="r")
    return np.ndarray(
        stored.shape, stored.dtype, np.frombuffer(MappedFile.open(path), np.uint8), stored.offset, stored.strides
    )


@cache
def _libc() -> ctypes.CDLL:
    libc, pointer = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p
    libc.signal.argtypes, libc.signal.restype = [ctypes.c_int, pointer], pointer
    libc.mmap.argtypes, libc.mmap.restype = [pointer, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long], pointer
    return libc


def _lay_over(mapped: MappedFile, flags: int, descriptor: int) -> bool:
    """Put other pages at the map's address, and say whether that worked."""
    if sys.platform == "win32":
        return False
    address = np.frombuffer(mapped, np.uint8).ctypes.data
    return bool(_libc().mmap(address, len(mapped), mmap.PROT_READ, flags | _MAP_FIXED, descriptor, 0) == address)


def catch_bus_errors_again() -> None:
    """After a library has put a handler of its own in the place of ours."""
    if handler := _catch_bus_errors():
        _libc().signal(signal.SIGBUS, ctypes.cast(handler, ctypes.c_void_p))


@cache
def _catch_bus_errors() -> Any:
    """Returns the handler, so that the cache keeps it alive.

    Python's own handlers run only after the faulting instruction, which never ends, so this one is a C callback. It
    takes the GIL: code that reads a map on several threads must release that first, as our kernels and NumPy do.
    """
    if sys.platform == "win32":
        return None
    libc = _libc()

    def blank(mapped: MappedFile) -> bool:
        mapped._blanked = True
        return _lay_over(mapped, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)

    faults = 0

    @_Handler
    def handler(number: int) -> None:
        nonlocal faults
        changed = [mapped for ref in _open_maps.valuerefs() if (mapped := ref()) and mapped.has_changed()]
        # Each thread that was reading faults once. A fault that keeps coming back is not one of these maps'.
        faults = faults + 1 if all(mapped._blanked for mapped in changed) else 0
        if not changed or not all(list(map(blank, changed))) or faults > 4096:
            libc.signal(number, previous)

    previous = libc.signal(signal.SIGBUS, ctypes.cast(handler, ctypes.c_void_p))
    return handler
