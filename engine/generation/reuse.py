"""How much of one prompt's cache another may start from.

A client sees that length in `cached_tokens` and in the time taken. If it grew with each matching token, one client
could read another's prompt by guessing a token at a time. So it grows only at the boundaries of the cached prompt.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.tokenizer import Tokenizer


def boundaries(tokenizer: Tokenizer, ids: Sequence[int], *, is_opened: bool = False) -> list[int]:
    """The lengths at which a message is whole: after each control token, which no message can hold, and at the end.

    If the template has opened a reply, the last token is its own too, and may merge with the reply in the next turn.
    """
    controls = {*tokenizer.vocabulary.controls.values(), *tokenizer.stop_ids}
    ends = {length for length, token in enumerate(ids, 1) if token in controls} | {len(ids)}
    return sorted(ends | {len(ids) - 1} if is_opened else ends)


@dataclass(frozen=True, eq=False)
class CachedPrompt:
    tokens: np.ndarray
    boundaries: Sequence[int]  # in rising order. With none, it neither gives nor takes.

    def offer_to(self, other: "CachedPrompt") -> int:
        """The latest boundary up to which the other is the same."""
        length = min(len(self.tokens), len(other.tokens)) if other.boundaries else 0
        differing = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        passed = bisect_right(self.boundaries, int(differing[0]) if differing.size else length)
        return self.boundaries[passed - 1] if passed else 0
