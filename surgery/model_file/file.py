"""A model on disk, whole or in shards: its keys, its tensors and a read-only view of their bytes."""

import re
from collections.abc import Callable, Collection, Iterable, KeysView
from contextlib import suppress
from dataclasses import dataclass
from io import RawIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surgery.model_file.header import Field, Header, TensorInfo, read_header
from surgery.model_file.mapping import MappedFile
from surgery.model_file.source import TensorSource
from surgery.support import console, hashing
from surgery.support.errors import SurgeryError

__all__ = ["SPLIT_KEYS", "ModelFile", "TensorInfo"]

SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I | re.S)


@dataclass(frozen=True)
class Shard:
    path: Path
    header: Header
    size: int
    map: MappedFile | None = None  # None where its bytes are not in a file

    def get(self, key: str) -> Any:
        return self.header.fields[key].value if key in self.header.fields else None


class ModelFile(TensorSource):
    """An open GGUF. Opening reads the header only; the file is never written.

    A checkpoint opens as the GGUF that it would be imported as, which need not be on disk. So read a model's bytes
    through `data` or `reader`, and not through `path`.
    """

    def __init__(self, shards: list[Shard], fingerprint: hashing.Fingerprint) -> None:
        self.path = shards[0].path
        self.location = self.path  # by which it is opened again: the file, or a checkpoint's folder
        self.paths = [shard.path for shard in shards]  # the files that it is read from
        self.sizes = [shard.size for shard in shards]
        self.size = sum(self.sizes)
        self.version = shards[0].header.version
        self.alignment = shards[0].header.alignment
        self.fields: dict[str, Field] = shards[0].header.fields
        self.tensors: dict[str, TensorInfo] = {}
        self.fingerprint = fingerprint
        # The same checkpoint under the other headers that its import has had.
        self.other_imports: Callable[[], Iterable[ModelFile]] = tuple
        self._maps = [shard.map for shard in shards if shard.map is not None]
        self._anchored = [path.absolute() for path in self.paths]  # the caller may change folder
        self._places: dict[str, tuple[int, int]] = {}
        self._sha256: str | None = None
        for number, shard in enumerate(shards):
            for name, tensor in shard.header.tensors.items():
                if name in self.tensors:
                    raise SurgeryError(f"tensor {name} is in two shards of {self.path}. Download the shards again.")
                self.tensors[name] = tensor
                self._places[name] = (number, shard.header.offsets[name])

    @staticmethod
    def open(path: str | Path) -> "ModelFile":
        """Open a GGUF, or the first shard of one."""
        shards = shards_from(_open_shard(Path(path)), _open_others)
        return ModelFile(shards, hashing.fingerprint([shard.path for shard in shards]))

    def close(self) -> None:
        """Unmap the file, as Windows requires before it is deleted or replaced. No view from `data` may be alive."""
        for mapped in self._maps:
            mapped.close()

    def __enter__(self) -> "ModelFile":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BufferError):  # a traceback may still hold a view; the map then goes when that does
            self.close()

    @property
    def stem(self) -> str:
        """The file's name without `.gguf` or a shard's number."""
        shard = SHARD_NAME.fullmatch(self.path.name)
        return shard["stem"] if shard else re.sub(r"(?i)\.gguf$", "", self.path.name)

    def __contains__(self, key: str) -> bool:
        return key in self.fields

    def keys(self) -> KeysView[str]:
        return self.fields.keys()

    def place(self, name: str) -> tuple[int, int]:
        """Which shard holds a tensor, and at what offset."""
        if name not in self._places:
            raise SurgeryError(f"{self.path} has no tensor {name}.")
        return self._places[name]

    def data(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes: a flat read-only view of the mapped file."""
        shard, offset = self.place(name)
        return np.frombuffer(self._maps[shard], np.uint8)[offset : offset + self.tensors[name].nbytes]

    def reader(self, shard: int) -> RawIOBase:
        """A shard's bytes as an open file, which the caller closes. Unlike a map's, they do not stay in memory."""
        return self._anchored[shard].open("rb", buffering=0)

    def sha256(self, advance: hashing.Advance | None = None, *, show_progress: bool = False) -> str:
        """The file's SHA-256; for shards, that of their bytes joined in order. An unchanged file is read once."""
        if known := self.known_sha256():
            return known
        if show_progress:
            with console.progress(f"Hashing {self.path.name}", self.size) as shown:
                return self.sha256(shown)
        self.check_unchanged()
        digest = self.read_sha256(advance)
        self.check_unchanged()
        hashing.remember(self.fingerprint, digest)
        self._sha256 = digest
        return digest

    def read_sha256(self, advance: hashing.Advance | None = None) -> str:
        """The same hash, from the bytes, whatever is remembered."""
        return hashing.read_sha256(self._anchored, advance)

    def known_as(self, hashes: Collection[str], *, show_progress: bool = False) -> "ModelFile":
        """Itself, unless one of `other_imports` has one of these hashes and it has not."""
        if self.sha256(show_progress=show_progress) in hashes:
            return self
        return next((file for file in self.other_imports() if file.sha256(show_progress=show_progress) in hashes), self)

    def known_sha256(self) -> str | None:
        """The same hash, if it can be had without reading the file."""
        self._sha256 = self._sha256 or hashing.recall(self.fingerprint)
        return self._sha256

    def check_unchanged(self) -> None:
        """Refuse a file that was written, replaced or removed after it was opened. Ask before saving any result."""
        self.check_unwritten()
        try:
            now = hashing.fingerprint(self._anchored)
        except OSError:
            raise self._changed() from None
        if not hashing.same_contents(now, self.fingerprint):
            raise self._changed()
        if now != self.fingerprint and self._sha256:  # a chmod, or a copy that put the old time back
            if self.read_sha256() != self._sha256:
                raise self._changed()
            self.fingerprint = now

    def check_unwritten(self) -> None:
        """Refuse only if the bytes that `data` gives have changed. A file that lost its name still has them."""
        if any(mapped.has_changed() for mapped in self._maps):
            raise self._changed()

    def _changed(self) -> SurgeryError:
        return SurgeryError(
            f"{self.path} changed while it was being read, so nothing computed since was kept. Put the same file "
            "back, and try again once nothing is writing it."
        )


def _open_shard(path: Path) -> Shard:
    if path.is_dir():
        raise SurgeryError(f"{path} is a folder. Name the GGUF file inside it.")
    if not path.exists():
        raise SurgeryError(
            f"{path} is a link to a file that is gone." if path.is_symlink() else f"{path} does not exist."
        )
    if not path.is_file():
        raise SurgeryError(f"{path} is not a regular file. Save the model to disk first.")
    if path.stat().st_size == 0:
        raise SurgeryError(f"{path} is empty, not a GGUF file. Download it again.")
    try:
        mapped = MappedFile.open(path)
    except OSError as error:
        raise SurgeryError(f"cannot read {path}: {error.strerror}.") from error
    return Shard(path, read_header(mapped, str(path)), len(mapped), mapped)


def _open_others(paths: list[Path]) -> list[Shard]:
    for number, path in enumerate(paths[1:], 2):
        if not path.exists():
            raise SurgeryError(
                f"shard {number} of {len(paths)}, {path.name}, is missing. Put it beside {paths[0].name}."
            )
    return list(map(_open_shard, paths[1:]))


def shards_from(first: Shard, open_others: Callable[[list[Path]], list[Shard]]) -> list[Shard]:
    """All of a model's. `open_others` is given every shard's path, and opens those after the first."""
    count = first.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return [first]
    # A download cache links well-named shards to nameless blobs; a user's own link may point at a well-named shard.
    named = first.path if SHARD_NAME.fullmatch(first.path.name) else first.path.resolve()
    name = SHARD_NAME.fullmatch(named.name)
    if not name or count > 99_999:
        raise SurgeryError(
            f"{first.path} is one of {count:,} shards, but the others cannot be found from its name. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    paths = [named.with_name(f"{name['stem']}-{n:05}-of-{count:05}{name['suffix']}") for n in range(1, count + 1)]
    if first.get("split.no") != 0:
        raise SurgeryError(f"{first.path} is not the first of its {count} shards. Give {paths[0].name} instead.")
    shards = [first, *open_others(paths)]
    total = first.get("split.tensors.count")
    for number, shard in enumerate(shards):
        if [shard.get(key) for key in SPLIT_KEYS] != [number, count, total]:
            raise SurgeryError(f"{shard.path} is not shard {number + 1} of this model. Download the shards again.")
    found = sum(len(shard.header.tensors) for shard in shards)
    if total is not None and found != total:
        raise SurgeryError(f"the shards of {first.path} hold {found} tensors, not {total}. Download them again.")
    return shards
