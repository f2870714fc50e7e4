"""The token table of a GGUF header, and which tokens begin a text, end a turn or are barred."""

from typing import Any

import numpy as np
from gguf import TokenType

from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

# Converters often leave these unmarked, so they are known by their spelling, as in llama.cpp.
_TURN_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>",
    "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
    "<｜end▁of▁sentence｜>",
)  # fmt: skip
_INFILL_ROLES = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_STOPPING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_ROLES = {"bos": 1, "eos": 2}


class Vocabulary:
    """Everything under `tokenizer.ggml.` that does not depend on the algorithm."""

    def __init__(self, model_file: ModelFile) -> None:
        self._model_file = model_file
        self.kind: str = self.get("model", "none")
        if self.kind == "none":
            raise self.refusal("has no vocabulary, so it takes token ids but not text")
        self.tokens: list[str] = list(self.require("tokens"))
        self.types = np.array(self.per_token("token_type", TokenType.NORMAL), dtype=np.int32)
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self.bos_id = self._role("bos")
        self.eos_id = self._role("eos")
        self.stop_ids = self._mark_controls()
        self.suppressed_ids = tuple(int(i) for i in self.get("suppress_tokens", ()) if 0 <= i < len(self.tokens))
        self.controls = self._of_type(TokenType.CONTROL) | self._of_type(TokenType.UNKNOWN)
        self.user_defined = self._of_type(TokenType.USER_DEFINED)
        for spelling, token_id in self.controls.items():
            if self.ids[spelling] == token_id:
                del self.ids[spelling]  # so that no merge of ordinary text can arrive at a control token

    def get(self, key: str, default: Any = None) -> Any:
        return self._model_file.get(f"tokenizer.ggml.{key}", default)

    def require(self, key: str) -> Any:
        value = self.get(key)
        if value is None:
            raise self.refusal(f"lacks tokenizer.ggml.{key}, which its tokenizer needs. Convert the model again")
        return value

    def per_token(self, key: str, default: float) -> np.ndarray:
        values = np.asarray(self.get(key, np.full(len(self.tokens), default)))
        if values.shape != (len(self.tokens),):
            raise self.refusal(
                f"has {len(self.tokens):,} tokens but {values.size:,} entries in tokenizer.ggml.{key}. "
                "Convert the model again"
            )
        return values

    def refusal(self, reason: str) -> SurgeryError:
        return SurgeryError(f"{self._model_file.path.name} {reason}.")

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
        turn_ends = {self.ids[spelling] for spelling in _TURN_ENDS if spelling in self.ids}
        if "<|tool_response>" in self.ids and "</s>" in self.ids:  # in Gemma 4 it is the HTML tag
            turn_ends.remove(self.ids["</s>"])
            self.types[self.ids["</s>"]] = TokenType.NORMAL
        self.types[list(turn_ends)] = TokenType.CONTROL
        return frozenset(turn_ends | {i for role in _STOPPING_ROLES if (i := roles[role]) is not None})
