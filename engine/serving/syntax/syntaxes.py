"""Each family's way of writing calls and reasoning, as data. Of several spellings, the first is the one written.

A marker is read as a special token where the vocabulary has one of that spelling, and else as text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.serving.schemas.schema import Json
from engine.serving.syntax import notation
from engine.serving.syntax.notation import GEMMA, PYTHON, Mark, Notation, Quote, Spellings, tagged


class Call(NamedTuple):
    name: str
    arguments: Json
    number: int  # among the conversation's calls, from 0


@dataclass(frozen=True, eq=False)
class Syntax:
    """Calls are `trigger opening (head arguments tail) between (head arguments tail) ... closing`.

    A head has `$name` once. Heads and tails may have `$id` and `$number`.
    """

    name: str
    triggers: Spellings  # once one is written, a call must follow
    heads: Spellings
    tails: Spellings = ("",)
    notation: Notation | None = None  # None is JSON
    openings: Spellings = ("",)
    betweens: Spellings = ()  # none if a message holds one call
    closings: Spellings = ("",)
    follows_text: bool = True  # whether a trigger counts after the start of the reply
    id_format: str = "call{number:05}"  # the ids that the model sees. Mistral's templates want nine characters.
    ends: Spellings = ()  # tokens that end a turn, though a file may not say so
    sign: str = ""  # in the template or among the special tokens, this shows the syntax where past calls cannot

    def id(self, name: str, number: int) -> str:
        return self.id_format.format(name=name, number=number)

    def numbered(self, text: str, number: int) -> str:
        return text.replace("$id", self.id("", number)).replace("$number", str(number))

    def write(self, calls: Sequence[Call], mark: Mark = str) -> str:
        def written(call: Call) -> str:
            head, tail = (self.numbered(mark(text), call.number) for text in (self.heads[0], self.tails[0]))
            return head.replace("$name", call.name) + notation.write(self.notation, call.arguments, mark) + tail

        between = mark(self.betweens[0]) if self.betweens else "\n"
        return mark(self.triggers[0] + self.openings[0]) + between.join(map(written, calls)) + mark(self.closings[0])


@dataclass(frozen=True, eq=False)
class Reasoning:
    opening: str
    closing: str
    answers: Spellings = ("",)  # what comes before the content
    aside: str = ""  # opens content that comes before a call, and ends as reasoning does
    inside: str = ""  # the spacing that templates write on both sides of it, and after its closing
    after: str = ""


_NAMED = ('{"name": "$name", "arguments": ', '{"name":"$name","arguments":')


def _listed(name: str, triggers: Spellings, closing: str = "") -> Syntax:
    """A JSON list of objects with a name and arguments."""
    return Syntax(name, triggers, _NAMED, ("}",), openings=("[",), betweens=(", ", ","), closings=("]" + closing,))


def _each_tagged(name: str, heads: Spellings, tails: Spellings, arguments: Notation | None = None) -> Syntax:
    return Syntax(name, ("<tool_call>",), heads, tails, arguments, betweens=("\n<tool_call>", "<tool_call>"))


HERMES = replace(
    _each_tagged("hermes", (*("\n" + head for head in _NAMED), *_NAMED), ("}\n</tool_call>", "}</tool_call>")),
    sign="<tool_call>",
)
_MISTRAL = Syntax("mistral", ("[TOOL_CALLS]",), ("$name[ARGS]",), betweens=("[TOOL_CALLS]",))
_GLM_VALUE = Quote("<arg_value>", ("</arg_value>",))
_GLM_ENDS = ("<|observation|>", "<|user|>")
_DEEPSEEK = Syntax(
    "deepseek-v3.1",
    ("<｜tool▁calls▁begin｜>",),
    ("<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",),
    ("<｜tool▁call▁end｜>",),
    betweens=("", "\n"),
    closings=("<｜tool▁calls▁end｜>",),
)
_DSML_END = ("</｜DSML｜parameter>",)
_HARMONY_TYPES = (" json", " <|constrain|>json", "<|constrain|>json", "")

# Where two fit a template equally well, the earlier is taken.
SYNTAXES = (
    Syntax(
        "gemma4", ("<|tool_call>",), ("call:$name",), ("<tool_call|>",), GEMMA,
        betweens=("<|tool_call>",), ends=("<|tool_response>",), sign="<|tool_call>",
    ),
    Syntax(
        "harmony", ("",),
        (
            *(f" to=functions.$name<|channel|>commentary{kind}<|message|>" for kind in _HARMONY_TYPES),
            *(f"<|channel|>commentary to=functions.$name{kind}<|message|>" for kind in _HARMONY_TYPES),
        ),
        follows_text=False, ends=("<|call|>", "<|return|>", "<|end|>"), sign="<|constrain|>",
    ),
    _each_tagged(
        "qwen3-xml", ("\n<function=$name>",), ("\n</function>\n</tool_call>",),
        tagged(Quote("\n<parameter=", (">",)), Quote("\n", ("\n</parameter>", "</parameter>")), python_words=True),
    ),
    replace(
        _each_tagged("glm-4.7", ("$name",), ("</tool_call>",), tagged(Quote("<arg_key>", ("</arg_key>",)), _GLM_VALUE)),
        betweens=("<tool_call>", "\n<tool_call>"), ends=_GLM_ENDS,
    ),
    replace(
        _each_tagged(
            "glm-4.5", ("$name",), ("\n</tool_call>",), tagged(Quote("\n<arg_key>", ("</arg_key>\n",)), _GLM_VALUE)
        ),
        ends=_GLM_ENDS,
    ),
    replace(_MISTRAL, name="mistral-ids", heads=("$name[CALL_ID]$id[ARGS]",)),
    _MISTRAL,
    replace(_listed("mistral-list", ("[TOOL_CALLS]",)), openings=("[", " ["), tails=(', "id": "$id"}', "}")),
    replace(_listed("granite", ("<|tool_call|>", "<tool_call>")), sign="<|tool_call|>"),
    replace(_listed("nemotron", ("<TOOLCALL>",), "</TOOLCALL>"), sign="<TOOLCALL>"),
    _DEEPSEEK,
    replace(
        _DEEPSEEK, name="deepseek-v3", heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",),
        tails=("\n```<｜tool▁call▁end｜>",), betweens=("\n", ""), sign="<｜tool▁calls▁begin｜>",
    ),
    Syntax(
        "deepseek-v3.2", ("<｜DSML｜function_calls>",), ('\n<｜DSML｜invoke name="$name">',), ("\n</｜DSML｜invoke>",),
        Notation(
            (Quote('\n<｜DSML｜parameter name="', ('" string="',)),), (Quote('true">', _DSML_END),),
            bare=Quote('false">', _DSML_END),
        ),
        betweens=("",), closings=("\n</｜DSML｜function_calls>",),
    ),
    Syntax(
        "kimi-k2", ("<|tool_calls_section_begin|>",),
        ("<|tool_call_begin|>functions.$name:$number<|tool_call_argument_begin|>",), ("<|tool_call_end|>",),
        betweens=("",), closings=("<|tool_calls_section_end|>",), id_format="functions.{name}:{number}",
        sign="<|tool_calls_section_begin|>",
    ),
    Syntax(
        "lfm2", ("<|tool_call_start|>",), ("$name",), notation=PYTHON,
        openings=("[",), betweens=(", ", ","), closings=("]<|tool_call_end|>",), sign="<|tool_call_start|>",
    ),
    HERMES,
    Syntax(
        "llama3", ('{"name": "', '<|python_tag|>{"name": "', '{"type": "function", "name": "'),
        ('$name", "parameters": ',), ("}",), follows_text=False,
    ),
)  # fmt: skip

# The first whose opening is in the template, or else is a special token.
REASONINGS = (
    Reasoning(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        aside="<|channel|>commentary<|message|>",
    ),
    Reasoning("<|channel>thought", "<channel|>", inside="\n"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<think>", "</think>", inside="\n", after="\n\n"),
)
