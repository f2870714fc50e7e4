"""The largest magnitudes in a matrix's inputs, by which llama.cpp's float16 values would overflow."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

GROUP = 32


class Peak(NamedTuple):
    value: float = 0.0
    group_sum: float = 0.0  # of 32 neighbours, or of either half of them, which Q2_K takes


def highest(peaks: Iterable[Peak]) -> Peak:
    return Peak(*map(max, zip(*peaks, strict=True)))


def peak_of(x: np.ndarray) -> Peak:
    """A value that is not finite is a measurement's to report, so it counts for nothing here."""
    whole = x.shape[1] // GROUP * GROUP
    with np.errstate(invalid="ignore", over="ignore"):
        halves = np.einsum("ijkl->ijk", x[:, :whole].reshape(len(x), -1, 2, GROUP // 2))
        return Peak(_largest(x), max(_largest(halves), _largest(halves[..., 0] + halves[..., 1])))


def _largest(values: np.ndarray) -> float:
    largest = max(values.max(initial=0), -values.min(initial=0))
    return float(largest if np.isfinite(largest) else np.abs(values).max(initial=0, where=np.isfinite(values)))
