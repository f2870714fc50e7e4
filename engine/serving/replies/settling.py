"""Letting the model make a choice that its budget did not reach: the text up to it is written in its own syntax."""

import json
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress

import numpy as np

from engine.serving.lexicon import Lexicon, shared_start
from engine.serving.schemas.closing import Fork
from engine.serving.syntax.reading import Part, Place, advance, expand, step

MOST_ROUNDS = 32  # of logits for one reply
MOST_TOKENS = 1024  # that are added to reach them
_MOST_WAYS = 4000  # that are spelt out, over all choices


def reach(places: Sequence[Place], part: Part) -> tuple[str, Place] | None:
    """The markup that leads from one of the places into a part, and where it ends."""
    waiting = deque(("", place) for place in places)
    while waiting:
        symbols, place = waiting.popleft()
        for ahead in expand([place]):
            if ahead.part is part:
                return (symbols, place) if place.part is part else (symbols, ahead)
            if ahead.due and ahead.part.matcher is None:
                waiting.append((symbols + ahead.due, ahead._replace(due="")))
    return None


class Settler:
    def __init__(self, lexicon: Lexicon, places: Sequence[Place], part: Part, unfed: list[int]) -> None:
        """`unfed` are the tokens that led to the places, but that the model has not been given yet."""
        self._lexicon, self._places, self._part, self._unfed = lexicon, list(places), part, unfed
        self._rounds, self._room, self._ways = MOST_ROUNDS, MOST_TOKENS, _MOST_WAYS

    def choose(self, choice: Fork) -> Generator[list[int], np.ndarray | None, int | None]:
        """The way that greedy decoding would take, or None if the model cannot be asked.

        Yields tokens to append, and is sent the logits after them.
        """
        self._ways -= len(choice.ways)
        if not self._rounds or self._ways < 0 or (lead := self._spell(self._places, choice.text)) is None:
            return None
        places = advance(self._places, lead)
        spelt = ((index, self._spell(places, choice.text + way)) for index, way in enumerate(choice.ways))
        rests = {index: lead + symbols for index, symbols in spelt if symbols is not None}
        while len(set(rests.values())) > 1:
            ids = self._forced(list(rests.values()))
            if not self._rounds or len(ids) > self._room or not self._unfed + ids:
                return None
            rests = self._append(ids, rests)
            self._rounds, self._room, unfed, self._unfed = self._rounds - 1, self._room - len(ids), self._unfed, []
            logits = yield unfed
            tokens = sorted({token for rest in rests.values() for token, _ in self._lexicon.trie.beginning(rest)})
            if "" in rests.values():  # one way is a whole document that another continues
                tokens += self._lexicon.tokenizer.stop_ids
            if logits is None or not tokens or np.isnan(logits[tokens]).any():
                self._rounds = 0
                return None
            if (best := tokens[int(logits[tokens].argmax())]) in self._lexicon.tokenizer.stop_ids:
                return next(index for index, rest in rests.items() if not rest)
            rests = self._append([best], rests)
        return next(iter(rests), None)

    def _forced(self, rests: list[str]) -> list[int]:
        """The tokens of what all ways share, less the last if some token would reach from there into one way."""
        shared = shared_start(rests)
        if not (ids := self._lexicon.ids(shared)):
            return ids
        last = len(self._lexicon.symbols(ids[-1]))
        lengths = (length for rest in rests for _, length in self._lexicon.trie.beginning(rest[len(shared) - last :]))
        return ids[:-1] if max(lengths, default=0) > last else ids

    def _append(self, ids: list[int], rests: dict[int, str]) -> dict[int, str]:
        symbols = "".join(map(self._lexicon.symbols, ids))
        self._unfed = self._unfed + ids
        self._places = advance(self._places, symbols)
        return {index: rest[len(symbols) :] for index, rest in rests.items() if rest.startswith(symbols)}

    def _spell(self, places: Sequence[Place], target: str) -> str | None:
        """The symbols that make the part's text begin with `target`."""
        for place in places:
            if found := reach([place], self._part):
                symbols, ahead = found
                while self._agrees(ahead, target):
                    if self._has_reached(ahead, target):
                        return symbols
                    if not (taken := next(self._steps(ahead, target), None)):
                        break
                    symbols, ahead = symbols + taken[0], taken[1]
        return None

    def _steps(self, place: Place, target: str) -> Iterator[tuple[str, Place]]:
        """Those that bring the text nearer come first."""
        length = len(place.text_of(self._part) or "")
        ahead = [other for other in expand([place]) if self._agrees(other, target)]
        yield from (("", other) for other in ahead if self._has_reached(other, target))
        markup = [(other.due, other._replace(due="", added=0)) for other in ahead if other.due]
        markup.sort(key=lambda taken: -len(taken[1].text_of(self._part) or ""))
        yield from (taken for taken in markup if len(taken[1].text_of(self._part) or "") > length)
        for other in (other for other in ahead if not other.due and other.part is self._part):
            for symbols in _spellings(target[len(other.text) :]):
                stepped = [other]
                for symbol in symbols:
                    stepped = step(stepped, symbol)
                if stepped and len(stepped[0].text) > len(other.text) and self._agrees(stepped[0], target):
                    yield symbols, stepped[0]
        yield from (taken for taken in markup if taken[1].part is self._part)

    def _has_reached(self, place: Place, target: str) -> bool:
        return len(place.text_of(self._part) or "") - place.added >= len(target)

    def _agrees(self, place: Place, target: str) -> bool:
        text = place.text_of(self._part)
        return text is not None and (target.startswith(text) or text.startswith(target))


def _spellings(rest: str) -> Iterator[str]:
    """How the start of some JSON may be written: as it is, or in a bare string without its escape."""
    if rest.startswith("\\"):
        escape = rest[: 6 if rest.startswith("\\u") else 2]
        with suppress(ValueError):
            yield json.loads(f'"{escape}"')
        yield escape
    yield rest[:1]
