"""A conversation in OpenAI's layout, which is what chat templates take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

ROLES = ("system", "user", "assistant", "tool")
ROLE_SYNONYMS = {"developer": "system", "model": "assistant", "ipython": "tool"}  # each is some template's own word
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # each has a `content`
    tools: Tools


def role_of(message: Mapping[str, Any]) -> str:
    role = str(message.get("role"))
    return ROLE_SYNONYMS.get(role, role)


def function_of(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a tool or a call that has its name. Some leave out the wrapper."""
    return item["function"] if isinstance(item.get("function"), Mapping) else item


def texts_of(message: Message) -> list[str]:
    """Its content, or the text of each of its parts."""
    parts = message["content"] if isinstance(message["content"], list) else [message["content"]]
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]
