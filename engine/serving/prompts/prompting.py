"""The prompt of a conversation with tools. What the template cannot write is written here, in the model's syntax."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from engine.generation.chat import ChatTemplate, Prompt
from engine.generation.chat.conversation import Message
from engine.serving.lexicon import FIRST_SPECIAL, Lexicon, as_text
from engine.serving.schemas.schema import Json
from engine.serving.syntax.dialect import Dialect
from engine.serving.syntax.syntaxes import Call, Reasoning
from engine.tokenizer import Masked

_LISTING = "You can call these tools. Each line gives one, with the JSON Schema of its arguments:"
_HOW_TO_CALL = "When a tool is needed, call it by replying in this form, and its result will come in the next message:"
_EXAMPLE = Call("tool_name", {"argument_name": "value"}, 0)

# All text in a message is kept from becoming special tokens. Those that are written here pass through the template as
# a word that no client can know.
_STAND_IN = f"qz{secrets.randbits(96)}zq"
_STOOD_IN = re.compile(f"{_STAND_IN}([0-9]+)q")


class Prompter:
    def __init__(self, template: ChatTemplate, lexicon: Lexicon, dialect: Dialect) -> None:
        self._template, self._lexicon, self._dialect = template, lexicon, dialect

    def prompt(
        self, messages: list[Message], tools: Sequence[Json], options: Mapping[str, Any], add_generation_prompt: bool
    ) -> Prompt:
        """`messages` are from `read_messages`, and `tools` in OpenAI's layout."""
        dialect = self._dialect
        messages = self._numbered([with_reasoning_apart(message, dialect.reasoning) for message in messages])
        if not dialect.syntax.betweens:
            messages = list(_call_by_call(messages))
        if not dialect.writes_calls:
            messages = list(map(self._with_calls_as_text, messages))
        if not dialect.is_native:
            messages = list(_results_as_user(messages))
        notes = []
        how = f"{_HOW_TO_CALL}\n{dialect.syntax.write([_EXAMPLE], self._mark)}"
        if tools and not dialect.lists_tools:
            listing = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
            messages, tools = _instructed(messages, "\n".join([_LISTING, *listing, "", how])), []
            notes.append("lists no tools, or calls them in an unknown syntax, so the system message explains them")
        elif tools and dialect.forgets_syntax and messages[0]["role"] == "system":
            messages = _instructed(messages, how)
            notes.append("says how to call a tool only in its default system message, so that is added to yours")
        plain = [{name: value for name, value in message.items() if name != "first_call"} for message in messages]
        prompt = self._template.lay_out(
            plain, tools=tools, add_generation_prompt=add_generation_prompt, options=options
        )
        text = _STOOD_IN.sub(lambda found: self._lexicon.tokenizer.decode([int(found[1])]), prompt.text)
        return Prompt(Masked(text), (*notes, *prompt.notes))

    def _mark(self, text: str) -> str:
        def stand_in(found: re.Match[str]) -> str:
            return f"{_STAND_IN}{self._lexicon.token(found[0])}q"

        return as_text(re.sub(f"[{FIRST_SPECIAL}-\U0010ffff]", stand_in, self._lexicon.literal(text)))

    def _numbered(self, messages: list[Message]) -> list[Message]:
        """With the ids that the model wrote or would have, and with each result named after its call."""
        numbered, count = [], 0
        unanswered: dict[str, list[Message]] = {}
        for message in messages:
            if calls := message.get("tool_calls"):
                message, unanswered = message | {"tool_calls": [], "first_call": count}, {}
                for call in calls:
                    renamed = call | {"id": self._dialect.syntax.id(call["function"]["name"], count)}
                    message["tool_calls"].append(renamed)
                    unanswered.setdefault(call["id"], []).append(renamed)
                    count += 1
            elif message["role"] == "tool" and unanswered:
                old = message.get("tool_call_id", next(iter(unanswered)))
                if old in unanswered:
                    call = unanswered[old].pop(0)
                    message = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
                    if not unanswered[old]:
                        del unanswered[old]
            numbered.append(message)
        return list(_results_in_order(numbered))

    def _with_calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        functions = enumerate((call["function"] for call in message["tool_calls"]), message["first_call"])
        calls = [Call(function["name"], function["arguments"], number) for number, function in functions]
        text = "\n".join(filter(None, [message["content"], self._dialect.syntax.write(calls, self._mark)]))
        return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": text}


def with_reasoning_apart(message: Message, reasoning: Reasoning | None) -> Message:
    """Some clients keep it in the content, between the model's tags."""
    if reasoning and message["role"] == "assistant" and message["content"].lstrip().startswith(reasoning.opening):
        thought, closing, content = message["content"].partition(reasoning.closing)
        if closing:
            thought = thought.lstrip().removeprefix(reasoning.opening).strip()
            return {"reasoning_content": thought} | message | {"content": content.lstrip("\n")}
    return message


def _exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    exchanges: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and exchanges and "tool_calls" in exchanges[-1][0]:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return iter(exchanges)


def _results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Most templates show no id, so only its position says which call a result answers."""
    for message, results in _exchanges(messages):
        order = {call["id"]: at for at, call in enumerate(message.get("tool_calls", ()))}
        yield message
        yield from sorted(results, key=lambda result: order.get(result.get("tool_call_id"), len(order)))


def _call_by_call(messages: list[Message]) -> Iterator[Message]:
    """For a syntax with one call a message: each is followed by its own result."""
    for message, results in _exchanges(messages):
        unplaced = {result.get("tool_call_id", at): result for at, result in enumerate(results)}
        if "tool_calls" not in message or len(unplaced) < len(results):
            yield from (message, *results)
            continue
        for at, call in enumerate(message["tool_calls"]):
            first = message["first_call"] + at
            yield ({"role": "assistant", "content": ""} if at else message) | {
                "tool_calls": [call],
                "first_call": first,
            }
            yield from filter(None, [unplaced.pop(call["id"], None)])
        yield from unplaced.values()


def _results_as_user(messages: list[Message]) -> Iterator[Message]:
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from run


def _instructed(messages: list[Message], instruction: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]
