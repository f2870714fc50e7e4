"""A file's chat template, and the promise that what it writes holds the whole conversation as text."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any

from engine.generation.chat import coverage, fitting, sandbox
from engine.generation.chat.conversation import (
    REASONING_FIELDS,
    ROLES,
    Conversation,
    Message,
    Messages,
    Tools,
    role_of,
    texts_of,
)
from engine.generation.chat.layouts import LAYOUTS
from engine.tokenizer import Masked, Tokenizer
from surgery.model_file import ModelFile
from surgery.support.console import warn
from surgery.support.errors import SurgeryError

_KEY = "tokenizer.chat_template"
_TAG = re.compile(r"""[<\[][^\s<>\[\]'"{}]{2,40}[>\]]""")
_GIVE_ONE = "`gguf-new-metadata --chat-template-file FILE OLD.gguf NEW.gguf`"


class UnfitConversationError(SurgeryError):
    """The template cannot be made to take this conversation. It may take others."""


@dataclass(frozen=True)
class Prompt:
    text: Masked  # only the special tokens that the template wrote can be parsed in it
    notes: tuple[str, ...]  # on what was assumed, changed or left out; each continues "the chat template of FILE"


class ChatTemplate:
    """A file's template. It is compiled on first use, so a model without one is refused only when it is needed.

    `today` is the date that the template sees. Fix it where the same messages must always give the same text.
    Unless it `trusts_assistant`, a marker such as `<think>` stays text in the assistant's messages too.
    """

    def __init__(
        self, model_file: ModelFile, tokenizer: Tokenizer, today: date | None = None, *, trusts_assistant: bool = True
    ) -> None:
        self.name = f"the chat template of {model_file.path.name}"
        self._model_file = model_file
        self._tokenizer = tokenizer
        self._today = today
        self._trusts_assistant = trusts_assistant
        self._tags: dict[str, set[str]] = {}

    def render(self, messages: Messages, *, tools: Tools | None = None, add_generation_prompt: bool = True) -> Masked:
        """The text of `lay_out`, whose notes go to stderr."""
        prompt = self.lay_out(messages, tools=tools, add_generation_prompt=add_generation_prompt)
        warn(f"{self.name} {note}." for note in prompt.notes)
        return prompt.text

    def lay_out(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """The conversation, rewritten where the template would refuse or drop a part of it.

        `options` are more variables for the template, such as `enable_thinking`.
        """
        try:
            return self._lay_out(messages, tools, add_generation_prompt, options or {})
        except RecursionError:
            raise UnfitConversationError("a message or a tool is nested too deeply. Remove it.") from None

    def ids(self, text: Masked) -> list[int]:
        """With one BOS where the file or its template asks for it."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text, add_eos=False, parse_special=True)
        return ids[1:] if tokenizer.adds_bos and ids[1:2] == [tokenizer.bos_id] else ids

    def source(self, has_tools: bool) -> str:
        return self._source(has_tools)[0]

    def attempt(self, messages: list[Message], tools: Tools) -> str:
        """What the template makes of exactly these, which is nothing if it refuses them."""
        with suppress(sandbox.RaisedError):
            return self._tokenizer.unmask(
                self._write(self.source(bool(tools)), True, {}, Conversation(messages, tools))
            )
        return ""

    def _lay_out(
        self, messages: Messages, tools: Tools | None, add_generation_prompt: bool, options: Mapping[str, Any]
    ) -> Prompt:
        source, notes = self._source(bool(tools))
        write = partial(self._write, source, add_generation_prompt, options)
        given = Conversation([self._checked(message, source) for message in messages], list(tools or ()))
        conversation = fitting.arguments_as_objects(given)
        problems: list[str] = []
        lost: list[tuple[Conversation, int]] = []  # how often each one that is taken loses reasoning

        def is_taken(candidate: Conversation) -> bool:
            try:
                parts = coverage.left_out(candidate, write)
            except sandbox.RaisedError as error:
                problems.append(self._failure(error))
                return False
            lost.append((candidate, parts.count(coverage.REASONING)))
            problems.extend(dropped := [f"leaves out {part}" for part in parts if part != coverage.REASONING])
            return not dropped

        if not is_taken(conversation):
            if (fitted := fitting.fit(conversation, is_taken)) is None:
                raise self._unfit(conversation, problems[0])
            conversation, changes = fitted
            notes += changes
        elif conversation != given and _quotes_no_arguments(conversation, write) and is_taken(given):
            conversation = given
        if missing := next(count for candidate, count in lost if candidate == conversation):
            renamed = fitting.reasoning_under_every_name(conversation)
            if is_taken(renamed) and lost[-1][1] < missing:
                conversation, missing = lost[-1]
            if missing:
                notes.append("leaves out reasoning, as most do for earlier turns")
        try:
            text = write(conversation)
        except sandbox.RaisedError as error:
            raise self._unfit(conversation, self._failure(error)) from None
        if coverage.altered(conversation, self._tokenizer.unmask(text)):
            notes.append("changes or leaves out a part of a message, as most do with the reasoning of earlier turns")
        notes += [f"is given the role {role!r}, which few models know" for role in _unusual_roles(conversation)]
        return Prompt(text, tuple(notes))

    def _source(self, has_tools: bool) -> tuple[str, list[str]]:
        """The template or the layout's name, chosen as llama.cpp and `transformers` do, and any note on the choice."""
        file = self._model_file
        usual, for_tools = (file.get(key) for key in (_KEY, f"{_KEY}.tool_use"))
        source = (for_tools if has_tools else None) or usual or file.get(f"{_KEY}.default") or for_tools
        if not source and file.get("general.architecture") == "gemma3" and "tokenizer.ggml.add_padding_token" in file:
            return "gemma", ["is missing, as in Ollama's files, so Gemma's layout is used"]
        if not isinstance(source, str) or not source.strip():
            raise SurgeryError(
                f"{file.path.name} has no chat template, so it cannot lay out a conversation. Give it plain text, or "
                f"add its template with {_GIVE_ONE}."
            )
        if source.strip() in LAYOUTS:
            return source.strip(), [f"is only the name {source.strip()!r}, so llama.cpp's layout of that name is used"]
        if "{{" not in source and "{%" not in source:
            raise SurgeryError(
                f"{self.name} is only {source[:40]!r}, which is neither Jinja nor the name of a layout that is "
                f"supported. Put the model's template in its place with {_GIVE_ONE}."
            )
        return source, []

    def _checked(self, message: Mapping[str, Any], source: str) -> Message:
        """With a content, and with the usual word for its role unless the template has that one."""
        checked = {**message, "content": "" if message.get("content") is None else message["content"]}
        role, calls = str(message.get("role")), message.get("tool_calls") or []
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise UnfitConversationError("a message's tool_calls are not a list of objects. Give OpenAI's layout.")
        if role in ROLES or f"'{role}'" in source or f'"{role}"' in source:
            return checked
        if role_of(message) in ROLES:
            return checked | {"role": role_of(message)}
        if f"<|{role}|>" in self._tokenizer.special_in(f"<|{role}|>", markers=True):  # as Phi-3's writes any role
            raise self._unfit(Conversation([checked], []), "could write a role as a control token")
        return checked

    def _write(
        self, source: str, add_generation_prompt: bool, options: Mapping[str, Any], conversation: Conversation
    ) -> Masked:
        if source not in self._tags:
            self._tags[source] = set(_TAG.findall(source))
        mask = partial(self._mask, tags=self._tags[source])
        # A model writes such markers as <think> itself, so in its own words they are real, and templates look for them.
        own_words = ("content", *REASONING_FIELDS) if self._trusts_assistant else ()
        messages = [
            {
                mask(name): mask(value, name not in own_words or role_of(message) != "assistant")
                for name, value in message.items()
            }
            for message in conversation.messages
        ]
        if source in LAYOUTS:
            turns = [(str(message.get("role")), "".join(texts_of(message))) for message in messages]
            return Masked(LAYOUTS[source](turns, add_generation_prompt))
        variables = {
            "messages": messages,
            "tools": mask(conversation.tools) or None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            "bos_token": self._spelling(self._tokenizer.bos_id),
            "eos_token": self._spelling(self._tokenizer.eos_id),
            "strftime_now": (self._today or date.today()).strftime,
        }
        if taken := sorted(options.keys() & {*variables, "raise_exception"}):
            raise UnfitConversationError(f"{taken[0]} is not an option of a chat template. Leave it out.")
        try:
            return self._tokenizer.masked(_run(source, variables | mask(options)), repr((conversation, options)))
        except sandbox.BrokenError as error:
            raise SurgeryError(f"{self.name} {error}. Give plain text, or replace it with {_GIVE_ONE}.") from None

    def _mask(self, value: Any, markers: bool = True, *, tags: set[str]) -> Any:
        mask = partial(self._mask, markers=markers, tags=tags)
        if isinstance(value, str):
            return self._tokenizer.mask(value, markers=markers, keep=tags)
        if isinstance(value, Mapping):
            return {mask(key): mask(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return list(map(mask, value))
        return value

    def _spelling(self, token_id: int | None) -> str:
        return "" if token_id is None else self._tokenizer.decode([token_id])

    def _failure(self, error: sandbox.RaisedError) -> str:
        return f"failed on these messages: {self._tokenizer.unmask(Masked(error))!r}"

    def _unfit(self, conversation: Conversation, problem: str) -> UnfitConversationError:
        advice = "Give plain text, or a model with another template"
        if roles := _unusual_roles(conversation):
            advice = f"Change the role {roles[0]!r} to one of {', '.join(ROLES)}"
        return UnfitConversationError(f"{self.name} {problem}. {advice}.")


def chat_text(
    model_file: ModelFile,
    tokenizer: Tokenizer,
    messages: Messages,
    *,
    tools: Tools | None = None,
    add_generation_prompt: bool = True,
) -> str:
    """The conversation as the template lays it out, for reading. Use `chat_prompt` for its ids."""
    template = ChatTemplate(model_file, tokenizer)
    return tokenizer.unmask(template.render(messages, tools=tools, add_generation_prompt=add_generation_prompt))


def chat_prompt(
    model_file: ModelFile,
    tokenizer: Tokenizer,
    messages: Messages,
    *,
    tools: Tools | None = None,
    add_generation_prompt: bool = True,
) -> list[int]:
    """The ids of the conversation, with one BOS where the file or its template asks for it."""
    template = ChatTemplate(model_file, tokenizer)
    return template.ids(template.render(messages, tools=tools, add_generation_prompt=add_generation_prompt))


def _run(source: str, variables: dict[str, Any]) -> str:
    try:
        return sandbox.run(source, variables)
    except sandbox.RaisedError as error:
        if variables["tools"] or "NoneType" not in str(error):
            raise
    return sandbox.run(source, variables | {"tools": []})  # a template for tool use loops over them without asking


def _quotes_no_arguments(parsed: Conversation, write: "partial[Masked]") -> bool:
    """Whether the template takes arguments as JSON text too, so that their own spacing can be kept."""
    with suppress(sandbox.RaisedError):
        return write(parsed) == write(fitting.with_arguments(parsed, fitting.as_json))
    return False


def _unusual_roles(conversation: Conversation) -> list[str]:
    return sorted({role_of(message)[:40] for message in conversation.messages if "role" in message} - set(ROLES))
