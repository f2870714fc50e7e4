"""What a request may hold, and what is refused before any work."""

import json
from functools import reduce

import pytest

from engine.serving.schemas.schema import Schema
from engine.serving.schemas.validation import is_valid
from surgery.support.errors import SurgeryError
from tests.support.tool_models import QUESTION, WEATHER, tool


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}}


def chain(length, link):
    definitions = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "string"}}}


TOOLS = [tool("f", WEATHER)]
REFUSED = [
    ({"tools": {"f": 1}}, "tools must be a list"),
    ({"tools": [tool(f"f{n}", {}) for n in range(513)]}, "at most 512"),
    ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type must be 'function'"),
    ({"tools": [tool("a b<|im_end|>", {})]}, "function.name must be up to 128 letters"),
    ({"tools": TOOLS * 2}, "two tools are called 'f'"),
    ({"tools": [tool("f", "object")]}, "function.parameters must be an object"),
    ({"tools": [tool("f", {"type": "string"})]}, "allows no object"),
    ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
    ({"tools": TOOLS, "tool_choice": tool("g", {})}, "names 'g', which is not among"),
    ({"tool_choice": "required"}, "there are no tools"),
    ({"tools": TOOLS, "parallel_tool_calls": "no"}, "true or false"),
    ({"response_format": {"type": "yaml"}}, "response_format must"),
    ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format must"),
    ({"template_options": {"messages": []}}, "messages is not an option"),
    ({"template_options": {"enable_thinking": "no"}}, "true or false"),
    (formatted({"type": "text"}), "not a valid JSON Schema: at '/type'"),
    (formatted({"properties": {"a": {"required": True}}}), "at '/properties/a/required'"),
    (formatted({"$ref": "other.json"}), "nothing is fetched"),
    (formatted({"$ref": "#/$defs/missing"}), "which is not a part of it"),
    (formatted({"$ref": "#/default", "default": {"$ref": "other.json"}}), "which is not a part of it"),
    (formatted({"$ref": "#"}), "no value fits it"),
    (formatted({"type": "integer", "minimum": 3, "maximum": 2}), "cannot be enforced: no value fits it"),
    (formatted({"type": "array", "uniqueItems": True}), "is strict, and its uniqueItems cannot be enforced"),
    ({"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": WEATHER}}}]}, "'f' is strict"),
    (formatted({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
    (formatted({"type": "string", "pattern": "(?!a)"}), "its pattern cannot be enforced"),
    (formatted({"const": float("nan")}), "not finite"),
    (formatted({"const": "\ud800"}), "not Unicode"),
    (formatted({"enum": list(range(30_000))}), "too large"),
    (formatted({"description": "x" * 2**21}), "too large"),
    (formatted(reduce(lambda inner, _: {"items": inner}, range(5000), {})), "too large"),
    (formatted(chain(210, lambda inner: {"items": inner})), "levels of definitions"),
    (formatted({"required": list(map(str, range(401)))}), "401 properties in one object, and the limit is 400"),
    (formatted({"prefixItems": [{}] * 2000}), "2,001 subschemas"),
    (formatted({"enum": list(range(1001))}), "1,001 values in one enum"),
    (formatted({"patternProperties": {f"^{n}$": {} for n in range(17)}}), "17 patternProperties"),
    (formatted({"pattern": "a|" * 4001}), "8,002 characters of patterns"),
    ({"messages": [{"role": "wizard", "content": "x"}]}, 'role must be one of .*, not "wizard"'),
    ({"messages": [{"role": "user", "content": None}]}, "must be text"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "Images"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]}, "object"),
]  # fmt: skip


@pytest.mark.parametrize(("request_", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_request_is_refused_with_its_reason(speaker, request_, message):
    with pytest.raises(SurgeryError, match=message):
        speaker("hermes").chat.begin(**{"messages": QUESTION} | request_)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "format": "path"}, "a/b"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -5),
        ({"type": "number", "multipleOf": 0.1}, 0.3),
        ({"type": "string", "pattern": r"^\p{Lu}$"}, "É"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"const": 1}], "type": "array"}, [1, "x"]),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"any": 1}),
        ({"allOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": {"const": 2}}}]}, {"a": 1, "b": 2}),
        ({"properties": {"format": {"const": "x"}, "$ref": {"default": {"$ref": "y"}}}}, {"format": "x", "$ref": 1}),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True, "nullable": True}, None),
        ({"enum": ["<|im_start|>"]}, "<|im_start|>"),
    ],
)
def test_what_generators_of_schemas_write_is_taken(speaker, schema, value):
    model, text = speaker("hermes"), json.dumps(value, ensure_ascii=False)
    ids = [token for character in text for token in model.ids(character)]
    reply = model.play([*ids, model.tokenizer.eos_id] if text[-1].isalnum() else ids, **formatted(schema))
    assert (reply.message()["content"], reply.finish_reason, reply.incomplete) == (text, "stop", None)


def test_validation_gives_up_on_a_schema_that_would_take_for_ever():
    assert is_valid(Schema(chain(5, lambda inner: {"allOf": [inner, inner]}), "it"), '"a"')
    assert not is_valid(Schema(chain(60, lambda inner: {"allOf": [inner, inner]}), "it"), '"a"')
    backtracking = {"patternProperties": {"^(a|aa)+$": {}}}
    assert not is_valid(Schema(backtracking, "it"), json.dumps({"a" * 80 + "!": 1}))
