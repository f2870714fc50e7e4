"""Changes to the logits that a request asks for, before a token is chosen."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Penalties:
    """Presence and frequency are OpenAI's, and count generated tokens. Repetition is that of `transformers`."""

    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0  # divides the positive logits of tokens in the prompt or generated, and multiplies the rest
    repetition_window: int | None = None  # only so many of the latest tokens count for that, as in llama.cpp
    bias: Mapping[int, float] = field(default_factory=dict)


class Penaliser:
    def __init__(self, penalties: Penalties, prompt: Sequence[int]) -> None:
        self._penalties, self._is_off = penalties, penalties == Penalties()
        self._seen = deque(prompt if penalties.repetition != 1 else (), penalties.repetition_window)
        self._counts: Counter[int] = Counter()
        self._biased, self._biases = _arrays(penalties.bias)

    def count(self, token: int) -> None:
        self._counts[token] += 1
        self._seen.append(token)

    def apply(self, logits: np.ndarray) -> np.ndarray:
        """logits: float32 [vocabulary], which is left as it is."""
        if self._is_off:
            return logits
        penalties, logits = self._penalties, logits.copy()
        if penalties.repetition != 1:
            seen = np.fromiter(set(self._seen), np.intp)
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalties.repetition, penalties.repetition)
        generated, counts = _arrays(self._counts)
        logits[generated] -= penalties.presence + penalties.frequency * counts
        logits[self._biased] += self._biases
        return logits


def _arrays(by_token: Mapping[int, float]) -> tuple[np.ndarray, np.ndarray]:
    return np.fromiter(by_token, np.intp), np.fromiter(by_token.values(), np.float32)
