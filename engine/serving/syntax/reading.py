"""Reading a reply symbol by symbol, which both parses it and says which tokens can come next.

A syntax is a graph of nodes. Text can be ambiguous for a while (a newline in a bare string may begin its closing tag),
so a reading is a list of places, the likeliest first. A move that *commits* ends its rivals once it is spelt out.
Arguments are kept as JSON however the model spells them, so that one matcher holds every syntax to the schema.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from engine.serving.lexicon import Lexicon, Trie, shared_start
from engine.serving.schemas.matcher import SchemaMatcher

# A walk that could go through most of the vocabulary (a comma, then any key) stops here, and bars the longer tokens.
_MOST_STEPS = 4000


@dataclass(frozen=True, eq=False)
class Part:
    """A stretch of the reply that goes to one place in the message. With a matcher, it is JSON."""

    field: Literal["reasoning_content", "content", "tool_calls", ""]
    matcher: SchemaMatcher | None = None
    name: str = ""

    def allows(self, text: str) -> bool:
        return self.matcher is None or self.matcher.allows(text)


MARKUP = Part("")


class Edge(NamedTuple):
    symbols: str
    node: "Node"
    adds: str = ""  # to the part's text
    commits: bool = False
    begins: Part | None = None


class Node:
    is_open = False  # whether it takes symbols itself, besides those of its moves
    is_prose = False
    may_stop = False

    def moves(self, text: str) -> Iterable[Edge]:
        return ()

    def eat(self, symbol: str, text: str) -> "tuple[Node, str] | None":
        """Where the symbol leads, and what it adds to the text."""
        return None

    def tokens(self, text: str) -> tuple[np.ndarray, Trie | None] | None:
        """Those that it can eat whole, as bool [vocabulary], and those that may lead out of it and must be tried."""
        return None


class Place(NamedTuple):
    node: Node
    due: str = ""  # the rest of the move that leads there
    commits: bool = False
    rank: int = 0  # how many commitments lie behind it
    earlier: tuple[tuple[Part, str], ...] = ()
    part: Part = MARKUP
    text: str = ""
    added: int = 0  # how much of the text is that move's

    @property
    def parts(self) -> tuple[tuple[Part, str], ...]:
        return (*self.earlier, (self.part, self.text))

    def text_of(self, part: Part) -> str | None:
        return next((text for other, text in reversed(self.parts) if other is part), None)


class Written(NamedTuple):
    part: Part
    text: str
    is_whole: bool


def expand(places: Iterable[Place]) -> Iterator[Place]:
    """The places that wait for a symbol."""
    for place in places:
        if place.due:
            yield place
            continue
        for symbols, node, adds, commits, begins in place.node.moves(place.text):
            earlier, part, text = (place.parts, begins, "") if begins else (place.earlier, place.part, place.text)
            if not adds or part.allows(text + adds):
                moved = Place(
                    node, symbols, commits, place.rank, earlier, part, text + adds, len(adds) if symbols else 0
                )
                yield from expand([moved])
        if place.node.is_open:
            yield place


def step(expanded: Iterable[Place], symbol: str) -> list[Place]:
    stepped = []
    for node, due, commits, rank, earlier, part, text, added in expanded:
        if due == symbol:
            stepped.append(Place(node, "", False, rank + commits, earlier, part, text))
        elif due.startswith(symbol):
            stepped.append(Place(node, due[1:], commits, rank, earlier, part, text, added))
        elif not due and (eaten := node.eat(symbol, text)) and part.allows(text + eaten[1]):
            stepped.append(Place(eaten[0], "", False, rank, earlier, part, text + eaten[1]))
    return stepped


def advance(places: Sequence[Place], symbols: str) -> list[Place]:
    """After one token. Rivals are ended only then, so a token that a mask allowed always leaves a place."""
    for symbol in symbols:
        places = step(expand(places), symbol)
    rank = max((place.rank for place in places), default=0)
    kept: dict[tuple[Node, str, Part], Place] = {}
    for place in places:
        if place.rank == rank:
            kept.setdefault((place.node, place.due, place.part), place)
    return list(kept.values())


def agreed(places: Sequence[Place]) -> list[Written]:
    """What has been written on any reading."""
    readings = [(*place.earlier, (place.part, place.text[: len(place.text) - place.added])) for place in places]
    written = []
    for at, versions in enumerate(zip(*readings, strict=False)):
        if any(part is not versions[0][0] for part, _ in versions):
            break
        texts = {text for _, text in versions}
        is_whole = len(texts) == 1 and all(len(reading) > at + 1 for reading in readings)
        written.append(Written(versions[0][0], shared_start(list(texts)), is_whole))
        if not is_whole:
            break
    return written


def allowed(lexicon: Lexicon, expanded: Sequence[Place]) -> np.ndarray:
    """bool [vocabulary]: the tokens that leave a place, stop tokens aside."""
    mask = np.zeros(len(lexicon), bool)
    for place in expanded:
        if not place.due and (tokens := place.node.tokens(place.text)):
            mask |= tokens[0]
            if tokens[1]:
                _walk(tokens[1], [place], mask)
    _walk(lexicon.trie, [place for place in expanded if place.due], mask)
    return mask


def _walk(trie: Trie, start: list[Place], mask: np.ndarray) -> None:
    waiting, steps = deque([("", start)]), 0
    while waiting and steps < _MOST_STEPS:
        prefix, places = waiting.popleft()
        is_open = any(not place.due for place in places)
        for symbol in trie.after(prefix) if is_open else dict.fromkeys(place.due[0] for place in places):
            steps += 1
            if (under := trie.under(longer := prefix + symbol)) and (stepped := step(places, symbol)):
                ended = trie.spelt(longer)
                if any(place.node.is_prose and not place.due for place in stepped):
                    mask[trie.ids[under.start : under.stop]] = True
                    continue
                if ended:
                    mask[ended] = True
                if len(under) > len(ended):
                    waiting.append((longer, list(expand(stepped))))
