"""Reading chosen stretches of a JSON or CSV file that is too large to read whole."""

import csv
import json
import re
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ablation.corpus.documents import MAX_BYTES, MAX_VALUES, PASSAGE_BYTES, Record, Stretch, TooLargeError
from ablation.corpus.files import AS_PLAIN_TEXT, Header, invalid_table, not_utf8, read_head
from ablation.corpus.messages import is_message
from surgery.support.console import progress
from surgery.support.errors import SurgeryError

_BLOCK = 1 << 16
_BLANK = r"\s*(?:\xef\xbb\xbf\s*)*"  # files that were joined end to end keep their BOMs
_BETWEEN_VALUES = re.compile(_BLANK, re.ASCII)
_BETWEEN_ITEMS = re.compile(rf"{_BLANK}(?:,|(?:\]{_BLANK}\[?{_BLANK})*){_BLANK}", re.ASCII)
_LONGEST_LITERAL = 16  # an error this near the end of a buffer may only mean that the buffer ends


class SeekableRecords(ABC):
    def __init__(self, path: Path) -> None:
        self._path, self.size = path, path.stat().st_size

    def overlapping(self, stretches: Sequence[Stretch]) -> Iterator[Record]:
        """Each record that has a byte in one of these, which are disjoint and in order."""
        with self._path.open("rb") as file:
            reached = 0
            for low, high in stretches:
                if high <= reached:
                    continue
                for start, end, data in self._scan(file, self._start_before(file, low, reached)):
                    if start >= high:
                        break
                    reached = end
                    if end > low:
                        yield Record(start, end, self._place(start), self._parse(start, data))
                    if end >= high:
                        break

    @abstractmethod
    def _start_before(self, file: BinaryIO, byte: int, reached: int) -> int:
        """A place between two records, before the one that holds `byte`. `reached` is the last such place seen."""

    @abstractmethod
    def _scan(self, file: BinaryIO, position: int) -> Iterator[tuple[int, int, Any]]:
        """Where each record from there on starts and ends, and what `_parse` needs of it."""

    def _parse(self, start: int, data: Any) -> Any:
        self._check_size(start, data)
        try:
            return json.loads(data.decode().strip().lstrip("\ufeff") or "null")
        except UnicodeDecodeError as error:
            raise not_utf8(self._path, f"byte {start + error.start:,}") from None
        except (RecursionError, ValueError) as error:
            raise self._invalid(start, error) from None

    def _check_size(self, start: int, data: bytes) -> None:
        if len(data) > MAX_BYTES:
            raise self._too_large(start, f"{MAX_BYTES >> 20} MiB")
        if len(data) > MAX_VALUES and data.count(b"{") + data.count(b"[") > MAX_VALUES:
            raise self._too_large(start, f"{MAX_VALUES:,} JSON objects and lists")

    def _place(self, start: int) -> str:
        return f"the record at byte {start:,} of {self._path}"

    def _too_large(self, start: int, limit: str) -> TooLargeError:
        return TooLargeError(self._place(start), limit, "Give each document a record of its own, as in JSON Lines")

    def _invalid(self, start: int, error: Exception) -> SurgeryError:
        if isinstance(error, json.JSONDecodeError):
            return SurgeryError(f"{self._place(start)} is not valid JSON ({error.msg}). {AS_PLAIN_TEXT}")
        return SurgeryError(f"{self._place(start)} is nested too deeply or holds too long a number.")


class JsonLines(SeekableRecords):
    """One record a line, so any of them is found without an index."""

    def _start_before(self, file: BinaryIO, byte: int, reached: int) -> int:
        for end in range(byte, reached, -_BLOCK):
            first = file.seek(max(reached, end - _BLOCK))
            if (newline := file.read(end - first).rfind(b"\n")) >= 0:
                return first + newline + 1
        return reached

    def _scan(self, file: BinaryIO, position: int) -> Iterator[tuple[int, int, Any]]:
        file.seek(position)
        for line in iter(partial(file.readline, MAX_BYTES + 1), b""):
            yield position, position + len(line), line
            position += len(line)


