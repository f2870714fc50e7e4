"""Each tensor's error in each type, from a few of its rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from ablation.fit.calibration import experts_of
from ablation.fit.encoding import matrix_of
from engine.encoding.encoder import Encoder, Encoding, Factors
from engine.encoding.tensor import as_trained
from engine.network import Network, guard_files

_ROWS, _EXPERTS = 32, 4  # those experts share twice as many rows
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
    matrices = {name: matrix_of(network, name) for name in menus}
    pairs = [(name, kind) for name, kind in pairs if as_trained(matrices[name], kind) is None]
    samples = {
        name: _sample(shares.get(name, np.ones((experts_of(network, name), matrix.rows))))
        for name, matrix in matrices.items()
    }
    encodings = [Encoding(matrices[name], kind, factors.get(name)) for name, kind in pairs]
    with guard_files(network):
        errors = encoder.errors(encodings, [samples[name] for name, _ in pairs], _TRIES)
    for (name, kind), error in zip(pairs, errors, strict=True):
        found[name][kind] = error if np.isfinite(error) else 1e30
    return found


def _sample(shares: np.ndarray) -> np.ndarray:
    is_stacked = len(shares) > 1
    experts = _drawn(shares.sum(1), _EXPERTS if is_stacked else 1)
    count = 2 * _ROWS // _EXPERTS if is_stacked else _ROWS
    return np.array([(expert, row) for expert in experts for row in _drawn(shares[expert], count)])


def _drawn(shares: np.ndarray, count: int) -> np.ndarray:
    """At even steps through the shares, in an order that no head's rows can keep time with."""
    order = np.random.default_rng(len(shares)).permutation(len(shares))
    totals = np.cumsum(shares[order] if shares.any() else np.ones(len(shares)), dtype=np.float64)
    return order[np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])]
