"""Windows of tokens in an order that makes any number of them a fair sample, and the ways of choosing among them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, groupby
from typing import overload

import numpy as np

from ablation.windows import fingerprints
from surgery.support.errors import SurgeryError

DEFAULT_POSITIONS = 45_056
SAMPLE_FACTOR = 4  # a large corpus is sampled for this many times the positions, so that each of three parts has them

_GROUPS_PER_PART = 4
_IMBALANCE = 0.1  # of a part's share
_TOLERATED_COPIES = 0.1  # of the windows; so few cost the held-out part little, and leave the other parts as they are


@dataclass(frozen=True, eq=False)
class Window:
    ids: np.ndarray  # int32 [at most ctx]
    document: int  # the index in the corpus of the document in which it starts
    span: tuple[int, int]  # its characters in the joined text of the corpus, the end excluded
    source: int = 0  # the index in the corpus's `sources` of the path from which that document came
    borders: tuple[tuple[int, int], ...] = ()  # for each later path that it runs into: its first position, its index
    draw: int = 0  # of a large corpus, the part of the sample that it came with

    def stretches(self) -> list[tuple[int, slice]]:
        """Each path's index, and its positions here."""
        starts, sources = zip((0, self.source), *self.borders, strict=True)
        return list(zip(sources, map(slice, starts, (*starts[1:], len(self.ids))), strict=True))


