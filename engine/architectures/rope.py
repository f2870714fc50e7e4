"""Rotary position embedding: the frequencies that a file asks for, and their use on a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engine.architectures.sublayer import Scope
from engine.backend import Array, Backend, Batch
from surgery.loading.constants import Constants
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


def temperature(home: Backend, constants: Constants) -> Callable[[Scope, Array, Batch], Array] | None:
    """What sharpens the queries of later positions, if the model does."""
    if not constants.temperature:
        return None
    scale, length = constants.temperature
    steps = np.arange(constants.context_length, dtype=np.int32)[:, None] // length
    by_position = home.upload(1 + scale * np.log1p(steps, dtype=np.float32))
    return lambda ops, q, batch: ops.scale_rows(q, ops.take(by_position, batch.positions))


def frequencies(spec: RopeSpec, factors: np.ndarray | None) -> np.ndarray:
    """Each pair's, after its factor and linear or YaRN scaling."""
    size = spec.size
    plain = spec.base ** (-np.arange(0, size, 2) / size)
    plain[list(spec.still)] = 0
    if factors is not None:
        plain = plain / factors[: size // 2]
    if not spec.yarn:
        return plain / spec.stretch

    def pair_with(cycles: float) -> float:
        """The pair that RoPE takes through this many cycles within the original context."""
        return size * math.log(spec.original_context / (2 * math.pi * cycles)) / (2 * math.log(spec.base))

    fast, slow = map(pair_with, spec.betas)
    low, high = max(0, math.floor(fast)), min(size - 1, math.ceil(slow))
    ramp = np.clip((np.arange(size // 2) - low) / max(0.001, high - low), 0, 1)
    return plain * (1 - ramp + ramp / spec.stretch)
