"""Each tensor's error in each type, from a few of its rows."""

from collections.abc import Mapping, Sequence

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
    strata = {
        name: _strata(shares.get(name, np.ones((experts_of(network, name), matrix.rows))))
        for name, matrix in matrices.items()
    }
    tasks = [(name, kind, *stratum) for name, kind in pairs for stratum in strata[name]]
    encodings = [Encoding(matrices[name], kind, factors.get(name)) for name, kind, _, _ in tasks]
    with guard_files(network):
        errors = encoder.errors(encodings, [sample for *_, sample in tasks], _TRIES)
    for (name, kind, share, _), error in zip(tasks, errors, strict=True):
        found[name][kind] += share * error if np.isfinite(error) else 1e30
    return found


def _strata(shares: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Samples, each with its share of the whole.

    The expert that makes a massive activation may have nearly all of a tensor's share, and one of its rows nearly all
    of that, though the others' errors cost more. So the first experts stand alone, and rows are drawn more evenly.
    """
    totals = shares.sum(1, dtype=np.float64) if shares.any() else np.ones(len(shares))
    ranked, rows = np.argsort(-totals, kind="stable"), _ROWS if len(shares) == 1 else _ROWS_OF_AN_EXPERT
    groups = [(ranked[place : place + 1], 1) for place in range(_ALONE)] + [(ranked[_ALONE:], _OTHERS)]
    return [
        (
            float(totals[members].sum() / totals.sum()),
            np.array(
                [(e, row) for e in members[_drawn(totals[members], count)] for row in _drawn(np.sqrt(shares[e]), rows)]
            ),
        )
        for members, count in groups
        if len(members)
    ]


def _drawn(shares: np.ndarray, count: int) -> np.ndarray:
    """At even steps through the shares, in an order that no head's rows can keep time with."""
    order = np.random.default_rng(len(shares)).permutation(len(shares))
    totals = np.cumsum(shares[order] if shares.any() else np.ones(len(shares)), dtype=np.float64)
    return order[np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])]
