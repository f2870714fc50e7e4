"""Templates that refuse or drop a part of a conversation, as real ones do."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from engine.generation.chat import ChatTemplate, UnfitConversationError
from tests.support.vocabularies import tokenizer_of, write_vocabulary

CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"n":1}'}}
TOOLS = [{"name": "g"}]
TURN = "{{ m.role }}:{{ m.content }}"
CALLS = "{%% for c in m.tool_calls %%}({{ c.function.name }} {{ %s }}){%% endfor %%}"
AS_JSON = CALLS % "c.function.arguments | tojson"
ALTERNATING = "{% if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('Alternate') }}{% endif %}"


def chat(*turns):
    return [{"role": role, "content": content} for role, content in (turn.split(":") for turn in turns)]


def using_a_tool(call=CALL, content=None):
    calling = {"role": "assistant", "content": content, "tool_calls": [call]}
    return [*chat("user:a"), calling, {"role": "tool", "tool_call_id": "a", "content": "r"}]


def only(*roles):
    return f"{{% if m.role in {list(roles)} %}}{TURN}{{% endif %}}"


@pytest.fixture(scope="module")
def lay_out(tmp_path_factory):
    tokenizer = tokenizer_of(write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "v.gguf"))

    def text_and_notes(turn, messages, tools=None, opening=""):
        source = f"{opening}{{% for m in messages %}}{turn};{{% endfor %}}"
        file = SimpleNamespace(path=Path("v.gguf"), get={"tokenizer.chat_template": source}.get)
        prompt = ChatTemplate(file, tokenizer).lay_out(messages, tools=tools)
        return tokenizer.unmask(prompt.text), prompt.notes

    return text_and_notes


@pytest.mark.parametrize(
    ("turn", "messages", "expected"),
    [
        (TURN + AS_JSON, using_a_tool(), 'user:a;assistant:(f {"n": 1});tool:r;'),
        (
            TURN + CALLS % "c.function.arguments.items() | list",
            using_a_tool(),
            "user:a;assistant:(f [('n', 1)]);tool:r;",
        ),
        (TURN + CALLS % "'' + c.function.arguments", using_a_tool(), 'user:a;assistant:(f {"n": 1});tool:r;'),
        (
            TURN + CALLS % "c.function.arguments if c.function.arguments is string else c.function.arguments | tojson",
            using_a_tool(),
            'user:a;assistant:(f {"n":1});tool:r;',
        ),
        (TURN + AS_JSON, using_a_tool(CALL["function"]), 'user:a;assistant:(f {"n": 1});tool:r;'),
        (TURN, chat("developer:s", "model:b", "ipython:r"), "system:s;assistant:b;tool:r;"),
        (only("user", "model"), chat("user:a", "model:b"), "user:a;model:b;"),
        ("{% for p in m.content %}{{ p.text }}{% endfor %}", chat("user:a", "assistant:b"), "a;b;"),
        ("{{ '' + m.content }}", [{"role": "user", "content": [{"text": "a"}, {"text": "b"}]}], "ab;"),
        ("{{ m.content }}", [{"role": "user", "content": [{"text": "a"}, {"text": "b"}]}], "ab;"),
        ("{{ m.content | trim | tojson }}", chat('user: "a"\nb '), '"\\"a\\"\\nb";'),
        ("{{ m.thinking }}/{{ m.content }}", [{"role": "assistant", "content": "b", "reasoning": "t"}], "t/b;"),
    ],
    ids=range(12),
)
def test_another_spelling_of_the_same_conversation_needs_no_note(lay_out, turn, messages, expected):
    assert lay_out(turn, messages) == (expected, ())


@pytest.mark.parametrize(
    ("turn", "messages", "expected", "notes"),
    [
        (only("user", "assistant"), chat("system:a", "user:a"), "user:a;user:a;", ["no system message,"]),
        (
            ALTERNATING + TURN,
            chat("system:s", "user:a", "assistant:b"),
            "user:s\n\na;assistant:b;",
            ["no system message,", "alternate"],
        ),
        (
            "{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}",
            chat("system:s", "user:a", "system:t"),
            "system:s;user:a;user:t;",
            ["after the first"],
        ),
        (ALTERNATING + TURN, chat("assistant:b", "user:a"), "user:;assistant:b;user:a;", ["speak first"]),
        (TURN, using_a_tool(), 'user:a;assistant:{"name": "f", "arguments": {"n": 1}};tool:r;', ["tool calls"]),
        (
            TURN + CALLS % "''",
            using_a_tool(),
            'user:a;assistant:{"name": "f", "arguments": {"n": 1}};tool:r;',
            ["calls"],
        ),
        (only("user", "assistant") + AS_JSON, using_a_tool(), 'user:a;assistant:(f {"n": 1});user:r;', ["results"]),
        (
            "{% if not m.tool_calls %}" + TURN + "{% endif %}" + AS_JSON,
            using_a_tool(content="b"),
            'user:a;assistant:b;(f {"n": 1});tool:r;',
            ["split"],
        ),
        (
            TURN + "{{ m.tool_call_id }}" + CALLS % "c.id if c.id | length == 9 else raise_exception('Nine')" + AS_JSON,
            using_a_tool(),
            'user:a;assistant:(f 000000001)(f {"n": 1});tool:r000000001;',
            ["numbered"],
        ),
        (TURN, [{"role": "assistant", "content": "b", "reasoning_content": "t"}], "assistant:b;", ["reasoning"]),
        ("{{ m.content.split('</think>')[-1] }}", chat("assistant:<think>t</think>b"), "b;", ["a part of a message"]),
        (TURN, chat("narrator:a"), "narrator:a;", ["'narrator'"]),
    ],
    ids=range(12),
)
def test_the_least_change_is_made_and_noted(lay_out, turn, messages, expected, notes):
    text, found = lay_out(turn, messages)

    assert text == expected
    assert all(words in note for words, note in zip(notes, found, strict=True))


def test_tools_are_written_by_the_template_or_else_listed(lay_out):
    messages = chat("system:s", "user:a")
    text, (note,) = lay_out(TURN, messages, TOOLS)

    assert lay_out(TURN, messages, TOOLS, "{{ tools | tojson }}") == ('[{"name": "g"}]system:s;user:a;', ())
    assert text == 'system:s\n\nYou can call these tools:\n{"type": "function", "function": {"name": "g"}};user:a;'
    assert "no place for the tools" in note


def test_a_dropped_role_is_refused_even_when_its_words_appear_elsewhere(lay_out):
    with pytest.raises(UnfitConversationError, match=r"leaves out a message with the role 'judge'.*Change the role"):
        lay_out(only("user", "assistant"), chat("user:A or B?", "judge:A", "user:A?"))
