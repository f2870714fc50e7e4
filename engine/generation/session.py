"""One growing sequence with its KV cache: a prompt goes in as batches, and then one token at a time."""

from collections.abc import Mapping, Sequence

import numpy as np

from engine.backend import Array, Past, State
from engine.generation import batching
from engine.network import Network, Variant
from engine.options import ACTIVATIONS
from engine.shapes import empty_past, empty_state, sequences
from surgery.anatomy.kv import check_kv_type
from surgery.support.errors import SurgeryError

_PREFILL_ROWS = 512  # bounds the memory of a long prompt; results do not depend on it


class Session:
    def __init__(self, network: Network, variant: Variant, context: int, kv_type: str, activations: str) -> None:
        if activations not in ACTIVATIONS:
            raise SurgeryError(f"activations must be {' or '.join(ACTIVATIONS)}.")
        check_kv_type(kv_type, network.anatomy.blocks)
        network.check_length(context, "the context asked for")
        self._network, self._variant, self._activations = network, Variant(variant.edits, kv_type=kv_type), activations
        self.context, self.length = context, 0
        self.cache: dict[int, Past | State] = {}
        for block in network.cached_blocks(variant):
            shape = block.kv_heads, min(context, block.window or context), block.head_size
            self.cache[block.index] = empty_past(network.ops, kv_type.upper(), *shape, block.keys_only)
        for index, mixer in network.recurrent_blocks(variant).items():
            self.cache[index] = empty_state(network.ops, mixer)
        self._step: batching.DecodeStep | None = None

    @property
    def kv_bytes(self) -> int:
        pasts = (past for past in self.cache.values() if isinstance(past, Past))
        return sum(past.keys.nbytes + (0 if past.values is past.keys else past.values.nbytes) for past in pasts)

    @property
    def kv_blocks(self) -> int:
        return sum(isinstance(past, Past) for past in self.cache.values())

    @property
    def state_bytes(self) -> int:
        """Of the recurrent mixers, which `kv_bytes` leaves out."""
        states = (state for state in self.cache.values() if isinstance(state, State))
        return sum(array.nbytes for state in states for array in vars(state).values() if array is not None)

    def prefill(self, ids: Sequence[int]) -> np.ndarray:
        """Append the tokens, and return the logits after the last: float32 [vocabulary]."""
        if not len(ids):
            raise SurgeryError("the prompt is empty, and this model adds no token of its own to start from.")
        self.check_room(len(ids))
        for start in range(0, len(ids), _PREFILL_ROWS):
            (hidden,) = append({self: ids[start : start + _PREFILL_ROWS]})
        return self.logits_of(hidden[-1:])[0]

    def logits_of(self, hidden: Array, activations: str | None = None) -> np.ndarray:
        """float32 [rows, vocabulary], for rows that `append` returned."""
        network = self._network
        ops = network.ops.with_activations(activations or self._activations)
        return network.vouched(ops.download(network.head_of(self._variant)(ops, hidden)))

    def decode(self, token: int) -> np.ndarray:
        """Append one token, and return the logits after it. The next call overwrites them."""
        if not 0 <= token < self._network.anatomy.vocabulary_size:
            raise SurgeryError(f"{token} is not the id of one of the model's tokens.")
        self.check_room(1)
        self._step = self._step or decode_step([self])
        self.length += 1
        return self._step([token], [self.length - 1])[0]

    def check_room(self, tokens: int) -> None:
        if self.length + tokens > self.context:
            raise SurgeryError(f"{self.length + tokens:,} tokens do not fit in a context of {self.context:,}.")


def append(parts: Mapping[Session, Sequence[int]], activations: str | None = None) -> list[Array]:
    """Append tokens to sessions of one model and settings, in one batch. Gives each one's rows of the final stream."""
    first = next(iter(parts))
    network, positions = first._network, []
    for session, ids in parts.items():
        session.check_room(len(ids))
        positions.append(np.arange(session.length, session.length + len(ids), dtype=np.int32))
    batch = network.batch(list(parts.values()), first.context)
    network.ops.write(batch.positions, np.concatenate(positions))
    ops = network.ops.with_activations(activations or first._activations)
    hidden = batching.forward(network, first._variant, ops, batch, [session.cache for session in parts])
    for session, ids in parts.items():
        session.length += len(ids)
    return [hidden[rows] for rows in sequences(batch)]


def decode_step(sessions: Sequence[Session]) -> batching.DecodeStep:
    """For sessions of one model and settings. Whoever runs it adds to their lengths."""
    first, caches = sessions[0], [session.cache for session in sessions]
    return batching.DecodeStep(first._network, first._variant, first.context, first._activations, caches)
