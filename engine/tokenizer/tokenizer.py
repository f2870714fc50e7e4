"""The tokenizer that the rest of the product sees."""

import codecs
import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property

import numpy as np
from gguf import TokenType

from engine.tokenizer.algorithms import ALGORITHMS
from engine.tokenizer.special import Fragment, Mask, SpecialTokens
from engine.tokenizer.vocabulary import Vocabulary
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

_PHI3_KEEPS_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}


class Masked(str):
    """Text whose look-alikes of control tokens are hidden by `Tokenizer.mask`. `encode` reads them as ordinary text."""

    __slots__ = ()


class StreamDecoder:
    """Turns ids into text one at a time, holding back the bytes of an unfinished character."""

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        return self._utf8.decode(self._piece(token_id))

    def finish(self) -> str:
        """U+FFFD if the last character was never completed, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)


class Tokenizer:
    """A model's own tokenizer. Build it with `Tokenizer.of`."""

    def __init__(self, vocabulary: Vocabulary, swallow_space: set[str]) -> None:
        if vocabulary.kind not in ALGORITHMS:
            raise vocabulary.refusal(
                f"uses the tokenizer {vocabulary.kind!r}, which is not supported. Supported: {', '.join(ALGORITHMS)}"
            )
        self._vocabulary = vocabulary
        self._algorithm = ALGORITHMS[vocabulary.kind](vocabulary)
        self._user_defined = SpecialTokens(vocabulary.user_defined, swallow_space)
        self._all_special = SpecialTokens(vocabulary.user_defined | vocabulary.controls, swallow_space)
        self._mask = Mask(vocabulary.controls)
        self._extent = cache(self._measure)
        self.adds_bos = self._algorithm.adds_bos
        self.bos_id = vocabulary.bos_id
        self.eos_id = vocabulary.eos_id
        self.stop_ids = vocabulary.stop_ids
        self.suppressed_ids = vocabulary.suppressed_ids

    @classmethod
    def of(cls, model_file: ModelFile) -> "Tokenizer":
        vocabulary = Vocabulary(model_file)
        name = str(model_file.get("general.name", "")).lower()
        swallow_space: set[str] = set()
        if "phi-3" in name or "phi3" in name:  # no key records this, so llama.cpp goes by the name as well
            swallow_space = {*vocabulary.controls, *vocabulary.user_defined} - _PHI3_KEEPS_SPACE_AFTER
        return cls(vocabulary, swallow_space)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two files exactly when every id has the same spelling in both."""
        tokens = self._vocabulary.tokens
        digest = hashlib.sha256(np.fromiter(map(len, tokens), "<i4", len(tokens)).tobytes())
        digest.update("".join(tokens).encode(errors="surrogateescape"))
        return digest.hexdigest()

    def encode(self, text: str, *, add_bos: bool | None = None, parse_special: bool = False) -> list[int]:
        """The ids of `text`, after BOS if the file asks for one or `add_bos` does.

        Control tokens such as `<|im_end|>` are ordinary text unless `parse_special` is set.
        """
        ids = []
        if self.adds_bos if add_bos is None else add_bos:
            if self.bos_id is None:
                raise self._vocabulary.refusal("names no BOS token, so one cannot be put before the text")
            ids.append(self.bos_id)
        for fragment in self._fragments(text, parse_special):
            if fragment.token_id is None:
                ids += [token_id for token_id in self._algorithm.encode(fragment.text) if token_id >= 0]
            else:
                ids.append(fragment.token_id)
        return ids

    def encode_with_offsets(self, text: str, *, parse_special: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `text` without BOS (int32), and the character of `text` in which each starts (int64)."""
        ids: list[int] = []
        starts: list[int] = []
        for fragment in self._fragments(text, parse_special):
            if fragment.token_id is not None:
                ids.append(fragment.token_id)
                starts.append(fragment.start)
                continue
            first = fragment.start
            position = first - len(self._algorithm.prefix)
            for token_id in self._algorithm.encode(fragment.text):
                characters, continues = self._extent(token_id)
                if token_id >= 0:
                    ids.append(token_id)
                    starts.append(position - continues if position > first else first)
                position += characters
        return np.array(ids, np.int32), np.array(starts, np.int64)

    def piece(self, token_id: int) -> bytes:
        """The bytes that one token stands for, which may be part of a character. A special token gives its spelling."""
        if not 0 <= token_id < len(self):
            raise SurgeryError(f"token id {token_id} is outside the vocabulary, which runs from 0 to {len(self) - 1}.")
        token = self._vocabulary.tokens[token_id]
        match self._vocabulary.types[token_id]:
            case TokenType.NORMAL:
                return self._algorithm.unspell(token)
            case TokenType.BYTE:
                return bytes.fromhex(token[3:5])  # "<0xNN>"
            case TokenType.UNUSED:
                return b""
        return token.encode(errors="surrogateescape")

    def decode(self, ids: Iterable[int]) -> str:
        """The pieces of `ids`, joined. Bytes that form no character become U+FFFD."""
        return b"".join(map(self.piece, ids)).decode(errors="replace")

    def decoder(self) -> StreamDecoder:
        return StreamDecoder(self.piece)

    def mask(self, text: str) -> str:
        """Hide the look-alikes of control tokens in `text`. Wrap whatever is built from the result in `Masked`."""
        return self._mask.hide(_valid(text))

    def unmask(self, text: Masked) -> str:
        return self._mask.reveal(str(text))

    def _fragments(self, text: str, parse_special: bool) -> Iterator[Fragment]:
        plain = _valid(self.unmask(text) if isinstance(text, Masked) else text)
        for start, part, token_id in (self._all_special if parse_special else self._user_defined).split(text):
            yield Fragment(start, plain[start : start + len(part)], token_id)

    def _measure(self, token_id: int) -> tuple[int, bool]:
        """How many characters begin in a token, and whether it opens in the middle of one."""
        if token_id < 0:
            piece = bytes([~token_id])
        else:
            piece = self.piece(token_id) or self._algorithm.unspell(self._vocabulary.tokens[token_id])
        continuations = [byte & 0xC0 == 0x80 for byte in piece]
        return continuations.count(False), continuations[0]


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SurgeryError(f"the text is not valid Unicode at character {error.start + 1}. Give it as UTF-8.") from None
    return text
