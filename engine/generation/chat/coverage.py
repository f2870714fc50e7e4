"""Finding what a template leaves out. Most drop in silence any role or field that they were not written for.

Looking for a message's own words would be fooled by a short one, and by escaping. So each part of the conversation
gets a tag, and the template is asked to lay that out.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from engine.generation.chat.conversation import REASONING_FIELDS, Conversation, Message, function_of, texts_of

REASONING = "reasoning"
_TAG = re.compile(r"qzx([0-9]{1,9})xzq", re.IGNORECASE)
_DECOY = "qzxxzq"  # a key of each part, which shows only if the part is written as a Python object


def left_out(conversation: Conversation, write: Callable[[Conversation], str]) -> list[str]:
    """A description of each part that `write` drops. Dropped reasoning is `REASONING`."""
    parts: list[str] = []

    def tag(description: str) -> str:
        parts.append(description)
        return f"qzx{len(parts) - 1}xzq"

    messages = [_tag_message(message, tag) for message in conversation.messages]
    tools = [_renamed(tool, tag("the tools")) for tool in conversation.tools]
    text = write(Conversation(messages, tools))
    if _DECOY in text:
        return ["the text of a message, and writes its list of parts instead"]
    found = set(map(int, _TAG.findall(text)))
    return [description for number, description in enumerate(parts) if number not in found]


def altered(conversation: Conversation, text: str) -> bool:
    """Whether some message is not in `text` whole, as it is or as JSON. Spacing does not count."""
    position, squeezed = 0, ""
    for content in (content.strip() for message in conversation.messages for content in texts_of(message)):
        if (found := text.find(content, position)) >= 0:
            position = found
            continue
        squeezed = squeezed or _squeeze(text)
        spellings = (content, *(json.dumps(content, ensure_ascii=escape)[1:-1] for escape in (False, True)))
        if not any(_squeeze(spelling) in squeezed for spelling in spellings):
            return True
    return False


def _squeeze(text: str) -> str:
    return "".join(text.split())


def _tag_message(message: Message, tag: Callable[[str], str]) -> Message:
    def tagged(value: Any) -> Any:
        if isinstance(value, str) and value.strip():
            return value + tag(f"a message with the role {str(message.get('role'))[:40]!r}")
        if isinstance(value, list):
            return list(map(tagged, value))
        if isinstance(value, Mapping) and "text" in value:
            return {**value, "text": tagged(value["text"]), _DECOY: ""}
        return value

    changes = {"content": tagged(message["content"])}
    if fields := [name for name in REASONING_FIELDS if message.get(name) and isinstance(message[name], str)]:
        ending = tag(REASONING)
        changes |= {name: message[name] + ending for name in fields}
    if calls := message.get("tool_calls"):
        changes["tool_calls"] = [_tag_call(call, tag) for call in calls]
    return message | changes


def _tag_call(call: Mapping[str, Any], tag: Callable[[str], str]) -> dict[str, Any]:
    if not (arguments := function_of(call).get("arguments")) or not isinstance(arguments, str | Mapping):
        return _renamed(call, tag("a tool call"))
    name, mark = tag("a tool call"), tag("the arguments of a tool call")
    return _renamed(call, name, arguments=arguments + mark if isinstance(arguments, str) else {**arguments, mark: mark})


def _renamed(item: Mapping[str, Any], ending: str, **changes: Any) -> dict[str, Any]:
    function = function_of(item)
    tagged = {**function, **changes, "name": f"{function.get('name', '')}{ending}"}
    renamed = tagged if function is item else {**item, "function": tagged}
    if f".{function.get('name')}:" in str(
        item.get("id")
    ):  # Kimi's ids hold the name, and its template writes only them
        renamed["id"] = f"{item['id']}{ending}"
    return renamed
