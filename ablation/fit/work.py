"""The one folder in which a fit keeps what it has computed, so that nothing is computed twice."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from surgery.model_file.mapping import mapped_array
from surgery.support import scratch
from surgery.support.atomic import whole_or_nothing, write_json
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json

PREFIX = "work-"


@dataclass(frozen=True)
class WorkFolder:
    """Its name is a hash of all that its contents depend on, so it is this job's and no other's."""

    path: Path
    span: int  # the most columns that share a Hessian

    def claim(self) -> None:
        scratch.claim(self.path)

    def discard(self) -> None:
        gc.collect()  # Windows deletes no file that is mapped
        scratch.discard(self.path)

    def others(self) -> list[Path]:
        """What other fits left in the same place."""
        return [path for path in self.path.parent.glob(f"{PREFIX}*") if path != self.path and scratch.is_ours(path)]

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> Any:
        return read_json(self.path / name, "a part of a fit's work, which is done again once it is deleted")

    def write(self, name: str, value: Any) -> None:
        write_json(self.path / name, value)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """A JSON value, which is computed unless it is kept under this name."""
        if not self.has(name):
            self.write(name, compute())
        return self.read(name)

    @contextmanager
    def new_array(self, name: str, dtype: np.dtype | type, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """A map of an .npy file that appears whole or not at all."""
        with whole_or_nothing(self.path / name) as partial:
            array = np.lib.format.open_memmap(partial, "w+", dtype, shape)
            with partial.open("r+b") as file:  # writing to a map of a sparse file on a full disk would kill the process
                file.seek(array.offset)
                while left := array.offset + array.nbytes - file.tell():
                    file.write(bytes(min(left, 1 << 22)))
            yield array
            array.flush()
            array._mmap.close()  # type: ignore[attr-defined]  # Windows renames no file that is mapped

    def array(self, name: str) -> np.ndarray:
        """A read-only map that holds no descriptor, since a fit maps thousands."""
        path = self.path / name
        try:
            return mapped_array(path)
        except (ValueError, EOFError) as error:
            raise SurgeryError(f"{path} is damaged. Delete {self.path}, and that work is done again.") from error
