"""The one folder in which a fit keeps what it has computed, so that nothing is computed twice."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from surgery.support import scratch
from surgery.support.atomic import whole_or_nothing, write_json
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json

PREFIX = "work-"
SHARE_OF_PARENT = 0.25  # the most disk that it takes


@dataclass(frozen=True)
class WorkFolder:
    """Its name is a hash of all that its contents depend on, so it is this job's and no other's."""

    path: Path
    span: int  # the most columns that share a Hessian
    room: int = 0  # bytes, for what only saves time

    def claim(self) -> None:
        scratch.claim(self.path)

    def discard(self) -> None:
        scratch.discard(self.path)

    def others(self) -> list[Path]:
        """What other fits left in the same place."""
        return [path for path in self.path.parent.glob(f"{PREFIX}*") if path != self.path and scratch.is_ours(path)]

    def bytes_used(self) -> int:
        return sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())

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

    def write_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        write_arrays(self.path / name, arrays)

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        return read_arrays(self.path / name, "it")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with whole_or_nothing(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def read_arrays(path: Path, to_delete: str) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, BadZipFile) as error:
        raise SurgeryError(f"{path} is damaged. Delete {to_delete}, and that work is done again.") from error
