"""The records of JSON Lines, of indented JSON or of a JSON array, read a block at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ablation.corpus.documents import MAX_BYTES, MAX_VALUES, OWN_RECORDS, StoredRecord, TooLargeError
from ablation.corpus.messages import is_message
from surgery.support.errors import SurgeryError

_BLOCK = 1 << 20  # characters
_BLANK = re.compile(r"[\s\ufeff]*")  # files that were joined end to end keep their BOMs
_LINE_END = re.compile(r"\r?\n?")
_LONGEST_LITERAL = 16  # an error this near the end of a block may only mean that the block ends
_END = "No more values"
_decode = json.JSONDecoder().raw_decode


def json_values(path: Path, file: TextIO, advice: str) -> Iterator[StoredRecord]:
    """Values are read one after another, so a record may be indented over several lines."""
    text, at, item = "", 0, 0
    byte, line, column = 0, 1, 0  # where `text[at]` is in the file; `column` is that of `text[0]`
    while True:
        try:
            start, value, end, item = _next_value(text, at, item)
        except json.JSONDecodeError as error:
            is_cut = error.pos > len(text) - _LONGEST_LITERAL or error.msg.startswith("Unterminated")
            more = file.read(max(_BLOCK, len(text) - at)) + file.readline(_BLOCK) if is_cut else ""
            if not more:
                if error.msg == _END:
                    return
                line += text.count("\n", at, error.pos)
                where = f"line {line}, column {error.colno + (column if error.lineno == 1 else 0)}"
                raise SurgeryError(f"{path} is not valid JSON at {where} ({error.msg}). {advice}") from None
            newline = text.rfind("\n", 0, at)
            column = column + at if newline < 0 else at - newline - 1
            place = f"the record at byte {byte:,} of {path}"
            if len(text) - at > MAX_BYTES:
                raise TooLargeError(place, f"{MAX_BYTES >> 20} MiB", OWN_RECORDS) from None
            text, at = text[at:] + more, 0
            if text.count("{") + text.count("[") > MAX_VALUES:
                raise TooLargeError(place, f"{MAX_VALUES:,} JSON objects and lists", OWN_RECORDS) from None
            continue
        except (RecursionError, ValueError):
            line += text.count("\n", at, _skip(text, at))
            raise SurgeryError(f"line {line} of {path} is nested too deeply or holds too long a number.") from None
        line += text.count("\n", at, start)
        place = f"record {item} of {path}" if item else f"line {line} of {path}"
        first = byte + len(text[at:start].encode())
        byte, line, at = first + len(text[start:end].encode()), line + text.count("\n", start, end), end
        if item or value != []:
            yield StoredRecord(first, byte, place, value)


def _next_value(text: str, at: int, item: int) -> tuple[int, Any, int, int]:
    """Its start, itself, its end, and its number in an array of records, or 0. `item` is that of the one before."""
    start = _skip(text, at)
    if item:
        if text.startswith(",", start):
            start = _skip(text, start + 1)
            return start, *_decode(text, start), item + 1
        if not text.startswith("]", start):
            raise json.JSONDecodeError("Expecting ',' delimiter", text, start)
        start = _skip(text, start + 1)
    if start == len(text):
        raise json.JSONDecodeError(_END, text, start)
    if text.startswith("[", start) and not text.startswith("]", first := _skip(text, start + 1)):
        value, end = _decode(text, first)
        if not is_message(value):  # a list of messages is one record
            return first, value, end, 1
    value, end = _decode(text, start)
    return start, value, _LINE_END.match(text, end).end(), 0  # type: ignore[union-attr]


def _skip(text: str, at: int) -> int:
    return _BLANK.match(text, at).end()  # type: ignore[union-attr]
