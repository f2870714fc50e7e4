"""A session that outlives its request, so that a later prompt can start from what it holds.

Only what a batch computed is used again. A decoded token's keys differ from a batch's in their last bits, so a reply
that comes back in the next prompt is read afresh, and a prompt gives the same bits whatever was cached.

A full-length cache can be cut back to any position. A recurrent state or a sliding window that has wrapped cannot, so
those are saved at the places from which a later prompt is likely to go on.
"""

from collections.abc import Sequence

import numpy as np

from engine.backend import Array, Backend, Past, State
from engine.generation.reuse import CachedPrompt
from engine.generation.session import Session

MARGIN = 16  # tokens: the next turn may part from a prompt this near its end, where the template opened the reply
_NO_PROMPT = CachedPrompt(np.empty(0, np.int64), ())
_Snapshot = list[np.ndarray]  # in host memory, and never changed, so slots share it


def _arrays(kept: Past | State) -> list[Array]:
    """Each once: a latent attention's values are its keys."""
    arrays = (kept.keys, kept.values) if isinstance(kept, Past) else (kept.inputs, kept.matrix)
    return list({id(array): array for array in arrays if array is not None}.values())


class CacheSlot:
    def __init__(self, ops: Backend, session: Session) -> None:
        self._ops, self.session = ops, session
        pasts, states = (
            [array for kept in session.cache.values() if isinstance(kept, kind) for array in _arrays(kept)]
            for kind in (Past, State)
        )
        windows = [array for array in pasts if array.shape[1] < session.context]
        self._full = [array for array in pasts if array.shape[1] == session.context]
        self._overwritten = windows + states
        # While the session is no longer than this, it can be cut back.
        self._rewind_limit = 0 if states else min((array.shape[1] for array in windows), default=session.context)
        self.clear()

    def clear(self) -> None:
        self._prompt, self.session.length = _NO_PROMPT, 0
        self.held = 0  # of the prompt's first tokens, which a batch computed
        self._snapshots: dict[int, _Snapshot] = {}

    def shared(self, prompt: CachedPrompt) -> int:
        """Nothing that the scheduler does may depend on a closer match than this."""
        return self.held if prompt is self._prompt else min(self.held, self._prompt.offer_to(prompt))

    def reusable(self, prompt: CachedPrompt) -> int:
        """How much of the prompt it can supply. The last token is always computed, for its logits."""
        shared = min(self.shared(prompt), len(prompt.tokens) - 1)
        if self._is_live(shared):
            return shared
        return max((length for length in self._snapshots if length <= shared), default=0)

    def _is_live(self, length: int) -> bool:
        """Whether the session as it stands holds all that follows from its first `length` tokens."""
        return self.session.length == length or self.session.length <= self._rewind_limit

    def adopt(self, source: "CacheSlot", prompt: CachedPrompt) -> None:
        """Hold just what `source`, which may be this slot, can supply of the prompt."""
        length = source.reusable(prompt)
        if length and not (source is self and self._is_live(length)):
            first = self.shared(prompt)  # equal tokens have equal keys already
            for ours, theirs in zip(self._full, source._full, strict=True):
                self._copy_positions(ours, theirs, first, length)
            if source.session.length <= source._rewind_limit:
                for ours, theirs in zip(self._overwritten, source._overwritten, strict=True):
                    self._copy_positions(ours, theirs, 0, length)
            else:
                self._restore(source._snapshots.get(length) or source._snapshot())
        self._snapshots = {at: snapshot for at, snapshot in source._snapshots.items() if at <= length}
        self._prompt, self.held, self.session.length = prompt, length, length

    def _copy_positions(self, target: Array, source: Array, first: int, end: int) -> None:
        heads, capacity, width = target.shape
        target, source = (array.reshape(heads * capacity, width) for array in (target, source))
        for start in range(0, heads * capacity, capacity) if first < end else ():
            rows = slice(start + first, start + end)
            self._ops.write(target[rows], self._ops.download(source[rows]))

    def _snapshot(self) -> _Snapshot:
        return [self._ops.download(array).copy() for array in self._overwritten]

    def _restore(self, snapshot: _Snapshot) -> None:
        for array, values in zip(self._overwritten, snapshot, strict=True):
            self._ops.write(array, values)

    def places_to_save(self, fork: int, final_length: int) -> list[int]:
        """Just before the prompt's end, and at `fork`, where it parts from another, as after a system message."""
        if final_length <= self._rewind_limit:
            return []
        near_end = len(self._prompt.tokens) - MARGIN
        is_worth_it = self.held + 2 * MARGIN <= fork < near_end
        places = [fork] if is_worth_it else []
        if near_end >= MARGIN:
            places.append(near_end)
        return places

    def next_part(self, most: int, saves: Sequence[int]) -> list[int]:
        """The tokens to append next, of the prompt that it adopted. Call `note_read` when they have been."""
        first = self.held
        if first in saves and first not in self._snapshots:
            for place in sorted(self._snapshots)[1:-1]:  # the earliest serves other conversations, and the latest this
                del self._snapshots[place]
            self._snapshots[first] = self._snapshot()
        return self._prompt.tokens[first : min([first + most, *(place for place in saves if place > first)])].tolist()

    def note_read(self) -> None:
        self.held = self.session.length
