"""Messages and tools as datasets store them, turned into OpenAI's layout, which chat templates take."""

import json
from collections.abc import Callable
from typing import Any

from ablation.corpus.documents import Conversation

Note = Callable[[str], None]  # takes the rest of a sentence that begins with the file's name

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_OTHER_ROLES = {
    name: role
    for role, names in {
        "user": "prompter",
        "assistant": "bot ai chatbot chatgpt gpt4 gpt-4 bing bard claude function_call function-call tool_call",
        "tool": "function observation function_response function-response tool_response tool_result",
    }.items()
    for name in names.split()
}
_CALLING_ROLES = ("function_call", "function-call", "tool_call")  # their text is the call, as JSON
_CONTENT_FIELDS = ("content", "tool_calls", "function_call")


class BadRecordError(Exception):
    """What is wrong with a record, as the rest of a sentence that begins with its place."""


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        isinstance(value.get("role"), str) or (isinstance(value.get("from"), str) and "value" in value)
    )


def read_messages(values: list[dict[str, Any]], note: Note) -> Conversation:
    return [message for fields in values for message in _messages(fields, note)]


def read_tools(value: Any) -> list[dict[str, Any]]:
    return [_wrapped(_with_parameters(tool)) for tool in _objects(value, "tools")]


def decoded(value: Any) -> Any:
    """What a string holds as JSON, or else the value itself. Tables keep anything nested in that way."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _messages(fields: dict[str, Any], note: Note) -> Conversation:
    """One message, after those for any results of tools among its parts."""
    if not isinstance(fields.get("role"), str):
        kept = {name: value for name, value in fields.items() if name.startswith(("tool_", "reasoning", "thinking"))}
        fields = kept | {"role": fields["from"], "content": fields["value"]}
    given = fields["role"].strip().lower()  # templates compare it exactly, and some drop a turn that matches nothing
    if not given:
        raise BadRecordError("has a message with no role. Give each one, such as 'user' or 'assistant'")
    if fields.keys().isdisjoint(_CONTENT_FIELDS):
        raise BadRecordError("has a message with no 'content'. Put each message's text under that name")
    if role := _OTHER_ROLES.get(given):
        note(f"has the role {given!r}, which is read as {role!r}")
    # Parquet gives every message every field, and templates test for a field's presence.
    message = {name: value for name, value in fields.items() if value is not None}
    message["role"] = role or _SHAREGPT_ROLES.get(given, given)
    content = message.get("content", message.get("refusal", ""))
    results: Conversation = []
    if given in _CALLING_ROLES and isinstance(decoded(content), dict | list):
        message["tool_calls"], content = content, ""
    if call := message.pop("function_call", None):
        message["tool_calls"] = call
    if isinstance(message.get("tool_calls"), str | dict):
        message["tool_calls"] = list(map(_wrapped, _objects(message["tool_calls"], "tool calls")))
    elif "tool_calls" in message:
        message["tool_calls"] = _objects(message["tool_calls"], "tool calls")
    if message["role"] == "tool":
        content = _result_text(content)
    elif isinstance(content, list):
        content, results = _take_parts(content, message)
    if not isinstance(content, str):
        raise BadRecordError("has a message whose content is not text. Give it in quotes")
    message["content"] = content.replace("\r\n", "\n")
    return results if results and not content else [*results, message]


def _take_parts(parts: list[Any], message: dict[str, Any]) -> tuple[str, Conversation]:
    """The text and the tools' results. Reasoning and calls, which Anthropic's layout has as parts, go in `message`."""
    texts, results = [], []
    for part in parts:
        match part:
            case {"type": "thinking", "thinking": str(thought)} | {"type": "reasoning", "text": str(thought)}:
                message["reasoning_content"] = f"{message.get('reasoning_content', '')}{thought}"
            case {"type": "tool_use", "name": str(name)}:
                call = {"id": part.get("id"), "name": name, "arguments": part.get("input") or {}}
                message["tool_calls"] = [*message.get("tool_calls", []), _wrapped(call)]
            case {"type": "tool_result"}:
                content = _result_text(part.get("content") or "")
                results.append({"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": content})
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _:
                raise BadRecordError("has a message whose content is not text. Remove images and other media")
    return "".join(texts), results


def _result_text(content: Any) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _is_text_part(part: Any) -> bool:
    """As against an item of a tool's own result that happens to have a `text`."""
    return isinstance(part, dict) and isinstance(part.get("text"), str) and ("type" in part or len(part) == 1)


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = decoded(value) or []
    items = list(map(decoded, value)) if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecordError(f"has {what} that are not a list of JSON objects. Give them so, or remove them")
    return items


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _with_parameters(tool["function"])}
    return {
        "parameters" if name == "input_schema" else name: decoded(value) if name == "parameters" else value
        for name, value in tool.items()
    }


def _wrapped(item: dict[str, Any]) -> dict[str, Any]:
    if "function" in item or "name" not in item:
        return item
    function = {name: value for name, value in item.items() if name not in ("id", "type")}
    return ({"id": item["id"]} if item.get("id") else {}) | {"type": "function", "function": function}
