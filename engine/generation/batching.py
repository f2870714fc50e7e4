"""One recorded pass that adds a token to each of several sequences, so that the weights are read once for all.

A row meets the same arithmetic as it would alone: the matrix kernels keep rows apart, and an operation that reads or
writes a sequence's cache is done once for each row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from engine.backend import Array, Backend, Batch
from engine.network import Network, Variant


class _Each(tuple[Any, ...]):
    """What one block keeps of each sequence, in the order of the rows."""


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

        def of_row(row: int, index: int, argument: Any) -> Any:
            if isinstance(argument, _Each):
                return argument[row]
            if index == place:
                return Batch(batch.ids[row : row + 1], batch.positions[row : row + 1], (1,), batch.context)
            return argument[row : row + 1] if index < place and hasattr(argument, "shape") else argument

        rows = range(len(batch.lengths))
        results = [operation(*(of_row(row, *pair) for pair in enumerate(arguments)), **named) for row in rows]
        return None if results[0] is None else self._ops.stack(results)


def _by_block(kept: Sequence[Mapping[int, Any]]) -> Mapping[int, Any]:
    return kept[0] if len(kept) == 1 else {block: _Each(one[block] for one in kept) for block in kept[0]}


class DecodeStep:
    """Recorded for these caches, which it keeps alive. Running it again costs no Python for a sublayer or a row."""

    def __init__(
        self, network: Network, variant: Variant, context: int, activations: str, caches: Sequence[Mapping[int, Any]]
    ) -> None:
        self._network = network
        self._batch = batch = network.batch([[0]] * len(caches), context)

        def step(ops: Any) -> Array:
            ops = _SideBySide(ops) if len(caches) > 1 else ops
            stream = network.forward(replace(batch, memo={}), variant, _by_block(caches), ops)
            return network.head_of(variant)(ops, stream.x)

        self._replay = network.ops.capture(step, activations)

    def __call__(self, tokens: Sequence[int], positions: Sequence[int]) -> np.ndarray:
        """float32 [sequences, vocabulary], which the next call overwrites."""
        self._network.ops.write(self._batch.ids, np.array(tokens, np.int32))
        self._network.ops.write(self._batch.positions, np.array(positions, np.int32))
        return self._network.vouched(self._replay())
