"""Read the JSON documents that users hand us: maps, recipes and provenance."""

import json
import math
from pathlib import Path
from typing import Any

from surgery.support.errors import SurgeryError
from surgery.support.validation import InvalidValueError, parse

MAX_DOCUMENT_BYTES = 64 << 20


def read_json(path: Path, what: str) -> Any:
    """A file's JSON value. `what` says what the file should be, such as "a recipe"."""
    if not path.is_file():
        raise SurgeryError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Give the path of {what}.")
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise SurgeryError(f"{path} is over {MAX_DOCUMENT_BYTES >> 20} MiB, too large to be {what}.")
    try:
        return json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise SurgeryError(f"{path} is not {what}: it is not valid JSON ({error}).") from error


def version_of(document: Any) -> Any:
    return document.get("schema_version") if isinstance(document, dict) else None


def validate(document: Any, kind: Any, name: object) -> Any:
    """The document itself, with any keys that its type `kind` does not know, or a refusal if it breaks that type."""
    try:
        parse(kind, document, "$")
    except InvalidValueError as error:
        raise SurgeryError(
            f"{name} is damaged: at {error.where}, the value {error.problem}. Restore or remove it."
        ) from None
    return document


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
