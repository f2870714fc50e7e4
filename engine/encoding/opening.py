"""Chooses the encoder for a back end."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.backend import Backend
from engine.encoding.encoder import Encoder
from engine.encoding.host import HostEncoder
from engine.encoding.workers import workers


@contextmanager
def open_encoder(ops: Backend, threads: int | None = None) -> Iterator[Encoder]:
    """On the host it uses every core, or at most `threads`."""
    with workers(threads) as each:
        yield HostEncoder(ops, each)
