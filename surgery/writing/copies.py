"""Puts a model that needs no change under another name, without a second copy of its bytes where that can be done."""

import os
import shutil
from pathlib import Path

from surgery.model_file.virtual import VirtualFile
from surgery.sources.locate import open_model
from surgery.support import hashing
from surgery.support.atomic import check_target, whole_or_nothing
from surgery.support.console import progress, say


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link, since a symbolic one would give away the source's path, and break in a copy of its folder."""
    known = hashing.recall(hashing.fingerprint([source]))
    with whole_or_nothing(target, sync=False) as partial:
        try:
            os.link(source.resolve(), partial)
        except OSError:
            say(f"Copying {source.name}, since it cannot be linked from {target.parent}.")
            shutil.copyfile(source, partial)
    if known:  # a new link changes the time by which a hash is remembered
        for path in (source, target):
            hashing.remember(hashing.fingerprint([path]), known)


def write_out(file: VirtualFile, target: Path) -> None:
    with whole_or_nothing(target) as partial, partial.open("wb") as out:
        with progress(f"Writing {target.name}", file.size) as advance:
            for run in file.runs():
                advance(out.write(run.data))
        file.check_unchanged()


def fetch(spec: str | Path, folder: Path) -> Path:
    """The GGUF that a name means, or its shards, in `folder` under its own name. No other file is replaced."""
    file = open_model(spec)
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(file, VirtualFile):
        if _is_wanted(folder / file.path.name, file):
            write_out(file, folder / file.path.name)
    else:
        for shard in [shard for shard in file.paths if _is_wanted(folder / shard.name, shard)]:
            link_or_copy(shard, folder / shard.name)
    return folder / file.path.name


def _is_wanted(target: Path, source: Path | VirtualFile) -> bool:
    """False if it has those bytes already."""
    if target.is_file():
        if isinstance(source, Path) and target.samefile(source):
            return False
        if hashing.sha256_of(target) == (hashing.sha256_of(source) if isinstance(source, Path) else source.sha256()):
            return False
    check_target(target, overwrite=False)
    return True
