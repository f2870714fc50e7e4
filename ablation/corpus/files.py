"""Reading one file of a corpus: plain text, JSON Lines, a JSON array or Parquet."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from surgery.support.errors import SurgeryError

Conversation = list[dict[str, Any]]
Document = str | Conversation

MAX_BYTES = 64 * 2**20
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")

_USUAL_FIELDS = ("text", "content", "messages", "conversations", "conversation")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant"}
_HEAD_BYTES = 4096
_RECORD_START = re.compile(r"[^\s\ufeff]")  # files that were joined end to end keep their BOMs


class TooLargeError(SurgeryError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"with {path} the corpus is over the limit of {MAX_BYTES >> 20} MiB of text. "
            "Give a sample of it: a default run scores about 200 KB."
        )


def read_documents(path: Path, text_field: str | None) -> Iterator[Document]:
    """The file's documents that are not blank, in order and normalised."""
    suffix = path.suffix.lower()
    try:
        if suffix not in RECORD_SUFFIXES:
            yield from filter(None, [normalise(_read_text(path))])
            return
        for place, record in _parquet_rows(path, text_field) if suffix == ".parquet" else json_records(path):
            try:
                document = _document(record, text_field)
                as_text(document).encode()
            except UnicodeEncodeError:
                raise SurgeryError(
                    f"{place} holds half of a \\u surrogate pair, which is no text. Remove it."
                ) from None
            except _BadRecordError as problem:
                raise SurgeryError(f"{place} {problem}.") from None
            if document:
                yield document
    except OSError as error:
        raise SurgeryError(f"cannot read {path}: {error.strerror or error}.") from None


def normalise(text: str) -> str:
    """Without a BOM, carriage returns or blank lines at the ends. The first line keeps its indentation."""
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip()
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def as_text(document: Document) -> str:
    """One spelling for equal documents."""
    if isinstance(document, str):
        return document
    return json.dumps(document, ensure_ascii=False, sort_keys=True, default=str)


class _BadRecordError(Exception):
    """What is wrong with a record, as the rest of a sentence that begins with its place."""


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_HEAD_BYTES)
        if b"\0" in data:
            raise SurgeryError(
                f"{path} holds NUL bytes, as binary, compressed and UTF-16 files do. Give it as plain UTF-8 text."
            )
        data += file.read(MAX_BYTES)
    if len(data) > MAX_BYTES:
        raise TooLargeError(path)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SurgeryError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None


def json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record of JSON Lines or of a JSON array, after the words for its place in the file."""
    text = _read_text(path).replace("\r\n", "\n").replace("\r", "\n")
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
                f"{path} is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). "
                "Mend that record, or name the file .txt to read it as plain text."
            ) from None
        except (RecursionError, ValueError):
            raise SurgeryError(f"line {line} of {path} is nested too deeply or holds too long a number.") from None
        if isinstance(value, list) and not (value and _is_message(value[0])):
            yield from ((f"record {number} of {path}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line} of {path}", value


def _parquet_rows(path: Path, text_field: str | None) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            column = _choose_field(table.schema_arrow.names, text_field)
            batches = table.iter_batches(batch_size=256, columns=[column])
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"row {number} of {path}", row
    except _BadRecordError as problem:
        raise SurgeryError(f"{path} {problem}.") from None
    except (pyarrow.ArrowException, UnicodeDecodeError):
        raise SurgeryError(f"{path} is not a whole Parquet file. Download or export it again.") from None


def _choose_field(names: Collection[str], text_field: str | None) -> str:
    if text_field is not None:
        found = [name for name in names if name == text_field]
    else:
        found = [name for name in names if name.lower() in _USUAL_FIELDS]
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"has both {found[0]!r} and {found[1]!r}"
    else:
        wanted = "text" if text_field is None else text_field
        problem = f"has no field {wanted!r}, only {', '.join(repr(name[:40]) for name in list(names)[:12])}"
    raise _BadRecordError(f"{problem}. Name the field to read with --text-field")


def _document(record: Any, text_field: str | None) -> Document:
    value = record
    if isinstance(record, dict):
        value = record[_choose_field(record, text_field)] if record else None
    if value is None:
        return ""
    if isinstance(value, str):
        return normalise(value)
    if isinstance(value, list) and all(map(_is_message, value)):
        return [_message(message) for message in value]
    raise _BadRecordError(
        f"holds {repr(value)[:60]}, which is neither text nor a list of messages with a role and content. "
        "Name the field to read with --text-field"
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        isinstance(value.get("role"), str) or (isinstance(value.get("from"), str) and "value" in value)
    )


def _message(fields: dict[str, Any]) -> dict[str, Any]:
    """A message as chat templates expect it, from the OpenAI or the ShareGPT layout."""
    if not isinstance(fields.get("role"), str):
        fields = {"role": fields["from"], "content": fields["value"]}
    role = fields["role"].strip().lower()  # templates compare it exactly, and some drop a turn that matches nothing
    if not role:
        raise _BadRecordError("has a message with no role. Give each one, such as 'user' or 'assistant'")
    # Parquet gives every message every field, and templates test for a field's presence.
    message = {name: value for name, value in fields.items() if value is not None}
    if fields.keys().isdisjoint(("content", "tool_calls")):
        raise _BadRecordError("has a message with no 'content'. Put each message's text under that name")
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise _BadRecordError("has a message whose content is not text. Remove images and other media")
    return message | {"role": _ROLE_ALIASES.get(role, role), "content": content.replace("\r\n", "\n")}
