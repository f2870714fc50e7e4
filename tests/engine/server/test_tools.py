"""Tools and constrained output as the `openai` package uses them. The model is random, so the schemas do the work."""

import json
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.tool_models import QUESTION, WEATHER, tool

ASKED = {"model": "any", "messages": QUESTION, "temperature": 0}
COMPLETING = {"withhold_incomplete": False}


class Place(BaseModel):
    city: Annotated[str, Field(max_length=4)]
    is_capital: bool


class Trip(BaseModel):
    stops: Annotated[list[Place], Field(min_length=1, max_length=2)]
    by: Literal["rail", "road"]
    home: Place | None


def test_parse_gives_a_nested_model_and_raises_for_one_that_was_cut(client):
    choice = client.chat.completions.parse(**ASKED, response_format=Trip, max_tokens=400).choices[0]
    assert isinstance(choice.message.parsed.stops[0], Place)
    assert choice.finish_reason == "stop"
    with pytest.raises(openai.LengthFinishReasonError) as raised:
        client.chat.completions.parse(**ASKED, response_format=Trip, max_tokens=3)
    cut = raised.value.completion.choices[0]
    assert choice.message.content.startswith(cut.message.content)
    with pytest.raises(openai.LengthFinishReasonError) as raised:
        client.chat.completions.parse(**ASKED, response_format=Trip, max_tokens=3, extra_body=COMPLETING)
    closed = raised.value.completion.choices[0]
    Trip.model_validate_json(closed.message.content)
    assert {"call": None, "pointer": "/by", "how": "settled"} in closed.incomplete["values"]


def test_a_tool_loop_of_two_turns(client):
    tools = [openai.pydantic_function_tool(Place, name="visit")]
    asked = ASKED | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0]
    first = client.chat.completions.create(**asked)
    (call,) = first.choices[0].message.tool_calls
    assert (streamed.finish_reason, first.choices[0].finish_reason) == ("tool_calls", "tool_calls")
    assert streamed.message.tool_calls[0].function.parsed_arguments == Place.model_validate_json(
        call.function.arguments
    )

    messages = [*QUESTION, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    second = client.chat.completions.create(**ASKED | {"messages": messages}, tools=tools, max_tokens=4)
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len(call.function.arguments) / 8
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


@pytest.mark.parametrize("budget", [1, 30])
def test_a_cut_call_is_withheld_or_else_is_valid_and_streams_as_it_is_returned(server, budget):
    body = ASKED | {"tools": [tool("get_weather", WEATHER)], "tool_choice": "required", "max_tokens": budget}
    answer = server.ask("/v1/chat/completions", body | COMPLETING)[1]
    (choice,) = answer["choices"]
    arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
    jsonschema.validate(json.loads(arguments), WEATHER)
    assert (choice["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", budget)
    assert {"call": 0, "pointer": "/units", "how": "settled"} in choice["incomplete"]["values"]

    chunks = [event["choices"][0] for event in server.stream("/v1/chat/completions", body | COMPLETING)]
    calls = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", ())]
    assert "".join(call["function"]["arguments"] for call in calls) == arguments
    assert chunks[-1]["incomplete"] == choice["incomplete"]

    (withheld,) = server.ask("/v1/chat/completions", body)[1]["choices"]
    assert "tool_calls" not in str(list(server.stream("/v1/chat/completions", body)))
    assert "tool_calls" not in withheld["message"]
    assert withheld["incomplete"]["withheld"] == [{"name": "get_weather", "reason": "incomplete"}]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_one_token_makes_up_no_call_to_the_first_tool(client, choice):
    tools = [tool("delete_files", {"properties": {"path": {"type": "string"}}}), tool("get_weather", WEATHER)]
    (answer,) = client.chat.completions.create(**ASKED, tools=tools, tool_choice=choice, max_tokens=1).choices
    assert (answer.message.tool_calls, answer.finish_reason) == (None, "length")


def test_a_loosened_schema_is_reported_to_the_client_and_in_the_log(server, client):
    tools = [tool("tag", {"properties": {"tags": {"type": "array", "uniqueItems": True}}})]

    (choice,) = client.chat.completions.create(**ASKED, tools=tools, max_tokens=1).choices

    assert choice.loosened == [{"name": "tag", "keywords": ["uniqueItems"]}]
    assert "not held to the uniqueItems of the schema of 'tag'" in server.log


def test_a_result_may_be_null(server):
    def length(content):
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
        messages = [*QUESTION, call, {"role": "tool", "tool_call_id": "1", "content": content}]
        return server.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 1})[1]["usage"]["prompt_tokens"]

    assert length(None) == length("")


def test_a_bad_schema_is_a_bad_request(client):
    with pytest.raises(openai.BadRequestError, match="nothing is fetched"):
        client.chat.completions.create(**ASKED, tools=[tool("f", {"$ref": "other.json"})], max_tokens=1)
