"""Evens out the channels of a sublayer's inputs, with scales that cancel, so that the parent's function is unchanged.

A group of weights shares one step. A column with large weights, or a quiet input, shrinks, and its input grows.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ablation.fit.calibration import SharedHessians
from ablation.fit.encoding import fresh_edit, matrix_of
from ablation.fit.fold_sites import FoldSite
from engine.encoding.encoder import InputTotals
from engine.encoding.tensor import TILE_ROWS, by_expert, decoded
from engine.encoding.workers import runs
from engine.network import Network
from surgery.model_file import TensorSource
from surgery.model_file.transformed import Transformed
from surgery.plan.edits import Requantise

_BY_WEIGHTS, _BY_INPUTS = 0.35, 0.12  # the powers of their mean squares, in a channel's scale
_FLOOR = 0.01  # of the median square
_WIDEST = 64.0  # the ratio of the largest scale to the least


class Fold:
    """Of one sublayer. `source` has its tensors as they are to be encoded."""

    def __init__(self, network: Network, sites: Sequence[FoldSite], totals: Mapping[str, InputTotals]) -> None:
        parent = network.source
        self._scales: dict[str, np.ndarray] = {}  # by reader: [its experts or 1, columns], by which its input grows
        factors = defaultdict[str, list[np.ndarray]](list)
        for site in sites:
            scales = _scales_of(parent, site, totals)
            for name in site.readers:
                self._scales[name] = scales[:, site.sources]
                factors[name].append(1 / self._scales[name][:, None])
            for name in site.makers:
                if site.rows is None:
                    factors[name].append(scales.reshape(parent.tensors[name].shape))
                else:
                    factors[name].append(np.ones((len(scales), parent.tensors[name].shape[-2], 1), np.float32))
                    factors[name][-1][:, site.rows, 0] = scales
        self.tensors = factors.keys()
        self.source = Transformed(parent, {name: partial(_scaled, own) for name, own in factors.items()})

    def rescale(self, hessians: SharedHessians) -> None:
        for (name, *_), sums in hessians.items():
            if name in self._scales:
                sums.rescale(self._scales[name])

    def unrounded(self, name: str) -> Requantise:
        return fresh_edit(name, "F32", self.source.data(name).reshape(*self.source.tensors[name].shape[:-1], -1))


def _scaled(factors: Sequence[np.ndarray], values: np.ndarray) -> np.ndarray:
    found = values * factors[0]
    for factor in factors[1:]:
        found *= factor
    return found.reshape(values.shape)


def _scales_of(parent: TensorSource, site: FoldSite, totals: Mapping[str, InputTotals]) -> np.ndarray:
    """[experts, channels], or one row for all. None is over 1, so that no input comes nearer to overflowing."""
    rounded = [name for name in site.readers if name in totals]  # which a router is not
    shapes = [parent.tensors[name].shape for name in site.tensors]
    is_apart = site.rows is not None and all(len(shape) == 3 and shape[0] == shapes[0][0] for shape in shapes)

    def by_channel(squares: Sequence[np.ndarray]) -> np.ndarray:
        """Over their median."""
        shares = sum(_shares(own if is_apart else own.sum(0, keepdims=True)) for own in squares)
        sums = np.array([np.bincount(site.sources, row) for row in np.atleast_2d(shares)])
        medians = np.median(sums, 1, keepdims=True)
        return np.divide(sums, medians, out=np.ones_like(sums), where=medians > 0) + _FLOOR

    if not rounded:
        return np.ones((1, site.sources.max() + 1), np.float32)
    weights = by_channel([_column_squares(parent, name) for name in rounded])
    scales = weights**_BY_WEIGHTS / by_channel([totals[name].squares for name in rounded]) ** _BY_INPUTS
    scales = np.minimum(scales, np.median(scales, 1, keepdims=True) * _WIDEST**0.5)
    return np.maximum(scales / scales.max(1, keepdims=True), 1 / _WIDEST).astype(np.float32)


def _shares(squares: np.ndarray) -> np.ndarray:
    return squares / np.maximum(squares.sum(1, np.float64, keepdims=True), np.finfo(np.float64).tiny)


def _column_squares(parent: TensorSource, name: str) -> np.ndarray:
    """[experts, columns]."""
    matrix = matrix_of(parent, name)
    stored = by_expert(matrix.data)
    sums = np.zeros((len(stored), matrix.columns))
    for own, total in zip(stored, sums, strict=True):
        for rows in runs(len(own), TILE_ROWS):
            total += np.square(decoded(own[rows], matrix.type_name)).sum(0)
    return sums
