"""The three ways of turning ordinary text into ids: byte-level BPE, SentencePiece and Gemma 4's BPE.

They look pairs up in the header's own strings. A library would first convert every merge to its own tables, which for
a large vocabulary costs more than the whole of a short run.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

import regex

from engine.tokenizer.merge import merge_pairs
from engine.tokenizer.pretokenizers import PRE_TOKENIZERS
from engine.tokenizer.vocabulary import Vocabulary

_CACHED_WORDS = 1 << 17
_SPACE = "▁"

# Byte-level vocabularies spell a printable byte as itself and the others as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_TO_LETTER = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}
_LETTER_TO_BYTE = {letter: byte for byte, letter in _BYTE_TO_LETTER.items()}


class Algorithm(ABC):
    adds_bos: bool
    prefix = ""  # put before every stretch of ordinary text

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.ids
        self._cached_word = lru_cache(_CACHED_WORDS)(self._encode_word)

    def encode(self, text: str) -> Iterator[int]:
        """The ids of text without special tokens. A byte that no token spells appears as the negative `~byte`."""
        return chain.from_iterable(map(self._cached_word, self._words(self.prefix + text)))

    @abstractmethod
    def unspell(self, token: str) -> bytes:
        """The bytes that an ordinary token stands for."""

    @abstractmethod
    def _words(self, text: str) -> Iterable[str]:
        """Stretches that no merge crosses."""

    @abstractmethod
    def _encode_word(self, word: str) -> list[int]: ...


class ByteLevel(Algorithm):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        name = vocabulary.get("pre") or "default"
        if name not in PRE_TOKENIZERS:
            raise vocabulary.refusal(
                f"uses the pre-tokenizer {name!r}, which is not supported. "
                f"Supported: {', '.join(sorted(PRE_TOKENIZERS))}"
            )
        pre_tokenizer = PRE_TOKENIZERS[name]
        self._patterns = [regex.compile(f"({pattern})") for pattern in pre_tokenizer.patterns]
        self._whole_words = pre_tokenizer.whole_words
        self._ranks = _merge_ranks(vocabulary)
        self.adds_bos = bool(vocabulary.get("add_bos_token", pre_tokenizer.adds_bos))

    def unspell(self, token: str) -> bytes:
        try:
            return token.translate(_LETTER_TO_BYTE).encode("latin-1")
        except UnicodeEncodeError:  # added tokens are stored as plain text, and some converters mark them as ordinary
            return token.encode(errors="surrogateescape")

    def _words(self, text: str) -> Iterable[str]:
        words: Iterable[str] = [text]
        for pattern in self._patterns:
            words = filter(None, chain.from_iterable(map(pattern.splititer, words)))
        return words

    def _encode_word(self, word: str) -> list[int]:
        letters = word.encode().decode("latin-1").translate(_BYTE_TO_LETTER)
        if self._whole_words and letters in self._ids:
            return [self._ids[letters]]
        ids = []
        for symbol in merge_pairs(letters, self._ranks.get, " "):
            if symbol in self._ids:
                ids.append(self._ids[symbol])
            else:
                ids += [self._ids.get(letter, ~self.unspell(letter)[0]) for letter in symbol]
        return ids


class _CharacterLevel(Algorithm):
    """Merges start from characters, a space is spelled `▁`, and what is left over becomes `<0xNN>` tokens."""

    def unspell(self, token: str) -> bytes:
        return token.replace(_SPACE, " ").encode(errors="surrogateescape")

    def _look_up(self, symbols: list[str]) -> list[int]:
        ids = []
        for symbol in symbols:
            if symbol in self._ids:
                ids.append(self._ids[symbol])
            else:
                ids += [self._ids.get(f"<0x{byte:02X}>", ~byte) for byte in symbol.encode()]
        return ids


class SentencePiece(_CharacterLevel):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._ranks = (-vocabulary.per_token("scores", 0.0)).tolist()
        listing = " ".join(vocabulary.tokens)
        character = "." if "\n" in listing else r"[^\n]"  # text without spaces is still merged a line at a time
        self._word = regex.compile(_word_pattern(listing, _SPACE, character) + r"|\n", regex.DOTALL)
        self.adds_bos = bool(vocabulary.get("add_bos_token", True))
        self.prefix = " " if vocabulary.get("add_space_prefix", True) else ""

    def _words(self, text: str) -> Iterable[str]:
        return (match[0] for match in self._word.finditer(text.replace(" ", _SPACE)))

    def _encode_word(self, word: str) -> list[int]:
        return self._look_up(merge_pairs(word, self._rank, ""))

    def _rank(self, joined: str) -> float | None:
        token_id = self._ids.get(joined)
        return None if token_id is None else self._ranks[token_id]


class Gemma4(_CharacterLevel):
    adds_bos = True  # some files say false, but the model was never trained without it; llama.cpp overrides them too

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._ranks = _merge_ranks(vocabulary)
        self._word = regex.compile(r"\n+|" + _word_pattern("\n".join(self._ranks), " " + _SPACE, r"[^\n]"))

    def _words(self, text: str) -> Iterable[str]:
        return (match[0] for match in self._word.finditer(text.replace(" ", _SPACE)))

    def _encode_word(self, word: str) -> list[int]:
        if word[0] == "\n" and word in self._ids:
            return [self._ids[word]]
        return self._look_up(merge_pairs(word, self._ranks.get, " "))


def _merge_ranks(vocabulary: Vocabulary) -> dict[str, int]:
    """Each "left right" and its rank. Of two equal merges the earlier counts."""
    merges = vocabulary.require("merges")
    return dict(zip(reversed(merges), range(len(merges) - 1, -1, -1), strict=True))


def _word_pattern(listing: str, seam: str, character: str) -> str:
    """Match up to the next `▁` that no merge can attach to the character before it.

    These vocabularies merge over whole lines. Ending a word at such a space gives the same ids and lets words be
    cached. `listing` holds all tokens or merges, in which `seam` follows every character that can be joined to a `▁`.
    """
    joinable = {part[-1:] for part in listing.split(seam)} | {_SPACE}
    return rf"{character}(?:(?!(?<![{regex.escape(''.join(sorted(joinable)))}]){_SPACE}){character})*+"


ALGORITHMS: dict[str, type[Algorithm]] = {"gpt2": ByteLevel, "llama": SentencePiece, "gemma4": Gemma4}
