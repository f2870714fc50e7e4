"""SHA-256 of model files, remembered so that an unchanged file is read once, and of text that names stored work."""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from surgery.support.atomic import whole_or_nothing
from surgery.support.cache import cache_dir
from surgery.support.errors import SurgeryError

# A smaller file is hashed in milliseconds, and can be rewritten within one tick of the file system's clock.
REMEMBER_FROM_BYTES = 16 << 20
CHUNK_BYTES = 1 << 20

Advance = Callable[[int], None]


def hashed_name(text: str, digits: int = 16) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def read_sha256(paths: Sequence[Path], advance: Advance | None = None) -> str:
    """The hash of the files' bytes, joined in order. `advance` is told of each stretch of bytes read."""
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(CHUNK_BYTES))
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
                if advance:
                    advance(count)
    return digest.hexdigest()


Fingerprint = tuple[tuple[str, int, int, int, int], ...]


def fingerprint(paths: Sequence[Path]) -> Fingerprint:
    """Each file's real path, size, inode and times: what changes when its bytes do."""
    stats = [(path.resolve(), path.stat()) for path in paths]
    return tuple((str(path), s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats)


def same_contents(now: Fingerprint, then: Fingerprint) -> bool:
    """Whether nothing was written in between. The last time also moves on a chmod or a new link, so it is left out."""
    return [file[:-1] for file in now] == [file[:-1] for file in then]


def recall(files: Fingerprint) -> str | None:
    """The remembered hash of these files, if there is one."""
    try:
        note = _note(files).read_bytes()
    except OSError:
        return None
    return note.decode() if re.fullmatch(rb"[0-9a-f]{64}", note) else None


def remember(files: Fingerprint, digest: str) -> None:
    """Note the hash of these files. A cache that cannot be written only costs time."""
    if sum(size for _, size, *_ in files) < REMEMBER_FROM_BYTES:
        return
    note = _note(files)
    with suppress(OSError, SurgeryError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_nothing(note, sync=False) as partial:
            partial.write_bytes(digest.encode())


def sha256_of(path: Path, advance: Advance | None = None) -> str:
    """Of any one file, which is read once while it is unchanged."""
    files = fingerprint([path])
    if not (digest := recall(files)):
        remember(files, digest := read_sha256([path], advance))
    return digest


def _note(files: Fingerprint) -> Path:
    return cache_dir() / "hashes" / hashed_name(ascii(files), 64)
