"""Each syntax in both directions: what a template writes is read back, and the masks let exactly that through."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from engine.serving.syntax.syntaxes import SYNTAXES, Call
from tests.support.tool_models import QUESTION, SPEECHES, WEATHER, calls_of, chatml, tool

NOTE = {
    "type": "object",
    "properties": {
        "body": {"type": "string"},
        "code": {"type": "string"},
        "count": {"type": ["integer", "null"]},
        "done": {"type": "boolean"},
        "more": {"type": "object"},
        "tag": {"$ref": "#/$defs/Tag"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/Tag"}},
    },
    "required": ["body"],
    "$defs": {
        "Tag": {
            "type": "object",
            "properties": {"at": {"type": "number"}, "kind": {"type": "string", "enum": ["a b", "c"]}},
        }
    },
}
TOOLS = [tool("get", {"type": "object", "properties": {}}), tool("get_note", NOTE), tool("get_weather", WEATHER)]
VALUES = {
    "body": 'She said "é🙂", then\n</b> {a: [1]}.\n',
    "code": "12",
    "count": None,
    "done": True,
    "more": {"list": [[], {}, -1.5e-07, False, "it's }"]},
    "tags": [{"at": 100.25, "kind": "a b"}, {}],
}
CALLS = [("get_note", VALUES), ("get", {}), ("get_weather", {"city": "", "units": "fahrenheit"})]


def calls_for(model):
    return CALLS if model.chat.dialect.syntax.betweens else CALLS[:1]


def test_every_syntax_has_a_template_here():
    assert {syntax.name for syntax in SYNTAXES} == SPEECHES.keys()


@pytest.mark.parametrize("name", SPEECHES)
def test_calls_are_read_back_as_the_template_writes_them_and_as_we_do(speaker, name):
    model = speaker(name)
    syntax, calls = model.chat.dialect.syntax, calls_for(model)
    assert syntax.name == name
    ours = syntax.write([Call(*call, number) for number, call in enumerate(calls)])
    for text, choice in ((model.written(calls, TOOLS), "auto"), (ours, "required")):
        reply = model.play(text + "<|im_end|>", tools=TOOLS, tool_choice=choice, withhold_incomplete=False)
        assert calls_of(reply.message()) == calls
        assert (reply.finish_reason, reply.message()["content"], reply.incomplete) == ("tool_calls", None, None)
        assert len(reply.deltas) > 20, "the arguments did not stream"


def allowed_after(model, text, **request):
    reply = model.chat.begin(QUESTION, **request)
    for token in model.ids(text):
        reply.take(token)
    masked = reply.mask(np.zeros(len(model.tokenizer), np.float32))
    return {model.tokenizer.decode([token]) for token in np.flatnonzero(masked == 0)}


@pytest.mark.parametrize("name", SPEECHES)
def test_the_schema_binds_the_arguments_in_every_syntax(speaker, name):
    model, tools = speaker(name), TOOLS[2:]
    text = model.written([("get_weather", {"city": "Paris", "units": "celsius"})], tools)
    assert allowed_after(model, text[: text.index("elsius")], tools=tools) == {"e"}
    in_a_string = allowed_after(model, text[: text.index("ris")], tools=tools)
    assert {"city", "é"} <= in_a_string
    assert not in_a_string & {"<|im_end|>", "<|im_start|>", "<think>", "<tool_call>", "<tool_call|>", "[TOOL_CALLS]"}


def test_tool_choice_and_parallel_tool_calls_bind_what_may_follow(speaker):
    model, head = speaker("mistral"), "[TOOL_CALLS]get[ARGS]{}"
    assert {"[TOOL_CALLS]", "the", "<|im_end|>"} <= allowed_after(model, "", tools=TOOLS)
    assert "[TOOL_CALLS]" not in allowed_after(model, "", tools=TOOLS, tool_choice="none")
    assert allowed_after(model, "", tools=TOOLS, tool_choice="required") == {"[TOOL_CALLS]", "[THINK]", "\n"}
    assert allowed_after(model, "[TOOL_CALLS]get", tools=TOOLS) == {"[ARGS]", "_"}
    assert allowed_after(model, "[TOOL_CALLS]get_", tools=TOOLS, tool_choice=TOOLS[2]) == {"w"}
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:2]}}
    assert allowed_after(model, "Well.[TOOL_CALLS]get_", tools=TOOLS, tool_choice=some) == {"n"}
    assert "[TOOL_CALLS]" in allowed_after(model, head, tools=TOOLS)
    assert model.play(head, tools=TOOLS, parallel_tool_calls=False).finish_reason == "tool_calls"
    assert "get_weather" not in model.prompt(QUESTION, tools=TOOLS, tool_choice="none")


OPENED = chatml(opening='<think>{{ "\\n" if enable_thinking is not false else "</think>" }}')
GET = [("get", {})]


@pytest.mark.parametrize(
    ("template", "said", "reasoning", "content", "calls"),
    [
        ("hermes", "<think>\nHm.\n</think>\n\n Yes.\n", "Hm.", " Yes.\n", []),
        ("hermes", " No <think>here</think>.", None, " No <think>here</think>.", []),
        ("hermes", 'I will.\n<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>\n', None, "I will.", GET),
        ("nemotron", "Not <TOOLCALX> nor <TOOL", None, "Not <TOOLCALX> nor <TOOL", []),
        ("llama3", '{"names": 1} {"name": "get"}', None, '{"names": 1} {"name": "get"}', []),
        ("llama3", '<|python_tag|>{"name": "get", "parameters": {}}', None, None, GET),
        ("mistral", "[THINK]Hm.[/THINK][TOOL_CALLS]get[ARGS]{}", "Hm.", None, GET),
        ("gemma4", "<|channel>thought\nHm.\n<channel|><|tool_call>call:get{}<tool_call|>", "Hm.", None, GET),
        ("lfm2", "<|tool_call_start|>[get_note(body='it\\'s\\n')]<|tool_call_end|>", None, None,
         [("get_note", {"body": "it's\n"})]),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
         "Hm.", "Yes.", []),
        ("harmony", "<|channel|>commentary<|message|>I will.<|end|><|start|>assistant<|channel|>commentary "
         "to=functions.get <|constrain|>json<|message|>{}", None, "I will.", GET),
        (OPENED, "Hm.\n</think>\n\nYes.", "Hm.", "Yes.", []),
    ],
)  # fmt: skip
def test_reasoning_content_and_calls_are_told_apart(speaker, template, said, reasoning, content, calls):
    reply = speaker(template).play(said + "<|im_end|>", tools=TOOLS)
    message = reply.message()
    assert (message.get("reasoning_content"), message["content"], calls_of(message)) == (reasoning, content, calls)
    assert reply.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("options", [{"enable_thinking": False}, {"reasoning_effort": "none"}])
def test_reasoning_can_be_switched_off(speaker, options):
    reply = speaker(OPENED).play("Yes.<|im_end|>", template_options=options)
    assert (reply.message(), reply.notes) == ({"role": "assistant", "content": "Yes."}, ())
    assert "does not read 'enable_thinking'" in speaker("hermes").play("", template_options=options).notes[0]


def test_a_stop_string_ends_the_content_and_nothing_else(speaker):
    reply = speaker("hermes").play("<think>a.b</think>c d.", stop=["d.", "."])
    assert reply.message() == {"role": "assistant", "reasoning_content": "a.b", "content": "c "}
    assert reply.finish_reason == "stop"


REAL = {
    "google-gemma-4-31B-it": "gemma4",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3.5-4B": "qwen3-xml",
    "Qwen3-Coder": "qwen3-xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-ids",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "ibm-granite-granite-4.0": "hermes",
    "ibm-granite-granite-4.1": "hermes",
    "openai-gpt-oss-120b": "harmony",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3-xml",
    "NVIDIA-Nemotron-Nano-v2": "nemotron",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek-v3",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "deepseek-ai-DeepSeek-V3.2": "deepseek-v3.2",
    "moonshotai-Kimi-K2": "kimi-k2",
    "Kimi-K2-Instruct": "kimi-k2",
    "Kimi-K2-Thinking": "kimi-k2",
    "GLM-4.6": "glm-4.5",
    "GLM-4.7-Flash": "glm-4.7",
    "HuggingFaceTB-SmolLM3-3B": "hermes",
    "LFM2-8B-A1B": "lfm2",
    "LFM2.5-Instruct": "lfm2",
    "LFM2.5-8B-A1B": "lfm2",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
}


@pytest.mark.optional
@pytest.mark.skipif("LLAMA_CPP_TEMPLATES" not in os.environ, reason="LLAMA_CPP_TEMPLATES names no folder of templates")
@pytest.mark.parametrize(("file", "name"), REAL.items())
def test_a_real_templates_calls_are_read_back(speaker, file, name):
    """The folder is `models/templates` in llama.cpp's source."""
    source = (Path(os.environ["LLAMA_CPP_TEMPLATES"]) / f"{file}.jinja").read_text()
    model = speaker(source, SPEECHES[name].special)
    syntax, calls = model.chat.dialect.syntax, calls_for(model)
    assert syntax.name == name
    listed = [{"id": name, "function": {"name": name, "arguments": json.dumps(value)}} for name, value in calls]
    results = [{"role": "tool", "tool_call_id": name, "content": f"Result of {name}."} for name, _ in calls]
    text = model.prompt([*QUESTION, {"role": "assistant", "tool_calls": listed}, *results], tools=TOOLS)
    assert all(result["content"] in text for result in results)
    assert "a b" in text[: text.index("She said")], "the model is not shown the nested definition"

    turn = text[text.index("Go.") : text.index("Result of")]
    start = re.search(re.escape(syntax.triggers[0] or " to=") + "(?!.*Go\\.)", turn).start()
    ending = syntax.tails[0].split("$id")[-1] + syntax.closings[0] or "}"
    said = turn[start : turn.rindex(ending) + len(ending)]
    closing = model.chat.dialect.reasoning.closing if model.prompt(QUESTION).rstrip().endswith("<think>") else ""
    assert calls_of(model.play(closing + said + "<|im_end|>", tools=TOOLS).message()) == calls
