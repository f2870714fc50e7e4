"""Each tensor's error in each type, from a few of its rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ablation.fit.calibration import experts_of
from ablation.fit.encoding import matrix_of
from engine.encoding.encoder import Encoder, Encoding, Factors
from engine.encoding.tensor import as_trained
from engine.network import Network, guard_files

_ROWS, _ROWS_OF_AN_EXPERT = 32, 8
_ALONE, _OTHERS = 2, 4  # experts
_TRIES = 16  # with fewer, the types that have offsets would seem worse than they are
Errors = dict[str, dict[str, float]]  # by tensor and type


def sample_errors(
    network: Network,
    encoder: Encoder,
    menus: Mapping[str, Sequence[str]],
    factors: Mapping[str, Factors],
    shares: Mapping[str, np.ndarray],
) -> Errors:
    """The mean over rows, each by its share of [experts, rows], or else all alike. A type that holds it has none."""
    tensors, found = network.source.tensors, {name: dict.fromkeys(menu, 0.0) for name, menu in menus.items()}
    pairs = [(name, kind) for name, menu in menus.items() for kind in menu if kind != tensors[name].type.name]
    matrices = {name: matrix_of(network.source, name) for name in menus}
    pairs = [(name, kind) for name, kind in pairs if as_trained(matrices[name], kind) is None]
    samples = {
        name: _sample(shares.get(name, np.ones((experts_of(network, name), matrix.rows))))
        for name, matrix in matrices.items()
    }
    encodings = [Encoding(matrices[name], kind, factors.get(name)) for name, kind in pairs]
    with guard_files(network):
        errors = encoder.errors(encodings, [samples[name].rows for name, _ in pairs], _TRIES)
    for (name, kind), by_row in zip(pairs, errors, strict=True):
        found[name][kind] = float(samples[name].shares @ by_row) if np.isfinite(by_row).all() else 1e30
    return found


class _Sample(NamedTuple):
    rows: np.ndarray  # int [count, 2]: an expert and a row of it
    shares: np.ndarray  # of the whole matrix, for which each stands


def _sample(shares: np.ndarray) -> _Sample:
    """The expert that makes a massive activation may have nearly all of a tensor's share, and one of its rows nearly
    all of that, though the others' errors cost more. So the first experts stand alone, and half of the rows are drawn
    evenly, and count for less."""
    shares = shares.astype(np.float64) if shares.any() else np.ones(shares.shape)
    totals, count = shares.sum(1), _ROWS if len(shares) == 1 else _ROWS_OF_AN_EXPERT
    ranked, rows, parts = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)], [], []
    stands_for = [(expert, totals[expert]) for expert in ranked[:_ALONE]]
    if len(others := ranked[_ALONE:]):
        stands_for += [(expert, totals[others].sum() / _OTHERS) for expert in others[_drawn(totals[others], _OTHERS)]]
    for expert, total in stands_for:
        odds = shares[expert] + shares[expert].mean()
        drawn = _drawn(odds, count)
        counts_for = shares[expert, drawn] / odds[drawn]
        rows += [(expert, row) for row in drawn]
        parts.append(counts_for / counts_for.sum() * total / totals.sum())
    return _Sample(np.array(rows), np.concatenate(parts))


def _drawn(shares: np.ndarray, count: int) -> np.ndarray:
    """At even steps through the shares, from the least up. Ties are in an order that no head can keep time with."""
    order = np.lexsort([np.random.default_rng(len(shares)).permutation(len(shares)), shares])
    totals = np.cumsum(shares[order])
    return order[np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])]
