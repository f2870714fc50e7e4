"""The three ways of turning ordinary text into ids: byte-level BPE, SentencePiece and BPE over characters.

They look pairs up in the header's own strings. A library would first convert every merge to its own tables, which for
a large vocabulary costs more than the whole of a short run.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

import numpy as np
import regex

from engine.tokenizer.merge import merge_pairs
from engine.tokenizer.pretokenizers import PRE_TOKENIZERS
from engine.tokenizer.vocabulary import Vocabulary
from surgery.loading.vocabulary import CHARACTER_LEVEL

_CACHED_WORDS = 1 << 17
_LONGEST_CACHED = 256  # characters
_SPACE = "▁"
_LLAMA3_TOKENS = {128_006: "<|start_header_id|>", 128_009: "<|eot_id|>"}
# Llama 3 and Gemma were never trained on text without these. Others, such as SmolLM3, borrow only the vocabulary.
_ALWAYS_OPENING = {"<|begin_of_text|>": "llama", "<bos>": "gemma"}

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
        words, cached, fresh = self._words(self.prefix + text), self._cached_word, self._encode_word
        return chain.from_iterable(cached(word) if len(word) <= _LONGEST_CACHED else fresh(word) for word in words)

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
        name = _pre_tokenizer_name(vocabulary)
        if name not in PRE_TOKENIZERS:
            raise vocabulary.refusal(
                f"uses the pre-tokenizer {name!r}, which is not supported. "
                f"Supported: {', '.join(sorted([*PRE_TOKENIZERS, *CHARACTER_LEVEL]))}"
            )
        pre_tokenizer = PRE_TOKENIZERS[name]
        self._patterns = [regex.compile(f"({pattern})") for pattern in pre_tokenizer.patterns]
        self._whole_words = pre_tokenizer.whole_words
        self._ranks = _merge_ranks(vocabulary)
        self.adds_bos = _adds_bos(vocabulary, pre_tokenizer.adds_bos)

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

    _word: regex.Pattern[str]

    def unspell(self, token: str) -> bytes:
        return token.replace(_SPACE, " ").encode(errors="surrogateescape")

    def _words(self, text: str) -> Iterable[str]:
        return (match[0] for match in self._word.finditer(text.replace(" ", _SPACE)))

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
        _, ranks = np.unique(-vocabulary.per_token("scores", 0.0), return_inverse=True)  # equal scores stay equal
        self._ranks = dict(zip(self._ids, ranks[list(self._ids.values())].tolist(), strict=True))
        if vocabulary.get("scores") is None:
            vocabulary.assume("has no tokenizer.ggml.scores, so words are split otherwise than in training")
        listing = " ".join(vocabulary.tokens)
        stop = "" if "\n" in listing else r"\n"  # text without spaces is still merged a line at a time
        self._word = regex.compile(_word_pattern(listing, _SPACE, stop) + r"|\n")
        self.adds_bos = _adds_bos(vocabulary, True)
        is_gemma = str(vocabulary.architecture).startswith("gemma")  # trained without one; Ollama's files lack the key
        self.prefix = " " if vocabulary.flag("add_space_prefix", not is_gemma, "gets a leading space") else ""

    def _encode_word(self, word: str) -> list[int]:
        return self._look_up(merge_pairs(word, self._ranks.get, ""))


class CharacterPairs(_CharacterLevel):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._ranks = _merge_ranks(vocabulary)
        self._word = regex.compile(r"\n+|" + _word_pattern("\n".join(self._ranks), " " + _SPACE, r"\n"))
        self.adds_bos = self._opens_with_bos(vocabulary)

    def _opens_with_bos(self, vocabulary: Vocabulary) -> bool:
        return _adds_bos(vocabulary, False)

    def _encode_word(self, word: str) -> list[int]:
        return self._look_up(merge_pairs(word, self._ranks.get, " "))


class Gemma4Pairs(CharacterPairs):
    def _opens_with_bos(self, vocabulary: Vocabulary) -> bool:
        if vocabulary.get("add_bos_token") is False:
            vocabulary.assume("asks for no BOS, but Gemma 4 needs one, so text starts with it, as in llama.cpp")
        return True

    def _encode_word(self, word: str) -> list[int]:
        return [self._ids[word]] if word[0] == "\n" and word in self._ids else super()._encode_word(word)


def _pre_tokenizer_name(vocabulary: Vocabulary) -> str:
    """Ollama's converter writes "default" for any that it does not know, so that says no more than a missing key."""
    if (name := vocabulary.get("pre") or "default") != "default":
        return name
    missing = "names no pre-tokenizer in tokenizer.ggml.pre"
    if all(vocabulary.tokens[index : index + 1] == [token] for index, token in _LLAMA3_TOKENS.items()):
        vocabulary.assume(f"{missing}. Its vocabulary is Llama 3's, so 'llama-bpe' is used, as Ollama does")
        return "llama-bpe"
    vocabulary.assume(
        f"{missing}, so text is split by llama.cpp's default, which can double a model's perplexity. Convert the model "
        "again, or name the right one with `gguf-new-metadata --pre-tokenizer NAME OLD.gguf NEW.gguf`"
    )
    return name


def _adds_bos(vocabulary: Vocabulary, default: bool) -> bool:
    if vocabulary.bos_id is None:
        return bool(vocabulary.get("add_bos_token", default))
    adds, bos = vocabulary.flag("add_bos_token", default, "starts with BOS"), vocabulary.tokens[vocabulary.bos_id]
    if adds and vocabulary.get("bos_token_id") != vocabulary.bos_id:
        vocabulary.assume(f"has no valid tokenizer.ggml.bos_token_id, so token {vocabulary.bos_id} is taken for BOS")
    needs_it = bos in _ALWAYS_OPENING and str(vocabulary.architecture).startswith(_ALWAYS_OPENING[bos])
    if needs_it and not adds and vocabulary.get("add_bos_token") is not None:
        vocabulary.assume(f"asks for no BOS and gets none, though models with its vocabulary are trained with {bos}")
    return adds


def _merge_ranks(vocabulary: Vocabulary) -> dict[str, int]:
    """Each "left right" and its rank. Of two equal merges the earlier counts."""
    merges = vocabulary.require("merges")
    return dict(zip(reversed(merges), range(len(merges) - 1, -1, -1), strict=True))


def _word_pattern(listing: str, seam: str, stop: str) -> str:
    """Match up to the next `▁` that no merge can attach to the character before it, or to one of `stop`.

    These vocabularies merge over whole lines. Ending a word at such a space gives the same ids and lets words be
    cached. `listing` holds all tokens or merges, in which `seam` follows every character that can be joined to a `▁`.
    """
    joinable = {part[-1:] for part in listing.split(seam)} | {_SPACE}
    first = f"[^{stop}]" if stop else "(?s:.)"
    return rf"{first}(?:[^{_SPACE}{stop}]++|(?<=[{regex.escape(''.join(sorted(joinable)))}]){_SPACE}++)*+"


ALGORITHMS: dict[str, type[Algorithm]] = {"gpt2": ByteLevel, "llama": SentencePiece, "gemma4": Gemma4Pairs}


def algorithm_of(vocabulary: Vocabulary) -> Algorithm:
    if vocabulary.kind not in ALGORITHMS:
        raise vocabulary.refusal(
            f"uses the tokenizer {vocabulary.kind!r}, which is not supported. Supported: {', '.join(ALGORITHMS)}"
        )
    if vocabulary.kind == "gpt2" and not vocabulary.is_byte_level:
        return CharacterPairs(vocabulary)
    return ALGORITHMS[vocabulary.kind](vocabulary)
