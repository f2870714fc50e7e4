"""One growing sequence with its KV cache: a prompt goes in as batches, and then one token at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from engine.backend import Array, Backend, Past
from engine.network import Network, Variant
from engine.shapes import empty_past
from surgery.anatomy.kv import KV_TYPES, check_kv_type
from surgery.support.errors import SurgeryError

__all__ = ["ACTIVATIONS", "KV_TYPES", "Session"]

ACTIVATIONS = ("float32", "int16")
_PREFILL_ROWS = 512  # bounds the memory of a long prompt; results do not depend on it


class Session:
    def __init__(self, network: Network, variant: Variant, context: int, kv_type: str, activations: str) -> None:
        if activations not in ACTIVATIONS:
            raise SurgeryError(f"activations must be {' or '.join(ACTIVATIONS)}.")
        check_kv_type(kv_type, network.anatomy.blocks)
        network.check_length(context, "the context asked for")
        self._network, self._variant, self._activations = network, Variant(variant.edits, kv_type=kv_type), activations
        self.context, self.length = context, 0
        self._cache: dict[int, Past] = {}
        for block in network.cached_blocks(variant):
            shape = block.kv_heads, min(context, block.window or context), block.head_size
            self._cache[block.index] = empty_past(network.ops, kv_type.upper(), *shape)
        self._token = network.batch([[0]], context)
        self._replay: Callable[[], np.ndarray] | None = None

    @property
    def kv_bytes(self) -> int:
        return sum(past.keys.nbytes + past.values.nbytes for past in self._cache.values())

    @property
    def kv_blocks(self) -> int:
        return len(self._cache)

    def prefill(self, ids: Sequence[int]) -> np.ndarray:
        """Append the tokens, and return the logits after the last: float32 [vocabulary]."""
        if not len(ids):
            raise SurgeryError("the prompt is empty, and this model adds no token of its own to start from.")
        self.check_room(len(ids))
        network = self._network
        for start in range(0, len(ids), _PREFILL_ROWS):
            batch = network.batch([ids[start : start + _PREFILL_ROWS]], self.context, self.length)
            stream = network.forward(batch, self._variant, self._cache)
            self.length += batch.lengths[0]
        return network.vouched(network.ops.download(network.head_of(self._variant)(network.ops, stream.x[-1:]))[0])

    def decode(self, token: int) -> np.ndarray:
        """Append one token, and return the logits after it. The next call overwrites them."""
        if not 0 <= token < self._network.anatomy.vocabulary_size:
            raise SurgeryError(f"{token} is not the id of one of the model's tokens.")
        self.check_room(1)
        ops = self._network.ops
        ops.write(self._token.ids, np.array([token], np.int32))
        ops.write(self._token.positions, np.array([self.length], np.int32))
        if self._replay is None:
            self._replay = ops.capture(self._step, self._activations)
        self.length += 1
        return self._network.vouched(self._replay()[0])

    def _step(self, ops: Backend) -> Array:
        stream = self._network.forward(replace(self._token, memo={}), self._variant, self._cache, ops)
        return self._network.head_of(self._variant)(ops, stream.x)

    def check_room(self, tokens: int) -> None:
        if self.length + tokens > self.context:
            raise SurgeryError(f"{self.length + tokens:,} tokens do not fit in a context of {self.context:,}.")
