"""Read and write a GGUF header. Values keep their bytes, and are decoded only when asked for."""

import math
import mmap
import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from surgery.model_file.unsupported import unsupported_type
from surgery.support.errors import SurgeryError

# Each limit is several times what the largest published models need, and bounds the time spent on a damaged file.
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # keys; tensors; arrays inside arrays
MAX_STRINGS = 3 << 20
MAX_NESTING = 8
MAX_ALIGNMENT = 1 << 24
MAX_NAME_BYTES = (1 << 16) - 1

NUMBER_FORMATS = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}
_U32, _U64, _ARRAY_HEAD = struct.Struct("<I"), struct.Struct("<Q"), struct.Struct("<IQ")
_STRINGS_AT_ONCE = 64

Buffer = bytes | mmap.mmap


@dataclass(frozen=True)
class Field:
    """One key's value: its type, and the bytes that follow the type in the file."""

    type: GGUFValueType
    raw: bytes

    @classmethod
    def number(cls, kind: GGUFValueType, value: float) -> "Field":
        return cls(kind, struct.pack(NUMBER_FORMATS[kind], value))

    @classmethod
    def string(cls, text: str) -> "Field":
        return cls(GGUFValueType.STRING, _encode_string(text))

    @classmethod
    def array(cls, kind: GGUFValueType, numbers: Sequence[float]) -> "Field":
        items = np.array(numbers, NUMBER_FORMATS[kind]).tobytes()
        return cls(GGUFValueType.ARRAY, _ARRAY_HEAD.pack(kind, len(numbers)) + items)

    @classmethod
    def strings(cls, texts: Sequence[str]) -> "Field":
        items = b"".join(map(_encode_string, texts))
        return cls(GGUFValueType.ARRAY, _ARRAY_HEAD.pack(GGUFValueType.STRING, len(texts)) + items)

    @property
    def item_type(self) -> GGUFValueType:
        """The type of an array's items, or of a single value."""
        return GGUFValueType(_U32.unpack_from(self.raw)[0]) if self.type == GGUFValueType.ARRAY else self.type

    @property
    def count(self) -> int | None:
        """An array's length; None for a single value."""
        return _ARRAY_HEAD.unpack_from(self.raw)[1] if self.type == GGUFValueType.ARRAY else None

    @property
    def type_name(self) -> str:
        return self.type.name if self.count is None else f"{self.item_type.name}[{self.count}]"

    def select(self, indices: Sequence[int]) -> "Field":
        """An array of these items only, each with its own bytes."""
        item_type, bounds = self.item_type, [_ARRAY_HEAD.size]
        for _ in range(self.count or 0):
            bounds.append(_decode(self.raw, bounds[-1], item_type)[1])
        items = (self.raw[bounds[index] : bounds[index + 1]] for index in indices)
        return Field(self.type, _ARRAY_HEAD.pack(item_type, len(indices)) + b"".join(items))

    @cached_property
    def value(self) -> Any:
        """A Python number, bool, str or list. Bytes that are not UTF-8 become surrogate escapes."""
        return _decode(self.raw, 0, self.type)[0]


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # NumPy order, the reverse of the file's
    nbytes: int

    @classmethod
    def of(cls, name: str, kind: GGMLQuantizationType, shape: tuple[int, ...]) -> "TensorInfo":
        group, group_bytes = GGML_QUANT_SIZES[kind]
        return cls(name, kind, shape, math.prod(shape) // group * group_bytes)


@dataclass(frozen=True)
class Header:
    version: int
    fields: dict[str, Field]
    tensors: dict[str, TensorInfo]
    offsets: dict[str, int]  # from the start of the file
    alignment: int


class MoreHeaderError(Exception):
    """The header goes on beyond the start of the file that was given."""


def read_header(file: Buffer, name: str, size: int | None = None) -> Header:
    """Parse a file's header and check that its tensors lie inside it, apart. `name` is for messages.

    With the file's `size`, its start is enough.
    """
    return _Parser(file, name, len(file) if size is None else size).header()


def encode_header(fields: dict[str, Field], tensors: Iterable[TensorInfo], alignment: int) -> bytes:
    """A version 3 header, unpadded, for tensors packed in this order."""
    entries, offset = [], 0
    for tensor in tensors:
        dims = tensor.shape[::-1]
        entries.append(
            _encode_string(tensor.name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, tensor.type, offset)
        )
        offset = aligned(offset + tensor.nbytes, alignment)
    parts = [struct.pack("<4sIQQ", b"GGUF", 3, len(entries), len(fields))]
    for key, field in fields.items():
        parts += [_encode_string(key), _U32.pack(field.type), field.raw]
    return b"".join(parts + entries)


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _encode_string(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogateescape")
    return _U64.pack(len(raw)) + raw


def _decode(raw: bytes, at: int, kind: int) -> tuple[Any, int]:
    """The value at `at` in bytes that the parser has checked, and where it ends."""
    if kind == GGUFValueType.STRING:
        end = at + 8 + _U64.unpack_from(raw, at)[0]
        return raw[at + 8 : end].decode("utf-8", "surrogateescape"), end
    if kind != GGUFValueType.ARRAY:
        form = NUMBER_FORMATS[GGUFValueType(kind)]
        return struct.unpack_from(form, raw, at)[0], at + struct.calcsize(form)
    item_type, count = _ARRAY_HEAD.unpack_from(raw, at)
    at += _ARRAY_HEAD.size
    if item_type in NUMBER_FORMATS:
        numbers = np.frombuffer(raw, NUMBER_FORMATS[item_type], count, at)
        return numbers.tolist(), at + numbers.nbytes
    items = []
    if item_type == GGUFValueType.STRING:  # vocabularies: a call for each item would be most of the time
        length_at = _U64.unpack_from
        for _ in range(count):
            start = at + 8
            at = start + length_at(raw, at)[0]
            items.append(raw[start:at].decode("utf-8", "surrogateescape"))
        return items, at
    for _ in range(count):
        item, at = _decode(raw, at, item_type)
        items.append(item)
    return items, at


@cache
def _short_strings() -> re.Pattern[bytes]:
    """Matches a run of strings of under 64 bytes, each after its length, in half the time that a loop takes."""
    string = b"|".join(re.escape(_U64.pack(length)) + b".{%d}" % length for length in range(64))
    return re.compile(b"(?:%s){%d}" % (string, _STRINGS_AT_ONCE), re.DOTALL)


class _Parser:
    def __init__(self, file: Buffer, name: str, size: int) -> None:
        self.file, self.name, self.size = file, name, size
        self.at = 0
        self.reading = "the header"
        self.budget = {GGUFValueType.STRING: MAX_STRINGS, GGUFValueType.ARRAY: MAX_ENTRIES}

    def header(self) -> Header:
        version = self.version()
        tensor_count, key_count = self.number(_U64), self.number(_U64)
        for count, what in ((tensor_count, "tensors"), (key_count, "keys")):
            if count > MAX_ENTRIES:
                self.damaged(f"it claims {count:,} {what}, and the limit is {MAX_ENTRIES:,}")
        fields: dict[str, Field] = {}
        for _ in range(key_count):
            key = self.unique_name("key", fields)
            kind = self.value_type()
            start = self.at
            self.skip(kind, 1, depth=0)
            fields[key] = Field(kind, self.file[start : self.at])
        tensors: dict[str, TensorInfo] = {}
        offsets = {}
        for _ in range(tensor_count):
            name = self.unique_name("tensor", tensors)
            tensors[name] = self.tensor(name)
            offsets[name] = self.number(_U64)
        alignment = self.alignment(fields)
        start = aligned(self.at, alignment)
        header = Header(version, fields, tensors, {name: start + at for name, at in offsets.items()}, alignment)
        self.check_layout(header)
        return header

    def version(self) -> int:
        start = self.file[:64]
        if start.startswith(b"version https://git-lfs"):
            raise SurgeryError(
                f"{self.name} is a Git LFS pointer, not a GGUF file. Fetch the model with `git lfs pull`."
            )
        if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
            raise SurgeryError(f"{self.name} is a web page, not a GGUF file. Download it again from the direct link.")
        if not b"GGUF".startswith(start[:4]):
            raise SurgeryError(f"{self.name} is not a GGUF file: it starts with {start[:4]!r}, not b'GGUF'.")
        self.advance(4)
        version = self.number(_U32)
        if version in (2 << 24, 3 << 24):
            raise SurgeryError(f"{self.name} is a big-endian GGUF. Convert it with `gguf-convert-endian FILE little`.")
        if version not in (2, 3):
            raise SurgeryError(f"{self.name} is GGUF version {version}; only versions 2 and 3 are supported.")
        return version

    def advance(self, count: int) -> int:
        """Step over `count` bytes and return where they start."""
        start, self.at = self.at, self.at + count
        if self.at > MAX_HEADER_BYTES:
            self.damaged(f"{self.reading} runs to byte {self.at:,}, past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if self.at > self.size:
            raise SurgeryError(
                f"{self.name} is truncated: it ends inside its header after {self.size:,} bytes, so at least "
                f"{self.at - self.size:,} bytes are missing, and all the tensors. Download it again."
            )
        if self.at > len(self.file):
            raise MoreHeaderError
        return start

    def number(self, form: struct.Struct) -> int:
        return form.unpack_from(self.file, self.advance(form.size))[0]

    def unique_name(self, what: str, seen: dict[str, Any]) -> str:
        self.reading = f"the name of {what} {len(seen)}"
        length = self.number(_U64)
        if not 0 < length <= MAX_NAME_BYTES:
            self.damaged(f"{self.reading} claims to be {length:,} bytes long")
        name = self.file[self.advance(length) : self.at].decode("utf-8", "surrogateescape")
        self.reading = f"{what} {name[:100]}"
        if name in seen:
            self.damaged(f"{self.reading} appears twice")
        return name

    def value_type(self) -> GGUFValueType:
        code = self.number(_U32)
        if code not in NUMBER_FORMATS and code not in self.budget:
            self.damaged(f"{self.reading} has the unknown value type {code}")
        return GGUFValueType(code)

    def skip(self, kind: GGUFValueType, count: int, depth: int) -> None:
        if kind in NUMBER_FORMATS:
            self.advance(count * struct.calcsize(NUMBER_FORMATS[kind]))
            return
        self.budget[kind] -= count
        if self.budget[kind] < 0:
            self.damaged(f"{self.reading} claims {count:,} items, more than a header may hold")
        if kind == GGUFValueType.STRING:
            self.skip_strings(count)
            return
        if depth == MAX_NESTING:
            self.damaged(f"{self.reading} nests arrays more than {MAX_NESTING} deep")
        for _ in range(count):
            self.skip(self.value_type(), self.number(_U64), depth + 1)

    def skip_strings(self, count: int) -> None:
        # Nearly all the time of opening a model goes here, so the bounds are checked once, after the loop.
        file, at, length_at = self.file, self.at, _U64.unpack_from
        try:
            for left in range(count, 0, -_STRINGS_AT_ONCE):
                if left >= _STRINGS_AT_ONCE and (run := _short_strings().match(file, at)):
                    at = run.end()
                    continue
                for _ in range(min(left, _STRINGS_AT_ONCE)):
                    at += 8 + length_at(file, at)[0]
        except (struct.error, OverflowError):
            at += 8
        self.advance(at - self.at)

    def tensor(self, name: str) -> TensorInfo:
        rank = self.number(_U32)
        if rank > 4:
            self.damaged(f"{self.reading} claims {rank:,} dimensions, and GGUF allows 4")
        dims = [self.number(_U64) for _ in range(rank)]
        code = self.number(_U32)
        if code not in GGML_QUANT_SIZES:
            raise SurgeryError(f"{self.reading} of {self.name} has {unsupported_type(code)}.")
        kind = GGMLQuantizationType(code)
        row, group = dims[0] if dims else 1, GGML_QUANT_SIZES[kind][0]
        if row % group:
            self.damaged(f"{self.reading} has rows of {row:,} values, but {kind.name} stores groups of {group}")
        return TensorInfo.of(name, kind, tuple(dims[::-1]))

    def alignment(self, fields: dict[str, Field]) -> int:
        if "general.alignment" not in fields:
            return 32
        field = fields["general.alignment"]
        if field.count is not None or type(field.value) is not int or not 0 < field.value <= MAX_ALIGNMENT:
            self.damaged(f"general.alignment is not a whole number from 1 to {MAX_ALIGNMENT:,}")
        return field.value

    def check_layout(self, header: Header) -> None:
        spans = sorted((at, at + header.tensors[name].nbytes, name) for name, at in header.offsets.items())
        for start, end, name in spans:
            if start % header.alignment:
                self.damaged(f"tensor {name} does not start at a multiple of the alignment, {header.alignment}")
            if end >= 1 << 44:  # 16 TiB: no download was meant to be this long
                self.damaged(f"tensor {name} claims to end at byte {end:,}")
        for (_, end, first), (start, _, second) in pairwise(span for span in spans if span[1] > span[0]):
            if start < end:
                self.damaged(f"tensors {first} and {second} overlap by {end - start:,} bytes")
        needed = max((end for start, end, _ in spans if end > start), default=0)
        if needed > self.size:
            raise SurgeryError(
                f"{self.name} is truncated: {needed - self.size:,} bytes are missing ({self.size:,} of "
                f"{needed:,} are there). Finish the download or fetch it again."
            )

    def damaged(self, reason: str) -> NoReturn:
        raise SurgeryError(f"{self.name} is damaged: {reason}. Download or convert it again.")
