"""The token table of a GGUF header, and which tokens begin a text, end a turn or are barred."""

import re
from typing import Any

import numpy as np
from gguf import TokenType

from surgery.loading.vocabulary import CHARACTER_LEVEL
from surgery.model_file import ModelFile
from surgery.model_file.turn_ends import TURN_ENDS
from surgery.support.errors import SurgeryError

_OUTRANK_END = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})  # beside these, <|end|> ends a part of a reply
_INFILL_ROLES = {
    "fim_pre": (
        "<|fim_prefix|>",
        "<fim-prefix>",
        "<fim_prefix>",
        "<｜fim▁begin｜>",
        "<PRE>",
        "▁<PRE>",
        "<|code_prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<｜fim▁hole｜>",
        "<SUF>",
        "▁<SUF>",
        "<|code_suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>",
        "<fim-middle>",
        "<fim_middle>",
        "<｜fim▁end｜>",
        "<MID>",
        "▁<MID>",
        "<|code_middle|>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_STOPPING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_ROLES = {"bos": 1, "eos": 2}
_BRACKETED = re.compile(r"[<\[◁].+[>\]▷]", re.DOTALL)
# Gemma's user-defined tokens include these tags, which it read as ordinary text in training.
_HTML = re.compile(
    "</?(table|caption|thead|tbody|tfoot|tr|th|td|h[1-6]|blockquote|strong|em|b|i|u|s|sub|sup|code|a|html|body|img|span"
    "|bbox|ul|li|div|iframe|footer)>"
)


class Vocabulary:
    """Everything under `tokenizer.ggml.` that does not depend on the algorithm."""

    def __init__(self, model_file: ModelFile) -> None:
        self._model_file = model_file
        self.name = model_file.path.name
        self.architecture = model_file.get("general.architecture")
        self.assumptions: list[str] = []
        self.kind: str = self.get("model", "none")
        if self.kind in ("none", "no_vocab"):
            raise self.refusal("has no vocabulary, so it takes token ids but not text")
        # Ollama's Gemma 3 lists an image token for which the model has no row, and drops it when it loads the file.
        embedding = model_file.tensors.get("token_embd.weight")
        self.tokens: list[str] = self.require("tokens")[: embedding.shape[0] if embedding and embedding.shape else None]
        self.types = np.array(self.per_token("token_type", TokenType.NORMAL), dtype=np.int32)
        if self.get("token_type") is None:
            self.assume("has no tokenizer.ggml.token_type, so most of its control tokens are spelt out as text")
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self._settle_kind()
        self.bos_id = self._role("bos")
        self.eos_id = self._role("eos")
        self.stop_ids = self._mark_controls()
        self.suppressed_ids = tuple(int(i) for i in self.get("suppress_tokens", ()) if 0 <= i < len(self.tokens))
        self.controls = self._of_type(TokenType.CONTROL) | self._of_type(TokenType.UNKNOWN)
        self.user_defined = self._of_type(TokenType.USER_DEFINED)
        # Those that give a conversation its structure, such as <think>, as against runs of spaces and added words.
        self.markers = {
            spelling: token_id
            for spelling, token_id in self.user_defined.items()
            if _BRACKETED.fullmatch(spelling) and not _HTML.fullmatch(spelling)
        }
        for spelling, token_id in (self.controls | self.markers).items():
            if self.ids[spelling] == token_id:
                del self.ids[spelling]  # so that no merge of ordinary text can arrive at one

    @property
    def is_byte_level(self) -> bool:
        return self.kind == "gpt2" and self.get("pre") not in CHARACTER_LEVEL

    def get(self, key: str, default: Any = None) -> Any:
        return self._model_file.get(f"tokenizer.ggml.{key}", default)

    def require(self, key: str) -> Any:
        value = self.get(key)
        if value is None:
            raise self.refusal(f"lacks tokenizer.ggml.{key}, which its tokenizer needs. Convert the model again")
        return value

    def per_token(self, key: str, default: float) -> np.ndarray:
        values = np.asarray(self.get(key, np.full(len(self.tokens), default)))
        if values.ndim != 1 or values.size < len(self.tokens):
            raise self.refusal(
                f"has {len(self.tokens):,} tokens but {values.size:,} entries in tokenizer.ggml.{key}. "
                "Convert the model again"
            )
        return values[: len(self.tokens)]

    def flag(self, key: str, default: bool, meaning: str) -> bool:
        """A key that changes the ids. `meaning` is what it does to text, such as "starts with BOS"."""
        if (value := self.get(key)) is None:
            self.assume(f"has no tokenizer.ggml.{key}, so {'' if default else 'no '}text {meaning}")
        return default if value is None else bool(value)

    def assume(self, sentence: str) -> None:
        self.assumptions.append(f"{self.name} {sentence}.")

    def refusal(self, reason: str) -> SurgeryError:
        return SurgeryError(f"{self.name} {reason}.")

    def _settle_kind(self) -> None:
        """Ollama's converter names the kind after the file that it read, and from tokenizer.json marks no bytes."""
        says_gemma4 = self.get("pre") == "gemma4" or (self.architecture, self.kind) == ("gemma4", "llama")
        if says_gemma4 and self.kind in ("llama", "gpt2") and self.get("merges"):
            self.assume(f"calls its vocabulary {self.kind!r}, but it is Gemma 4's and is read as that, as Ollama does")
            self.kind = "gemma4"
        bytes_ = [self.ids[spelling] for byte in range(256) if (spelling := f"<0x{byte:02X}>") in self.ids]
        if not self.is_byte_level:
            self.types[[i for i in bytes_ if self.types[i] == TokenType.NORMAL]] = TokenType.BYTE
        elif len(bytes_) > 128 and "▁" in self.ids:
            raise self.refusal(
                "calls its vocabulary byte-level, but its tokens are SentencePiece's, so any text would be garbled. "
                "Convert the model again, with its tokenizer.model in the folder"
            )

    def _role(self, role: str) -> int | None:
        default = _SENTENCEPIECE_ROLES.get(role) if self.kind == "llama" else None
        for token_id in (self.get(f"{role}_token_id"), default):
            if token_id is not None and 0 <= token_id < len(self.tokens):
                return int(token_id)
        return None

    def _of_type(self, token_type: TokenType) -> dict[str, int]:
        return {self.tokens[i]: i for i in np.flatnonzero(self.types == token_type).tolist() if self.tokens[i]}

    def _mark_controls(self) -> frozenset[int]:
        """Give the control type to tokens that are spelled like one, and return those that end generation."""
        roles = {role: self._role(role) for role in (*_STOPPING_ROLES, *_INFILL_ROLES)}
        for role, spellings in _INFILL_ROLES.items():
            found = [self.ids[spelling] for spelling in spellings if spelling in self.ids]
            if roles[role] is None and found:
                roles[role] = found[0]
                self.types[found[0]] = TokenType.CONTROL
        turn_ends = {self.ids[spelling] for spelling in TURN_ENDS if spelling in self.ids}
        if "<|tool_response>" in self.ids and "</s>" in self.ids:  # in Gemma 4 it is the HTML tag
            turn_ends.remove(self.ids["</s>"])
            self.types[self.ids["</s>"]] = TokenType.NORMAL
        self.types[list(turn_ends)] = TokenType.CONTROL
        if "<|end|>" in self.ids and any(self.ids.keys() >= spellings for spellings in _OUTRANK_END):
            turn_ends.remove(self.ids["<|end|>"])
        listed = {i for i in self.get("eos_token_ids", ()) if 0 <= i < len(self.tokens)}  # Ollama's key
        return frozenset(turn_ends | listed | {i for role in _STOPPING_ROLES if (i := roles[role]) is not None})
