"""A corpus that is too large to read whole: its files end to end, of which any passages can be read.

The passages of one length share out all the text. A short document or a conversation is in the passage in which it
starts, and a long document is divided among those that it crosses. So a random choice of passages is fair to all text.
"""

import hashlib
import io
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from ablation.corpus.documents import (
    MAX_BYTES,
    PASSAGE_BYTES,
    SAMPLE_BYTES,
    Document,
    StoredRecord,
    Stretch,
    TooLargeError,
    as_text,
    normalise,
)
from ablation.corpus.files import (
    AS_PLAIN_TEXT,
    check_head,
    documents_in,
    not_utf8,
    read_documents,
    table_rows,
    unreadable,
)
from ablation.corpus.json_values import json_values
from ablation.corpus.layouts import layout_of, note_layout
from ablation.corpus.messages import Note
from ablation.corpus.records import Records
from surgery.support import hashing
from surgery.support.console import progress
from surgery.support.errors import SurgeryError

_REACH = 1024  # bytes searched for the end of a line, or failing that of a word, at which to divide a document


class LargeFile:
    """Opening one reads its start, so that a wrong format or field is refused at once."""

    def __init__(self, path: Path, name: str, text_field: str | None, note: Note) -> None:
        self.path, self.name, self.layout, self._text_field = path, name, layout_of(path, text_field), text_field
        records, self._parquet = Records(text_field, note), None
        try:
            self._state, self.size = hashing.fingerprint([path]), path.stat().st_size
            if self.layout == "parquet":
                from ablation.corpus.parquet import ParquetTable

                self._parquet = ParquetTable(path, records, is_whole=False)
                self.size = self._parquet.size
            else:
                check_head(path)
        except OSError as error:
            raise unreadable(path, error) from None
        if self.layout == "text" and self.size <= MAX_BYTES:  # a folder passes over such a file if any of it is no text
            list(read_documents(path, None, note))
            return
        start = [document for _, document in self._read([(0, PASSAGE_BYTES)], records)]
        note_layout(path, self.layout, "".join(map(as_text, start)), note)
        records.finish()

    def read(self, stretches: Sequence[Stretch], note: Note) -> Iterator[tuple[int, Document]]:
        """The documents of stretches that are disjoint and in order, each after the index of its stretch."""
        return self._read(stretches, Records(self._text_field, note))

    def sha256(self, advance: hashing.Advance) -> str:
        if not (digest := hashing.recall(self._state)):
            digest = hashing.read_sha256([self.path], advance)
            self._check_unchanged()
            hashing.remember(self._state, digest)
        return digest

    def _read(self, stretches: Sequence[Stretch], records: Records) -> Iterator[tuple[int, Document]]:
        try:
            self._check_unchanged()
            yield from self._of_text(stretches) if self.layout == "text" else self._of_records(stretches, records)
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _check_unchanged(self) -> None:
        if not hashing.same_contents(hashing.fingerprint([self.path]), self._state):
            raise SurgeryError(f"{self.path} changed while it was being read. Run again once it is complete.")

    def _of_text(self, stretches: Sequence[Stretch]) -> Iterator[tuple[int, Document]]:
        with self.path.open("rb") as file:
            for index, (low, high) in enumerate(stretches):
                if self.size <= PASSAGE_BYTES:
                    low, high = (0, self.size) if low == 0 else (0, 0)
                first = file.seek(max(0, low - 1))  # so that only the file's own start is at 0
                try:
                    text = _between(file.read(high - first + _REACH), low - first, high - first)
                except UnicodeDecodeError:
                    raise not_utf8(self.path, f"between bytes {low:,} and {high + _REACH:,}") from None
                if text:
                    yield index, text

    def _rows(self, is_wanted: Callable[[int, int], object]) -> Iterator[StoredRecord]:
        if self._parquet:
            yield from self._parquet.rows(is_wanted)
            return
        with self.path.open("rb") as stored, io.TextIOWrapper(stored, "utf-8", newline="") as file:
            try:
                if self.layout == "json":
                    yield from json_values(self.path, file, AS_PLAIN_TEXT)
                else:
                    yield from table_rows(self.path, file, str(self._text_field))
            except UnicodeDecodeError as error:
                raise not_utf8(self.path, f"byte {stored.tell() - len(error.object) + error.start:,}") from None

    def _of_records(self, stretches: Sequence[Stretch], records: Records) -> Iterator[tuple[int, Document]]:
        lows, highs = zip(*stretches, strict=True)

        def crossed(start: int, end: int) -> range:
            return range(bisect_right(highs, start), bisect_left(lows, end))

        for start, end, place, value in self._rows(crossed):
            if start >= highs[-1]:
                return
            if not crossed(start, end):
                continue
            documents = list(documents_in(place, value, records))
            spelt = [as_text(document).encode() for document in documents]
            *offsets, total = accumulate(map(len, spelt), initial=0)
            for index in crossed(start, end):
                # The stretch has the same share of the record's text as of its stored bytes.
                low, high = ((min(max(at, start), end) - start) * total // (end - start) for at in stretches[index])
                for number in range(bisect_right(offsets, low) - 1 if documents else 0, bisect_left(offsets, high)):
                    document, data, offset = documents[number], spelt[number], offsets[number]
                    if isinstance(document, str) and len(data) > PASSAGE_BYTES:
                        if text := _between(data, max(0, low - offset), high - offset):
                            yield index, text
                    elif offset >= low:
                        yield index, document


class LargeCorpus:
    def __init__(self, paths: Sequence[Sequence[LargeFile]], text_field: str | None) -> None:
        """`paths` has the files of each path that was given."""
        self._files = [(source, file) for source, files in enumerate(paths) for file in files]
        self._text_field = text_field
        *self._starts, self.size = accumulate((file.size for _, file in self._files), initial=0)

    @cached_property
    def sha256(self) -> str:
        """Of the files' bytes and how they are read, which together settle what each passage holds."""
        digest = hashlib.sha256(ascii(("sampled", self._text_field)).encode())
        with progress("Hashing the corpus", sum(file.path.stat().st_size for _, file in self._files)) as advance:
            for _, file in self._files:
                digest.update(f"{file.layout} {file.sha256(advance)}\n".encode())
        return digest.hexdigest()

    def read(self, numbers: Sequence[int], length: int, notes: dict[str, str]) -> dict[int, list[tuple[int, Document]]]:
        """The documents of these passages of `length` bytes, each after the index of its path.

        Each guess is added to `notes`, with the name of the first file that called for it.
        """
        wanted: dict[int, dict[int, Stretch]] = defaultdict(dict)  # by file, then by passage
        for number in sorted(numbers):
            low, high = number * length, (number + 1) * length
            for index in range(bisect_right(self._starts, low) - 1, bisect_left(self._starts, high)):
                start, size = self._starts[index], self._files[index][1].size
                wanted[index][number] = (max(0, low - start), min(size, high - start))
        passages: dict[int, list[tuple[int, Document]]] = {number: [] for number in numbers}
        characters = 0
        with progress("Sampling the corpus", len(numbers)) as advance:
            for index, stretches in wanted.items():
                (source, file), in_order, found = self._files[index], list(stretches), dict[str, None]()
                for at, document in file.read(list(stretches.values()), found.setdefault):
                    if not passages[in_order[at]]:
                        advance(1)
                    passages[in_order[at]].append((source, document))
                    if (characters := characters + len(as_text(document))) > 2 * SAMPLE_BYTES:
                        raise TooLargeError(f"the sample of {file.path}", f"{2 * SAMPLE_BYTES >> 20} MiB of text")
                for note in found:
                    notes.setdefault(note, file.name)
        return passages


def _between(data: bytes, low: int, high: int) -> str:
    return normalise(data[_border(data, low) : _border(data, high)].decode())


def _border(data: bytes, at: int) -> int:
    """Where two passages that meet at that byte divide the text."""
    if not 0 < at < len(data):
        return at
    near = data[at : at + _REACH]
    if (newline := near.find(b"\n")) >= 0:
        return at + newline + 1
    if (space := near.find(b" ")) >= 0:
        return at + space
    return at + len(near) - len(near.lstrip(bytes(range(0x80, 0xC0))))  # past the rest of a character
