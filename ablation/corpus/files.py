"""Reading one file of a corpus: plain text, JSON Lines, a JSON array, Parquet or a column of a CSV."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ablation.corpus.documents import MAX_BYTES, MAX_VALUES, Document, TooLargeError, as_text, normalise
from ablation.corpus.messages import BadRecordError, Note, is_message
from ablation.corpus.records import USUAL_FIELDS, Records
from surgery.support.errors import SurgeryError

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
TABLE_SUFFIXES = (".csv", ".tsv")

_HEAD_BYTES = 4096
_RECORD_START = re.compile(r"[^\s\ufeff]")  # files that were joined end to end keep their BOMs
_FIRST_FIELD_IS_USUAL = re.compile(rf'\[?\s*{{\s*"({"|".join(USUAL_FIELDS)})"\s*:')
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_AS_PLAIN_TEXT = "Mend that record, or name the file .txt to read it as plain text."


def read_documents(path: Path, text_field: str | None, note: Note = lambda _: None) -> Iterator[Document]:
    """The file's documents that are not blank, in order and normalised. `note` is told of each guess."""
    suffix, records = path.suffix.lower(), Records(text_field, note)
    if suffix == ".parquet":
        from ablation.corpus.parquet import parquet_rows

        rows = parquet_rows(path, records)
    elif suffix in RECORD_SUFFIXES:
        rows = json_records(path)
    elif suffix in TABLE_SUFFIXES and text_field is not None:
        rows = _table_rows(path, text_field)
    else:
        yield from filter(None, [_plain_text(path, note)])
        return
    try:
        for place, record in rows:
            try:
                for document in records.documents(record):
                    as_text(document).encode()
                    yield document
            except UnicodeEncodeError:
                raise SurgeryError(
                    f"{place} holds half of a \\u surrogate pair, which is no text. Remove it."
                ) from None
            except RecursionError:
                raise SurgeryError(f"{place} is nested too deeply. Remove it.") from None
            except BadRecordError as problem:
                raise SurgeryError(f"{place} {problem}.") from None
    except OSError as error:
        raise _unreadable(path, error) from None
    records.finish()


def json_records(path: Path, advice: str = _AS_PLAIN_TEXT) -> Iterator[tuple[str, Any]]:
    """Each record of JSON Lines or of a JSON array, after the words for its place in the file."""
    text = _read_text(path).replace("\r\n", "\n").replace("\r", "\n")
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
        if isinstance(value, list) and not (value and is_message(value[0])):
            yield from ((f"record {number} of {path}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line} of {path}", value


def _plain_text(path: Path, note: Note) -> str:
    text = normalise(_read_text(path))
    if _FIRST_FIELD_IS_USUAL.match(text):
        note("looks like JSON records, but is read as plain text, braces and all. Name it .jsonl to read the records")
    elif path.suffix.lower() in TABLE_SUFFIXES:
        note("is read as plain text, separators and all. To read a column, give the file itself and --text-field")
    return text


def _table_rows(path: Path, column: str) -> Iterator[tuple[str, Any]]:
    """The header is the first row that has `column`, and the separator is whichever makes it so."""
    text, wanted = _read_text(path), column.strip().lower()
    csv.field_size_limit(max(MAX_BYTES, csv.field_size_limit()))
    headers = [
        (number, -len(names), separator, names)
        for separator in ("\t,;" if path.suffix.lower() == ".tsv" else ",;\t")
        for number, row in enumerate(csv.reader(io.StringIO(text[:_HEAD_BYTES], None), delimiter=separator))
        if wanted in (names := [name.strip().lower() for name in row])
    ]
    if not headers:
        raise SurgeryError(f"{path} has no column {column!r}. Give --text-field a name from its header row.")
    header, _, separator, names = min(headers, key=lambda found: found[:2])
    if names.count(wanted) > 1:
        raise SurgeryError(f"{path} has two columns {column!r}. Rename one.")
    rows = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(rows):
            cells = dict(zip(names, row, strict=False))
            if number <= header or not any(row) or [cell.strip().lower() for cell in row] == names:
                continue
            if wanted not in cells or any(row[len(names) :]):
                raise csv.Error(f"{len(row)} cells under {len(names)} headings")
            yield f"line {rows.line_num} of {path}", {column: cells[wanted]}
    except csv.Error as error:
        raise SurgeryError(
            f"{path} is not a valid table at line {rows.line_num} ({error}). Put any cell that holds a separator, a "
            "quote or a line break in double quotes, and double the quotes inside it."
        ) from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_HEAD_BYTES)
            if b"\0" in data:
                raise SurgeryError(
                    f"{path} holds NUL bytes, as binary, compressed and UTF-16 files do. Unpack it, or save it as "
                    "plain UTF-8 text."
                )
            data += file.read(MAX_BYTES)
    except OSError as error:
        raise _unreadable(path, error) from None
    if data.startswith(_LFS_POINTER):
        raise SurgeryError(f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
    if len(data) > MAX_BYTES:
        raise TooLargeError(path)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SurgeryError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None


def _unreadable(path: Path, error: OSError) -> SurgeryError:
    return SurgeryError(f"cannot read {path}: {error.strerror or error}.")
