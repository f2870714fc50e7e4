"""What a corpus is made of, and its limits."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from surgery.support.errors import SurgeryError

Conversation = list[dict[str, Any]]


@dataclass(frozen=True)
class ToolConversation:
    """A conversation with the tools that were on offer in it."""

    messages: Conversation
    tools: list[dict[str, Any]]


Document = str | Conversation | ToolConversation

Stretch = tuple[int, int]  # bytes of a file, the end excluded

# A corpus within these two is read whole, and a larger one is sampled. Changing either changes some corpus's windows.
MAX_BYTES = 64 * 2**20
MAX_VALUES = 1 << 22  # in one file; each takes a hundred bytes or so, however little text it has
MAX_CORPUS_BYTES = 2**40
PASSAGE_BYTES = 16 * 2**10  # the least that is read in one place of a sampled corpus
SAMPLE_BYTES = 256 * 2**20  # the most that is read of it
OWN_RECORDS = "Give each document a record of its own, as in JSON Lines"
_LESS = "Give a part of it: a default run scores about 200 KB"


class StoredRecord(NamedTuple):
    start: int  # in bytes of its file
    end: int
    place: str  # for messages
    value: Any


class TooLargeError(SurgeryError):
    def __init__(self, what: Path | str, limit: str = f"{MAX_BYTES >> 20} MiB of text", advice: str = _LESS) -> None:
        super().__init__(f"{what} is over the limit of {limit}. {advice}.")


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
