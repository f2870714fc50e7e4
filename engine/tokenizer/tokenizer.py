"""The tokenizer that the rest of the product sees."""

import codecs
import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property

import numpy as np
from gguf import TokenType

from engine.tokenizer.algorithms import algorithm_of
from engine.tokenizer.special import Fragment, Mask, SpecialTokens
from engine.tokenizer.vocabulary import Vocabulary
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

_PHI3_KEEPS_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}
_UNAPPLIED_KEYS = ("normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents")


class Masked(str):
    """Text whose look-alikes of special tokens are hidden by `Tokenizer.mask`. `encode` reads them as ordinary text."""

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
        self.vocabulary = vocabulary
        self._algorithm = algorithm_of(vocabulary)
        self._user_defined = SpecialTokens(vocabulary.user_defined, swallow_space)
        self._all_special = SpecialTokens(vocabulary.user_defined | vocabulary.controls, swallow_space)
        self._controls = SpecialTokens(vocabulary.controls)
        self._mask = Mask(vocabulary.controls | vocabulary.markers)
        self._mask_of_controls = Mask(vocabulary.controls)
        self._extent = cache(self._measure)
        self.adds_bos = self._algorithm.adds_bos
        self.bos_id = vocabulary.bos_id
        self.eos_id = vocabulary.eos_id
        self.stop_ids = vocabulary.stop_ids
        self.suppressed_ids = vocabulary.suppressed_ids
        self.adds_eos = bool(vocabulary.get("add_eos_token")) and self.eos_id is not None
        if self.adds_eos:
            vocabulary.assume("asks for EOS after every text. A document gets one, but a prompt to continue does not")
        for key in filter(vocabulary.get, _UNAPPLIED_KEYS):
            vocabulary.assume(f"sets tokenizer.ggml.{key}, which is not applied: text is read as it is")
        # Sentences on where the file left the ids open, or was overruled.
        self.assumptions = tuple(vocabulary.assumptions)

    @classmethod
    def of(cls, model_file: ModelFile) -> "Tokenizer":
        vocabulary = Vocabulary(model_file)
        name = str(model_file.get("general.name", "")).lower()
        swallow_space: set[str] = set()
        if "phi-3" in name or "phi3" in name:  # no key records this, so llama.cpp goes by the name as well
            swallow_space = {*vocabulary.controls, *vocabulary.user_defined} - _PHI3_KEEPS_SPACE_AFTER
        elif (vocabulary.architecture, vocabulary.kind) == ("phi3", "llama"):
            vocabulary.assume("is not called Phi-3 in general.name, so spaces after a control token are kept")
        return cls(vocabulary, swallow_space)

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two files exactly when every id has the same spelling in both."""
        tokens = self.vocabulary.tokens
        digest = hashlib.sha256(np.fromiter(map(len, tokens), "<i4", len(tokens)).tobytes())
        digest.update("".join(tokens).encode(errors="surrogateescape"))
        return digest.hexdigest()

    def encode(
        self, text: str, *, add_bos: bool | None = None, add_eos: bool | None = None, parse_special: bool = False
    ) -> list[int]:
        """The ids of `text`, between BOS and EOS where the file asks for them. `add_bos=False` leaves out both.

        Control tokens such as `<|im_end|>` are ordinary text unless `parse_special` is set.
        """
        ids = []
        if self.adds_bos if add_bos is None else add_bos:
            if self.bos_id is None:
                raise self.vocabulary.refusal("names no BOS token, so one cannot be put before the text")
            ids.append(self.bos_id)
        for fragment in self._fragments(text, parse_special):
            if fragment.token_id is None:
                ids += [token_id for token_id in self._algorithm.encode(fragment.text) if token_id >= 0]
            else:
                ids.append(fragment.token_id)
        if (self.adds_eos and add_bos is not False) if add_eos is None else add_eos:
            if self.eos_id is None:
                raise self.vocabulary.refusal("names no EOS token, so one cannot be put after the text")
            ids.append(self.eos_id)
        return ids

    def encode_with_offsets(self, text: str, *, parse_special: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `text` without BOS or EOS (int32), and the character of `text` in which each starts (int64)."""
        ids, starts = array("i"), array("q")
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
        token = self.vocabulary.tokens[token_id]
        match self.vocabulary.types[token_id]:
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

    def special_in(self, text: str, *, markers: bool = False) -> list[str]:
        """The control tokens that `text` spells, and with `markers` such user-defined ones as `<think>` too."""
        found = self._controls.found_in(text)
        return found + [s for s in self._user_defined.found_in(text) if markers and s in self.vocabulary.markers]

    def unknown_in(self, text: str) -> list[str]:
        """The characters of `text` that have a byte for which there is no token, and which is left out."""
        return sorted(character for character in set(text) if min(self._algorithm.encode(character), default=0) < 0)

    def mask(self, text: str, *, markers: bool = True, keep: Iterable[str] = ()) -> str:
        """Hide the look-alikes of control tokens and markers. Wrap whatever is built from the result in `Masked`.

        `keep` is other bracketed text that a template must still be able to find.
        """
        mask = self._mask if markers else self._mask_of_controls
        return mask.hide(_valid(text), lambda t: [*self._user_defined.found_in(t), *filter(t.__contains__, keep)])

    def masked(self, built: str, source: str) -> Masked:
        """What a template built from the masked `source`, in which it may have escaped what hides the tokens."""
        return Masked(self._mask.unescape(built, source))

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
            piece = self.piece(token_id) or self._algorithm.unspell(self.vocabulary.tokens[token_id])
        continuations = [byte & 0xC0 == 0x80 for byte in piece]
        return continuations.count(False), continuations[0]


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SurgeryError(f"the text is not valid Unicode at character {error.start + 1}. Give it as UTF-8.") from None
    return text
