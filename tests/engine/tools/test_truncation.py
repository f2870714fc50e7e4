"""Replies that run out of budget, and are completed because the request asks for that."""

import json
import os
import zlib
from functools import partialmethod

import jsonschema
import numpy as np
import pytest

from engine.serving.chat import Chat
from engine.serving.schemas.schema import pointer
from tests.support.generated_schemas import schema_and_value
from tests.support.tool_models import QUESTION, SPEECHES, WEATHER, calls_of, chatml, tool

ROUNDS = int(os.environ.get("TOOL_ROUNDS", 1))  # more, for a longer search
DELETE = tool("delete_files", {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]})
GET_WEATHER = tool("get_weather", WEATHER)


@pytest.fixture(autouse=True)
def completing(monkeypatch):
    monkeypatch.setattr(Chat, "begin", partialmethod(Chat.begin, withhold_incomplete=False))


def changes_of(reply):
    return {change["pointer"]: change["how"] for change in (reply.incomplete or {"values": []})["values"]}


def differences(got, meant, path=()):
    """The places at which a value is not what the model was writing. Containers differ by what they lack."""
    if type(got) is type(meant) and isinstance(got, dict | list):
        got, meant = (value if isinstance(value, dict) else dict(enumerate(value)) for value in (got, meant))
        yield from [(path, "lacks")] * bool(meant.keys() - got.keys())
        for step, value in got.items():
            yield from differences(value, meant.get(step, ...), (*path, step))
    elif got != meant or isinstance(got, bool) != isinstance(meant, bool):
        steps = (got if isinstance(got, dict) else dict(enumerate(got))) if isinstance(got, dict | list) else {}
        yield from [(path, "differs")] * (not steps)
        for step, value in steps.items():
            yield from differences(value, ..., (*path, step))


def check_valid(value, schema):
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(value)


@pytest.mark.parametrize("round_", range(ROUNDS))
@pytest.mark.parametrize("name", [*SPEECHES, "response_format"])
def test_a_cut_at_any_token_is_valid_and_lists_all_that_the_model_did_not_write(speaker, name, round_):
    seed = zlib.crc32(name.encode()) + round_
    (schema, meant), rng = schema_and_value(seed), np.random.default_rng(seed)
    if name == "response_format":
        model, text = speaker("hermes"), json.dumps(meant, ensure_ascii=False)
        request = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    else:
        model, request = speaker(name), {"tools": [tool("f", schema)], "tool_choice": "required"}
        text = model.written([("f", meant)], request["tools"])
    ids = model.ids(text)
    for budget in range(1, len(ids) + 1):
        logits = rng.standard_normal(len(model.tokenizer), np.float32)
        reply = model.play(ids[:budget], wants=lambda _, x=logits: x, checks_masks=budget == len(ids), **request)
        message, changes, where = reply.message(), changes_of(reply), model.tokenizer.decode(ids[:budget])
        assert not (reply.incomplete or {}).get("withheld"), where
        (got,) = [json.loads(message["content"])] if message["content"] else dict(calls_of(message)).values()
        check_valid(got, schema)
        assert reply.finish_reason == "length" or budget == len(ids)
        for path, kind in differences(got, meant):
            at = pointer(path)
            # What a container lacks is told by the container, by the one that it was made up in, or by its contents.
            is_told = kind == "lacks" and any(other.startswith(at + "/") for other in changes)
            assert at in changes or is_told, (where, got, changes)
    assert (got, changes) == (meant, {})


@pytest.mark.parametrize("round_", range(ROUNDS))
@pytest.mark.parametrize("name", SPEECHES)
def test_whatever_the_masks_allow_ends_in_valid_calls(speaker, name, round_):
    seed = zlib.crc32(name.encode()) + 1000 + round_
    model, rng = speaker(name), np.random.default_rng(seed)
    schemas = {"f": schema_and_value(seed)[0], "ff": WEATHER}
    tools = [tool(*pair) for pair in schemas.items()]
    closers = 3 * np.array([any(c in model.tokenizer.piece(t) for c in b"\"'<]}") for t in range(len(model.tokenizer))])
    reply, ids, deltas = model.chat.begin(QUESTION, tools=tools, tool_choice="required", max_tokens=20), [], []
    budget = rng.integers(80, 160)
    while len(ids) < budget and not reply.finished:
        ids.append(int(reply.mask((rng.gumbel(size=len(closers)) + closers).astype(np.float32)).argmax()))
        deltas += reply.take(ids[-1])
    calls = calls_of(model.close(reply, ids, deltas, lambda _: closers.astype(np.float32)).message())
    assert calls, model.tokenizer.decode(ids)
    assert {item["reason"] for item in (reply.incomplete or {}).get("withheld", ())} <= {"unnamed"}
    for called, arguments in calls:
        jsonschema.validate(arguments, schemas[called])


