"""What a corpus is made of, and its size limit."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.support.errors import SurgeryError

Conversation = list[dict[str, Any]]


@dataclass(frozen=True)
class ToolConversation:
    """A conversation with the tools that were on offer in it."""

    messages: Conversation
    tools: list[dict[str, Any]]


Document = str | Conversation | ToolConversation

MAX_BYTES = 64 * 2**20
MAX_VALUES = 1 << 22  # in one file; each takes a hundred bytes or so, however little text it has


class TooLargeError(SurgeryError):
    def __init__(self, path: Path, limit: str = f"{MAX_BYTES >> 20} MiB of text") -> None:
        super().__init__(
            f"with {path} the corpus is over the limit of {limit}. "
            "Give a sample of it: a default run scores about 200 KB."
        )


def normalise(text: str) -> str:
    """Without a BOM, carriage returns or blank lines at the ends. The first line keeps its indentation."""
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip()
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def as_text(document: Document) -> str:
    """One spelling for equal documents."""
    if isinstance(document, str):
        return document
    value = vars(document) if isinstance(document, ToolConversation) else document
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
