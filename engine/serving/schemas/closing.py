"""Ending a JSON text that was cut, so that it is valid under its schema, and saying which values that touched."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from engine.serving.schemas import examples
from engine.serving.schemas.matcher import SchemaMatcher
from engine.serving.schemas.outline import Outline, Span
from engine.serving.schemas.schema import Json, Path, pointer

How = Literal["cut", "filled", "settled"]

LONGEST_ENDING = 32 << 10
_MOST_QUESTIONS = 100_000  # of the matcher, which takes some microseconds for each
_MOST_GUESSES = 300
_LONGEST_EXPONENT_FORM = 26
_FILLERS = [
    *" 0aA123456789",
    *(chr(byte) for byte in range(0x21, 0xF5) if byte not in b'"\\'),
    *(f"\\{letter}" for letter in 'n"\\trbf'),
]


class Fork(NamedTuple):
    """The text can go on in each of these ways, and the model is to say which."""

    text: str
    ways: list[str]


@dataclass(frozen=True)
class Closed:
    text: str
    changes: dict[str, How]  # by JSON Pointer


class _StuckError(Exception):
    pass


def close(matcher: SchemaMatcher, text: str, sure: int) -> Generator[Fork, int | None, Closed | None]:
    """Yields each choice, and is sent the index of the way, or None. Returns None if no ending was found.

    The model is known to have written `text[:sure]`, and what of that is firm is kept.
    """
    closer = _Closer(matcher, text)
    try:
        yield from closer.run()
    except _StuckError:
        return None
    outline, cut = closer.outline, sure
    for span in _unbegun(outline, Outline(text[:sure]).firm, len(text)):
        is_chosen = span.path in closer.settled and ":" in text[span.member : sure]  # the model wrote its key too
        rest = outline.text[span.end :]
        without = outline.text[: span.member] + (rest if outline.text[span.member] == "," else rest.removeprefix(", "))
        if not is_chosen and matcher.accepts(without):
            outline, sure, cut = Outline(without), min(sure, span.member), -1
            break
    return Closed(outline.text, dict(_changes(matcher, outline, sure, cut, closer.settled)))


def _unbegun(outline: Outline, firm: int, written: int) -> list[Span]:
    """The members that the model came to but gave no value, outermost first. Better none than one made up."""
    return sorted(
        (span for span in outline.spans if span.path and firm <= span.member < written), key=lambda s: s.start
    )


def _changes(
    matcher: SchemaMatcher, outline: Outline, sure: int, cut: int, settled: set[Path]
) -> Iterator[tuple[str, How]]:
    """A number that ends at `cut` may have had more digits."""
    text = outline.text
    for path, _, start, end in sorted(outline.spans, key=lambda span: span.start):
        first = text[start]
        if end == cut and first in "-0123456789" and any(matcher.allows(text[:end] + more) for more in "0123456789.e"):
            yield pointer(path), "settled" if path in settled else "cut"
        elif end <= sure:
            continue
        elif path in settled:
            yield pointer(path), "settled"
        elif first not in "{[":
            yield pointer(path), "cut" if start + (first == '"') < sure else "filled"
        elif start < sure or not path:
            if set(matcher.next_bytes(text[: end - 1])) & set(',"{[-0123456789tfn' if end == start + 2 else ","):
                yield pointer(path), "cut"
        elif end == start + 2:
            yield pointer(path), "filled"


class _Closer:
    def __init__(self, matcher: SchemaMatcher, text: str) -> None:
        self.outline = Outline(text)
        self.settled: set[Path] = set()
        self._matcher = matcher
        self._longest = len(text) + LONGEST_ENDING
        self._last_question = matcher.questions + _MOST_QUESTIONS
        self._taken: dict[int, list[str]] = defaultdict(list)  # the ways taken in each container, by its start

    def run(self) -> Generator[Fork, int | None, None]:
        outline = self.outline
        while outline.open or outline.expects != "comma":
            self._check(outline.text)
            top = outline.open[-1] if outline.open else None
            may_end = top and (outline.expects == "comma" or top.start == len(outline.text) - 1)
            if top and may_end and self._allows(top.closing):
                outline.feed(top.closing)
            elif outline.expects in ("comma", "colon"):
                outline.feed("," if outline.expects == "comma" else ":")
            elif outline.start is None and outline.text.endswith((",", ":")):
                outline.feed(" ")
            elif outline.is_escaped:
                outline.feed(self._first(list('\\n"trbf/u')))
            elif outline.expects == "key":
                outline.feed(self._key())
            else:
                outline.begin_item()
                outline.feed((yield from self._value()))
                if outline.start is not None and self._is_whole(""):
                    outline.end_scalar(len(outline.text))

    @property
    def _begun(self) -> str:
        return "" if self.outline.start is None else self.outline.text[self.outline.start :]

    def _key(self) -> str:
        top, begun = self.outline.open[-1], self._begun
        schemas = self._matcher.schema.at(self.outline.path[: len(self.outline.open) - 1])
        required, declared = ([name for s in schemas for name in s.get(key, ())] for key in ("required", "properties"))
        for names in (required, declared, [f"{len(top.steps)}"]):
            keys = (examples.spelt(name) for name in names if name not in top.steps)
            if ways := [key for key in keys if key.startswith(begun) and self._allows(key[len(begun) :])]:
                return self._least_taken(ways)[len(begun) :]
        patterns = [pattern for schema in schemas for pattern in schema.get("patternProperties", ())]
        return self._search(examples.string_endings(patterns, ())) if begun else '"'

    def _value(self) -> Generator[Fork, int | None, str]:
        """All of a value, or else its opening."""
        path, begun = self.outline.path, self._begun
        schemas = self._matcher.schema.at(path)
        is_listed = examples.are_all_listed(schemas)
        ways = self._endings(examples.listed(schemas))
        if not is_listed and len(begun) > 1 and self._is_whole('"' if begun.startswith('"') else ""):
            ways = []
        if len(ways) > 1:
            text = self.outline.text
            choice = Fork(text, [way + (self._matcher.ends_value(text + way) or "") for way in ways])
            asked = self._matcher.questions
            chosen = yield choice
            self._last_question += self._matcher.questions - asked  # settling has limits of its own
            if chosen is not None:
                self.settled.add(path)
                self._taken[self.outline.open[-1].start if self.outline.open else 0].append(ways[chosen])
                return ways[chosen]
        elif ways and is_listed:
            self.settled.add(path)
            return ways[0]
        if not begun.strip('"') and (defaults := self._endings(examples.defaults(schemas))):
            return defaults[0]
        if ways:
            return "null" if "null" in ways and not begun else self._least_taken(ways)
        return self._plain(schemas, begun)

    def _plain(self, schemas: list[Json], begun: str) -> str:
        if begun.startswith('"'):
            patterns, formats = ([s[key] for s in schemas if key in s] for key in ("pattern", "format"))
            return self._search(examples.string_endings(patterns, formats))
        if ways := self._endings([begun, "null", *examples.numbers(schemas, begun), "false", "true"]):
            return ways[0]
        if begun:
            return self._with_exponent() or self._search(["", *"0123456789"])
        if scalar := next(filter(self._allows, '"0123456789-'), None):
            return scalar
        return self._least_taken(list(filter(self._allows, "[{")))

    def _with_exponent(self) -> str | None:
        """The rest of a number that an exponent brings within its bounds, as it does 7 under a maximum of 1."""
        rest = ""
        while len(rest) < _LONGEST_EXPONENT_FORM and not self._is_whole(rest):
            if not (more := next((more for more in "e-.1234567890" if self._allows(rest + more)), None)):
                return None
            rest += more
        return rest if "e" in (self._begun + rest).lower() and self._is_whole(rest) else None

    def _endings(self, values: list[str]) -> list[str]:
        """What is left to write of those values that fit."""
        begun = self._begun
        rests = (value[len(begun) :] for value in values if value and value.startswith(begun))
        return list(filter(self._is_whole, rests))

    def _search(self, endings: list[str]) -> str:
        """Add filler until one of the endings fits: the plainest filler, or else one that has not been tried there."""
        is_string = self._begun.startswith('"')
        fits = self._allows if is_string else self._is_whole
        tried: Counter[tuple[str, str]] = Counter()
        least = max((s.get("minLength", 0) for s in self._matcher.schema.at(self.outline.path)), default=0)
        for is_plain in (True, False):
            filler = ""
            for count in range(int(least) + (_MOST_GUESSES if is_string or not is_plain else 20)):
                self._check(self.outline.text + filler)
                for ending in endings if count < 40 or count >= least - 1 else ():
                    if fits(filler + ending):
                        return filler + ending
                if is_plain:
                    more = next((more for more in _FILLERS if self._fills(filler + more, is_string)), None)
                else:
                    state = self._matcher.next_bytes(self.outline.text + filler)
                    ways = (m for m in _FILLERS if m[0] in state and self._fills(filler + m, is_string))
                    more = min(ways, key=lambda way: tried[state, way], default=None)
                    tried[state, more or ""] += 1
                if more is None:
                    break
                filler += more
        raise _StuckError

    def _least_taken(self, ways: list[str]) -> str:
        """One that no enclosing container took, if there is such, so that a recursive schema comes to an end."""
        if not ways:
            raise _StuckError
        starts = [0, *(container.start for container in self.outline.open[1:])]
        way = min(ways, key=lambda way: sum(way in self._taken[start] for start in starts))
        self._taken[starts[-1]].append(way)
        return way

    def _first(self, ways: list[str]) -> str:
        if (way := next(filter(self._allows, ways), None)) is None:
            raise _StuckError
        return way

    def _allows(self, more: str) -> bool:
        return self._matcher.allows(self.outline.text + more)

    def _fills(self, more: str, is_string: bool) -> bool:
        return (is_string or more[-1] not in ",]}") and self._allows(more)

    def _is_whole(self, more: str) -> bool:
        """Whether the value ends there. In a string, a comma proves nothing."""
        is_in_string = self._begun.startswith('"') and not more
        return (
            not is_in_string and self._allows(more) and self._matcher.ends_value(self.outline.text + more) is not None
        )

    def _check(self, text: str) -> None:
        if len(text) > self._longest or self._matcher.questions > self._last_question or len(self.outline.open) > 100:
            raise _StuckError
