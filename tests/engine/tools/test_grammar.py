"""The masks allow what a schema does, however it is ordered or spelt, and nothing else."""

import json
import os
import random
from decimal import Decimal
from functools import reduce
from itertools import permutations

import jsonschema
import pytest

from engine.serving.lexicon import as_symbols
from tests.support.generated_schemas import schema_and_value
from tests.support.tool_models import QUESTION, SPEECHES, calls_of, tool

ROUNDS = int(os.environ.get("TOOL_ROUNDS", 1))  # more, for a longer search
INTEGER = {"type": "integer"}
INT64 = INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}


def matcher_of(speaker, schema):
    return speaker("hermes").chat._matcher(schema, True, None)


def members(properties, **more):
    return {"type": "object", "properties": properties, **more}


@pytest.mark.parametrize("name", SPEECHES)
def test_arguments_come_in_any_order_and_numbers_whole(speaker, name):
    inner = members({"z": INT64, "a": {"type": "number", "minimum": 0, "maximum": 1}}, required=["z"])
    model, tools = speaker(name), [tool("f", members({"offset": INTEGER, "where": inner, "limit": INTEGER}))]
    meant = {"limit": 5, "where": {"a": 1e-05, "z": 1234567890123456789}, "offset": 20}

    reply = model.play(model.written([("f", meant)], tools) + "<|im_end|>", tools=tools)

    assert (calls_of(reply.message()), reply.incomplete) == ([("f", meant)], None)


A, B, C = ({key: INTEGER} for key in "abc")
OBJECTS = [
    members(A | B | C),
    members(A | B | C, required=["b", "c"]),
    members(A | B | C, required=["a"], minProperties=2, maxProperties=2, additionalProperties=False),
    members(A | {"b": False}, required=["c"], additionalProperties=INTEGER),
    members(A, patternProperties={"^[bc]$": INTEGER}, required=["a", "c"], additionalProperties=False),
    {"allOf": [members(A | B, required=["b"]), {"$ref": "#/$defs/c"}], "$defs": {"c": members(C, required=["c"])}},
    members(A | B | C, anyOf=[{"required": ["a", "b"]}, {"required": ["c"]}]),
    {"anyOf": [members(A | B, required=["a"], additionalProperties=False), members(B | C, additionalProperties=False)]},
    {"enum": [{"a": 1, "b": 1}, {"c": 1}]},
    members({}, additionalProperties=False),
    members(A, minProperties=2),
]


@pytest.mark.parametrize("schema", OBJECTS)
def test_keys_are_taken_in_every_order_that_is_valid_and_never_twice(speaker, schema):
    matcher, validator = matcher_of(speaker, schema), jsonschema.Draft202012Validator(schema)
    for keys in (keys for count in range(4) for keys in permutations("abc", count)):
        value = dict.fromkeys(keys, 1)
        assert matcher.accepts(json.dumps(value)) == validator.is_valid(value), value
    assert not matcher.allows('{"a": 1, "a"')


