"""Takes text through a network a sublayer at a time.

All the text goes through one sublayer before the next, so each weight is read once, and what a tap sums for a sublayer
can be used and dropped before the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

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


def positions_of(batches: Sequence[Ids]) -> list[slice]:
    """Each batch's part of an array over all their positions."""
    ends = accumulate(sum(map(len, batch)) for batch in batches)
    return [slice(*pair) for pair in pairwise([0, *ends])]


@dataclass(frozen=True)
class Side:
    """How a stream takes a sublayer."""

    tap: Tap = NO_TAP
    variant: Variant = UNCUT
    ops: Backend | None = None  # in place of the network's


_PLAIN = Side()


class Walk:
    """Through each step and then the head, which shows a tap its input and makes no logits.

    `advance` is given a step's FLOPs after each batch.
    """

    def __init__(
        self,
        network: Network,
        batches: Sequence[Ids],
        ctx: int,
        side: Side = _PLAIN,
        advance: Callable[[float], None] = lambda flops: None,
    ) -> None:
        self._network, self._side, self._advance = network, side, advance
        self.streams = [network.start(network.batch(ids, ctx), side.ops, variant=side.variant) for ids in batches]
        self.taken = 0  # sublayers

    def take(self, sublayer: Sublayer, side: Side | None = None) -> None:
        """Move the streams past a sublayer: by `side` if it is given, and by the walk's own on the way to it."""
        for _ in self.taking(sublayer, side):
            pass

    def taking(self, sublayer: Sublayer, side: Side | None = None) -> Iterator[None]:
        """The same, with a pause after each batch."""
        for index, after in enumerate(self.preview(sublayer, side)):
            self.streams[index] = after
            yield
        self.taken += 1

    def preview(self, sublayer: Sublayer, side: Side | None = None) -> Iterator[Stream]:
        """Each stream as it would be after the sublayer, one at a time. They stay before it."""
        network, side = self._network, side or self._side
        for earlier in network.sublayers[self.taken : network.sublayers.index(sublayer)]:
            self.take(earlier)
        with guard_files(network):
            for before in self.streams:
                if isinstance(sublayer, Step):
                    after = network.advance(before, sublayer, side.variant, side.ops, side.tap)
                else:
                    network.head_of(side.variant).show_input(side.ops or network.ops, before.x, side.tap)
                    after = before
                side.tap.advanced(sublayer, before, after)
                self._advance(sublayer.flops if isinstance(sublayer, Step) else 0)
                yield after

    def finish(self) -> None:
        self.take(self._network.head)
