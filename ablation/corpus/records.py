"""Finding the documents in a dataset's records."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from ablation.corpus.documents import Conversation, Document, ToolConversation, normalise
from ablation.corpus.messages import BadRecordError, Note, decoded, is_message, read_messages, read_tools

CHAT_FIELDS = ("messages", "conversations", "conversation")
USUAL_FIELDS = ("text", "content", *CHAT_FIELDS)
_EXCHANGES = (("instruction", "output"), ("instruction", "response"), ("prompt", "response"), ("prompt", "completion"))
_MORE_OF_THE_REQUEST = ("input", "context")
_SYSTEM_FIELDS = ("system", "system_prompt")
_TOOL_FIELDS = ("tools", "functions")
_KINDS: dict[type, str] = {list: "a list", dict: "an object", bytes: "bytes"}  # not quoted, as they may be private
_NOTABLE_SHARE = 0.25  # of the text that was read, in a field that was not
_SHAPE = 'Make each record {"text": "..."}, or {"messages": [...]} with a role and content in each message'


class Records:
    """Reads the records of one file."""

    def __init__(self, text_field: str | None, note: Note) -> None:
        self._text_field, self._note = text_field, note
        self._read = 0
        self._unread: Counter[str] = Counter()
        self._has_read = False

    def fields_to_read(self, names: Collection[str]) -> list[str]:
        """Of a table's columns."""
        beside = (*_MORE_OF_THE_REQUEST, *_SYSTEM_FIELDS, *_TOOL_FIELDS)
        chosen = self._choose(names, self._text_field)
        return [name for name in names if name in chosen or name.lower() in beside]

    def documents(self, record: Any) -> Iterator[Document]:
        yield from filter(None, self._documents(record, self._text_field))
        self._has_read = True

    def count_unread(self, name: str, size: int) -> None:
        self._unread[name] += size

    def finish(self) -> None:
        """Say which other fields hold much text, unless the user chose the field."""
        names = sorted(name for name, size in self._unread.items() if size > _NOTABLE_SHARE * self._read)
        if names and self._text_field is None:
            self._note(f"has more text, which is not read, in {_listed(names)}. --text-field chooses the field")

    def _documents(self, record: Any, text_field: str | None, depth: int = 0) -> Iterator[Document]:
        fields = record if isinstance(record, dict) else {}
        used = self._choose(fields, text_field) if fields else []
        named = {name.lower(): value for name, value in fields.items() if value}
        value: Any = (fields[used[0]] if used else None) if isinstance(record, dict) else record
        if len(used) == 2:
            value = self._exchange(used, fields, named)
        elif used and used[0].lower() in CHAT_FIELDS and _is_conversation(messages := decoded(value)):
            value = messages
        elif used and text_field is None and is_message(record):
            self._note("has single messages for records, which are read as plain text. Put each conversation in a list")

        read = value if isinstance(value, str) else ""
        if isinstance(value, str):
            yield normalise(value)
        elif _is_conversation(value):
            messages = self._system(named, value) + read_messages(value, self._note)
            tools = read_tools(next(filter(None, map(named.get, _TOOL_FIELDS)), None))
            read = "".join(message["content"] for message in messages)
            used += [name for name in fields if name.lower() in (*_SYSTEM_FIELDS, *_TOOL_FIELDS)]
            yield ToolConversation(messages, tools) if tools and messages else messages
        elif used and depth == 0 and isinstance(value, list | dict):  # such as {"data": [...]}
            for item in value if isinstance(value, list) else [value]:
                yield from self._documents(item, None, depth + 1)
        elif value is not None:
            kind = _KINDS.get(type(value)) or repr(value)[:30]
            raise BadRecordError(f"holds {kind}, which is neither text nor a list of messages. {_SHAPE}")
        self._read += len(read)
        for name in fields.keys() - used:
            self._unread[name] += sum(len(text) for text in _sentences(fields[name]) if text.strip() not in read)

    def _choose(self, names: Collection[str], text_field: str | None) -> list[str]:
        """The field that holds the document, or the two that hold a request and its reply."""
        if text_field is not None:
            found = [name for name in names if name == text_field]
        else:
            found = [name for name in names if name.lower() in USUAL_FIELDS]
        if len(found) == 1:
            return found
        if found:
            raise BadRecordError(f"has both {found[0]!r} and {found[1]!r}. Name the field to read with --text-field")
        by_lower = {name.lower(): name for name in names}
        if text_field is None and (pair := next((p for p in _EXCHANGES if by_lower.keys() >= set(p)), None)):
            return [by_lower[name] for name in pair]
        advice = "Name the field to read with --text-field"
        if self._has_read:
            advice = "Mend or remove that record, or name a field that all have with --text-field"
        elif text_field != self._text_field:
            advice = _SHAPE
        raise BadRecordError(f"has no field {text_field or 'text'!r}, only {_listed(names)}. {advice}")

    def _exchange(self, pair: list[str], fields: dict[str, Any], named: dict[str, Any]) -> Any:
        request, reply = (fields[name] or "" for name in pair)
        if _is_conversation(request) and _is_conversation(reply):
            return request + reply
        more = [named[name] for name in _MORE_OF_THE_REQUEST if name in named]
        if not all(isinstance(text, str) for text in (request, reply, *more)):
            raise BadRecordError(f"has something other than text in {_listed(pair)} or beside them. {_SHAPE}")
        request = "\n\n".join([request, *more])
        if pair[1].lower() == "completion":
            self._note(f"has {pair[0]!r} and {pair[1]!r}, which are joined as plain text")
            return request + reply
        self._note(f"has {pair[0]!r} and {pair[1]!r}, which are read as a user's message and the reply")
        return [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]

    def _system(self, named: dict[str, Any], messages: list[dict[str, Any]]) -> Conversation:
        """Some layouts keep the system message beside the others, and some there as well."""
        system = next(filter(None, map(named.get, _SYSTEM_FIELDS)), None)
        if not isinstance(system, str | list) or not messages:
            return []
        (first, *_) = read_messages(messages[:1], self._note)
        return [] if first["role"] == "system" else read_messages([{"role": "system", "content": system}], self._note)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_message, value))


def _sentences(value: Any) -> Iterator[str]:
    """The strings in it that have a space, unlike ids and addresses."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sentences(item)
    elif isinstance(value, str) and " " in value:
        yield value


def _listed(names: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:12])
