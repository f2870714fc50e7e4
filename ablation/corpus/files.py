"""Reading one file of a corpus: plain text, JSON Lines, a JSON array, Parquet or a column of a CSV."""

import codecs
import csv
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ablation.corpus.documents import (
    MAX_BYTES,
    MAX_VALUES,
    OWN_RECORDS,
    Document,
    StoredRecord,
    TooLargeError,
    as_text,
    normalise,
)
from ablation.corpus.json_values import json_values
from ablation.corpus.layouts import layout_of, note_layout
from ablation.corpus.messages import BadRecordError, Note
from ablation.corpus.records import Records
from surgery.support.errors import SurgeryError

_HEAD_BYTES = 4096
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
AS_PLAIN_TEXT = "Mend that record, or name the file .txt to read it as plain text."


def read_documents(path: Path, text_field: str | None, note: Note = lambda _: None) -> Iterator[Document]:
    """The file's documents that are not blank, in order and normalised. `note` is told of each guess."""
    layout, records, text = layout_of(path, text_field), Records(text_field, note), ""
    if layout != "parquet":
        text = _read_text(path)
        layout = layout_of(path, text_field, text)
    note_layout(path, layout, text, note)
    try:
        if layout == "parquet":
            from ablation.corpus.parquet import ParquetTable

            rows = ParquetTable(path, records, is_whole=True).rows()
        elif layout == "json":
            rows = _whole_json(path, text, AS_PLAIN_TEXT)
        elif layout == "table" and text_field is not None:
            rows = table_rows(path, io.StringIO(text, None), text_field)
        else:
            yield from filter(None, [normalise(text)])
            return
        for row in rows:
            yield from documents_in(row.place, row.value, records)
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


def json_records(path: Path, advice: str) -> Iterator[tuple[str, Any]]:
    """Each record of JSON Lines or of a JSON array, after the words for its place in the file."""
    return ((record.place, record.value) for record in _whole_json(path, _read_text(path), advice))


def _whole_json(path: Path, text: str, advice: str) -> Iterator[StoredRecord]:
    if text.count("{") + text.count("[") > MAX_VALUES:
        raise TooLargeError(path, f"{MAX_VALUES:,} JSON objects and lists")
    return json_values(path, io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8"), advice)


def table_rows(path: Path, file: TextIO, column: str) -> Iterator[StoredRecord]:
    """The cells of one column. Blank rows, and the header where it comes again, are passed over."""
    header_row, separator, names = _header(path, file.read(_HEAD_BYTES).removeprefix("\ufeff"), column)
    at = names.index(column.strip().lower())
    start = end = file.seek(0)

    def lines() -> Iterator[str]:
        nonlocal end
        for line in iter(partial(file.readline, MAX_BYTES + 1), ""):
            is_first, end = end == 0, end + len(line.encode())
            if end - start > MAX_BYTES:
                raise TooLargeError(f"the row at byte {start:,} of {path}", f"{MAX_BYTES >> 20} MiB", OWN_RECORDS)
            yield line.removeprefix("\ufeff") if is_first else line

    rows = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(rows):
            if number > header_row and any(row) and [cell.strip().lower() for cell in row] != names:
                if at >= len(row) or any(row[len(names) :]):
                    raise csv.Error(f"{len(row)} cells under {len(names)} headings")
                yield StoredRecord(start, end, f"line {rows.line_num} of {path}", {column: row[at]})
            start = end
    except csv.Error as error:
        raise SurgeryError(
            f"{path} is not a valid table at line {rows.line_num} ({error}). Put any cell that holds a separator, a "
            "quote or a line break in double quotes, and double the quotes inside it."
        ) from None


def _header(path: Path, head: str, column: str) -> tuple[int, str, list[str]]:
    """The first row that has `column`: its number, the separator that makes it so, and its names."""
    wanted = column.strip().lower()
    csv.field_size_limit(max(MAX_BYTES, csv.field_size_limit()))
    headers = [
        (number, separator, names)
        for separator in ("\t,;" if path.suffix.lower() == ".tsv" else ",;\t")
        for number, row in enumerate(csv.reader(io.StringIO(head, None), delimiter=separator))
        if wanted in (names := [name.strip().lower() for name in row])
    ]
    if not headers:
        raise SurgeryError(f"{path} has no column {column!r}. Give --text-field a name from its header row.")
    header = min(headers, key=lambda found: (found[0], -len(found[2])))
    if header[2].count(wanted) > 1:
        raise SurgeryError(f"{path} has two columns {column!r}. Rename one.")
    return header


def check_head(path: Path) -> None:
    """Refuse a file that does not start as text."""
    with path.open("rb") as file:
        _decoded(path, _checked_head(path, file.read(_HEAD_BYTES)), is_whole=False)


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


def unreadable(path: Path, error: OSError) -> SurgeryError:
    return SurgeryError(f"cannot read {path}: {error.strerror or error}.")
