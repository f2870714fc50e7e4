"""Vocabularies and small templates that speak each syntax for tools, and a way to play the model's part."""

import json
from dataclasses import dataclass

import numpy as np
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from engine.serving.chat import Chat
from engine.tokenizer import Tokenizer
from engine.tokenizer.special import SpecialTokens
from surgery.model_file import ModelFile
from tests.support.vocabularies import CONTROLS, write_vocabulary

QUESTION = [{"role": "user", "content": "Go."}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "units": {"type": "string", "enum": ["celsius", "fahrenheit"]}},
    "required": ["city", "units"],
    "additionalProperties": False,
}
# Tokens that straddle the end of a string, a value or a call, as real vocabularies have.
_STRADDLING = [
    *['{"', '":', '",', '"}', '"}}', "}}", "}]", '"]', "],", "]}", ")]", '")', '="', "':", "',", '."', "\\n", '\\"'],
    *['Ġ"', 'Ġ{"', "}}Ċ", "}Ċ", ".Ċ", ">Ċ", "Ċ</", "</", "><", "name", "parameter", "function", "arguments"],
    *["true", "Ġtrue", "false", "Ġfalse", "null", "fah", "cel", "renheit", "sius", "city", "units", ":-", "00"],
]

_GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}\
{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ "," if not loop.last }}{% endfor %}}\
{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ "," if not loop.last }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_OBJECT = '{"name": "NAME", "arguments": ARGS}'


def _members(each):
    return "{% for k, v in c.function.arguments.items() %}" + each + "{% endfor %}"


@dataclass(frozen=True)
class Speech:
    call: str  # Jinja for the call `c`, in which NAME, ARGS and BARE are short for what they say
    special: str = ""  # its special tokens, with spaces between
    before: str = ""
    between: str = ""
    after: str = ""
    macros: str = ""

    @property
    def template(self):
        calls = (
            f"{self.before}{{% for c in m.tool_calls %}}{self.call}"
            f"{{% if not loop.last %}}{self.between}{{% endif %}}{{% endfor %}}{self.after}"
        )
        for short, long in {
            "NAME": "{{ c.function.name }}",
            " ARGS": " {{ c.function.arguments | tojson }}",
            "JSON": "{{ c.function.arguments | tojson }}",
            "BARE": "{{ v if v is string else v | tojson }}",
            "\n": '{{ "\\n" }}',
        }.items():
            calls = calls.replace(short, long)
        return self.macros + chatml("{% if m.tool_calls %}" + calls + "{% endif %}")


def chatml(calls="", opening=""):
    return (
        "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + calls + "<|im_end|>{% endfor %}"
        '{% if add_generation_prompt %}<|im_start|>assistant{{ "\\n" }}' + opening + "{% endif %}"
    )


