"""Which syntax a model speaks, and how much of it its template writes. Found by giving the template a call."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from engine.generation.chat import ChatTemplate
from engine.serving.syntax.syntaxes import HERMES, REASONINGS, SYNTAXES, Call, Reasoning, Syntax

_CALL = Call("probe_tool", {"probe_key": 1}, 0)
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"$ref": "#/$defs/Probe", "description": "", "type": "integer"}},
    "$defs": {"Probe": {"type": "integer", "description": "probe_definition"}},
}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "Probes.", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "Probe."}


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    reasoning: Reasoning | None
    is_native: bool  # if not, the syntax is ours, and so is every word on tools
    lists_tools: bool
    writes_calls: bool
    shows_definitions: bool  # whether its list has a schema's `$defs`
    forgets_syntax: bool  # whether only its default system message says how to call


def dialect_of(template: ChatTemplate, special: Collection[str]) -> Dialect:
    """`special` are the spellings of the vocabulary's special tokens."""
    source = template.source(has_tools=True)
    listing = template.attempt([_QUESTION], _TOOLS)
    instructed = template.attempt([{"role": "system", "content": "Obey."}, _QUESTION], _TOOLS)
    exchanges = [_exchange(template, arguments) for arguments in (_CALL.arguments, '{"probe_key": 1}')]
    written = _written(exchanges)
    has_another = any(exchange.count("probe_key") > listing.count("probe_key") for exchange in exchanges)
    signed = [syntax for where in (source, special) for syntax in SYNTAXES if syntax.sign and syntax.sign in where]
    native = written or (signed[0] if signed and not has_another else None)
    reasonings = (r for where in (source, special) for r in REASONINGS if r.opening in where)
    return Dialect(
        syntax=native or HERMES,
        reasoning=next(reasonings, None),
        is_native=native is not None,
        lists_tools=native is not None and _CALL.name in listing,
        writes_calls=written is not None,
        shows_definitions="probe_definition" in listing,
        forgets_syntax=native is not None and native.triggers[0] in listing and native.triggers[0] not in instructed,
    )


def _exchange(template: ChatTemplate, arguments: Any) -> str:
    identity = HERMES.id(_CALL.name, _CALL.number)
    call = {"id": identity, "type": "function", "function": {"name": _CALL.name, "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": identity, "name": _CALL.name, "content": "Probed."}
    return template.attempt([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result], _TOOLS)


def _written(exchanges: list[str]) -> Syntax | None:
    """The syntax in which the template wrote the call: exactly, or else but for its spacing."""
    for squeeze in (str, lambda text: "".join(text.split())):
        for syntax in SYNTAXES:
            call = syntax.write([_CALL])
            # Some templates write the id that they are given, where the model writes one of its own kind.
            calls = (call, call.replace(syntax.id(_CALL.name, _CALL.number), HERMES.id(_CALL.name, _CALL.number)))
            if any(squeeze(call) in squeeze(exchange) for call in calls for exchange in exchanges):
                return syntax
    return None
