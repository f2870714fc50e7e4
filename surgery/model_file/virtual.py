"""Models that have a GGUF's header and size, but are no such file on this machine."""

import hashlib
import io
from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from surgery.model_file.file import ModelFile, Shard
from surgery.model_file.header import Field, Header, aligned, encode_header
from surgery.model_file.source import TensorSource
from surgery.support import hashing
from surgery.support.errors import SurgeryError

_ALIGNMENT = 32
Run = tuple[int, NDArray[np.uint8]]  # some of a file's bytes, after the offset at which they start


def lay_out(source: TensorSource, fields: dict[str, Field], path: Path) -> tuple[bytes, Shard]:
    """The header of the GGUF that holds a source's tensors in their order, and that file's layout."""
    alignment = fields["general.alignment"].value if "general.alignment" in fields else _ALIGNMENT
    header, offsets = encode_header(fields, source.tensors.values(), alignment), {}
    end = aligned(len(header), alignment)
    for name, tensor in source.tensors.items():
        offsets[name], end = end, aligned(end + tensor.nbytes, alignment)
    return header, Shard(path, Header(3, fields, source.tensors, offsets, alignment), end)


class VirtualFile(ModelFile):
    """The GGUF that a source would be written as at `path`: the same header, size, bytes and hash.

    The source reads `files`. `method` names all else on which its tensors' bytes depend, so that the hash can be
    remembered.
    """

    def __init__(self, source: TensorSource, fields: dict[str, Field], path: Path, files: list[Path], method: str):
        self._header, shard = lay_out(source, fields, path)
        identity = f"{hashlib.sha256(self._header).hexdigest()} {method}"
        super().__init__([shard], (*hashing.fingerprint(files), (identity, 0, 0, 0, 0)))
        self.location, self.paths, self._source = source.path, files, source
        self._names, self._offsets = list(shard.header.offsets), list(shard.header.offsets.values())

    def data(self, name: str) -> NDArray[np.uint8]:
        self.place(name)  # refuses an unknown name
        return self._source.data(name)

    def is_lazy(self, name: str) -> bool:
        return self._source.is_lazy(name)

    def runs(self) -> Iterator[NDArray[np.uint8]]:
        """Every byte in order, a few megabytes or one matrix at a time."""
        at = 0
        while at < self.size:
            run = self._file_run_at(at)[1]
            at += len(run)
            yield run

    def reader(self, shard: int) -> io.RawIOBase:
        return _RunReader(self._file_run_at, self.size)

    def read_sha256(self, advance: hashing.Advance | None = None) -> str:
        digest = hashlib.sha256()
        for run in self.runs():
            digest.update(run.data)
            if advance:
                advance(len(run))
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def check_unwritten(self) -> None:
        self._source.check_unwritten()

    def _file_run_at(self, offset: int) -> Run:
        if offset < len(self._header):
            return 0, np.frombuffer(self._header, np.uint8)
        index = bisect_right(self._offsets, offset) - 1
        if index < 0 or offset >= self._offsets[index] + self.tensors[self._names[index]].nbytes:
            return offset, np.zeros(aligned(offset, self.alignment) - offset, np.uint8)
        start, run = self._source.run_at(self._names[index], offset - self._offsets[index])
        return self._offsets[index] + start, run


class _RunReader(io.RawIOBase):
    def __init__(self, run_at: Callable[[int], Run], size: int) -> None:
        self._run_at, self._size, self._at = run_at, size, 0
        self._start, self._run = run_at(0)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        if not self._start <= self._at < self._start + len(self._run):
            self._start, self._run = self._run_at(self._at)
        part = self._run[self._at - self._start :][: len(buffer)]
        memoryview(buffer)[: len(part)] = part.data
        self._at += len(part)
        return len(part)


class HeaderOnly(ModelFile):
    """A model whose weights are not downloaded. They read as zeros, which take no memory, and cannot be copied."""

    def __init__(self, shards: list[Shard]) -> None:
        super().__init__(shards, ())
        self._zeros = np.zeros(max((tensor.nbytes for tensor in self.tensors.values()), default=0), np.uint8)
        self._zeros.flags.writeable = False

    def data(self, name: str) -> NDArray[np.uint8]:
        self.place(name)  # refuses an unknown name
        return self._zeros[: self.tensors[name].nbytes]

    def values(self, name: str) -> NDArray[np.float32]:
        """RoPE's factors are divisors, so they read as ones."""
        return super().values(name) + np.float32(name.startswith("rope_"))

    def reader(self, shard: int) -> NoReturn:
        raise SurgeryError(f"only the header of {self.path.name} has been read, so it cannot be hashed or copied.")

    def read_sha256(self, advance: hashing.Advance | None = None) -> NoReturn:
        self.reader(0)

    def known_sha256(self) -> None:
        return None

    def check_unchanged(self) -> None:
        """It reads no file."""
