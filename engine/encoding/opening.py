"""Chooses the encoder for a back end."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from engine.backend import Backend
from engine.encoding.encoder import Encoder
from engine.encoding.host import HostEncoder
from engine.encoding.workers import Each, workers


@runtime_checkable
class _Encodes(Protocol):
    def encoder(self, host: Encoder, each: Each) -> Encoder:
        """A back end's own, which leaves to `host` what it cannot do."""


@contextmanager
def open_encoder(ops: Backend, threads: int | None = None) -> Iterator[Encoder]:
    """On the host it uses every core, or at most `threads`."""
    with workers(threads) as each:
        host = HostEncoder(ops, each)
        yield ops.encoder(host, each) if isinstance(ops, _Encodes) else host
