"""Takes text through a network a sublayer at a time, as one stream or as several side by side.

All the text goes through one sublayer before the next, so each weight is read once, and what a tap sums for a sublayer
can be used and dropped before the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.architectures.stream import Stream
from engine.architectures.sublayer import NO_TAP, Step, Sublayer, Tap
from engine.backend import Backend
from engine.network import UNCUT, Network, Variant, guard_files

BATCH_ROWS = 1024  # sums are taken batch by batch, so a change here moves the last bits of stored results
# By the back end's name. More in a batch is no faster.
FASTEST_ROWS = {"cpu": BATCH_ROWS, "cuda": 8192, "torch:cpu": 2048, "torch:cuda": 8192, "torch:mps": 4096}
Ids = Sequence[np.ndarray]  # the token ids of some windows


def batched(windows: Ids, ctx: int, rows: int = BATCH_ROWS) -> list[Ids]:
    """In order, each of at most `rows` positions or else of one window."""
    size = max(1, rows // ctx)
    return [windows[start : start + size] for start in range(0, len(windows), size)]


@dataclass(frozen=True)
class Side:
    """How one stream takes a sublayer."""

    tap: Tap = NO_TAP
    variant: Variant = UNCUT
    ops: Backend | None = None  # in place of the network's


class Walk:
    """Through each step and then the head, which shows a tap its input and makes no logits.

    There is a stream for each of `sides`, or else one. A batch goes through a sublayer on every side before the next
    batch does, so taps can pair their rows. `advance` is then given the step's FLOPs.
    """

    def __init__(
        self,
        network: Network,
        batches: Sequence[Ids],
        ctx: int,
        *sides: Side,
        advance: Callable[[float], None] = lambda flops: None,
    ) -> None:
        self._network, self._sides, self._advance = network, sides or (Side(),), advance
        self._streams = [
            [network.start(batch, side.ops, variant=side.variant) for side in self._sides]
            for batch in (network.batch(ids, ctx) for ids in batches)
        ]
        self._ahead = network.sublayers

    def take(self, sublayer: Sublayer, *sides: Side) -> None:
        """Move the streams past a sublayer: by `sides` if any are given, and by the walk's own on the way to it."""
        self._reach(sublayer)
        with guard_files(self._network):
            for index, streams in enumerate(self._streams):
                self._streams[index] = self._past(sublayer, streams, sides or self._sides)
                self._advance(sublayer.flops if isinstance(sublayer, Step) else 0)
        del self._ahead[0]

    def preview(self, sublayer: Sublayer, *sides: Side) -> None:
        """The same, but the streams stay before the sublayer, so that they can then take it with other matrices."""
        self._reach(sublayer)
        with guard_files(self._network):
            for streams in self._streams:
                self._past(sublayer, streams, sides or self._sides)

    def finish(self) -> None:
        self.take(self._network.head)

    def _reach(self, sublayer: Sublayer) -> None:
        for earlier in self._ahead[: self._ahead.index(sublayer)]:
            self.take(earlier)

    def _past(self, sublayer: Sublayer, streams: Sequence[Stream], sides: Sequence[Side]) -> list[Stream]:
        network, advanced = self._network, []
        for before, side in zip(streams, sides, strict=True):
            if isinstance(sublayer, Step):
                after = network.advance(before, sublayer, side.variant, side.ops, side.tap)
            else:
                network.head_of(side.variant).show_input(side.ops or network.ops, before.x, side.tap)
                after = before
            side.tap.advanced(sublayer, before, after)
            advanced.append(after)
        return advanced
