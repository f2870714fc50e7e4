"""Reading one file of a corpus: plain text, JSON Lines, a JSON array, Parquet or a column of a CSV."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablation.corpus.documents import MAX_BYTES, MAX_VALUES, Document, TooLargeError, as_text, normalise
from ablation.corpus.layouts import layout_of, note_layout
from ablation.corpus.messages import BadRecordError, Note, is_message
from ablation.corpus.records import Records
from surgery.support.errors import SurgeryError

_HEAD_BYTES = 4096
_RECORD_START = re.compile(r"[^\s\ufeff]")  # files that were joined end to end keep their BOMs
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
AS_PLAIN_TEXT = "Mend that record, or name the file .txt to read it as plain text."


def read_documents(path: Path, text_field: str | None, note: Note = lambda _: None) -> Iterator[Document]:
    """The file's documents that are not blank, in order and normalised. `note` is told of each guess."""
    layout, records, text = layout_of(path, text_field), Records(text_field, note), ""
    if layout != "parquet":
        text = _read_text(path)
        layout = layout_of(path, text_field, text)
    note_layout(path, layout, text, note)
    if layout == "parquet":
        from ablation.corpus.parquet import parquet_rows

        rows = parquet_rows(path, records)
    elif layout == "json":
        rows = _json_values(path, text, AS_PLAIN_TEXT)
    elif layout == "table" and text_field is not None:
        rows = _table_rows(path, text, text_field)
    else:
        yield from filter(None, [normalise(text)])
        return
    try:
        for place, record in rows:
            yield from documents_in(place, record, records)
    except OSError as error:
        raise unreadable(path, error) from None
    records.finish()


def documents_in(place: str, record: Any, records: Records) -> Iterator[Document]:
    try:
        for document in records.documents(record):
            as_text(document).encode()
            yield document
    except UnicodeEncodeError:
        raise SurgeryError(f"{place} holds half of a \\u surrogate pair, which is no text. Remove it.") from None
    except RecursionError:
        raise SurgeryError(f"{place} is nested too deeply. Remove it.") from None
    except BadRecordError as problem:
        raise SurgeryError(f"{place} {problem}.") from None


def items_of(value: Any) -> list[Any]:
    """The records in a JSON value. A list is many, unless it is a conversation."""
    return value if isinstance(value, list) and not (value and is_message(value[0])) else [value]


def json_records(path: Path, advice: str) -> Iterator[tuple[str, Any]]:
    """Each record of JSON Lines or of a JSON array, after the words for its place in the file."""
    return _json_values(path, _read_text(path), advice)


def _json_values(path: Path, text: str, advice: str) -> Iterator[tuple[str, Any]]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("{") + text.count("[") > MAX_VALUES:
        raise TooLargeError(path, f"{MAX_VALUES:,} JSON objects and lists")
    decoder = json.JSONDecoder()
    line, counted, position = 1, 0, 0
    # Values are read one after another, so a record may be indented over several lines.
    while found := _RECORD_START.search(text, position):
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise SurgeryError(
                f"{path} is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). {advice}"
            ) from None
        except (RecursionError, ValueError):
            raise SurgeryError(f"line {line} of {path} is nested too deeply or holds too long a number.") from None
        if items_of(value) is value:
            yield from ((f"record {number} of {path}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line} of {path}", value


@dataclass(frozen=True)
class Header:
    row: int
    separator: str
    names: list[str]
    column: str

    @classmethod
    def of(cls, path: Path, text: str, column: str) -> "Header":
        """The header is the first row that has `column`, and the separator is whichever makes it so."""
        wanted = column.strip().lower()
        csv.field_size_limit(max(MAX_BYTES, csv.field_size_limit()))
        headers = [
            cls(number, separator, names, column)
            for separator in ("\t,;" if path.suffix.lower() == ".tsv" else ",;\t")
            for number, row in enumerate(csv.reader(io.StringIO(text[:_HEAD_BYTES], None), delimiter=separator))
            if wanted in (names := [name.strip().lower() for name in row])
        ]
        if not headers:
            raise SurgeryError(f"{path} has no column {column!r}. Give --text-field a name from its header row.")
        header = min(headers, key=lambda found: (found.row, -len(found.names)))
        if header.names.count(wanted) > 1:
            raise SurgeryError(f"{path} has two columns {column!r}. Rename one.")
        return header

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)

    def record(self, row: list[str]) -> dict[str, str] | None:
        """None for a blank row, or for the header again."""
        if not any(row) or [cell.strip().lower() for cell in row] == self.names:
            return None
        at = self.names.index(self.column.strip().lower())
        if at >= len(row) or any(row[len(self.names) :]):
            raise csv.Error(f"{len(row)} cells under {len(self.names)} headings")
        return {self.column: row[at]}


def _table_rows(path: Path, text: str, column: str) -> Iterator[tuple[str, Any]]:
    header = Header.of(path, text, column)
    rows = header.reader(io.StringIO(text, None))
    try:
        for number, row in enumerate(rows):
            if number > header.row and (record := header.record(row)):
                yield f"line {rows.line_num} of {path}", record
    except csv.Error as error:
        raise invalid_table(path, f"line {rows.line_num}", error) from None


def read_head(path: Path) -> str:
    """The start of a file of text, with any BOM."""
    with path.open("rb") as file:
        data = _checked_head(path, file.read(_HEAD_BYTES))
    return _decoded(path, data, is_whole=False)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = _checked_head(path, file.read(_HEAD_BYTES))
            # A pipe has no size.
            if path.stat().st_size > MAX_BYTES or len(data := data + file.read(MAX_BYTES)) > MAX_BYTES:
                raise TooLargeError(path)
    except OSError as error:
        raise unreadable(path, error) from None
    return _decoded(path, data, is_whole=True).removeprefix("\ufeff")


def _checked_head(path: Path, data: bytes) -> bytes:
    if b"\0" in data:
        raise SurgeryError(
            f"{path} holds NUL bytes, as binary, compressed and UTF-16 files do. Unpack it, or save it as "
            "plain UTF-8 text."
        )
    if data.startswith(_LFS_POINTER):
        raise SurgeryError(f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
    return data


def _decoded(path: Path, data: bytes, is_whole: bool) -> str:
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data, is_whole)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise not_utf8(path, f"line {line}") from None


def not_utf8(path: Path, where: str) -> SurgeryError:
    return SurgeryError(f"{path} is not UTF-8 text ({where}). Save it as UTF-8.")


def invalid_table(path: Path, where: str, error: csv.Error) -> SurgeryError:
    return SurgeryError(
        f"{path} is not a valid table at {where} ({error}). Put any cell that holds a separator, a "
        "quote or a line break in double quotes, and double the quotes inside it."
    )


def unreadable(path: Path, error: OSError) -> SurgeryError:
    return SurgeryError(f"cannot read {path}: {error.strerror or error}.")
