"""Turns errors into KLD without gradients.

Tensors of one role in neighbouring blocks are encoded in one coarse type, and the KLD of that *probe* is shared among
them by how far each moves the stream. The number of probes is bounded, so the work grows only as the model does.
llama.cpp's rounding of an input is priced at the same rate. The probes themselves round no input: in the parent too,
that would be a noise above most of their KLDs.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from ablation.fit.calibration import tensors_of
from ablation.fit.moves import TINY
from ablation.fit.prices import block_and_role
from engine.network import Network

_POWERS = (0.5, 1.25)
_FAILED_KLD = 100.0
Groups = Mapping[tuple[str, int], list[str]]


@dataclass(frozen=True)
class Rates:
    """What turns errors into costs, however it was found."""

    per_error: Mapping[str, float]  # by tensor
    of_rounding: Mapping[str, float]  # of a tensor's input, by `rounding_key`
    of_removal: Mapping[str, float]  # by cut
    power: float = 1.0


def groups_of(names: Iterable[str], probes: int) -> Groups:
    """By role and band of blocks. The first and last blocks are unlike the others, so each has its own band."""
    places = {name: block_and_role(name) for name in names}
    blocks = sorted({block for block, _ in places.values() if block is not None})
    roles = {role for block, role in places.values() if block is not None}
    inner = np.array_split(blocks[1:-1], max(2, probes // max(1, len(roles)) - 2))
    bands = [blocks[:1], *(band.tolist() for band in inner), blocks[-1:]]
    band_of = {block: number for number, band in enumerate(bands) for block in band}
    groups = defaultdict(list)
    for name, (block, role) in places.items():
        groups[role, -1 if block is None else band_of[block]].append(name)
    return groups


def rates_of(
    network: Network,
    groups: Groups,
    found: Sequence[float | None],
    moves: Mapping[str, float],
    errors: Mapping[str, float],
) -> Rates:
    """`found` has the KLD of all the probes together, and then of each. `errors` are those of the probes' types."""
    if not groups:
        return Rates({}, {}, {cut: move for cut, move in moves.items() if cut.startswith(("attn:", "mlp:"))})
    together, *klds = np.clip([_FAILED_KLD if kld is None else kld for kld in found], TINY, _FAILED_KLD)
    power = _power(np.array(klds), together)
    totals = np.array([sum(moves.get(name, 1.0) for name in members) for members in groups.values()])
    # Tipped routes make a small probe's KLD seem large. One with few routers after it is as large as it seems.
    untipped = np.array(klds) * [1 - _routers_after(network, members) for members in groups.values()]
    shares = np.maximum((np.array(klds) / together) ** (1 / power), untipped / together if power < 1 else 0)
    rates = _smoothed(list(groups), shares / totals)
    rates *= together ** (1 / power) / (rates @ totals)
    rate_of = {name: float(rate) for members, rate in zip(groups.values(), rates, strict=True) for name in members}
    per_error = {name: rate * moves.get(name, 1.0) / max(errors[name], TINY**2) for name, rate in rate_of.items()}
    of_rounding, of_removal = {}, {}
    for key, move in moves.items():
        if (name := key.rpartition("@")[0]) in rate_of:
            of_rounding[key] = move ** (1 / power) if name in tensors_of(network.head) else rate_of[name] * move
    for step in network.steps:
        known = [rate_of[name] for name in tensors_of(step) if name in rate_of]
        if step.kind in ("attn", "mlp") and known:
            of_removal[f"{step.kind}:{step.block}"] = known[-1] * moves[f"{step.kind}:{step.block}"]
    return Rates(per_error, of_rounding, of_removal, power)


def _routers_after(network: Network, names: Sequence[str]) -> float:
    """Their mean share. A tied table counts as the output."""
    routers = [block.index for block in network.anatomy.expert_blocks]
    blocks = [block for name in names if (block := block_and_role(name)[0]) is not None]
    return float(np.greater.outer(routers, blocks).mean()) if routers and blocks else float(not routers)


def _power(alone: np.ndarray, together: float) -> float:
    def excess(power: float) -> float:
        return float(power * np.log(np.sum(alone ** (1 / power))) - np.log(together))

    least, most = _POWERS
    return least if excess(least) >= 0 else most if excess(most) <= 0 else float(brentq(excess, least, most))


def _smoothed(groups: Sequence[tuple[str, int]], rates: np.ndarray) -> np.ndarray:
    """A short text measures each group roughly, so each moves a third of the way to what its role and band suggest."""
    design = np.hstack(
        [np.equal.outer(labels, np.unique(labels)) for labels in map(np.array, zip(*groups, strict=True))]
    )
    logs = np.log(rates)
    return np.exp(logs + (design @ np.linalg.lstsq(design.astype(float), logs)[0] - logs) / 3)
