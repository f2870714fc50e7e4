"""Writes a large file past the page cache, for as long as the disk keeps up.

Filling the cache costs nearly as much processor time as a hash does, and pushes the parent out of it. But a disk that
is slower than the hash would hold the copy up where the cache would not.
"""

import errno
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO

BLOCK_BYTES = 8 << 20
GRACE_SECONDS = 0.2  # lost to the disk before it counts as slow


class DirectWriter:
    """`affordable` gives the seconds that writing may have taken so far. Call `finish` after the last `write`."""

    def __init__(self, file: FileIO, affordable: Callable[[], float]) -> None:
        self._file, self._affordable = file, affordable
        self._block, self._filled = memoryview(mmap.mmap(-1, BLOCK_BYTES)), 0  # direct writes must be of whole pages
        self._seconds, self.is_direct = 0.0, False
        with suppress(OSError):  # the file system has no such mode
            self._set_direct(hasattr(os, "O_DIRECT"))

    def write(self, chunk: bytes | memoryview) -> None:
        rest = memoryview(chunk)
        while rest and self.is_direct:
            part, rest = rest[: BLOCK_BYTES - self._filled], rest[BLOCK_BYTES - self._filled :]
            self._block[self._filled : self._filled + len(part)] = part
            self._filled += len(part)
            if self._filled == BLOCK_BYTES:
                self._write_block()
        self._write_all(rest)

    def finish(self) -> None:
        self._set_direct(False)
        self._write_all(self._block[: self._filled])

    def _write_block(self) -> None:
        started, written = time.perf_counter(), 0
        try:
            written = self._file.write(self._block)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which some file systems give only now
                raise
        self._seconds += time.perf_counter() - started
        self._filled = 0
        if written < BLOCK_BYTES or self._seconds > self._affordable() + GRACE_SECONDS:
            self._set_direct(False)
            self._write_all(self._block[written:])

    def _write_all(self, rest: memoryview) -> None:
        while rest:
            rest = rest[self._file.write(rest) :]

    def _set_direct(self, wanted: bool) -> None:
        if wanted != self.is_direct:
            import fcntl  # not on Windows, which never gets here

            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
            self.is_direct = wanted
