"""A vocabulary as strings of symbols, in the forms that masks are made from.

A symbol is a character of a `str`: one below U+0100 is that byte, and any other is one special token. So no sequence of
ordinary tokens can ever be taken for a special one.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from os.path import commonprefix

import llguidance
import numpy as np

from engine.tokenizer import Masked, Tokenizer
from engine.tokenizer.special import SpecialTokens

FIRST_SPECIAL = "\u0100"
# How a JSON string holds each byte that it cannot hold as it is.
ESCAPES = {byte: json.dumps(chr(byte))[1:-1] for byte in [*range(0x20), *b'"\\']} | {0x7F: "\\u007f"}

_END, _NEVER = 255, 256  # llguidance's ids; those below are bytes, and 0xFF is in no UTF-8
_LONGEST_TOKEN = 255  # bytes; llguidance panics at tokens much longer, so they are barred from JSON


def as_symbols(text: str) -> str:
    return text.encode().decode("latin-1")


def as_text(symbols: str) -> str:
    return symbols.encode("latin-1").decode(errors="replace")


def shared_start(texts: Sequence[str]) -> str:
    """Their common beginning. They may be long, and mostly differ near the end."""
    near = texts[0][: max(0, min(map(len, texts)) - 64)]
    start = len(near) if all(text.startswith(near) for text in texts) else 0
    return near[:start] + commonprefix([text[start:] for text in texts])  # noqa: RUF071  # they are not paths


@dataclass(frozen=True)
class Trie:
    """Tokens in the order of their spellings, so that those with one beginning are a range."""

    spellings: list[str]
    ids: list[int]

    def under(self, prefix: str) -> range:
        return range(bisect_left(self.spellings, prefix), bisect_left(self.spellings, prefix + "\U0010ffff"))

    def spelt(self, symbols: str) -> list[int]:
        return self.ids[bisect_left(self.spellings, symbols) : bisect_left(self.spellings, symbols + "\0")]

    def after(self, prefix: str) -> Iterator[str]:
        """The symbols that follow `prefix` in some token."""
        at = bisect_left(self.spellings, prefix + "\0")
        while at < len(self.spellings) and self.spellings[at].startswith(prefix):
            yield (symbol := self.spellings[at][len(prefix)])
            at = bisect_left(self.spellings, prefix + chr(ord(symbol) + 1), at)

    def beginning(self, symbols: str) -> Iterator[tuple[int, int]]:
        """The id and length of each token with which `symbols` can begin, shortest first."""
        for length in range(1, len(symbols) + 1):
            if not self.under(symbols[:length]):
                return
            yield from ((token, length) for token in self.spelt(symbols[:length]))


@dataclass(frozen=True)
class JsonVocabulary:
    """What llguidance is told of: every byte, every token as it is, and every token escaped for a JSON string."""

    tokenizer: llguidance.LLTokenizer
    verbatim: np.ndarray  # intp [vocabulary]: llguidance's id for each of the model's
    escaped: np.ndarray


class Lexicon:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special = tokenizer.vocabulary.controls | tokenizer.vocabulary.markers
        self._special_ids = {*self.special.values(), *tokenizer.stop_ids}
        self._splitter = SpecialTokens(self.special)
        self.literal = cache(self._literal)
        self.matching = cache(self._matching)

    def __len__(self) -> int:
        return len(self.tokenizer)

    def symbols(self, token: int) -> str:
        if token in self._special_ids:
            return chr(ord(FIRST_SPECIAL) + token)
        return self.tokenizer.piece(token).decode("latin-1")

    def spelling(self, symbol: str) -> str:
        """The bytes of a symbol, for where a special token has no meaning and is shown as text."""
        return symbol if symbol < FIRST_SPECIAL else self.tokenizer.piece(self.token(symbol)).decode("latin-1")

    def token(self, special_symbol: str) -> int:
        return ord(special_symbol) - ord(FIRST_SPECIAL)

    def ids(self, symbols: str) -> list[int]:
        """Tokens for the middle of a text: the usual ones where there are such, and else the longest that fit."""
        ids = []
        for run in re.findall("[\0-\xff]+|.", symbols):
            if run[0] >= FIRST_SPECIAL:
                ids.append(self.token(run))
                continue
            usual = self.tokenizer.encode(Masked(self.tokenizer.mask(as_text(run))), add_bos=False)
            if "".join(map(self.symbols, usual)) == run:  # not so where a space is put first, or a character is cut
                ids += usual
                continue
            while run:
                *_, (token, length) = [(-1, 1), *self.trie.beginning(run)]
                if token >= 0:
                    ids.append(token)
                run = run[length:]
        return ids

    @cached_property
    def trie(self) -> Trie:
        spellings = self._spellings
        ids = sorted(filter(spellings.__getitem__, range(len(self))), key=spellings.__getitem__)
        return Trie([spellings[token] for token in ids], ids)

    @cached_property
    def for_json(self) -> JsonVocabulary:
        known = {chr(byte): byte for byte in range(_END)} | {FIRST_SPECIAL: _END, "": _NEVER}

        def number(text: str) -> int:
            is_usable = text < FIRST_SPECIAL and "\xff" not in text and len(text) <= _LONGEST_TOKEN
            return known.setdefault(text, len(known)) if is_usable else _NEVER

        verbatim = list(map(number, self._spellings))
        escaped = [number(text.translate(ESCAPES)) for text in self._spellings]
        tokens = [b"<%d>" % at if at in (_END, _NEVER) else text.encode("latin-1") for text, at in known.items()]
        wrapper = llguidance.TokenizerWrapper(_ByteTokenizer(tokens))
        return JsonVocabulary(llguidance.LLTokenizer(wrapper), np.array(verbatim, np.intp), np.array(escaped, np.intp))

    @cached_property
    def _spellings(self) -> list[str]:
        return list(map(self.symbols, range(len(self))))

    def _literal(self, text: str) -> str:
        """The symbols of a syntax's own text, in which the spelling of a special token is that token."""
        fragments = self._splitter.split(text)
        return "".join(as_symbols(part) if token is None else self.symbols(token) for _, part, token in fragments)

    def _matching(self, pattern: str) -> tuple[np.ndarray, Trie]:
        """The tokens in which a pattern is found: as bool [vocabulary], and as a trie."""
        search, whole = re.compile(pattern, re.DOTALL).search, self.trie
        found = [at for at, spelling in enumerate(whole.spellings) if search(spelling)]
        trie = Trie([whole.spellings[at] for at in found], [whole.ids[at] for at in found])
        among = np.zeros(len(self), bool)
        among[trie.ids] = True
        return among, trie


class _ByteTokenizer:
    eos_token_id, bos_token_id, special_token_ids = _END, None, (_END, _NEVER)

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens

    def __call__(self, text: bytes) -> list[int]:
        return list(text)
