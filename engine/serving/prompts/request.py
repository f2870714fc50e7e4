"""Checking the parts of a chat request, which come as a client sent them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from engine.generation.chat.conversation import REASONING_FIELDS, ROLE_SYNONYMS, ROLES, Message
from engine.serving.schemas.schema import MOST_CHARACTERS, MOST_VALUES, Json, check_size
from surgery.support.errors import SurgeryError
from surgery.support.validation import Spec, Wanted, one_of, parse

MOST_TOOLS = 512


class _Function(TypedDict):
    name: Annotated[
        str,
        Spec(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./-]{0,127}$"),
        Wanted("up to 128 letters, digits or marks among _ - . and /"),
    ]


class _NamesFunction(TypedDict):
    """A call, or a choice of tool."""

    type: NotRequired[Literal["function"]]
    function: _Function


class _DeclaredFunction(_Function, total=False):
    description: str | None
    parameters: dict[str, Any] | None
    strict: Any


class _Declaration(TypedDict):
    type: NotRequired[Literal["function"]]
    function: _DeclaredFunction


class _HasRole(TypedDict):
    role: Annotated[str, one_of(*ROLES, *ROLE_SYNONYMS), Wanted(f"one of {', '.join(ROLES)} or developer")]


class _TemplateOptions(TypedDict, total=False):
    """Those that we read. A template may take any others."""

    enable_thinking: bool | None
    reasoning_effort: str | None


_Declarations = Annotated[list[_Declaration], Spec(max_length=MOST_TOOLS)]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Json]
    is_strict: bool


def read_messages(given: Any) -> list[Message]:
    """Copies, with text for content, and an object for each call's arguments."""
    if not isinstance(given, list) or not given:
        raise SurgeryError("messages must be a list of one or more objects, each with a role and a content.")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(given)]


def read_tools(given: Any) -> list[Tool]:
    if given is None:
        return []
    check_size(given, "the list of tools", 5 * MOST_VALUES)
    tools: dict[str, Tool] = {}
    for declaration in parse(_Declarations, given, "tools"):
        function = declaration["function"]
        name, parameters = function["name"], function.get("parameters") or {"type": "object", "properties": {}}
        if name in tools:
            raise SurgeryError(f"two tools are called {name!r}. Give each its own name.")
        check_size(parameters, f"the schema of {name!r}")
        tools[name] = Tool(name, function.get("description") or "", parameters, function.get("strict") is True)
    return list(tools.values())


def read_choice(given: Any, tools: list[Tool]) -> tuple[list[str], bool]:
    """The names of the tools that may be called, and whether one must be."""
    names = [tool.name for tool in tools]
    mode = "auto" if given is None else given
    if isinstance(given, Mapping):
        mode, chosen = "required", [given]
        if given.get("type") == "allowed_tools" and isinstance(allowed := given.get("allowed_tools"), Mapping):
            mode, chosen = allowed.get("mode"), allowed.get("tools")  # type: ignore[assignment]
        if not isinstance(chosen, list):
            raise SurgeryError("tool_choice.allowed_tools must have a list of tools.")
        wanted = {parse(_NamesFunction, item, "tool_choice")["function"]["name"] for item in chosen}
        if unknown := sorted(wanted - set(names)):
            raise SurgeryError(f"tool_choice names {unknown[0]!r}, which is not among the tools. Declare it there.")
        names = [name for name in names if name in wanted]
    if mode not in ("none", "auto", "required"):
        raise SurgeryError('tool_choice must be "none", "auto", "required", a function or allowed_tools.')
    if mode == "required" and not names:
        raise SurgeryError("tool_choice requires a call, but there are no tools. Declare one, or leave it out.")
    return [] if mode == "none" else names, mode == "required"


def read_format(given: Any) -> tuple[dict[str, Json], bool] | None:
    """The schema of the content and whether it is strict, or None if the content is free text."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema} as wrapper}:
            is_strict = wrapper.get("strict") is True
        case {"type": "json_object"} if isinstance(schema := given.get("schema", {"type": "object"}), dict):
            is_strict = False
        case _:
            raise SurgeryError(
                'response_format must have the type "text" or "json_object", or else "json_schema" with an object in '
                "json_schema.schema."
            )
    check_size(schema, "the schema of response_format")
    return schema, is_strict


def read_options(given: Any) -> dict[str, Json]:
    if given is None:
        return {}
    parse(_TemplateOptions, given, "chat_template_kwargs")
    check_size(given, "chat_template_kwargs")
    return {name: value for name, value in given.items() if value is not None}


def _message(given: Any, where: str) -> Message:
    role = parse(_HasRole, given, where)["role"]
    role = ROLE_SYNONYMS.get(role, role)
    content = given.get("content")
    if content is None and role in ("assistant", "tool"):
        content = given.get("refusal") or ""
    message: Message = {"role": role, "content": _text(content, f"{where}.content")}
    for name in ("name", "tool_call_id"):
        if given.get(name) is not None:
            message[name] = _text(given[name], f"{where}.{name}")
    if role == "assistant" and (reasoning := next(filter(None, map(given.get, REASONING_FIELDS)), None)):
        message["reasoning_content"] = _text(reasoning, f"the reasoning of {where}")
    if given.get("function_call"):
        raise SurgeryError(f"{where} has a function_call, which tool_calls has replaced. Use that.")
    if calls := given.get("tool_calls"):
        if role != "assistant" or not isinstance(calls, list):
            raise SurgeryError(f"{where}.tool_calls must be a list, in a message of the assistant's.")
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _text(given: Any, where: str) -> str:
    parts = given if isinstance(given, list) else [{"text": given}]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise SurgeryError(f"{where} must be text, or a list of parts with text. Images and sound are not supported.")
    return "".join(part["text"] for part in parts)


def _call(given: Any, where: str) -> dict[str, Any]:
    parse(_NamesFunction, given, where)
    function = given["function"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and len(arguments) > 2 * MOST_CHARACTERS:  # parsed, it could take 25 times that
        raise SurgeryError(f"{where} has arguments of over {2 * MOST_CHARACTERS:,} characters. Send less.")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise SurgeryError(f"{where} must have a JSON object as its arguments. Correct the call, or leave it out.")
    check_size(arguments, where)
    return {
        "id": str(given.get("id")),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