@pytest.mark.parametrize("name", SPEECHES)
def test_the_model_settles_enums_and_booleans_after_text_in_its_own_syntax(speaker, name):
    model = speaker(name)
    schema = WEATHER | {"properties": WEATHER["properties"] | {"wet": {"type": "boolean"}}}
    tools = [tool("f", schema | {"required": ["city", "units", "wet"]})]
    whole = model.written([("f", {"city": "Paris", "units": "celsius", "wet": False})], tools)
    for said, city, units, wet in ((whole[: whole.index("ris")], "Pa", "fahrenheit", True), ("", "", "celsius", False)):
        meant, seen = {"city": city, "units": units, "wet": wet}, []
        logits = model.liking(units, str(wet), str(wet).lower())
        ids = model.ids(said) or model.ids(whole)[:1]
        reply = model.play(
            ids, wants=lambda text, x=logits, s=seen: s.append(text) or x, tools=tools, tool_choice=tools[0]
        )
        assert calls_of(reply.message()) == [("f", meant)]
        assert changes_of(reply) == {"/city": "cut" if city else "filled", "/units": "settled", "/wet": "settled"}
        assert model.written([("f", meant)], tools).startswith(seen[-1])
        assert "wet" in seen[-1]


def test_without_logits_a_choice_is_said_to_be_filled(speaker):
    reply = speaker("hermes").play("<tool_call>", tools=[GET_WEATHER], tool_choice="required")
    assert changes_of(reply) == {"/city": "filled", "/units": "filled"}


@pytest.mark.parametrize("name", SPEECHES)
def test_no_name_is_made_up(speaker, name):
    model, tools = speaker(name), [DELETE, tool("get_time", {}), GET_WEATHER]
    text = model.written([("get_weather", {"city": "Paris", "units": "celsius"})], tools)
    ids, named = model.ids(text), text.index("get_w") + len("get_w")
    first = next(count for count in range(len(ids)) if len(model.tokenizer.decode(ids[:count])) >= named)
    for choice, budget in (("auto", 1), ("required", 1), ("auto", first - 1), ("required", first - 1)):
        reply = model.play(ids[:budget], tools=tools, tool_choice=choice, checks_masks=False)
        assert (calls_of(reply.message()), reply.finish_reason) == ([], "length")
    assert reply.incomplete == {"values": [], "withheld": [{"name": None, "reason": "unnamed"}]}
    assert calls_of(model.play(ids[:first], tools=tools, checks_masks=False).message())[0][0] == "get_weather"


def test_a_lone_tool_is_not_called_for_a_model_that_only_might_have(speaker):
    assert calls_of(speaker("hermes").play("<tool_call>", tools=[DELETE]).message()) == []
    reply = speaker("mistral").play('[TOOL_CALLS]delete_files[ARGS]{"path": "a"}[TOOL_CALLS]', tools=[DELETE])
    assert calls_of(reply.message()) == [("delete_files", {"path": "a"})]
    assert reply.incomplete == {"values": [], "withheld": [{"name": None, "reason": "unnamed"}]}


def test_withholding_keeps_whole_calls_and_sends_nothing_of_the_other(speaker):
    said = '[TOOL_CALLS]delete_files[ARGS]{"path": "/a"}[TOOL_CALLS]delete_files[ARGS]{"path": "/home/us'
    reply = speaker("mistral").play(said, tools=[DELETE], withhold_incomplete=True)
    assert calls_of(reply.message()) == [("delete_files", {"path": "/a"})]
    assert "home" not in str(reply.deltas)
    assert reply.incomplete == {"values": [], "withheld": [{"name": "delete_files", "reason": "incomplete"}]}
    returned = speaker("mistral").play(said, tools=[DELETE])
    assert returned.incomplete == {"values": [{"call": 1, "pointer": "/path", "how": "cut"}], "withheld": []}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


