"""Outputs that appear whole or not at all."""

import glob
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil

from surgery.support.errors import SurgeryError

_LONGEST_NAME = 255  # bytes
_PAUSES = (0.05, 0.2, 1, 3, 10)  # seconds
_IN_USE = (5, 32)  # ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION


@contextmanager
def whole_or_nothing(path: str | Path, *, overwrite: bool = True, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `path`. It takes the name `path` only if the block ends without an error.

    With `sync`, the bytes reach the disk before the name does, so that even a power cut leaves no half-written file.
    """
    path = Path(path)
    check_target(path, overwrite=overwrite)
    discard_abandoned(path)
    partial = path.with_name(f"{_prefix(path)}{os.getpid()}.{uuid4().hex[:8]}.partial")
    try:
        yield partial
        if sync:
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
        check_target(path, overwrite=overwrite)
        _replace(partial, path)
    except OSError as error:
        if error.filename is None or str(error.filename) == str(partial):
            error.filename = str(path)  # the name that the user knows
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while any program has either file open, as a virus scanner or a reader of a map briefly does."""
    for pause in _PAUSES:
        try:
            partial.replace(path)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
            time.sleep(pause)
    partial.replace(path)


def check_target(path: Path, *, overwrite: bool) -> None:
    """Refuse an output that could not be written, before any work is spent on it."""
    if path.is_dir():
        raise SurgeryError(f"{path} is a folder. Give the output a file name.")
    if not overwrite and os.path.lexists(path):
        raise SurgeryError(f"{path} already exists. Delete it or choose another output.")
    if not path.parent.is_dir():
        raise SurgeryError(f"the folder {path.parent} does not exist. Create it or choose another output.")
    if not os.access(path.parent, os.W_OK):
        raise SurgeryError(f"the folder {path.parent.resolve()} is read-only. Choose an output in another folder.")


def check_results(*paths: Path) -> None:
    """The same for files whose names are not the user's to choose. A folder that is missing will be made."""
    for path in paths:
        if len(os.fsencode(path.name)) > _LONGEST_NAME:
            raise SurgeryError(f"the name {path.name} is too long for a file. Give the model a shorter name.")
        if path.is_dir():
            raise SurgeryError(f"{path} is a folder, where a result must be written. Move it away.")
        if path.parent.is_dir():
            try:
                tempfile.TemporaryFile(dir=path.parent).close()  # permissions do not tell of a share or a full quota
            except OSError as error:
                raise SurgeryError(
                    f"cannot write {path.name} in {path.parent.resolve()}: {error.strerror}. Make that folder "
                    "writable, or work in another with a copy of what it holds."
                ) from error


def discard_abandoned(path: Path) -> None:
    """Delete what a killed process left of `path`, which may be many gigabytes."""
    prefix = _prefix(path)
    for partial in path.parent.glob(f"{glob.escape(prefix)}*.partial"):
        owner, *rest = partial.name.removeprefix(prefix).split(".")
        if len(rest) == 2 and owner.isdecimal() and not psutil.pid_exists(int(owner)):
            with suppress(OSError):
                partial.unlink()


def aside(path: Path) -> Path:
    """A free name beside `path`, under which to keep what would otherwise be replaced."""
    names = (path.with_name(f"{path.name}.{number}.old") for number in range(1, 10_000))
    return next(name for name in names if not name.exists())


def to_json(document: Any) -> str:
    """Indented ASCII JSON. NaN and infinity raise ValueError, since other programs cannot read them."""
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def write_json(path: str | Path, document: Any, *, sync: bool = True) -> None:
    """Write or replace a JSON file, whole or not at all."""
    try:
        text = to_json(document)
    except ValueError as error:
        raise SurgeryError(f"cannot write {Path(path).name}: it would hold a number that is not finite.") from error
    with whole_or_nothing(path, sync=sync) as partial:
        partial.write_bytes(text.encode())


def _prefix(path: Path) -> str:
    return f".{path.name[:50]}."  # 50 characters leave room for the rest within a 255-byte name
