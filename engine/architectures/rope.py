"""Rotary position embedding: the frequencies that a file's keys ask for, and their use on a batch."""

import math
from dataclasses import dataclass

import numpy as np

from engine.architectures.sublayer import Scope
from engine.architectures.weights import Weights
from engine.backend import Array, Batch


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Array  # float64 [pairs]: radians a position
    magnitude: float
    adjacent: bool

    def __call__(self, ops: Scope, x: Array, head_size: int, batch: Batch) -> Array:
        if self not in batch.memo:
            batch.memo[self] = ops.rotation(batch.positions, self.frequencies, self.magnitude)
        return ops.rope(x, head_size, batch.memo[self], self.adjacent)


def turned_size(weights: Weights, head_size: int, suffix: str = "") -> int:
    """How many of a head's elements are turned."""
    size = int(weights.number(f"rope.dimension_count{suffix}", head_size))
    if size % 2 or not 0 < size <= head_size:
        raise weights.refuse(f"rope.dimension_count{suffix} is {size}, which does not fit heads of {head_size}")
    return size


def plain_frequencies(weights: Weights, size: int, suffix: str = "") -> np.ndarray:
    return _base(weights, suffix) ** (-np.arange(0, size, 2) / size)


def scaled_frequencies(weights: Weights, size: int, factors: str = "rope_freqs") -> tuple[np.ndarray, float]:
    """The frequencies after the factor tensor, if there is one, and linear or YaRN scaling; and the magnitude."""
    frequencies = plain_frequencies(weights, size)
    if weights.has(factors):
        frequencies = frequencies / weights.values(factors, size // 2)
    kind = weights.key("rope.scaling.type", "linear")
    stretch = weights.number("rope.scaling.factor", weights.number("rope.scale_linear", 1.0)) or 1.0
    magnitude = weights.number("rope.scaling.attn_factor", 1.0)
    if kind == "none":
        return frequencies, magnitude
    if kind in ("linear", "longrope"):
        return frequencies / stretch, magnitude
    if kind != "yarn":
        raise weights.refuse(f"its rope.scaling.type, {kind!r:.40}, is none of none, linear, yarn and longrope")

    def pair_turning(turns: float) -> float:
        """The pair that goes round this many times within the original context."""
        return size * math.log(original_context(weights) / (2 * math.pi * turns)) / (2 * math.log(_base(weights)))

    low, high = max(0, math.floor(pair_turning(32))), min(size - 1, math.ceil(pair_turning(1)))
    ramp = np.clip((np.arange(size // 2) - low) / max(0.001, high - low), 0, 1)
    return frequencies * (1 - ramp + ramp / stretch), magnitude * (1 + 0.1 * math.log(stretch))


def original_context(weights: Weights) -> int:
    return weights.number("rope.scaling.original_context_length", 0) or weights.number("context_length")


def _base(weights: Weights, suffix: str = "") -> float:
    base = weights.number(f"rope.freq_base{suffix}", 10000.0)
    if base <= 1:
        raise weights.refuse(f"rope.freq_base{suffix} is {base}, and should be above 1")
    return base