@dataclass(frozen=True, eq=False)
class Windows(Sequence[Window]):
    """Windows in shuffled order. The counts of repeats are those of the whole corpus, or of a large one's sample."""

    _windows: Sequence[Window] = field(repr=False)
    _text: str = field(repr=False)
    _document_spans: np.ndarray = field(repr=False)
    _description: str
    ctx: int
    seed: int
    repeats_dropped: int
    repeated_documents: int
    warnings: tuple[str, ...] = ()  # sentences on where the tokens are not simply those of the corpus's text
    sources: Sequence[str] = ()
    parse_special: bool = False
    first_scored: int = 0  # unless it is 0, each is scored only from there, and not at its last position
    _more: "Callable[[int], Windows] | None" = field(default=None, repr=False)  # `at_least`, if text is left unread

    def __len__(self) -> int:
        return len(self._windows)

    @overload
    def __getitem__(self, index: int) -> Window: ...
    @overload
    def __getitem__(self, index: slice) -> "Windows": ...
    def __getitem__(self, index: int | slice) -> "Window | Windows":
        return self._subset(self._windows[index]) if isinstance(index, slice) else self._windows[index]

    def __iter__(self) -> Iterator[Window]:
        return iter(self._windows)

    @property
    def positions(self) -> int:
        return _positions(self)

    @property
    def scored_positions(self) -> int:
        return self.positions - (self.first_scored + 1) * len(self) if self.first_scored else self.positions

    def at_least(self, positions: int) -> "Windows":
        """These, and after them as many more of a large corpus as it takes, if it has them."""
        return self._more(positions) if self._more and positions > self.positions else self

    def take(self, positions: int | None, option: str = "--positions") -> "Windows":
        """The shortest prefix with at least `positions`, or for None the longest with at most the default number."""
        totals = list(accumulate(len(window.ids) for window in self))
        if positions is None:
            return self[: max(1, bisect_right(totals, DEFAULT_POSITIONS))]
        if positions < 1:
            raise SurgeryError(f"{option} must be at least 1, not {positions}.")
        if (larger := self.at_least(positions)).positions > self.positions:
            return larger.take(positions, option)
        if positions > self.positions:
            raise SurgeryError(
                f"{self._size}, but {positions:,} were asked for. Give more text with --corpus, or lower {option}."
            )
        return self[: bisect_left(totals, positions) + 1]

    def by_source(self) -> "dict[str, Windows]":
        """Those that start in each path of the corpus, by its name. A path shorter than a window may have none."""
        return {
            name: self._subset([window for window in self if window.source == index])
            for index, name in enumerate(self.sources)
        }

    def text_of(self, window: Window) -> str:
        return self._text[slice(*window.span)]

    def only(self, windows: Sequence[Window], name: str) -> "Windows":
        """Some of these, in the order given. `name` is for messages."""
        return self._subset(windows, name)

    def fingerprint(self) -> str:
        """A record of this text for `without`. Two fingerprints joined end to end record the text of both."""
        return fingerprints.fingerprint(self._text, [window.span for window in self], self._document_spans)

    def without(self, *recorded: str) -> "Windows":
        """Those that hold none of the recorded text, whatever corpus and `ctx` it was recorded from."""
        used = fingerprints.were_used(self._text, [window.span for window in self], recorded)
        unused = self._subset([w for w, was_used in zip(self, used, strict=True) if not was_used], "the unused text")
        if self._more is None:
            return unused

        def more(positions: int) -> Windows:
            pool, found = self, unused
            while found.positions < positions and len(larger := pool.at_least(2 * pool.positions + 1)) > len(pool):
                pool, found = larger, replace(larger, _more=None).without(*recorded)
            return replace(found, _more=more)

        return more(self.positions // SAMPLE_FACTOR)

    def distinct(self) -> "Windows":
        """Without those that only repeat earlier text, if they are many."""
        copies = fingerprints.are_copies(self._text, [window.span for window in self])
        if sum(copies) <= _TOLERATED_COPIES * len(self):
            return self
        return self._dropping(copies)

    def apart_from(self, others: Iterable[Window]) -> "Windows":
        """Those that hold none of the text of `others`, which are other windows of the same corpus."""
        spans, their_spans = [window.span for window in self], [window.span for window in others]
        apart = self._dropping(fingerprints.repeat(self._text, spans, their_spans, self._document_spans))
        if not apart:
            raise SurgeryError(
                f"{self._description} repeats so much of the others that no text can be held out. Give more varied "
                "text with --corpus."
            )
        return apart

    def split(self, parts: int) -> list["Windows"]:
        """Disjoint parts of nearly equal size. The last can be held out: it repeats no text of the others."""
        *choosing, last = self.distinct().deal(parts)
        return [*choosing, last.apart_from(chain(*choosing))]

    def deal(self, parts: int) -> list["Windows"]:
        """All of these, shared out: by document if that can be done, and otherwise by long spans."""
        if len(self) < parts:
            raise SurgeryError(
                f"{self._size}, too few for {parts} separate windows of {self.ctx}. Give more text with --corpus, or "
                "lower --ctx."
            )
        dealt: list[set[Window]] = [set() for _ in range(parts)]
        # Each draw is shared out alone, so that a window stays in its part when the sample grows.
        for draw, windows in groupby(sorted(self, key=lambda window: window.span), lambda window: window.draw):
            random = np.random.default_rng([self.seed, parts, draw] if draw else [self.seed, parts])
            for part, share in zip(dealt, _share_out(list(windows), parts, self.ctx, random), strict=True):
                part.update(share)
        return [self._subset([w for w in self if w in part], f"each of the {parts} parts") for part in dealt]

    @property
    def _size(self) -> str:
        repeats = " once repeats are dropped" if self.repeats_dropped or self.repeated_documents else ""
        return f"{self._description} has {self.positions:,} positions{repeats}"

    def _dropping(self, repeats: Sequence[bool]) -> "Windows":
        kept = self._subset([window for window, is_repeat in zip(self, repeats, strict=True) if not is_repeat])
        return replace(kept, repeats_dropped=self.repeats_dropped + sum(repeats))

    def _subset(self, windows: Sequence[Window], name: str | None = None) -> "Windows":
        description = f"{name} of {self._description}" if name else self._description
        return replace(self, _windows=windows, _description=description, _more=None)


def _share_out(in_order: list[Window], parts: int, ctx: int, random: np.random.Generator) -> list[set[Window]]:
    documents = [list(group) for _, group in groupby(in_order, lambda window: window.document)]
    dealt = _deal(documents, parts, random)
    sizes = list(map(_positions, dealt))
    slack = max(ctx, _IMBALANCE * sum(sizes) / parts)
    if len(documents) < _GROUPS_PER_PART * parts or max(sizes) - min(sizes) > slack:
        return _deal_spans(in_order, parts, random)
    return dealt


def _positions(windows: Iterable[Window]) -> int:
    return sum(len(window.ids) for window in windows)


def _deal(groups: list[list[Window]], parts: int, random: np.random.Generator) -> list[set[Window]]:
    """Give each group to the smallest part. Large groups tend to go first, so that small ones can even things out."""
    sizes = np.array([_positions(group) for group in groups])
    dealt: list[set[Window]] = [set() for _ in range(parts)]
    totals = [0] * parts
    for index in np.argsort(-sizes * random.uniform(1, 2, sizes.size), kind="stable"):
        smallest = totals.index(min(totals))
        dealt[smallest].update(groups[index])
        totals[smallest] += sizes[index]
    return dealt


def _deal_spans(in_order: list[Window], parts: int, random: np.random.Generator) -> list[set[Window]]:
    """Give every part one contiguous span from each of a few regions, so that all see the corpus from end to end."""
    regions = min(_GROUPS_PER_PART, max(1, len(in_order) // (parts * _GROUPS_PER_PART)))
    shares = [len(in_order[part::parts]) for part in range(parts)]
    dealt: list[set[Window]] = [set() for _ in range(parts)]
    first = 0
    for region in range(regions):
        for part in random.permutation(parts):
            end = first + len(range(region, shares[part], regions))
            dealt[part].update(in_order[first:end])
            first = end
    return dealt
