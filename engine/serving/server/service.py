"""What all requests share: the model's name and tokenizer, the scheduler, and the limits that follow from them."""

import threading
import time
from collections.abc import Iterable
from typing import Any

from engine.generation.model import Model
from engine.generation.scheduler import Scheduler
from engine.serving.chat import Chat
from engine.serving.server.errors import ApiError
from surgery.support.console import warn

_MOST_WARNINGS = 100  # some quote a client
_NO_CHANCE = -9999.0  # OpenAI's log-probability for it, since JSON has no infinity


class Service:
    def __init__(self, model: Model, scheduler: Scheduler, withhold_incomplete: bool = True) -> None:
        self.file, self.tokenizer = model.network.file, model.tokenizer
        self.scheduler, self.withhold_incomplete = scheduler, withhold_incomplete
        self.name, self.started = self.file.path.name, int(time.time())
        self.vocabulary, self.context = model.network.anatomy.vocabulary_size, scheduler.context
        self.most_choices = scheduler.parallel + scheduler.queue
        self.removed = [str(cut) for cut in model.removed]
        self.chat = Chat(self.file, self.tokenizer)
        self._longest_token = max(map(len, self.tokenizer.vocabulary.tokens))
        self._warned: set[str] = set()
        self._warning = threading.Lock()

    def warn_once(self, sentences: Iterable[str]) -> None:
        with self._warning:
            for sentence in sentences:
                if sentence not in self._warned and len(self._warned) < _MOST_WARNINGS:
                    self._warned.add(sentence)
                    warn([sentence])

    def note_name(self, name: str) -> None:
        """Many clients send a fixed name, so any is taken."""
        if name not in ("", self.name, self.file.path.stem):
            self.warn_once([f"a request asks for the model {name[:100]!r}, and is answered by {self.name}."])

    def check_characters(self, characters: int, param: str) -> None:
        """Refuses, without the time that tokenising it would take, a text that cannot fit."""
        if characters > self.context * self._longest_token:
            raise self._too_long(f"the prompt has {characters:,} characters, which cannot fit in", param)

    def budget(self, prompt_tokens: int, max_tokens: int | None, param: str) -> int:
        """The most tokens to generate: those asked for as far as they fit, or with None as many as do."""
        if not prompt_tokens:
            raise ApiError("the prompt is empty, and this model adds no token of its own to start from.", param)
        room = self.context - prompt_tokens
        if room < (0 if max_tokens == 0 else 1):
            raise self._too_long(f"a prompt of {prompt_tokens:,} tokens leaves no room in", param)
        return room if max_tokens is None else min(max_tokens, room)

    def _too_long(self, start: str, param: str) -> ApiError:
        advice = "Shorten it, or start the server with a larger --ctx"
        return ApiError(f"{start} the context of {self.context:,} tokens. {advice}.", param, "context_length_exceeded")

    def encode(self, text: str, *, add_bos: bool, parse_special: bool = True) -> list[int]:
        """Raw text is laid out by the client, who may have written the BOS too."""
        tokenizer = self.tokenizer
        ids = tokenizer.encode(text, add_bos=False, parse_special=parse_special)
        if add_bos and tokenizer.adds_bos and ids[:1] != [tokenizer.bos_id]:
            return tokenizer.encode("", add_eos=False) + ids
        return ids

    def spelling(self, token: int) -> str:
        """As OpenAI writes a token. Parts of characters stay distinct, since spellings are the keys of a map."""
        piece = self.tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def description(self) -> dict[str, Any]:
        usual = {"id": self.name, "object": "model", "created": self.started, "owned_by": "gguf-engine"}
        return usual | {"max_model_len": self.context, "removed": self.removed}


def finite(logprob: float) -> float:
    return max(logprob, _NO_CHANCE)
