"""One pass that continues several sequences, each with its own cache, so that the weights are read once for all.

A row meets the same arithmetic as it would alone: the matrix kernels keep rows apart, and an operation that reads or
writes a cache is done once for each sequence.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from engine.backend import Array, Backend, Batch
from engine.network import Network, Variant
from engine.shapes import sequences

Cache = Mapping[int, Any]  # one sequence's `Past` or `State`, by block


class _Each(tuple[Any, ...]):
    """What one block keeps of each sequence, in the order of the batch."""


class _SideBySide:
    """A back end whose operations also take an `_Each`. The arrays before their batch have a row for each token."""

    def __init__(self, ops: Backend) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return partial(self._apply, getattr(self._ops, name))

    def _apply(self, operation: Callable[..., Array], *arguments: Any, **named: Any) -> Array:
        if not any(isinstance(argument, _Each) for argument in arguments):
            return operation(*arguments, **named)
        place, batch = next(pair for pair in enumerate(arguments) if isinstance(pair[1], Batch))

        def of_sequence(sequence: int, rows: slice, index: int, argument: Any) -> Any:
            if isinstance(argument, _Each):
                return argument[sequence]
            if index == place:
                return Batch(batch.ids[rows], batch.positions[rows], (batch.lengths[sequence],), batch.context)
            return argument[rows] if index < place and hasattr(argument, "shape") else argument

        results = [
            operation(*(of_sequence(sequence, rows, *pair) for pair in enumerate(arguments)), **named)
            for sequence, rows in enumerate(sequences(batch))
        ]
        return None if results[0] is None else self._ops.stack(results)


def forward(network: Network, variant: Variant, ops: Backend, batch: Batch, caches: Sequence[Cache]) -> Array:
    """The stream after the last step, for a batch with a sequence for each cache."""
    if len(caches) == 1:
        return network.forward(batch, variant, caches[0], ops).x
    by_block = {block: _Each(cache[block] for cache in caches) for block in caches[0]}
    return network.forward(batch, variant, by_block, cast(Backend, _SideBySide(ops))).x


class DecodeStep:
    """A token for each of these caches. It is recorded, so running it costs no Python for a sublayer or a row."""

    def __init__(
        self, network: Network, variant: Variant, context: int, activations: str, caches: Sequence[Cache]
    ) -> None:
        self._network = network
        self._batch = batch = network.batch([[0]] * len(caches), context)

        def step(ops: Backend) -> Array:
            return network.head_of(variant)(ops, forward(network, variant, ops, replace(batch, memo={}), caches))

        self._replay = network.ops.capture(step, activations)

    def __call__(self, tokens: Sequence[int], positions: Sequence[int]) -> np.ndarray:
        """float32 [sequences, vocabulary], which the next call overwrites."""
        self._network.ops.write(self._batch.ids, np.array(tokens, np.int32))
        self._network.ops.write(self._batch.positions, np.array(positions, np.int32))
        return self._network.vouched(self._replay())
