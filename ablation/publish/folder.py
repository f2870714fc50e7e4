"""The folder that gets uploaded. Its SURGERY.json lists what was written there, and nothing else is ever touched."""

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from surgery.model_file.virtual import VirtualFile
from surgery.provenance import FILE_NAME, SCHEMA_VERSION, Record, SurgeryDocument
from surgery.support.atomic import check_results, whole_or_nothing, write_json
from surgery.support.console import human_bytes, progress
from surgery.support.errors import SurgeryError
from surgery.support.hashing import sha256_of
from surgery.support.json_files import read_json, validate, version_of
from surgery.writing.copies import link_or_copy, write_out

_OF_THE_REPOSITORY = (".git", ".gitattributes", ".cache")  # git and `hf` leave these, and upload no state of theirs


class UploadFolder:
    """Making one refuses a folder that is someone else's. Then come `begin`, the files, and `finish`."""

    def __init__(self, path: Path) -> None:
        if os.path.lexists(path) and not path.is_dir():
            raise SurgeryError(f"{path} is a file. Give -o a new folder.")
        self.path, stored = path, _stored(path / FILE_NAME)
        self._records = stored["surgeries"] if stored else []
        self._earlier = stored["published"] if stored else {}
        self._written: dict[str, str | None] = {}
        if not stored and (others := self.others()):
            raise SurgeryError(
                f"{path} holds files that `ablate publish` did not write, such as {others[0]}, and they would be "
                "uploaded too. Give -o a new or empty folder."
            )

    def others(self) -> list[str]:
        """What it holds that this run has not written."""
        listed = {*_OF_THE_REPOSITORY, *self._written, FILE_NAME} if self._written else set(_OF_THE_REPOSITORY)
        return sorted(path.name for path in self.path.glob("*") if path.name not in listed)

    def begin(self, names: Collection[str], parent: str, models: Collection[str], new_bytes: Mapping[str, int]) -> None:
        """Refuse all that could lose something. `parent` and `models` are the fit's hashes, published or not."""
        for record in self._records:
            if record["parent"]["sha256"] != parent:
                raise SurgeryError(
                    f"{self.path} holds the files of {record['parent']['name']}. Give -o another folder."
                )
            own = record["shards"]["names"] if "shards" in record else [record["child"]["name"]]
            left = [name for name in own if name not in names and self._is_last_copy(name)]
            if left and record["child"]["sha256"] not in models:
                raise SurgeryError(
                    f"{self.path / left[0]} is from another fit, and may be its only copy. Move it away, or give -o "
                    "another folder."
                )
        for name in names:
            if os.path.lexists(self.path / name) and not self._is_ours(name):
                how = "has been edited" if name in self._earlier else "is not from `ablate publish`"
                raise SurgeryError(f"{self.path / name} {how}, and would be replaced. Move it away.")
        check_results(*(self.path / name for name in names))
        self._check_room(new_bytes)
        self.path.mkdir(parents=True, exist_ok=True)
        # Should this run be stopped, the next one knows that these are ours, whatever they hold.
        self._save(self._records, self._earlier | dict.fromkeys(names))

    def needs_copy(self, source: Path) -> bool:
        return source.stat().st_dev != self._home().stat().st_dev

    def link(self, name: str, source: Path) -> None:
        sha256 = _hashed(source)
        if not self._has(name, sha256):
            link_or_copy(source, self.path / name)
        self._written[name] = sha256

    def write_shard(self, shard: VirtualFile) -> None:
        path = self.path / shard.path.name
        if not (path.exists() and self._has(path.name, shard.sha256(show_progress=True))):
            write_out(shard, path)
        self._written[path.name] = _hashed(path)

    def write(self, name: str, data: bytes) -> None:
        path = self.path / name
        if not (path.exists() and path.read_bytes() == data):
            with whole_or_nothing(path, sync=False) as partial:
                partial.write_bytes(data)
        self._written[name] = sha256_of(path)

    def finish(self, records: list[Record]) -> list[str]:
        """It deletes what an earlier run wrote and this one did not, and returns the names."""
        stale = [name for name in self._earlier if name not in self._written and self._is_ours(name)]
        for name in stale:
            (self.path / name).unlink()
        self._save(records, self._written)
        return stale

    def _has(self, name: str, sha256: str) -> bool:
        return (self.path / name).is_file() and _hashed(self.path / name) == sha256

    def _is_ours(self, name: str) -> bool:
        if name not in self._earlier or (self.path / name).is_symlink() or not (self.path / name).is_file():
            return False
        return (sha256 := self._earlier[name]) is None or self._has(name, sha256)

    def _is_last_copy(self, name: str) -> bool:
        return self._is_ours(name) and (self.path / name).stat().st_nlink == 1

    def _home(self) -> Path:
        return next(place for place in (self.path, *self.path.resolve().parents) if place.exists())

    def _check_room(self, new_bytes: Mapping[str, int]) -> None:
        needed = sum(size for name, size in new_bytes.items() if not (self.path / name).exists())
        if needed > (free := shutil.disk_usage(self._home()).free):
            raise SurgeryError(
                f"{self.path} needs {human_bytes(needed)} for shards and for what cannot be linked, and its disk has "
                f"{human_bytes(free)}. Free some space, or choose a folder on the disk that has the models."
            )

    def _save(self, records: list[Record], listed: dict[str, str | None]) -> None:
        document = SurgeryDocument(schema_version=SCHEMA_VERSION, surgeries=records, published=listed)
        write_json(self.path / FILE_NAME, document)


def _stored(path: Path) -> SurgeryDocument | None:
    """None unless `ablate publish` was the last to write it."""
    document = read_json(path, "a provenance file") if path.is_file() else None
    if version_of(document) != SCHEMA_VERSION or not document or "published" not in document:
        return None
    stored: SurgeryDocument = validate(document, SurgeryDocument, path)
    return stored


def _hashed(path: Path) -> str:
    with progress(f"Hashing {path.name}", path.stat().st_size) as advance:
        return sha256_of(path, advance)