OPTIONAL = {"type": "object", "properties": {"a": {"type": "integer"}, "force": {"type": "boolean"}}}
WORDS = {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize(
    ("schema", "said", "closed", "changes"),
    [
        (OPTIONAL, '{"a": 1, "for', {"a": 1}, {"": "cut"}),
        (OPTIONAL, '{"a": 1, "force":', {"a": 1, "force": True}, {"/force": "settled"}),
        (OPTIONAL, '{"a": 12', {"a": 12}, {"": "cut", "/a": "cut"}),
        (WORDS, '["a", "', ["a"], {"": "cut"}),
        (WORDS, '["a", "b\\u00e', ["a", "bà"], {"": "cut", "/1": "cut"}),
        ({"type": "integer"}, "12", 12, {"": "cut"}),
        ({"enum": ["false", "true"]}, '"', "true", {"": "settled"}),
        ({"type": "string", "default": "usual"}, '"', "usual", {"": "filled"}),
        ({"type": "string", "format": "date"}, '"2024-', "2024-01-01", {"": "cut"}),
        ({"type": "string", "pattern": r"^.*\.json$"}, '"notes.j', "notes.json", {"": "cut"}),
        ({"type": "string", "minLength": 500}, '"a', "a".ljust(500), {"": "cut"}),
        ({"type": "array", "minItems": 3000}, "[", [None] * 3000,
         {"": "cut"} | {f"/{index}": "filled" for index in range(3000)}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)  # fmt: skip
def test_an_ending_adds_as_little_as_it_can(speaker, schema, said, closed, changes):
    model = speaker("hermes")
    reply = model.play(said, response_format=formatted(schema), wants=lambda _: model.liking("true"))
    assert (json.loads(reply.message()["content"]), changes_of(reply)) == (closed, changes)


@pytest.mark.parametrize(
    ("schema", "said", "reason"),
    [
        ({"type": "array", "minItems": 10**6}, "[1, ", "unclosed"),
        ({"type": "object", "properties": {"a": {"$ref": "#/properties/a"}}, "required": ["a"]}, '{"a"', "unclosed"),
        ({"const": "a" * 40_000}, '"a', "unclosed"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1}", "invalid"),
    ],
)
def test_what_has_no_valid_ending_is_withheld_and_none_of_it_is_streamed(speaker, schema, said, reason):
    tools = [tool("f", {"type": "object", "properties": {"a": schema}})]
    reply = speaker("mistral").play('[TOOL_CALLS]f[ARGS]{"a": ' + said, tools=tools)
    assert (reply.deltas, reply.incomplete) == ([], {"values": [], "withheld": [{"name": "f", "reason": reason}]})


@pytest.mark.parametrize("name", ["hermes", "gemma4"])
def test_a_model_that_opens_arrays_without_end_is_stopped(speaker, name):
    model, tools = speaker(name), [tool("f", {"type": "object"})]
    text = model.written([("f", {"a": [7]})], tools)
    ids, logits = model.ids(text[: text.index("7")]), model.liking("[")
    reply = model.chat.begin(QUESTION, tools=tools)
    deltas = [delta for token in ids for delta in reply.take(token)]
    while (masked := reply.mask(logits)).max() > 0 and len(ids) < 1000:
        ids.append(int(masked.argmax()))
        deltas += reply.take(ids[-1])
    assert len(ids) < 120
    assert calls_of(model.close(reply, ids, deltas).message()) == [("f", {})]


def test_reasoning_gets_half_the_budget_when_an_answer_is_owed(speaker):
    model = speaker(chatml(opening="<think>"))
    reply = model.chat.begin(QUESTION, response_format=formatted({"const": 7}), max_tokens=8)
    ids, logits = [], model.liking("city") + 9 * model.liking("7") / 10
    while not reply.finished:
        ids.append(int(reply.mask(logits).argmax()))
        reply.take(ids[-1])
    assert model.tokenizer.decode(ids) == "city" * 4 + "</think>7</s>"
    assert not reply.close()
    assert (reply.message()["content"], reply.incomplete["reasoning_cut"]) == ("7", True)


def test_a_reply_cut_in_its_reasoning_still_has_the_call_that_was_required(speaker):
    model, seen = speaker("harmony"), []
    logits = model.liking("fahrenheit")
    reply = model.play(
        "<|channel|>analysis<|message|>Hm",
        tools=[GET_WEATHER],
        tool_choice="required",
        wants=lambda t: seen.append(t) or logits,
    )
    assert reply.message()["reasoning_content"] == "Hm"
    assert calls_of(reply.message()) == [("get_weather", {"city": "", "units": "fahrenheit"})]
    assert "Hm<|end|><|start|>assistant to=functions.get_weather<|channel|>" in seen[0]


def test_a_stop_string_in_a_document_cuts_it_like_the_budget(speaker):
    reply = speaker("hermes").play('["a", "b!', response_format=formatted(WORDS), stop=["!"])
    assert (reply.message()["content"], reply.finish_reason) == ('["a", "b"]', "length")
    assert changes_of(reply) == {"": "cut", "/1": "cut"}
