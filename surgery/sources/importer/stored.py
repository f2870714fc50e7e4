"""The tensors of safetensors files. The `safetensors` package gives neither views nor a header without its file."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from surgery.loading.tensors import Shape
from surgery.model_file.header import MAX_HEADER_BYTES
from surgery.model_file.mapping import MappedFile
from surgery.sources.importer.arrays import DTYPES, LazyArray
from surgery.support.errors import SurgeryError

_USUAL_HEADER_BYTES = 1 << 18


@dataclass(frozen=True)
class StoredTensor:
    name: str
    kind: str
    shape: Shape
    offset: int  # in its file


@dataclass(frozen=True)
class WeightFile:
    tensors: list[StoredTensor]
    path: Path | None = None  # None if it is not downloaded, and then its tensors read as zeros
    map: MappedFile | None = None

    @classmethod
    def open(cls, path: Path) -> "WeightFile":
        try:
            with path.open("rb") as file:

                def first_bytes(count: int) -> bytes:
                    file.seek(0)
                    return file.read(count)

                return cls(
                    read_tensors(path.name, path.stat().st_size, first_bytes), path.absolute(), MappedFile.open(path)
                )
        except OSError as error:
            raise SurgeryError(f"its {path.name} cannot be read ({error.strerror}).") from error

    def arrays(self) -> Iterator[LazyArray]:
        for tensor in self.tensors:
            yield LazyArray(tensor.name, tensor.kind, tensor.shape, partial(self._read, tensor), self._view(tensor))

    def _view(self, tensor: StoredTensor) -> np.ndarray | None:
        """Early files did not align their tensors, and kernels need that."""
        dtype = DTYPES.get(tensor.kind)
        if self.map is None or dtype is None or tensor.offset % dtype.itemsize:
            return None
        return np.frombuffer(self.map, np.uint8, math.prod(tensor.shape) * dtype.itemsize, tensor.offset)

    def _read(self, tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        """Not from the map, whose pages would then count as this process's memory."""
        dtype, shape = DTYPES[tensor.kind], (stop - start, *tensor.shape[1:])
        if self.path is None:
            return np.zeros(shape, dtype)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        try:
            data = np.fromfile(
                self.path, np.uint8, (stop - start) * row_bytes, offset=tensor.offset + start * row_bytes
            )
            return data.view(dtype).reshape(shape)
        except (OSError, ValueError) as error:
            raise SurgeryError(f"{self.path} changed while it was being read. Put it back, and try again.") from error


def read_tensors(name: str, size: int, first_bytes: Callable[[int], bytes]) -> list[StoredTensor]:
    """A file starts with the length of a JSON object, and each tensor's offsets count from the end of that."""
    start = first_bytes(_USUAL_HEADER_BYTES)
    end = 8 + int.from_bytes(start[:8], "little")
    try:
        if end > min(size, MAX_HEADER_BYTES):
            raise ValueError("it has no whole header")
        entries = json.loads((start if end <= len(start) else first_bytes(end))[8:end])
        entries.pop("__metadata__", None)
        return [
            _tensor(key, entry["dtype"], entry["shape"], entry["data_offsets"], end, size)
            for key, entry in entries.items()
        ]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise SurgeryError(f"its {name} is damaged or cut short ({error}).") from error


def _tensor(name: str, kind: str, shape: list[int], offsets: list[int], base: int, size: int) -> StoredTensor:
    first, last = offsets
    if not all(type(number) is int and number >= 0 for number in (*shape, first, last)):
        raise ValueError(f"{name:.80} has no shape or place")
    if base + last > size:
        raise ValueError(f"{name:.80} runs past its end")
    if kind in DTYPES and last - first != math.prod(shape) * DTYPES[kind].itemsize:
        raise ValueError(f"{name:.80} has the wrong number of bytes")
    return StoredTensor(name, kind, tuple(shape) or (1,), base + first)