def test_generated_schemas_are_enforced_in_full_with_their_keys_reversed(speaker):
    for seed in range(40 * ROUNDS):
        schema, value = schema_and_value(seed, longest=300)
        backwards = json.loads(json.dumps(value), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
        assert matcher_of(speaker, schema).accepts(as_symbols(json.dumps(backwards, ensure_ascii=False))), schema


def test_no_comma_is_allowed_once_no_key_is_left(speaker):
    assert not matcher_of(speaker, members(A | B)).allows('{"b": 1, "a": 1,')
    assert not matcher_of(speaker, members(A | B | C, required=["c"], maxProperties=2)).allows('{"b": 1, "a')


def test_a_map_has_any_number_of_keys(speaker):
    assert matcher_of(speaker, {"type": "object"}).accepts(json.dumps(dict.fromkeys(range(2500), 1)))


def test_an_object_with_more_keys_than_are_tracked_loses_none(speaker):
    keys = [f"k{number}" for number in range(120)]
    matcher = matcher_of(speaker, members(dict.fromkeys(keys, INTEGER), required=keys[:60]))

    assert matcher.accepts(json.dumps(dict.fromkeys([*keys[:59:-1], *keys[:60]], 1)))
    assert not any(matcher.accepts(json.dumps(dict.fromkeys(keys[:at] + keys[at + 1 :], 1))) for at in (0, 45, 46, 59))


@pytest.mark.parametrize("least", range(4))
@pytest.mark.parametrize("most", [3, 4, None])
@pytest.mark.parametrize("items", [{}, {"prefixItems": [INTEGER] * 2}, {"prefixItems": [INTEGER] * 3, "items": False}])
def test_an_array_has_the_lengths_that_are_valid(speaker, least, most, items):
    schema = {"type": "array", "minItems": least, **items} | ({"maxItems": most} if most else {})
    matcher, validator = matcher_of(speaker, schema), jsonschema.Draft202012Validator(schema)

    assert [matcher.accepts(str([1] * n)) for n in range(6)] == [validator.is_valid([1] * n) for n in range(6)]


BOUNDS = [
    0,
    1,
    9,
    10,
    255,
    0.5,
    0.25,
    1e-05,
    1.5e-08,
    99.9,
    10**18 + 1,
    2**63 - 1,
    2**64,
    1.7976931348623157e308,
    5e-324,
]


@pytest.mark.parametrize("seed", range(30 * ROUNDS))
def test_a_number_is_taken_just_when_it_is_within_bounds_and_any_beginning_can_be_ended(speaker, seed):
    rng = random.Random(seed)
    is_integer = seed % 3 == 0
    bounds = BOUNDS[:-2] if is_integer else BOUNDS
    low, high = sorted(rng.sample([*bounds, *(-bound for bound in bounds[1:])], 2))
    high += 3 * is_integer
    keys = rng.choice(["minimum", "exclusiveMinimum", "x"]), rng.choice(["maximum", "exclusiveMaximum"])
    schema = {"type": "integer" if is_integer else "number", keys[0]: low, keys[1]: high}
    matcher = matcher_of(speaker, schema)
    exact = jsonschema.Draft202012Validator({key: Decimal(repr(schema[key])) for key in keys})

    texts = {str(int(near) + step) for near in (low, high, 0) for step in (-1, 0, 1)}
    if not is_integer:
        values = [bound * factor for bound in (low, high) for factor in (1, 0.1, 0.999, 1.001, 10, -1) if bound]
        values = [Decimal(repr(value)) for value in values if 0 < abs(value) < 1.8e308 and abs(value) > 1e-323]
        texts |= {text for value in values for text in (f"{value:f}", f"{value:.16e}", repr(float(value)))}
    valid = {text for text in texts if exact.is_valid(Decimal(text))}
    assert {text for text in texts if matcher.accepts(text)} == valid

    model, request = speaker("hermes"), {"response_format": {"type": "json_object", "schema": schema}}
    for text in sorted(valid, key=lambda text: (len(text), text))[:8]:
        reply = model.play(text[: rng.randint(1, len(text))], withhold_incomplete=False, **request)
        jsonschema.validate(json.loads(reply.message()["content"]), schema)


def test_a_listed_number_is_exact_and_has_its_usual_spellings(speaker):
    matcher = matcher_of(speaker, {"enum": [1234567890123456789, 1e-05, 2.0, 7], "maximum": 2e18})

    assert all(map(matcher.accepts, ["1234567890123456789", "1e-05", "1e-5", "0.00001", "2.0", "2", "7"]))
    assert not matcher.allows("1234567890123456768")


@pytest.mark.parametrize(
    ("schema", "keywords", "good", "bad"),
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, ["uniqueItems"], [1, 2], [1, 1]),
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}, ["pattern"], "a.b", ".a"),
        ({"type": "string", "not": {"const": "rm"}}, ["not"], "ls", "rm"),
        (members(A, **{"if": {"required": ["a"]}, "then": {"required": ["b"]}}), ["if"], {"b": 1, "a": 1}, {"a": 1}),
        (members(A | B, dependencies={"a": ["b"]}), ["dependentSchemas"], {"b": 1}, {"a": 1}),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, ["propertyNames"], {"ab": 1}, {"b": 1}),
        (INT64 | {"multipleOf": 2}, ["maximum", "minimum"], 2**62, 2**64),
        ({"enum": list(range(1001))}, ["*"], 1000, 1001),
    ],
)
def test_what_cannot_be_enforced_is_loosened_reported_and_checked_afterwards(speaker, schema, keywords, good, bad):
    model, tools = speaker("mistral"), [tool("f", members({"x": schema})), tool("g", members(A))]

    taken, refused = (model.play(model.written([("f", {"x": x})], tools) + "</s>", tools=tools) for x in (good, bad))

    assert (calls_of(taken.message()), taken.loosened) == ([("f", {"x": good})], [{"name": "f", "keywords": keywords}])
    assert (refused.deltas, refused.incomplete["withheld"]) == ([], [{"name": "f", "reason": "invalid"}])


def test_only_the_part_that_cannot_be_enforced_is_loosened(speaker):
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "pattern": "(?!a)", "maxLength": 1}}
    matcher = speaker("hermes").chat._matcher(schema, False, None)

    assert [matcher.allows(text) for text in ('["a", "a"]', "[1", '["ab')] == [True, False, False]


def test_a_pattern_that_nothing_here_can_read_bars_no_call(speaker):
    model, tools = speaker("mistral"), [tool("f", members({"x": {"type": "string", "pattern": "(?!a)[^]"}}))]

    assert calls_of(model.play('[TOOL_CALLS]f[ARGS]{"x": "b"}</s>', tools=tools).message()) == [("f", {"x": "b"})]


def test_a_branch_that_nothing_fits_is_left_out_even_if_strict(speaker):
    matcher = matcher_of(speaker, members({"a": {"anyOf": [{"not": {}}, INTEGER]}, "b": {"not": {}}}))

    assert [matcher.allows(text) for text in ('{"a": 1}', '{"a": "', '{"b')] == [True, False, False]


def test_hundreds_of_tools_are_taken(speaker):
    model, tools = speaker("mistral"), [tool(f"f{number}", members(A)) for number in range(130)]

    assert calls_of(model.play('[TOOL_CALLS]f129[ARGS]{"a": 1}</s>', tools=tools).message()) == [("f129", {"a": 1})]


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"anyOf": [{"minLength": n}, {"maxLength": n}]} for n in range(20)], "type": "null"},
        reduce(lambda inner, _: {"prefixItems": [*[True] * 390, inner]}, range(2), {}),
    ],
    ids=["unions that multiply", "rules in a long chain"],
)
def test_a_grammar_that_would_be_too_large_is_loosened(speaker, schema):
    reply = speaker("hermes").chat.begin(QUESTION, response_format={"type": "json_object", "schema": schema})

    assert reply.loosened == [{"name": None, "keywords": ["*"]}]
