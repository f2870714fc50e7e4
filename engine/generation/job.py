"""One sequence that the scheduler generates: what it asks for, and what it has got so far."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from engine.generation.penalties import Penaliser, Penalties
from engine.sampling import Sampler, Sampling, largest
from surgery.support.errors import SurgeryError

Delta = dict[str, Any]  # as in OpenAI's stream


class Writer(Protocol):
    """Says which tokens may follow and what they mean, as `engine.serving.replies.reply.Reply` does."""

    @property
    def prompt(self) -> Sequence[int]: ...
    @property
    def boundaries(self) -> Sequence[int]:
        """The lengths of the prompt at which another may start from it."""

    @property
    def finished(self) -> bool: ...
    def mask(self, logits: np.ndarray) -> np.ndarray: ...
    def take(self, token: int) -> list[Delta]: ...
    def close(self) -> list[int]:
        """Tokens to append, after which it wants the logits; none once its ending is settled."""

    def settle(self, logits: np.ndarray | None) -> None: ...
    def last_deltas(self) -> list[Delta]: ...


@dataclass(frozen=True)
class JobSettings:
    max_tokens: int
    sampling: Sampling
    penalties: Penalties
    top_logprobs: int | None = None  # None asks for no log-probabilities at all
    rates_prompt: bool = False
    caches_prompt: bool = True  # if not, it starts from no other prompt, and none from it


class TokenRating(NamedTuple):
    """A token's log-probability under the model itself, before any penalty, constraint or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the best first


class Piece(NamedTuple):
    deltas: list[Delta]
    rating: TokenRating | None = None


def rate(logits: np.ndarray, token: int, top: int) -> TokenRating:
    peak = float(logits.max())
    if not np.isfinite(peak):
        raise SurgeryError(f"the model's best logit is {peak}, so it gives no probabilities.")
    total = peak + float(np.log(np.exp(np.subtract(logits, peak, dtype=np.float64)).sum()))
    best = sorted(largest(logits, min(top, logits.size)).tolist(), key=lambda i: (-logits[i], i)) if top else []
    return TokenRating(token, float(logits[token]) - total, [(i, float(logits[i]) - total) for i in best])


class Job:
    """The scheduler's thread fills it in. Another may take from `pieces` meanwhile, and read the rest once `done`."""

    def __init__(self, writer: Writer, settings: JobSettings, suppressed_ids: Iterable[int]) -> None:
        self.writer, self.settings, self.prompt = writer, settings, writer.prompt
        self.pieces: deque[Piece] = deque()
        self.prompt_ratings: list[TokenRating] = []  # from the second token on; whole before the first piece
        self.generated_tokens = self.cached_tokens = 0
        self.done = self.cancelled = False
        self.error: Exception | None = None
        self.on_piece: Callable[[], object] = lambda: None
        self.on_done: Callable[[], object] = lambda: None
        self._sampler = Sampler(settings.sampling, suppressed_ids)
        self._penaliser = Penaliser(settings.penalties, self.prompt)
        self._is_closing = False

    def rate_prompt(self, logits: np.ndarray) -> None:
        """logits: [rows, vocabulary], of the prompt's next positions."""
        following = self.prompt[len(self.prompt_ratings) + 1 :][: len(logits)]
        top = self.settings.top_logprobs or 0
        self.prompt_ratings += [rate(row, token, top) for row, token in zip(logits, following, strict=False)]

    def advance(self, logits: np.ndarray, room: int) -> int | list[int] | None:
        """Given the logits after all its tokens: the one to decode next, some to append in a batch, or None to end."""
        writer, settings = self.writer, self.settings
        if self._is_closing:
            writer.settle(logits)
        elif settings.max_tokens:
            token = self._sampler.choose(writer.mask(self._penaliser.apply(logits)))
            self._penaliser.count(token)
            self.generated_tokens += 1
            rating = None if settings.top_logprobs is None else rate(logits, token, settings.top_logprobs)
            self._emit(Piece(writer.take(token), rating))
            if not writer.finished and self.generated_tokens < settings.max_tokens:
                return token
        self._is_closing = True
        while ids := writer.close():
            if len(ids) <= room:
                return ids
            room = 0  # what it asks for next would follow tokens that were never appended
            writer.settle(None)
        self._emit(Piece(writer.last_deltas()))
        return None

    def end(self, error: Exception | None = None) -> None:
        self.error, self.done = error, True
        self.on_done()

    def _emit(self, piece: Piece) -> None:
        if piece.deltas or piece.rating:
            self.pieces.append(piece)
