"""Where the values of a JSON text lie, while it is still being written. The text is in symbols, and valid so far."""

import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.serving.lexicon import as_text
from engine.serving.schemas.schema import Path


class Span(NamedTuple):
    path: Path
    member: int  # where its comma is, or would be: its key comes after that
    start: int
    end: int


@dataclass
class Container:
    start: int
    member: int  # that of its latest value
    closing: str
    steps: list[str | int] = field(default_factory=list)  # its keys or indexes so far


class Outline:
    def __init__(self, text: str = "") -> None:
        self.text = ""
        self.spans: list[Span] = []  # of whole values, in the order of their ends
        self.open: list[Container] = []
        self.expects: Literal["value", "key", "colon", "comma"] = "value"
        self.start: int | None = None  # of the key or scalar that is being written
        self.is_escaped = False
        self.firm = 0  # after this come only commas, keys and openings, which an ending may drop
        self.feed(text)

    @property
    def path(self) -> Path:
        return tuple(container.steps[-1] for container in self.open if container.steps)

    def feed(self, more: str) -> None:
        first = len(self.text)
        self.text += more
        for at, symbol in enumerate(more, first):
            if self.start is not None and self.text[self.start] == '"':
                self._in_string(symbol, at, self.start)
            elif self.start is not None and symbol not in ",]}":
                self.firm = at + 1
            else:
                self.end_scalar(at)
                self._between(symbol, at)

    def end_scalar(self, end: int) -> None:
        if self.start is not None:
            self._add(self.start, end)

    def begin_item(self) -> None:
        """Give the path its index, if the value to come is in an array."""
        if self.open and (top := self.open[-1]).closing == "]" and not top.steps:
            top.steps.append(0)

    def _in_string(self, symbol: str, at: int, start: int) -> None:
        ends, self.is_escaped = symbol == '"' and not self.is_escaped, symbol == "\\" and not self.is_escaped
        if self.expects == "value":
            self.firm = at + 1
            if ends:
                self._add(start, at + 1)
        elif ends:
            self.open[-1].steps.append(json.loads(as_text(self.text[start : at + 1])))
            self.start, self.expects = None, "colon"

    def _between(self, symbol: str, at: int) -> None:
        if symbol == ":":
            self.expects = "value"
        elif symbol == ",":
            top = self.open[-1]
            top.member, self.expects = at, "key" if top.closing == "}" else "value"
            if top.closing == "]":
                top.steps.append(len(top.steps))
        elif symbol in "]}":
            self._add(self.open.pop().start, at + 1)
        elif symbol != " ":
            self.begin_item()
            if symbol in "{[":
                self.open.append(Container(at, at + 1, "}" if symbol == "{" else "]"))
                self.expects = "key" if symbol == "{" else "value"
            else:
                self.start = at
            if not at or symbol not in '{["':
                self.firm = at + 1

    def _add(self, start: int, end: int) -> None:
        self.spans.append(Span(self.path, self.open[-1].member if self.open else 0, start, end))
        self.start, self.expects, self.firm = None, "comma", end
