"""A corpus cut into disjoint windows of tokens, in an order that makes any number of them a fair sample."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import overload

import numpy as np

from ablation.corpus import Corpus
from ablation.corpus.documents import as_text
from ablation.windows import fingerprints
from ablation.windows.tokenising import tokenise
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

DEFAULT_POSITIONS = 45_056

_GROUPS_PER_PART = 4
_IMBALANCE = 0.1  # of a part's share


@dataclass(frozen=True, eq=False)
class Window:
    ids: np.ndarray  # int32 [at most ctx]
    document: int  # the index in the corpus of the document in which it starts
    span: tuple[int, int]  # its characters in the joined text of the corpus, the end excluded
    source: int = 0  # the index in the corpus's `sources` of the path from which that document came
    borders: tuple[tuple[int, int], ...] = ()  # for each later path that it runs into: its first position, its index

    def stretches(self) -> list[tuple[int, slice]]:
        """Each path's index, and its positions here."""
        starts, sources = zip((0, self.source), *self.borders, strict=True)
        return list(zip(sources, map(slice, starts, (*starts[1:], len(self.ids))), strict=True))


@dataclass(frozen=True, eq=False)
class Windows(Sequence[Window]):
    """Windows in shuffled order. The counts of repeats are those of the whole corpus."""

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

    def __len__(self) -> int:
        return len(self._windows)

    @overload
    def __getitem__(self, index: int) -> Window: ...
    @overload
    def __getitem__(self, index: slice) -> "Windows": ...
    def __getitem__(self, index: int | slice) -> "Window | Windows":
        return replace(self, _windows=self._windows[index]) if isinstance(index, slice) else self._windows[index]

    def __iter__(self) -> Iterator[Window]:
        return iter(self._windows)

    @property
    def positions(self) -> int:
        return _positions(self)

    def take(self, positions: int | None, option: str = "--positions") -> "Windows":
        """The shortest prefix with at least `positions`, or for None the longest with at most the default number."""
        totals = list(accumulate(len(window.ids) for window in self))
        if positions is None:
            return self[: max(1, bisect_right(totals, DEFAULT_POSITIONS))]
        if positions < 1:
            raise SurgeryError(f"{option} must be at least 1, not {positions}.")
        if positions > self.positions:
            repeats = " once repeats are dropped" if self.repeats_dropped or self.repeated_documents else ""
            raise SurgeryError(
                f"{self._description} has {self.positions:,} positions{repeats}, but {positions:,} were asked for. "
                f"Give more text with --corpus, or lower {option}."
            )
        return self[: bisect_left(totals, positions) + 1]

    def by_source(self) -> "dict[str, Windows]":
        """Those that start in each path of the corpus, by its name. A path shorter than a window may have none."""
        return {
            name: replace(self, _windows=[window for window in self if window.source == index])
            for index, name in enumerate(self.sources)
        }

    def text_of(self, window: Window) -> str:
        return self._text[slice(*window.span)]

    def only(self, windows: Sequence[Window], name: str) -> "Windows":
        """Some of these, in the order given. `name` is for messages."""
        return replace(self, _windows=windows, _description=f"{name} of {self._description}")

    def fingerprint(self) -> str:
        """A record of this text for `without`. Two fingerprints joined end to end record the text of both."""
        return fingerprints.fingerprint(self._text, [window.span for window in self], self._document_spans)

    def without(self, *recorded: str) -> "Windows":
        """Those that hold none of the recorded text, whatever corpus and `ctx` it was recorded from."""
        used = fingerprints.were_used(self._text, [window.span for window in self], recorded)
        kept = [window for window, was_used in zip(self, used, strict=True) if not was_used]
        return replace(self, _windows=kept, _description=f"the unused text of {self._description}")

    def split(self, parts: int) -> list["Windows"]:
        """Disjoint parts of nearly equal size: by document if that can be done, and otherwise by long spans."""
        if len(self) < parts:
            raise SurgeryError(
                f"{self._description} has {self.positions:,} positions, too few for {parts} separate windows of "
                f"{self.ctx}. Give more text with --corpus, or lower --ctx."
            )
        random = np.random.default_rng([self.seed, parts])
        in_order = sorted(self, key=lambda window: window.span)
        documents = [list(group) for _, group in groupby(in_order, lambda window: window.document)]
        dealt = _deal(documents, parts, random)
        sizes = list(map(_positions, dealt))
        slack = max(self.ctx, _IMBALANCE * self.positions / parts)
        if len(documents) < _GROUPS_PER_PART * parts or max(sizes) - min(sizes) > slack:
            dealt = _deal_spans(in_order, parts, random)
        description = f"each of the {parts} parts of {self._description}"
        return [
            replace(self, _windows=[window for window in self if window in part], _description=description)
            for part in dealt
        ]


def cut_windows(
    corpus: Corpus,
    tokenizer: Tokenizer,
    ctx: int,
    seed: int,
    model_file: ModelFile | None = None,
    *,
    parse_special: bool = False,
) -> Windows:
    """Pack the documents, in order, into windows of `ctx` tokens. Conversations need `model_file` for its template.

    With `parse_special`, what the corpus spells like a control token is one.
    """
    if ctx < 2:
        raise SurgeryError(f"--ctx must be at least 2, not {ctx}.")
    if seed < 0:
        raise SurgeryError(f"--seed must be 0 or a positive whole number, not {seed}.")
    # Packing would shift a second copy of a document against the first, and its windows would pass as new.
    first_copies: dict[str, int] = {}
    for index, document in enumerate(corpus.documents):
        first_copies.setdefault(as_text(document), index)
    tokens = tokenise(corpus, list(first_copies.values()), tokenizer, model_file, parse_special)
    text, document_spans, ids, starts = tokens.text, tokens.spans, tokens.ids, tokens.starts
    if not ids.size:
        raise SurgeryError(f"the corpus {corpus.name} is empty: the model has no tokens for its text.")

    bos = np.array(tokenizer.encode("", add_eos=False), np.int32)
    sources = np.array([corpus.source_of(number) for number in tokens.numbers])
    openers = np.flatnonzero(np.diff(sources)) + 1  # the documents with which a later path begins
    borders = dict(
        zip(np.searchsorted(starts, document_spans[openers, 0]).tolist(), sources[openers].tolist(), strict=True)
    )
    windows: dict[bytes, Window] = {}
    first = cut = 0
    while first < ids.size:
        opening = bos[:0] if ids[first] == tokenizer.bos_id else bos  # a template may have written one just here
        end = first + ctx - opening.size
        content = np.concatenate([opening, ids[first:end]]).tobytes()
        span = (int(starts[first]), int(starts[end]) if end < ids.size else len(text))
        number = tokens.numbers[bisect_right(document_spans[:, 0], span[0]) - 1]
        inside = tuple((opening.size + at - first, source) for at, source in borders.items() if first < at < end)
        window = Window(np.frombuffer(content, np.int32).copy(), number, span, corpus.source_of(number), inside)
        windows.setdefault(content, window)
        first, cut = end, cut + 1
    in_order = list(windows.values())
    shuffled = [in_order[index] for index in np.random.default_rng(seed).permutation(len(in_order))]
    description = f"the {corpus.name}" if corpus.model_written else f"the corpus {corpus.name}"
    repeats = (cut - len(shuffled), len(corpus.documents) - len(first_copies))
    return Windows(
        shuffled, text, document_spans, description, ctx, seed, *repeats, tokens.warnings, corpus.sources, parse_special
    )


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
