"""Cuts a corpus into disjoint windows of tokens: all of it, or as much of a large one as the positions need."""

import hashlib
from bisect import bisect_right
from collections import Counter
from dataclasses import replace

import numpy as np

from ablation.corpus import Corpus
from ablation.corpus.documents import PASSAGE_BYTES, SAMPLE_BYTES, as_text
from ablation.corpus.large import LargeCorpus
from ablation.windows.selection import DEFAULT_POSITIONS, SAMPLE_FACTOR, Window, Windows
from ablation.windows.tokenising import CorpusTokeniser, Tokens
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

# Changing any of these changes the windows of every large corpus.
_CTX_OF_A_PASSAGE = 512  # a longer window gets a longer passage, so that most of them hold unbroken text
_PASSAGES_IN_A_DRAW, _LEAST_IN_A_DRAW = 128, 32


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
    packer = _Packer(corpus, tokenizer, ctx, seed, model_file, parse_special)
    if corpus.large:
        windows = _PassageSampler(corpus, corpus.large, packer, ctx, seed).at_least(SAMPLE_FACTOR * DEFAULT_POSITIONS)
    else:
        packer.add(corpus)
        windows = packer.windows(f"the {corpus.name}" if corpus.model_written else f"the corpus {corpus.name}")
    if not windows:
        raise SurgeryError(f"the corpus {corpus.name} is empty: the model has no tokens for its text.")
    return windows


class _Packer:
    """Each corpus that is added is one draw: it is packed and shuffled alone, and follows those before it."""

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, ctx: int, seed: int, file: ModelFile | None, parse_special: bool
    ) -> None:
        self._sources, self._ctx, self._seed, self._parse_special = corpus.sources, ctx, seed, parse_special
        self._tokenizer, self._tokeniser = tokenizer, CorpusTokeniser(tokenizer, file, parse_special)
        self._windows: list[Window] = []
        self._texts: list[str] = []
        self._spans = [np.empty((0, 2), np.int64)]
        self._known_documents: set[bytes] = set()
        self._known_windows: set[bytes] = set()
        self._documents = self._cut = 0
        self.draws = self.characters = self.positions = 0

    def add(self, corpus: Corpus) -> None:
        # Packing would shift a second copy of a document against the first, and its windows would pass as new.
        numbers = [
            number
            for number, document in enumerate(corpus.documents)
            if _is_new(as_text(document).encode(errors="surrogatepass"), self._known_documents)
        ]
        if numbers:
            tokens = self._tokeniser.tokenise(corpus, numbers)
            in_order = self._pack(corpus, tokens)
            random = np.random.default_rng([self._seed, self.draws] if self.draws else self._seed)
            self._windows += [in_order[index] for index in random.permutation(len(in_order))]
            self._texts.append(tokens.text)
            self._spans.append(tokens.spans + self.characters)
            self.characters += len(tokens.text)
            self.positions += sum(len(window.ids) for window in in_order)
        self._documents += len(corpus.documents)
        self.draws += 1

    def windows(self, description: str) -> Windows:
        return Windows(
            list(self._windows),
            "".join(self._texts),
            np.asfortranarray(np.concatenate(self._spans)),
            description,
            self._ctx,
            self._seed,
            repeats_dropped=self._cut - len(self._windows),
            repeated_documents=self._documents - len(self._known_documents),
            warnings=self._tokeniser.warnings(),
            sources=self._sources,
            parse_special=self._parse_special,
        )

    def _pack(self, corpus: Corpus, tokens: Tokens) -> list[Window]:
        ids, starts, bos_id = tokens.ids, tokens.starts, self._tokenizer.bos_id
        bos = np.array(self._tokenizer.encode("", add_eos=False), np.int32)
        sources = np.array([corpus.source_of(number) for number in tokens.numbers])
        openers = np.flatnonzero(np.diff(sources)) + 1  # the documents with which a later path begins
        borders = dict(
            zip(np.searchsorted(starts, tokens.spans[openers, 0]).tolist(), sources[openers].tolist(), strict=True)
        )
        windows, first = [], 0
        while first < ids.size:
            opening = bos[:0] if ids[first] == bos_id else bos  # a template may have written one just here
            end = first + self._ctx - opening.size
            content = np.concatenate([opening, ids[first:end]])
            if _is_new(content.tobytes(), self._known_windows):
                low, high = int(starts[first]), int(starts[end]) if end < ids.size else len(tokens.text)
                number = tokens.numbers[bisect_right(tokens.spans[:, 0], low) - 1]
                span, source = (self.characters + low, self.characters + high), corpus.source_of(number)
                inside = tuple((opening.size + at - first, later) for at, later in borders.items() if first < at < end)
                windows.append(Window(content, self._documents + number, span, source, inside, self.draws))
            first, self._cut = end, self._cut + 1
        return windows


class _PassageSampler:
    """Draws a large corpus's passages in an order that the seed fixes, so that more of them only add windows."""

    def __init__(self, corpus: Corpus, large: LargeCorpus, packer: _Packer, ctx: int, seed: int) -> None:
        self._corpus, self._large, self._packer = corpus, large, packer
        scale = -(-ctx // _CTX_OF_A_PASSAGE)
        self._length, size = scale * PASSAGE_BYTES, max(_LEAST_IN_A_DRAW, _PASSAGES_IN_A_DRAW // scale)
        count = -(-large.size // self._length)
        drawn = min(count, max(1, SAMPLE_BYTES // self._length))
        order = np.random.default_rng([seed, count]).choice(count, drawn, replace=False).tolist()
        self._draws = [sorted(order[first : first + size]) for first in range(0, drawn, size)]
        self._unpacked: list[Corpus] = []  # draws that have been read
        self._notes: dict[str, str] = {}

    def at_least(self, positions: int) -> Windows:
        packer = self._packer
        while packer.positions < positions and packer.draws < len(self._draws) and packer.characters < SAMPLE_BYTES:
            if not self._unpacked:  # all that seem to be needed in one pass, since a pass starts at the top
                share = min(positions / max(1, packer.positions), SAMPLE_BYTES / max(1, packer.characters))
                self._read(self._draws[packer.draws : int(packer.draws * share) + 1])
            packer.add(self._unpacked.pop(0))
        name, told = self._corpus.name, " ".join(self._corpus.warnings)
        sampled = (
            f"{name} has {human_bytes(self._large.size)}, so only a random sample of it is read and checked, in "
            f"passages of {human_bytes(self._length)}. Counts of its tokens and repeats are those of the sample."
        )
        notes = (
            f"{file} {note}.".encode(errors="replace").decode()
            for note, file in self._notes.items()
            if note not in told
        )
        windows = packer.windows(f"the sample of the corpus {name}")
        return replace(windows, warnings=(sampled, *notes, *windows.warnings), _more=self.at_least)

    def _read(self, draws: list[list[int]]) -> None:
        passages = self._large.read([number for draw in draws for number in draw], self._length, self._notes)
        for draw in draws:
            found = [entry for number in draw for entry in passages[number]]
            counts = Counter(source for source, _ in found)
            parts = tuple((name, counts[source]) for source, name in enumerate(self._corpus.sources))
            documents = tuple(document for _, document in found)
            self._unpacked.append(Corpus(f"a sample of {self._corpus.name}", documents, parts=parts))


def _is_new(data: bytes, known: set[bytes]) -> bool:
    before = len(known)
    known.add(hashlib.sha256(data).digest())
    return len(known) > before
