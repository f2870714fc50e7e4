"""The nodes that read a value in some notation and keep it as JSON. Each knows the node that comes after the value."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from engine.serving.lexicon import ESCAPES, FIRST_SPECIAL, Trie
from engine.serving.schemas.matcher import SchemaMatcher
from engine.serving.syntax.notation import Notation, Quote, Spellings
from engine.serving.syntax.reading import Edge, Node

_IN_NUMBERS = "-+.0123456789eE"
_DEEPEST = 64  # containers. A model that opens them without end would write what no parser reads.


def arguments(matcher: SchemaMatcher, notation: Notation | None, then: Node) -> Node:
    """An object in that notation. None is JSON."""
    if notation is None:
        return _Mark(matcher, then=_Json(matcher, then, depth=1), spellings=("{",), adds="{")
    return _Mark(matcher, _Members(matcher, then, notation, True), notation.braces[:1], "{")


def document(matcher: SchemaMatcher, then: Node) -> Node:
    """Any value, in JSON."""
    return _Json(matcher, then)


@dataclass(frozen=True)
class _Inside(Node):
    matcher: SchemaMatcher
    then: Node

    @property
    def _enclosing(self) -> int:
        node, count = self.then, 0
        while isinstance(node, _Inside):
            node, count = node.then, count + isinstance(node, _Members)
        return count

    def _move(self, text: str, node: Node, adds: str = "", *, commits: bool = False) -> Edge:
        return Edge(self.matcher.lexicon.literal(text), node, adds, commits)


@dataclass(frozen=True)
class _Mark(_Inside):
    spellings: Spellings
    adds: str = ""
    commits: bool = False

    def moves(self, text: str) -> Iterator[Edge]:
        return (self._move(spelling, self.then, self.adds, commits=self.commits) for spelling in self.spellings)


@dataclass(frozen=True)
class _Json(_Inside):
    """JSON as it is. The matcher knows its grammar, so this only finds its end."""

    depth: int = 0
    is_quoted: bool = False
    is_escaped: bool = False
    is_open = True

    def moves(self, text: str) -> Iterator[Edge]:
        if not self.depth and not self.is_quoted and self.matcher.accepts(text):
            yield Edge("", self.then)

    def eat(self, symbol: str, text: str) -> tuple[Node, str] | None:
        if symbol >= FIRST_SPECIAL:
            return None
        depth, is_quoted = self.depth, self.is_quoted
        if self.is_escaped:
            pass
        elif symbol == '"':
            is_quoted = not is_quoted
        elif not is_quoted and symbol in "{[]}":
            depth += 1 if symbol in "{[" else -1
        if depth > _DEEPEST:
            return None
        if not depth and not is_quoted and symbol in '"]}':
            return self.then, symbol
        return _Json(self.matcher, self.then, depth, is_quoted, symbol == "\\" and not self.is_escaped), symbol

    def tokens(self, text: str) -> tuple[np.ndarray, Trie | None]:
        brackets = r"([\]}].|[\[{])" if self.depth > _DEEPEST // 2 else r"[\]}]."
        may_leave, trie = self.matcher.lexicon.matching(f'".*{brackets}' if self.is_quoted else brackets)
        return self.matcher.tokens(text) & ~may_leave, trie


@dataclass(frozen=True)
class _Members(_Inside):
    """In an object or an array, at its start or after a value."""

    notation: Notation
    is_object: bool
    is_first: bool = True

    def moves(self, text: str) -> Iterator[Edge]:
        matcher, notation = self.matcher, self.notation
        closing = notation.braces[1] if self.is_object else "]"
        yield self._move(closing, self.then, "}" if self.is_object else "]", commits=True)
        member: Node = _Argument(matcher, replace(self, is_first=False), notation)
        if self.is_object:
            member = _Quoted(matcher, _Mark(matcher, member, notation.colons, ": "), notation.keys)
        if self.is_first:
            yield Edge("", member)
        for comma in () if self.is_first else notation.commas:
            yield self._move(comma, member, ", ", commits=comma.endswith(" "))  # or a bare key would take the space


@dataclass(frozen=True)
class _Argument(_Inside):
    """Where a string stands bare, `12` and `null` are strings only if the schema allows nothing else."""

    notation: Notation

    def moves(self, text: str) -> Iterator[Edge]:
        bare = self.notation.bare
        ending = _Mark(self.matcher, self.then, bare.closings, commits=True)
        if not bare.opening or any(self.matcher.allows(text + first) for first in "{[tfn-0123456789"):
            yield self._move(bare.opening, _Bare(self.matcher, ending, self.notation))
        yield Edge("", _Quoted(self.matcher, self.then, self.notation.strings))


@dataclass(frozen=True)
class _Bare(_Inside):
    notation: Notation

    def moves(self, text: str) -> Iterator[Edge]:
        matcher, nested = self.matcher, self.notation.nested
        for word, spellings in self.notation.words.items():
            yield from (self._move(spelling, self.then, word) for spelling in spellings)
        for bracket in "{[" if self._enclosing < _DEEPEST else "":
            inside = _Members(matcher, self.then, nested, bracket == "{") if nested else _Json(matcher, self.then, 1)
            yield Edge(bracket, inside, bracket)
        yield from (Edge(first, _Number(matcher, self.then), first) for first in "-0123456789")


@dataclass(frozen=True)
class _Number(_Inside):
    is_open = True

    def moves(self, text: str) -> Iterator[Edge]:
        if self.matcher.ends_value(text) is not None:
            yield Edge("", self.then)

    def eat(self, symbol: str, text: str) -> tuple[Node, str] | None:
        return (self, symbol) if symbol in _IN_NUMBERS else None

    def tokens(self, text: str) -> tuple[np.ndarray, None]:
        return self.matcher.tokens(text) & self.matcher.lexicon.matching(rf"\A[{_IN_NUMBERS}]+\Z")[0], None


@dataclass(frozen=True)
class _Quoted(_Inside):
    quotes: tuple[Quote, ...]

    def moves(self, text: str) -> Iterator[Edge]:
        return (self._move(quote.opening, _String(self.matcher, self.then, quote), '"') for quote in self.quotes)


@dataclass(frozen=True)
class _String(_Inside):
    quote: Quote
    is_escaped: bool = False  # a backslash has been read, and is not in the text yet
    is_open = True

    def moves(self, text: str) -> Iterator[Edge]:
        for closing in () if self.is_escaped else self.quote.closings:
            yield self._move(closing, self.then, '"', commits=True)

    def eat(self, symbol: str, text: str) -> tuple[Node, str] | None:
        if symbol >= FIRST_SPECIAL:
            return None
        if self.is_escaped:
            return replace(self, is_escaped=False), symbol if symbol == "'" else "\\" + symbol
        if self.quote.escapes and symbol == "\\":
            can_go_on = self.matcher.allows(text + "\\") or self.matcher.allows(text + "'")
            return (replace(self, is_escaped=True), "") if can_go_on else None
        return None if self.quote.escapes and symbol in self.quote.closings else (self, symbol.translate(ESCAPES))

    def tokens(self, text: str) -> tuple[np.ndarray, Trie | None]:
        if not self.quote.escapes:
            return self.matcher.tokens(text, escaped=True), None
        may_leave, trie = self.matcher.lexicon.matching(rf"[{self.quote.closings[0]}\\]")
        inside = self.matcher.tokens(text + "\\") if self.is_escaped else self.matcher.tokens(text, escaped=True)
        return inside & ~may_leave, trie
