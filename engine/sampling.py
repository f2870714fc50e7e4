"""Choosing the next token from a row of logits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from surgery.support.arguments import check_fields
from surgery.support.errors import SurgeryError


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. Otherwise temperature applies first, then any top-k, typical-p, top-p and min-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0  # of the best token's probability
    typical_p: float = 1.0

    def __post_init__(self) -> None:
        check_fields(self)
        if not 0 <= self.temperature < math.inf:
            raise SurgeryError(f"temperature must be 0 (greedy) or a positive number, not {self.temperature}.")
        if self.top_k < 0:
            raise SurgeryError(f"top-k must be 0 (no limit) or a positive whole number, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise SurgeryError(f"top-p must be above 0 and at most 1 (no limit), not {self.top_p}.")
        if not 0 <= self.min_p <= 1:
            raise SurgeryError(f"min-p must be from 0 (no limit) to 1, not {self.min_p}.")
        if not 0 < self.typical_p <= 1:
            raise SurgeryError(f"typical-p must be above 0 and at most 1 (no limit), not {self.typical_p}.")
        if self.seed < 0:
            raise SurgeryError(f"the seed must be 0 or a positive whole number, not {self.seed}.")


class Sampler:
    """Draws one token after another. The same settings and logits give the same tokens."""

    def __init__(self, sampling: Sampling, suppressed_ids: Iterable[int] = ()) -> None:
        self._sampling = sampling
        self._suppressed = np.fromiter(suppressed_ids, np.intp)
        self._random = np.random.default_rng(sampling.seed)

    def choose(self, logits: np.ndarray) -> int:
        """logits: float [vocabulary], which is left as it is."""
        if self._suppressed.size:
            logits = logits.copy()
            logits[self._suppressed] = -np.inf
        best = int(logits.argmax())  # the first NaN, if there is one
        if not np.isfinite(logits[best]):
            raise SurgeryError(f"the model's best logit is {logits[best]}, so no token can be chosen.")
        if self._sampling.temperature == 0:
            return best

        ids = largest(logits, self._sampling.top_k) if 0 < self._sampling.top_k < logits.size else None
        weights = np.subtract(logits if ids is None else logits[ids], logits[best], dtype=np.float64)
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, which is right
            weights /= self._sampling.temperature
        np.exp(weights, out=weights)
        if self._sampling.typical_p < 1:
            typical = _typical(weights, self._sampling.typical_p)
            ids, weights = typical if ids is None else ids[typical], weights[typical] / weights[typical].max()
        if self._sampling.top_p < 1:
            nucleus = _nucleus(weights, self._sampling.top_p)
            ids, weights = nucleus if ids is None else ids[nucleus], weights[nucleus]
        if self._sampling.min_p:
            weights[weights < self._sampling.min_p] = 0  # the best token's weight is 1
        totals = np.cumsum(weights, out=weights)
        drawn = int(totals.searchsorted(self._random.random() * totals[-1], side="right"))
        return drawn if ids is None else int(ids[drawn])


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Indices of the `count` largest values, found without a sort. A tie goes to the lower index."""
    threshold = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > threshold)
    return np.concatenate([above, np.flatnonzero(values == threshold)[: count - above.size]])


def _typical(weights: np.ndarray, share: float) -> np.ndarray:
    """Indices of the tokens whose surprise is nearest to the entropy, as many as make up `share` of the total."""
    probabilities = weights / weights.sum()
    possible = np.flatnonzero(probabilities)
    probabilities = probabilities[possible]
    surprises = -np.log(probabilities)
    order = np.argsort(np.abs(surprises - probabilities @ surprises), kind="stable")
    return possible[order[: np.cumsum(probabilities[order]).searchsorted(share, side="right") + 1]]


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """Indices of the fewest weights that make up `share` of the total."""
    total = weights.sum()
    # Weights under this floor cannot add up to the share that is left out, so only the others need sorting.
    candidates = np.flatnonzero(weights >= (1 - share) * total / weights.size)
    running = np.cumsum(np.sort(weights[candidates])[::-1])
    count = min(int(running.searchsorted(share * total)) + 1, candidates.size)
    return candidates[largest(weights[candidates], count)]
