"""How a family spells a call's arguments, as data. Where there are several spellings, the first is the one written."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from engine.serving.schemas.schema import Json

Spellings = tuple[str, ...]
Mark = Callable[[str], str]  # applied to a syntax's own text, as against names and values

_JSON_WORDS = {"true": ("true", "True"), "false": ("false", "False"), "null": ("null", "None")}
_PYTHON_WORDS = {word: spellings[::-1] for word, spellings in _JSON_WORDS.items()}


@dataclass(frozen=True, eq=False)
class Quote:
    opening: str
    closings: Spellings
    escapes: bool = False  # whether a backslash escapes, as in JSON. If not, the text stands as it is.

    def write(self, text: str, mark: Mark) -> str:
        inside = json.dumps(text, ensure_ascii=False)[1:-1] if self.escapes else text
        return mark(self.opening) + inside + mark(self.closings[0])


@dataclass(frozen=True, eq=False)
class Notation:
    """The spelling of an object, and of the values directly in it."""

    keys: tuple[Quote, ...]
    strings: tuple[Quote, ...]
    braces: tuple[str, str] = ("", "")
    colons: Spellings = ("",)
    commas: Spellings = ("",)
    bare: Quote = field(default=Quote("", ("",)))  # around a value that is no string
    words: Mapping[str, Spellings] = field(default_factory=lambda: _JSON_WORDS)
    inner: "Notation | None" = None  # that of objects and arrays in it
    repeats: bool = False  # whether that is this one. With neither, they are JSON.
    sorts_keys: bool = False

    @property
    def nested(self) -> "Notation | None":
        return self if self.repeats else self.inner


def write(notation: Notation | None, container: Json, mark: Mark) -> str:
    """None is JSON."""
    if notation is None:
        return json.dumps(container, ensure_ascii=False)
    comma = mark(notation.commas[0])
    if isinstance(container, list):
        return "[" + comma.join(_value(notation, item, mark) for item in container) + "]"
    keys = sorted(container, key=str.lower) if notation.sorts_keys else container
    members = (
        notation.keys[0].write(key, mark) + mark(notation.colons[0]) + _value(notation, container[key], mark)
        for key in keys
    )
    return mark(notation.braces[0]) + comma.join(members) + mark(notation.braces[1])


def _value(notation: Notation, value: Json, mark: Mark) -> str:
    if isinstance(value, str):
        return notation.strings[0].write(value, mark)
    if isinstance(value, dict | list):
        return notation.bare.write(write(notation.nested, value, mark), mark)
    text = json.dumps(value)
    return notation.bare.write(notation.words.get(text, (text,))[0], mark)


def tagged(key: Quote, value: Quote, *, python_words: bool = False) -> Notation:
    """Each argument is between tags. A string stands bare there, and any other value is JSON."""
    return Notation((key,), (value,), bare=value, words=_PYTHON_WORDS if python_words else _JSON_WORDS)


GEMMA = Notation(
    keys=(Quote("", (":",)),),
    strings=(Quote('<|"|>', ('<|"|>',)),),
    braces=("{", "}"),
    commas=(",", ", "),
    repeats=True,
    sorts_keys=True,
)

_PYTHON_QUOTES = (Quote('"', ('"',), escapes=True), Quote("'", ("'",), escapes=True))
_PYTHON_LITERAL = Notation(
    _PYTHON_QUOTES, _PYTHON_QUOTES, ("{", "}"), (": ", ":"), (", ", ","), words=_PYTHON_WORDS, repeats=True
)
PYTHON = replace(
    _PYTHON_LITERAL, keys=(Quote("", ("=",)),), braces=("(", ")"), colons=("",), repeats=False, inner=_PYTHON_LITERAL
)