_TAGS = "<tool_call> </tool_call>"
_GLM = f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value> <|observation|>"
_DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>"
_DSML_VALUE = '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">BARE</｜DSML｜parameter>\n'
SPEECHES = {
    "gemma4": Speech(
        "<|tool_call>call:NAME{{ value(c.function.arguments) }}<tool_call|>",
        '<|tool_call> <tool_call|> <|"|> <|tool_response> <tool_response|> <|channel> <channel|>',
        macros=_GEMMA_VALUE + "{# <|channel>thought #}",
    ),
    "harmony": Speech(
        " to=functions.NAME<|channel|>commentary json<|message|>JSON",
        "<|channel|> <|message|> <|start|> <|end|> <|call|> <|return|> <|constrain|>",
        macros="{# <|channel|>analysis<|message|> #}",
    ),
    "qwen3-xml": Speech(
        "<tool_call>\n<function=NAME>\n" + _members("<parameter={{ k }}>\nBARE\n</parameter>\n")
        + "</function>\n</tool_call>",
        _TAGS, between="\n",
    ),
    "glm-4.7": Speech(
        "<tool_call>NAME" + _members("<arg_key>{{ k }}</arg_key><arg_value>BARE</arg_value>") + "</tool_call>", _GLM
    ),
    "glm-4.5": Speech(
        "<tool_call>NAME\n" + _members("<arg_key>{{ k }}</arg_key>\n<arg_value>BARE</arg_value>\n") + "</tool_call>",
        _GLM, between="\n",
    ),
    "mistral-ids": Speech("[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON", "[TOOL_CALLS] [CALL_ID] [ARGS]"),
    "mistral": Speech("[TOOL_CALLS]NAME[ARGS]JSON", "[TOOL_CALLS] [ARGS] [THINK] [/THINK]"),
    "mistral-list": Speech(_OBJECT[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS]", "[TOOL_CALLS][", ", ", "]"),
    "granite": Speech(_OBJECT, "<|tool_call|>", "<|tool_call|>[", ", ", "]"),
    "nemotron": Speech(_OBJECT, "", "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "deepseek-v3.1": Speech(
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>",
        _DEEPSEEK, "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3": Speech(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nJSON\n```<｜tool▁call▁end｜>",
        _DEEPSEEK, "<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.2": Speech(
        '<｜DSML｜invoke name="NAME">\n' + _members(_DSML_VALUE) + "</｜DSML｜invoke>\n",
        "｜DSML｜", "<｜DSML｜function_calls>\n", "", "</｜DSML｜function_calls>",
    ),
    "kimi-k2": Speech(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>JSON<|tool_call_end|>",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|> "
        "<|tool_call_argument_begin|>",
        "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>",
    ),
    "lfm2": Speech(
        "NAME(" + _members('{{ k }}={{ v | tojson if v is string else v }}{{ ", " if not loop.last }}') + ")",
        "<|tool_call_start|> <|tool_call_end|>", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>",
    ),
    "hermes": Speech(f"<tool_call>\n{_OBJECT}\n</tool_call>", _TAGS, between="\n"),
    "llama3": Speech(_OBJECT.replace("arguments", "parameters"), "<|python_tag|>"),
}  # fmt: skip


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


class Speaker:
    """A file with a vocabulary and a template, and no weights."""

    def __init__(self, path, template, special=""):
        types = dict.fromkeys(CONTROLS, TokenType.CONTROL) | {"<think>": TokenType.USER_DEFINED}
        types |= dict.fromkeys([*bytes_to_unicode().values(), *_STRADDLING, "th", "the", "Ã©"], TokenType.NORMAL)
        for at, spelling in enumerate(["</think>", *special.split()]):  # files give them either type
            types[spelling] = TokenType.CONTROL if at % 2 or spelling[0] not in "<[" else TokenType.USER_DEFINED
        table = {"tokens": list(types), "token_type": list(map(int, types.values())), "merges": ["t h", "th e"]}
        self.file = ModelFile.open(write_vocabulary(path, template=template, scores=None, **table))
        self.tokenizer = Tokenizer.of(self.file)
        self.chat = Chat(self.file, self.tokenizer)
        self._special = SpecialTokens(self.tokenizer.vocabulary.controls | self.tokenizer.vocabulary.markers)
        self._ids = {self.tokenizer.piece(token): token for token in range(len(self.tokenizer))}

    def ids(self, text):
        """The longest token each time, so that as many as can straddle a boundary."""
        ids = []
        for _, part, special in self._special.split(text):
            rest = b"" if special else part.encode()
            ids += [special] if special else []
            while rest:
                length = next(length for length in range(min(20, len(rest)), 0, -1) if rest[:length] in self._ids)
                ids, rest = [*ids, self._ids[rest[:length]]], rest[length:]
        return ids

    def prompt(self, messages, **request):
        return self.tokenizer.decode(self.chat.begin(messages, **request).prompt)

    def written(self, calls, tools):
        """The calls as the template writes them in an assistant's turn."""
        listed = [{"id": name, "function": {"name": name, "arguments": json.dumps(value)}} for name, value in calls]
        text = self.prompt([*QUESTION, {"role": "assistant", "content": None, "tool_calls": listed}], tools=tools)
        return text.split("<|im_start|>assistant\n")[1].removesuffix("<|im_end|>")

    def play(self, said, *, wants=None, checks_masks=True, messages=QUESTION, **request):
        """The reply in which the model says that text or those ids, and then runs out of budget unless it has ended.

        `wants` is given the text so far and returns logits, when the closing asks. Its stream must add up.
        """
        reply = self.chat.begin(messages, **request)
        ids, deltas = self.ids(said) if isinstance(said, str) else said, []
        for count, token in enumerate(ids):
            if reply.finished:
                assert self.tokenizer.decode(ids[count:]).strip() in ("", "<|im_end|>", "<|call|>"), "it ended early"
                break
            if checks_masks:
                masked = reply.mask(np.zeros(len(self.tokenizer), np.float32))
                assert masked[token] == 0, f"barred: {self.tokenizer.decode(ids[: count + 1])!r}"
            deltas += reply.take(token)
        return self.close(reply, ids, deltas, wants)

    def close(self, reply, ids, deltas, wants=None):
        fed = ids[:-1]
        while more := reply.close():
            assert len(fed) >= len(ids) or more[0] == ids[-1]
            fed = fed + more
            reply.settle(wants(self.tokenizer.decode(fed)) if wants else None)
        reply.deltas = deltas + reply.last_deltas()
        assert added_up(reply.deltas) == {name: value for name, value in reply.message().items() if value}
        return reply

    def liking(self, *words):
        """Logits by which the longer a beginning of one of the words a token is, the better."""
        pieces = (self.tokenizer.piece(token).strip() for token in range(len(self.tokenizer)))
        return np.array([len(p) * any(w.encode().startswith(p) for w in words) for p in pieces], np.float32)


def added_up(deltas):
    """The message that a client makes of a stream."""
    message = {"role": "assistant"}
    for delta in deltas:
        for name in delta.keys() & {"content", "reasoning_content"}:
            message[name] = message.get(name, "") + delta[name]
        for call in delta.get("tool_calls", ()):
            calls = message.setdefault("tool_calls", [])
            if call["index"] == len(calls):
                calls.append({"id": call["id"], "type": call["type"], "function": {**call["function"]}})
            else:
                calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
    return {name: value for name, value in message.items() if value}
