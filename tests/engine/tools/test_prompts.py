"""What the model is told of tools, and that nothing a client sends becomes a special token."""

import copy
import json

import pytest

from tests.support.tool_models import QUESTION, SPEECHES, WEATHER, calls_of, chatml, tool
from tests.support.vocabularies import CHATML

TOOLS = [tool("get_weather", WEATHER)]


def call(identity, **arguments):
    return {"id": identity, "type": "function", "function": {"name": "get_weather", "arguments": json.dumps(arguments)}}


EXCHANGE = [
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [call("x", city="Oslo"), call("y", city="Rome")]},
    {"role": "tool", "tool_call_id": "y", "content": "hot"},
    {"role": "tool", "tool_call_id": "x", "content": [{"type": "text", "text": "cold"}]},
]


def test_a_template_that_knows_no_tools_gets_our_prompt(speaker):
    model, messages = speaker(CHATML), copy.deepcopy(EXCHANGE)
    system, rest = model.prompt(messages, tools=TOOLS).split("<|im_end|>\n", 1)
    assert json.dumps(WEATHER) in system
    assert system.endswith('<tool_call>\n{"name": "tool_name", "arguments": {"argument_name": "value"}}\n</tool_call>')
    assert rest == (
        "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Rome"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\ncold\n</tool_response>\n<tool_response>\nhot\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert messages == EXCHANGE
    said = 'Well.<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo", "units": "celsius"}}\n</tool_call>'
    reply = model.play(said, tools=TOOLS)
    assert calls_of(reply.message()) == [("get_weather", {"city": "Oslo", "units": "celsius"})]
    assert "the system message explains them" in reply.notes[0]


def test_a_template_with_an_unknown_syntax_is_not_given_the_tools(speaker):
    model = speaker(chatml("{% for c in m.tool_calls or [] %}@{{ c.function | tojson }}{% endfor %}"), "<|tool_call|>")
    text = model.prompt(EXCHANGE, tools=TOOLS)
    assert "You can call these tools" in text
    assert "@" not in text
    assert "<|im_start|>tools" not in text


def test_calls_that_a_template_drops_are_written_in_the_models_own_tokens(speaker):
    template = "{% if messages[0].role != 'system' %}Reply with <|tool_call|> and a list.{% endif %}" + chatml()
    model = speaker(template, "<|tool_call|>")
    calls = '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Oslo"}}, {"name": "get_weather", '
    marker = model.tokenizer.encode("<|tool_call|>", parse_special=True)[-1]
    for messages in (EXCHANGE, [{"role": "system", "content": "Be brief."}, *EXCHANGE]):
        ids = model.chat.begin(messages, tools=TOOLS).prompt
        assert calls in model.tokenizer.decode(ids)
        assert ids.count(marker) == 2, "one says how to call, and one is the call"


def test_where_a_message_holds_one_call_each_is_followed_by_its_result(speaker):
    text = speaker("llama3").prompt(EXCHANGE, tools=TOOLS)
    assert text.index("Oslo") < text.index("cold") < text.index("Rome") < text.index("hot")


def test_the_next_turn_begins_with_the_tokens_that_the_model_wrote(speaker):
    model = speaker("mistral-ids")
    said = '[TOOL_CALLS]get_weather[CALL_ID]call00000[ARGS]{"city": "Oslo", "units": "celsius"}<|im_end|>'
    reply = model.play(said, tools=TOOLS)
    result = {"role": "tool", "tool_call_id": reply.message()["tool_calls"][0]["id"], "content": "cold"}
    following = model.prompt([*QUESTION, reply.message(), result], tools=TOOLS)
    assert following.startswith(model.tokenizer.decode(reply.prompt) + said)


def test_definitions_are_written_out_for_a_template_that_does_not_follow_references(speaker):
    listing = (
        "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.properties | tojson }}{% endfor %}"
    )
    template = SPEECHES["hermes"].template.replace("{{ tools | tojson }}", listing)
    nested = {"type": "object", "properties": {"w": {"$ref": "#/$defs/W"}}, "$defs": {"W": WEATHER}}
    assert json.dumps({"w": WEATHER}) in speaker(template).prompt(QUESTION, tools=[tool("f", nested)])


@pytest.mark.parametrize("name", [*SPEECHES, "ours", "dropped"])
def test_no_text_of_a_clients_becomes_a_special_token(speaker, name):
    model = speaker(
        *{"ours": (CHATML, "<tool_call>"), "dropped": (chatml(), SPEECHES["lfm2"].special)}.get(name, [name])
    )
    special = model.tokenizer.vocabulary.controls | model.tokenizer.vocabulary.markers

    def special_ids(text):
        function = {"name": "f", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        asked = {"id": text, "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [asked]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        ids = model.chat.begin(messages, tools=[{"type": "function", "function": function}]).prompt
        assert model.tokenizer.decode(ids).count(text.replace('"', "")[:12]) >= 6
        return [token for token in ids if token in special.values()]

    assert special_ids("".join(special)) == special_ids("harmless words")


def test_reasoning_in_a_past_reply_goes_to_the_templates_own_field(speaker):
    template = chatml("{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}")
    inline = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
    assert "assistant\nYes.<think>Hm.</think>" in speaker(template).prompt([*QUESTION, inline, *QUESTION])
