"""One reply, from its first token to its end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.generation.tools.stops import Stops
from engine.tokenizer import Tokenizer


class Reply:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], notes: tuple[str, ...], stop: Sequence[str]) -> None:
        self.prompt, self.notes = prompt, notes
        self.finished = False
        self.incomplete: dict[str, Any] | None = None
        self._stop_ids, self._decoder, self._stops = tokenizer.stop_ids, tokenizer.decoder(), Stops(stop)
        self._content: list[str] = []

    @property
    def finish_reason(self) -> str:
        return "stop" if self.finished else "length"

    def mask(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def take(self, token: int) -> list[dict[str, Any]]:
        text = "" if token in self._stop_ids else self._stops.push(self._decoder.push(token))
        self.finished = token in self._stop_ids or self._stops.matched
        return self._deltas(text)

    def close(self) -> list[int]:
        return []

    def settle(self, logits: np.ndarray | None) -> None:
        raise AssertionError("no logits were asked for")

    def last_deltas(self) -> list[dict[str, Any]]:
        return self._deltas(self._stops.push(self._decoder.finish()) + self._stops.flush())

    def message(self) -> dict[str, Any]:
        return {"role": "assistant", "content": "".join(self._content)}

    def _deltas(self, text: str) -> list[dict[str, Any]]:
        self._content.append(text)
        return [{"content": text}] if text else []
