"""Rewriting a conversation, as little as will do, until a template takes the whole of it."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from engine.generation.chat.conversation import (
    REASONING_FIELDS,
    Conversation,
    Message,
    function_of,
    role_of,
    texts_of,
)

Rewrite = Callable[[Conversation], Conversation]


def fit(conversation: Conversation, is_taken: Callable[[Conversation], bool]) -> tuple[Conversation, list[str]] | None:
    """A conversation that is taken, and a note for each change that shows in its text.

    Rewrites often work only together, so this starts from all of them, which leave a plain exchange between user and
    assistant, and undoes those that turn out not to be needed.
    """
    tried = [(conversation, False)]

    def works(rewrites: Collection[Rewrite]) -> bool:
        candidate, _ = _apply(conversation, rewrites)
        if (taken := next((taken for other, taken in tried if other == candidate), None)) is None:
            tried.append((candidate, taken := is_taken(candidate)))
        return taken

    plainest = set(_REWRITES) - {_content_as_parts, _arguments_as_text}
    if (chosen := next(filter(works, (plainest, plainest | {_content_as_parts})), None)) is None:
        return None
    for undone in _UNDOINGS:
        chosen = next(filter(works, (chosen - undone, (chosen | {_arguments_as_text}) - undone)), chosen)
    return _apply(conversation, chosen)


def arguments_as_objects(conversation: Conversation) -> Conversation:
    """OpenAI's API gives them as JSON text, which most templates would quote a second time or refuse."""

    def parsed(arguments: Any) -> Any:
        try:
            value = json.loads(arguments.strip() or "{}")
            json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair is no text
        except (AttributeError, ValueError, RecursionError):
            return arguments
        return value if isinstance(value, dict) else arguments

    return with_arguments(conversation, parsed)