class _Indexed(SeekableRecords):
    """Only a pass from the start finds where records begin. One such place is kept for each passage."""

    def index(self, first: int) -> None:
        self._places = places = array("q", [first])
        with self._path.open("rb") as file, progress(f"Indexing {self._path.name}", self.size) as advance:
            for _, end, _ in self._scan(file, first):
                if end - places[-1] >= PASSAGE_BYTES:
                    advance(end - places[-1])
                    places.append(end)

    def _start_before(self, file: BinaryIO, byte: int, reached: int) -> int:
        return max(reached, self._places[max(0, bisect_right(self._places, byte) - 1)])


class _JsonValues(_Indexed):
    """The items of an array, or values that each run over several lines."""

    def __init__(self, path: Path, between: re.Pattern[str]) -> None:
        super().__init__(path)
        self._between = between

    def first(self, position: int) -> tuple[int, Any]:
        """The end of the first value from there, and the value."""
        with self._path.open("rb") as file:
            start, end, data = next(self._scan(file, position), (position, position, b""))
        return end, self._parse(start, data)

    def _scan(self, file: BinaryIO, position: int) -> Iterator[tuple[int, int, Any]]:
        file.seek(position)
        decode, data, text, at, has_more = json.JSONDecoder().raw_decode, b"", "", 0, True
        while True:
            start = self._between.match(text, at).end()  # type: ignore[union-attr]
            try:
                at = decode(text, start)[1]
                yield position + start, position + at, data[start:at]
                continue
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(text) - _LONGEST_LITERAL or error.msg.startswith("Unterminated")
                if not has_more and start == len(text):
                    return
                if not (has_more and is_cut):
                    raise self._invalid(position + start, error) from None
            except (RecursionError, ValueError) as error:
                raise self._invalid(position + start, error) from None
            self._check_size(position + start, data := data[at:])
            more = file.read(max(_BLOCK, min(len(data), MAX_VALUES)))
            data, position, at, has_more = data + more, position + at, 0, bool(more)
            text = data.decode("latin-1")  # so that a character is a byte


class Table(_Indexed):
    def __init__(self, path: Path, column: str) -> None:
        super().__init__(path)
        self._header = Header.of(path, read_head(path).removeprefix("\ufeff"), column)
        with path.open("rb") as file:
            rows = self._scan(file, 0)
            ends = [next(rows)[1] for _ in range(self._header.row + 1)]
        self.index(ends[-1])

    def _scan(self, file: BinaryIO, position: int) -> Iterator[tuple[int, int, Any]]:
        start = end = file.seek(position)

        def lines() -> Iterator[str]:
            nonlocal end
            for line in iter(partial(file.readline, MAX_BYTES + 1), b""):
                end += len(line)
                if end - start > MAX_BYTES:
                    raise self._too_large(start, f"{MAX_BYTES >> 20} MiB")
                yield line.decode("utf-8" if end > len(line) else "utf-8-sig")

        try:
            for row in self._header.reader(lines()):
                yield start, end, row
                start = end
        except UnicodeDecodeError:
            raise not_utf8(self._path, f"the row at byte {start:,}") from None
        except csv.Error as error:
            raise invalid_table(self._path, f"byte {start:,}", error) from None

    def _parse(self, start: int, data: Any) -> Any:
        try:
            return self._header.record(data)
        except csv.Error as error:
            raise invalid_table(self._path, f"byte {start:,}", error) from None


def json_file(path: Path) -> SeekableRecords:
    """The layout of the first record is taken for that of all."""
    head = read_head(path).encode().decode("latin-1")
    first = _BETWEEN_VALUES.match(head).end()  # type: ignore[union-attr]
    if head.startswith("[", first):
        items = _JsonValues(path, _BETWEEN_ITEMS)
        if not is_message(items.first(first + 1)[1]):
            items.index(first + 1)
            return items
    values = _JsonValues(path, _BETWEEN_VALUES)
    end, _ = values.first(first)
    with path.open("rb") as file:
        file.seek(first)
        if len(file.readline(MAX_BYTES + 1).rstrip()) == end - first:
            return JsonLines(path)
    values.index(first)
    return values
