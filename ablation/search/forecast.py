"""Guesses the KLD of sets that have not been measured. A guess only decides what is measured next.

A set's KLD is taken as the sum of its cuts' own, plus a term for each pair in proportion to the geometric mean of the
two. A Gaussian process learns those terms from every set measured so far, so two cuts that clash are soon kept apart.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy.linalg

from ablation.search.space import CutSet

# Prior standard deviations, each relative to the KLD that it applies to.
_SINGLE = 0.15
_PAIR = 0.25
_ALL_PAIRS = 0.25
_NOISE = 0.05


def forecast(measured: Mapping[CutSet, float], sets: Sequence[CutSet]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation for each of `sets`. `measured` has a finite KLD for each of their cuts alone."""
    columns = {cuts[0]: index for index, cuts in enumerate(cuts for cuts in measured if len(cuts) == 1)}
    alone = np.maximum([measured[move,] for move in columns], 1e-12)
    larger = [cuts for cuts in measured if len(cuts) > 1]

    def membership(some: Sequence[CutSet]) -> np.ndarray:
        matrix = np.zeros((len(some), len(columns)))
        for row, cuts in enumerate(some):
            matrix[row, [columns[move] for move in cuts]] = 1
        return matrix

    def pairs(members: np.ndarray) -> np.ndarray:
        return ((members @ np.sqrt(alone)) ** 2 - members @ alone) / 2

    def covariance(shared: np.ndarray, shared_squares: np.ndarray, both_pairs: np.ndarray) -> np.ndarray:
        """From the sum of `alone` over the cuts that two sets share, and the sum of its squares."""
        return _SINGLE**2 * shared_squares + _PAIR**2 * (shared**2 - shared_squares) / 2 + _ALL_PAIRS**2 * both_pairs

    def between(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return covariance((left * alone) @ right.T, (left * alone**2) @ right.T, np.outer(pairs(left), pairs(right)))

    old, new = membership(larger), membership(sets)
    mean, variance = new @ alone, covariance(new @ alone, new @ alone**2, pairs(new) ** 2)
    if larger:
        values, sums = np.array([measured[cuts] for cuts in larger]), old @ alone
        noise = np.diag((_NOISE * np.maximum(values, sums)) ** 2)
        factor = scipy.linalg.cholesky(between(old, old) + noise, lower=True)
        weights = scipy.linalg.solve_triangular(factor, between(old, new), lower=True)
        mean = mean + weights.T @ scipy.linalg.solve_triangular(factor, values - sums, lower=True)
        variance = variance - (weights**2).sum(0)
    return mean, np.sqrt(np.maximum(variance, 0) + (_NOISE * mean) ** 2)
