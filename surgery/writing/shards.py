"""A model as the shards that llama.cpp loads, and shards as the one file that they were split from."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gguf import GGUFValueType
from numpy.typing import NDArray

from surgery.model_file import SPLIT_KEYS, ModelFile, TensorSource
from surgery.model_file.header import Field, aligned, encode_header
from surgery.model_file.virtual import VirtualFile
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

_TYPES = (GGUFValueType.UINT16, GGUFValueType.UINT16, GGUFValueType.INT32)  # of the split keys


class _SomeTensors(TensorSource):
    def __init__(self, file: ModelFile, names: Iterable[str]) -> None:
        self._file, self.path, self.fields = file, file.path, file.fields
        self.tensors = {name: file.tensors[name] for name in names}

    def data(self, name: str) -> NDArray[np.uint8]:
        return self._file.data(name)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()


def split(file: ModelFile, stem: str, most_bytes: int) -> list[VirtualFile]:
    """Shards that are not yet on the disk, of at most that size with their headers. The first has all the keys."""
    groups = _groups(file, most_bytes)
    return [
        VirtualFile(
            _SomeTensors(file, names),
            _fields(file, number, len(groups)),
            Path(f"{stem}-{number + 1:05}-of-{len(groups):05}.gguf"),
            file.paths,
            "a shard",
        )
        for number, names in enumerate(groups)
    ]


def merged(file: ModelFile) -> VirtualFile:
    """For shards that `split` or llama-gguf-split made of one of our stock files, it has that file's hash."""
    fields = {key: field for key, field in file.fields.items() if key not in SPLIT_KEYS}
    return VirtualFile(file, fields, file.path.with_name(f"{file.stem}.gguf"), file.paths, "merged")


def _fields(file: ModelFile, number: int, count: int) -> dict[str, Field]:
    """Each shard is read as a GGUF of its own, so it must state any alignment."""
    own = {key: field for key, field in file.fields.items() if not number or key == "general.alignment"}
    values = map(Field.number, _TYPES, (number, count, len(file.tensors)))
    return own | dict(zip(SPLIT_KEYS, values, strict=True))


def _groups(file: ModelFile, most_bytes: int) -> list[list[str]]:
    """The first may be empty, where the vocabulary leaves no room for the embedding."""
    # A header's padding is counted whole, so that a tensor adds the same wherever it goes.
    first, later, bare = (
        len(encode_header(fields, (), file.alignment)) for fields in (_fields(file, 0, 0), _fields(file, 1, 0), {})
    )
    room, first = most_bytes - later - file.alignment, first + file.alignment
    needs = {
        name: len(encode_header({}, [tensor], file.alignment)) - bare + aligned(tensor.nbytes, file.alignment)
        for name, tensor in file.tensors.items()
    }
    if (least := max(first, most_bytes - room + max(needs.values()))) > most_bytes:
        raise SurgeryError(
            f"{file.path.name} cannot be split into shards of {human_bytes(most_bytes)}, since a tensor or the header "
            f"is larger. Give --split-size at least {least} bytes ({human_bytes(least)})."
        )
    groups: list[list[str]] = [[]]
    left = most_bytes - first
    for name, size in needs.items():
        if size > left:
            groups.append([])
            left = room
        groups[-1].append(name)
        left -= size
    return groups
