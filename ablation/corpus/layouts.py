"""How a file is to be read: by its ending, or by its start if it has none that we know."""

import codecs
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ablation.corpus.documents import MAX_BYTES, MAX_VALUES
from ablation.corpus.messages import BadRecordError, Note, is_message
from ablation.corpus.records import USUAL_FIELDS, Records

Layout = Literal["parquet", "json", "table", "text"]

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
TABLE_SUFFIXES = (".csv", ".tsv")
_PLAIN_SUFFIXES = """
    .txt .text .md .markdown .rst .tex .org .adoc .html .htm .xml .yaml .yml .toml .ini .cfg .css .sql .ipynb
    .py .c .h .cc .cpp .hpp .cu .cs .java .kt .scala .go .rs .swift .js .jsx .ts .tsx .rb .php .pl .lua .r .jl .sh
"""
_KNOWN_SUFFIXES = {*RECORD_SUFFIXES, *TABLE_SUFFIXES, *_PLAIN_SUFFIXES.split()}
_FIRST_FIELD_IS_USUAL = re.compile(rf'\s*(?:\[\s*)?{{\s*"({"|".join(USUAL_FIELDS)})"\s*:')
_FIRST_LINE = re.compile(r"\s*[{\[].*")
_PARQUET_MAGIC = "PAR1\x15"  # and the first byte of a page's header
_HEAD_BYTES = 4096


def layout_of(path: Path, text_field: str | None, start: str | None = None) -> Layout:
    """`start` is the file's first line or more. A pipe is taken for text without it, since it can be read only once."""
    suffix = path.suffix.lower()
    if suffix in RECORD_SUFFIXES:
        return "parquet" if suffix == ".parquet" else "json"
    if suffix in _KNOWN_SUFFIXES:
        return "table" if suffix in TABLE_SUFFIXES and text_field is not None else "text"
    if start is None:
        start = _start_of(path)
    if start.startswith(_PARQUET_MAGIC):
        return "parquet"
    return "json" if _holds_documents(start, text_field) else "text"


def note_layout(path: Path, layout: Layout, start: str, note: Note) -> None:
    """Say how a file is read, unless its ending says so and its start agrees."""
    suffix = path.suffix.lower()
    if layout == "text" and (_FIRST_FIELD_IS_USUAL.match(start) or _first_record(start)):
        note("looks like JSON records, but is read as plain text, braces and all. Name it .jsonl to read the records")
    elif layout == "text" and suffix in TABLE_SUFFIXES:
        note("is read as plain text, separators and all. To read a column, give the file itself and --text-field")
    elif suffix not in _KNOWN_SUFFIXES:
        read_as = {"json": "JSON records", "parquet": "Parquet"}.get(layout, "plain text")
        note(f"has no known ending, and is read as {read_as}")


def _start_of(path: Path) -> str:
    with suppress(OSError):  # whatever reads the file then says why it cannot
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
                if start.startswith((b"{", b"[")):
                    start += file.readline(MAX_BYTES)
            return start.decode(errors="replace")
    return ""


def _first_record(start: str) -> dict[str, object] | list[object] | None:
    """The first line, if it is a JSON object or a conversation."""
    line = _FIRST_LINE.match(start)
    if line is None or line[0].count("{") + line[0].count("[") > MAX_VALUES:
        return None
    with suppress(ValueError, RecursionError):
        value = json.loads(line[0])
        if isinstance(value, dict) or (isinstance(value, list) and value and is_message(value[0])):
            return value
    return None


def _holds_documents(start: str, text_field: str | None) -> bool:
    """Other JSON, such as a log or a file of settings, is text like any code."""
    record = _first_record(start)
    if not isinstance(record, dict):
        return bool(record or _FIRST_FIELD_IS_USUAL.match(start))
    try:
        return bool(Records(text_field, lambda _: None).fields_to_read(record))
    except BadRecordError:
        return False
