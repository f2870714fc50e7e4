"""Rotary position embedding: the frequencies that a file asks for, and their use on a batch."""

import math
from dataclasses import dataclass

import numpy as np

from engine.architectures.sublayer import Scope
from engine.backend import Array, Batch
from surgery.loading.rope import RopeSpec


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Array  # float64 [pairs]: radians a position
    magnitude: float
    adjacent: bool

    def __call__(self, ops: Scope, x: Array, head_size: int, batch: Batch) -> Array:
        if self not in batch.memo:
            batch.memo[self] = ops.rotation(batch.positions, self.frequencies, self.magnitude)
        return ops.rope(x, head_size, batch.memo[self], self.adjacent)


def frequencies(spec: RopeSpec, factors: np.ndarray | None) -> np.ndarray:
    """Each pair's, after its factor and linear or YaRN scaling."""
    size = spec.size
    plain = spec.base ** (-np.arange(0, size, 2) / size)
    if factors is not None:
        plain = plain / factors[: size // 2]
    if not spec.yarn:
        return plain / spec.stretch

    def pair_turning(turns: float) -> float:
        """The pair that goes round this many times within the original context."""
        return size * math.log(spec.original_context / (2 * math.pi * turns)) / (2 * math.log(spec.base))

    low, high = max(0, math.floor(pair_turning(32))), min(size - 1, math.ceil(pair_turning(1)))
    ramp = np.clip((np.arange(size // 2) - low) / max(0.001, high - low), 0, 1)
    return plain * (1 - ramp + ramp / spec.stretch)
