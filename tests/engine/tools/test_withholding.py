"""By default a reply that runs out of budget holds nothing that the model did not write."""

import json

import numpy as np
import pytest

from tests.support.tool_models import QUESTION, SPEECHES, calls_of, chatml, tool

REMOVE = {
    "type": "object",
    "properties": {"depth": {"type": "integer"}, "force": {"type": "boolean"}, "path": {"type": "string"}},
    "required": ["path"],
}
MEANT = {"depth": 12, "force": False, "path": "/home/user/old"}


@pytest.mark.parametrize("name", SPEECHES)
def test_a_call_cut_at_any_token_is_whole_or_absent_and_so_is_its_stream(speaker, name):
    model, tools = speaker(name), [tool("rm", REMOVE)]
    ids = model.ids(model.written([("rm", MEANT)], tools))
    for budget in range(1, len(ids) + 1):
        reply = model.play(ids[:budget], tools=tools, tool_choice="required", checks_masks=False)
        if calls := calls_of(reply.message()):
            assert (calls, reply.incomplete) == ([("rm", MEANT)], None)
        else:
            assert (reply.deltas, reply.finish_reason) == ([], "length")
            assert reply.incomplete == {"values": [], "withheld": [{"name": "rm", "reason": "incomplete"}]}
    assert calls


@pytest.mark.parametrize("schema", [REMOVE, REMOVE | {"not": {"required": ["x"]}}], ids=["streamed", "held"])
def test_cut_content_is_left_as_it_was_written(speaker, schema):
    model, request = speaker("hermes"), {"response_format": {"type": "json_object", "schema": schema}}
    ids = model.ids(json.dumps(MEANT))
    for budget in range(1, len(ids) + 1):
        reply = model.play(ids[:budget], checks_masks=False, **request)
        assert reply.message()["content"] == model.tokenizer.decode(ids[:budget])
        cut = {"values": [{"call": None, "pointer": "", "how": "cut"}], "withheld": []}
        assert reply.incomplete == (cut if budget < len(ids) else None)
    stopped = model.play('{"path": "a!', stop=["!"], **request)
    assert (stopped.message()["content"], stopped.finish_reason) == ('{"path": "a', "length")


def test_reasoning_gets_half_of_what_fits_when_more_is_asked_for(speaker):
    model = speaker(chatml(opening="<think>"))
    request = {"response_format": {"type": "json_object", "schema": {"const": 7}}, "max_tokens": 32_000}
    reply = model.chat.begin(QUESTION, **request, context=len(model.chat.begin(QUESTION).prompt) + 8)
    (token,) = model.ids("city")

    for _ in range(4):
        reply.take(token)

    assert reply.mask(np.zeros(len(model.tokenizer), np.float32))[token] == -np.inf
