"""Which files under a folder belong to a corpus."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from surgery.support.errors import SurgeryError

_HEAD_BYTES = 4096
_OUR_JSON = re.compile(rb'"schema_version":\s*"(gguf-surgery\.|xyntetik\.runner\.envelope)')
_OUR_PAGE = re.compile(rb"""content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-""")
_OUR_CARD = re.compile(rb"\A---\r?\n.*^- gguf-surgery\r?\n", re.DOTALL | re.MULTILINE)
_OUR_BINARIES = re.compile(
    r"sweep\.sqlite(-\w+)?|.*\.gguf|.*matrices\.npz|[0-9]+\.npy|[0-9a-f-]{37}\.npz|left-out\.fingerprints"
    r"|.*\.state\.npz|[0-9]+\.observed|[0-9a-f]{16}\.worth",
    re.IGNORECASE | re.DOTALL,
)


def entries(folder: Path) -> Iterator[Path]:
    """The visible files and links under it, in an order that is the same on every system."""
    for parent, subfolders, names in os.walk(folder, onerror=_refuse):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_symlink, (Path(parent, name) for name in subfolders))


def is_ours(path: Path) -> bool:
    """Whether it is a model, a result or this run's own log. Reading one would change the corpus from run to run.

    Results are known by what they hold, since a user's own file may have the same name.
    """
    for stream in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(stream)):
                return True
    if _OUR_BINARIES.fullmatch(path.name):
        return True
    if path.suffix == ".csv":  # the rows of the result beside it
        path = path.with_suffix(".json")
    signature = {".json": _OUR_JSON, ".old": _OUR_JSON, ".html": _OUR_PAGE, ".md": _OUR_CARD}.get(path.suffix)
    if signature and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return bool(signature.search(file.read(_HEAD_BYTES)))
    return False


def _refuse(error: OSError) -> None:
    raise SurgeryError(f"cannot read {error.filename}: {error.strerror}.")
