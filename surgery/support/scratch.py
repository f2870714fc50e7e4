"""Folders of work in progress. Each is marked as ours when it is made, and only a marked one is ever deleted."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil

from surgery.support.errors import SurgeryError

MARK = ".gguf-surgery-scratch"
_NOTICE = "gguf-surgery made this folder for work in progress, and will delete it with all that it holds.\n"


def is_ours(path: Path) -> bool:
    return (path / MARK).is_file()


def claim(path: Path) -> None:
    """Make the folder, with any above it, or go on with the one that an earlier run made."""
    # An empty folder will do: a kill can leave ours unmarked.
    if os.path.lexists(path) and not is_ours(path) and not (path.is_dir() and not any(path.iterdir())):
        raise SurgeryError(
            f"{path} is needed for work that is deleted afterwards, but gguf-surgery did not mark it as its own. "
            "Move it away, or choose another folder for the results."
        )
    path.mkdir(parents=True, exist_ok=True)
    if not is_ours(path):
        (path / MARK).write_bytes(_NOTICE.encode())


def discard(path: Path) -> None:
    """Delete the folder if it is ours. The mark goes last, so that a later run can finish what a kill cut short."""
    if not is_ours(path):
        return
    with suppress(OSError):  # what cannot be deleted only costs space
        for entry in list(path.iterdir()):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            elif entry.name != MARK:
                entry.unlink()
        (path / MARK).unlink()
        path.rmdir()


@contextmanager
def temporary(parent: Path, job: str) -> Iterator[Path]:
    """A new hidden folder for as long as the block runs. Those that killed processes left of that `job` go first."""
    for left in parent.glob(f".{job}-*-*"):
        owner = left.name.split("-")[-2]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            discard(left)
    claim(path := parent / f".{job}-{os.getpid()}-{uuid4().hex[:8]}")
    try:
        yield path
    finally:
        discard(path)