def with_arguments(conversation: Conversation, change: Callable[[Any], Any]) -> Conversation:
    def changed(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if "arguments" not in (function := function_of(call)):
            return call
        new = {**function, "arguments": change(function["arguments"])}
        return new if function is call else {**call, "function": new}

    return _each(
        conversation, lambda m: m | {"tool_calls": list(map(changed, m["tool_calls"]))} if m.get("tool_calls") else m
    )


def reasoning_under_every_name(conversation: Conversation) -> Conversation:
    def copied(message: Message) -> Message:
        reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message

    return _each(conversation, copied)


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _apply(conversation: Conversation, chosen: Collection[Rewrite]) -> tuple[Conversation, list[str]]:
    notes = []
    for rewrite, note in _REWRITES.items():
        if rewrite in chosen and (rewritten := rewrite(conversation)) != conversation:
            conversation = rewritten
            notes += [note] if note else []
    return conversation, notes


def _each(conversation: Conversation, change: Callable[[Message], Message]) -> Conversation:
    return replace(conversation, messages=list(map(change, conversation.messages)))


def _text(*messages: Message) -> str:
    return "\n\n".join(filter(None, ("".join(texts_of(message)) for message in messages)))


def _usual_spelling(conversation: Conversation) -> Conversation:
    def wrapped(item: Mapping[str, Any]) -> Mapping[str, Any]:
        if function_of(item) is not item:
            return item
        function = {name: value for name, value in item.items() if name not in ("id", "type")}
        return {name: item[name] for name in item.keys() & {"id"}} | {"type": "function", "function": function}

    def respelt(message: Message) -> Message:
        calls = {"tool_calls": list(map(wrapped, message["tool_calls"]))} if message.get("tool_calls") else {}
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        content = _text(message) if isinstance(message["content"], list) else as_json(message["content"])
        return others | calls | {"role": role_of(message), "content": content}

    return Conversation(list(map(respelt, conversation.messages)), list(map(wrapped, conversation.tools)))


def _calls_as_text(conversation: Conversation) -> Conversation:
    def written(message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        calls = [{"content": as_json(function_of(call))} for call in message["tool_calls"]]
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        return others | {"content": _text(message, *calls)}

    return _each(conversation, written)


def _results_as_user(conversation: Conversation) -> Conversation:
    return _each(conversation, lambda m: {"role": "user", "content": m["content"]} if role_of(m) == "tool" else m)


def _tools_in_system(conversation: Conversation) -> Conversation:
    if not conversation.tools:
        return conversation
    messages = conversation.messages
    system = [message for message in messages[:1] if role_of(message) == "system"]
    listing = {"content": "\n".join(["You can call these tools:", *map(as_json, conversation.tools)])}
    return Conversation([{"role": "system", "content": _text(*system, listing)}, *messages[len(system) :]], [])


def _system_as_user(conversation: Conversation) -> Conversation:
    return _each(conversation, lambda m: m | {"role": "user"} if role_of(m) == "system" else m)


def _later_system_as_user(conversation: Conversation) -> Conversation:
    first, *later = conversation.messages or [{}]
    changed = _system_as_user(replace(conversation, messages=later)).messages
    return conversation if changed == later else replace(conversation, messages=[first, *changed])


def _runs_joined(conversation: Conversation) -> Conversation:
    messages = []
    for role, group in groupby(conversation.messages, role_of):
        run = list(group)
        messages += run if len(run) == 1 or role == "tool" else [_joined(run)]
    return replace(conversation, messages=messages)


def _joined(run: list[Message]) -> Message:
    joined = run[0] | {"content": _text(*run)}
    if calls := [call for message in run for call in message.get("tool_calls") or ()]:
        joined["tool_calls"] = calls
    for name in REASONING_FIELDS:
        if thoughts := [{"content": message[name]} for message in run if message.get(name)]:
            joined[name] = _text(*thoughts)
    return joined


def _user_first(conversation: Conversation) -> Conversation:
    messages = conversation.messages
    at = next((index for index, message in enumerate(messages) if role_of(message) != "system"), len(messages))
    if at < len(messages) and role_of(messages[at]) == "user":
        return conversation
    return replace(conversation, messages=[*messages[:at], {"role": "user", "content": ""}, *messages[at:]])


def _one_call_a_message(conversation: Conversation) -> Conversation:
    messages = []
    for message in conversation.messages:
        calls, has_text = message.get("tool_calls") or [], bool(_text(message))
        if len(calls) + has_text < 2:
            messages.append(message)
            continue
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        apart = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls]
        messages += [others, *apart] if has_text else [others | apart[0], *apart[1:]]
    return replace(conversation, messages=messages)


def _calls_numbered(conversation: Conversation) -> Conversation:
    """Mistral's templates insist on ids of nine characters. A result without an id answers the earliest open call."""
    messages, count = [], 0
    unanswered: list[tuple[Any, Mapping[str, Any]]] = []  # a call's old id, and the call
    for message in conversation.messages:
        changes: Message = {}
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [{**call, "id": f"{count + index:09}"} for index, call in enumerate(calls, 1)]
            unanswered += zip((call.get("id") for call in calls), changes["tool_calls"], strict=True)
            count += len(calls)
        elif role_of(message) == "tool" and unanswered:
            ids = [old for old, _ in unanswered]
            _, call = unanswered.pop(ids.index(old) if (old := message.get("tool_call_id")) in ids else 0)
            changes = {"tool_call_id": call["id"], "name": function_of(call).get("name")}
        messages.append(message | changes)
    return replace(conversation, messages=messages)


def _arguments_as_text(conversation: Conversation) -> Conversation:
    return with_arguments(conversation, as_json)


def _content_as_parts(conversation: Conversation) -> Conversation:
    return _each(conversation, lambda message: message | {"content": [{"type": "text", "text": _text(message)}]})


# In the order applied. A note continues "the template".
_REWRITES: dict[Rewrite, str] = {
    _usual_spelling: "",
    _calls_as_text: "cannot write the tool calls, so they are JSON in the assistant's text",
    _results_as_user: "has no place for the results of tools, so they are given as the user's",
    _tools_in_system: "has no place for the tools, so they are listed as JSON in the system message",
    _later_system_as_user: "takes no system message after the first message, so that is given as the user's",
    _system_as_user: "takes no system message, so that is given as the user's",
    _runs_joined: "needs the roles to alternate, so messages in a row with one role are joined",
    _user_first: "needs the user to speak first, so an empty message is added",
    _one_call_a_message: "takes a tool call only as a message of its own, so such messages are split",
    _calls_numbered: "needs other ids for tool calls, so they are numbered",
    _arguments_as_text: "",
    _content_as_parts: "",
}
# The greatest changes first. Many templates take a call only with its result, and the other way round.
_UNDOINGS: list[set[Rewrite]] = [
    {_calls_as_text, _results_as_user},
    {_calls_as_text, _results_as_user, _one_call_a_message},
    {_calls_as_text},
    {_results_as_user},
    {_system_as_user},
    {_tools_in_system},
    {_later_system_as_user},
    {_user_first},
    {_runs_joined},
    {_one_call_a_message},
    {_calls_numbered},
]
