"""What each tensor would add to the KLD in each type.

A tensor's cost is in proportion to the error of its products, which a few rows show for every type. The factor is
measured: tensors of one role in neighbouring blocks are encoded in one coarse type, and their KLD is shared among them
by how far each moves the stream. The number of such probes is bounded, so the work grows only as the model does.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from ablation.fit.calibration import read_work
from ablation.fit.meter import measure_all
from ablation.fit.workshop import Workshop
from ablation.study import Bench
from ablation.sweep.lockstep import UNCUT, unchanged
from ablation.sweep.store import window_key
from ablation.windows import Window
from engine.network import Network, Variant
from engine.tensor_types import block_shape
from surgery.anatomy.cuts import Cut
from surgery.model_file import TensorInfo
from surgery.plan.edits import Requantise
from surgery.support.atomic import write_json
from surgery.support.console import progress

_PROBE_TYPES = ("Q4_K", "Q4_0", "IQ4_NL")
_PROBES = 48
_POWERS = (0.5, 1.25)
_TINY = 1e-12
_FAILED_KLD = 100.0


def probe_type(tensor: TensorInfo) -> str | None:
    fitting = (name for name in _PROBE_TYPES if tensor.shape[-1] % block_shape(name)[0] == 0)
    return next((name for name in fitting if name != tensor.type.name), None)


def block_and_role(name: str) -> tuple[int | None, str]:
    parts = name.split(".")
    return (int(parts[1]), parts[2]) if parts[0] == "blk" else (None, parts[0])


@dataclass(frozen=True)
class Costs:
    """A file's KLD is the sum of its costs to the `power`, which is under 1 where errors tip a router's choices."""

    per_error: Mapping[str, float]  # by tensor; none for those that the forward pass never uses
    spare_bits: Mapping[str, float]  # about how many fewer than the average weight's each could do with
    power: float
    of_removal: Mapping[Cut, float]  # the same reckoning for a whole sublayer, which is only good for ranking them

    def kld(self, cost: float) -> float:
        return float(cost**self.power)


def measure_costs(workshop: Workshop, names: Iterable[str], bench: Bench, windows: Sequence[Window], ctx: int) -> Costs:
    network = workshop.network
    used = {f"{name}.weight" for part in (network.embedding, *network.steps, network.head) for name in part.matrices}
    types = {name: kind for name in names if name in used and (kind := probe_type(workshop.tensors[name]))}
    if not types:
        return Costs({}, {}, 1.0, {})
    edits = {edit.tensor: edit for edit in workshop.edits(types, "Encoding probes")}
    subject = hashlib.sha256(" ".join([*types, *(window_key(window.ids) for window in windows)]).encode())
    path = workshop.folder / f"moves-{subject.hexdigest()[:16]}.json"
    if not path.exists():
        write_json(path, stream_moves(network, edits, windows, ctx))
    moves = read_work(path)
    groups = _groups(edits)
    variants = [*(Variant(edits[name] for name in members) for members in groups.values()), Variant(edits.values())]
    readings = measure_all(bench, variants, windows, "Measuring costs")
    *klds, together = np.clip([reading.kld for reading in readings], _TINY, _FAILED_KLD)
    power = _power(np.array(klds), together)
    totals = np.array([sum(moves.get(name, 1.0) for name in members) for members in groups.values()])
    rates = _smoothed(list(groups), np.array(klds) ** (1 / power) / totals)
    rates *= together ** (1 / power) / (rates @ totals)
    errors = workshop.errors(types.items())
    rate_of = {name: rate for members, rate in zip(groups.values(), rates, strict=True) for name in members}
    per_error = {
        name: rate * moves.get(name, 1.0) / max(errors[name, types[name]], _TINY) for name, rate in rate_of.items()
    }
    weights = np.array([math.prod(workshop.tensors[name].shape) for name in rate_of])
    needs = np.log([rate * moves.get(name, 1.0) for name, rate in rate_of.items()] / weights) / np.log(4)
    spare_bits = dict(zip(rate_of, np.maximum(np.average(needs, weights=weights) - needs, 0).tolist(), strict=True))
    of_removal = {}
    for step in network.steps:
        known = [rate_of[name] for name in (f"{name}.weight" for name in step.matrices) if name in rate_of]
        if step.kind in ("attn", "mlp") and known:
            of_removal[Cut(step.kind, step.block)] = known[-1] * moves[f"{step.kind}:{step.block}"]
    return Costs(per_error, spare_bits, power, of_removal)


def stream_moves(
    network: Network, edits: Mapping[str, Requantise], windows: Sequence[Window], ctx: int
) -> dict[str, float]:
    """The mean squared change in the stream, over its own square, that each edit makes, and each sublayer."""
    moves, download = defaultdict[str, float](lambda: _TINY), network.ops.download
    with progress("Weighing tensors", len(windows) * sum(step.flops for step in network.steps)) as advance:
        for window in windows:
            stream = network.start(network.batch([window.ids], ctx))
            for step in network.steps:
                with unchanged(network):
                    advanced = network.advance(stream, step, UNCUT)
                    after, names = download(advanced.x), (f"{name}.weight" for name in step.matrices)
                    others = {
                        name: network.advance(stream, step, Variant([edits[name]])) for name in names if name in edits
                    }
                for name, other in (others | {f"{step.kind}:{step.block}": stream}).items():
                    moved = np.square(download(other.x) - after).sum(1) / (np.square(after).sum(1) + _TINY)
                    # Shared keys and values move no stream by themselves, so theirs count alike.
                    moves[name] += 1.0 if step.kind == "kv" else float(np.nan_to_num(moved.mean(), nan=1, posinf=1))
                stream = advanced
                advance(step.flops)
    return {name: total / len(windows) for name, total in moves.items()}


def removal_guesses(network: Network, windows: Sequence[Window], ctx: int) -> dict[Cut, float]:
    """In place of `Costs.of_removal`, where no type was probed."""
    moves = stream_moves(network, {}, windows, ctx)
    return {cut: moves[str(cut)] for cut in network.anatomy.possible_cuts() if str(cut) in moves}


def _groups(names: Iterable[str]) -> dict[tuple[str, int], list[str]]:
    """By role and band of blocks. The first and last blocks are unlike the others, so each has its own band."""
    places = {name: block_and_role(name) for name in names}
    blocks = sorted({block for block, _ in places.values() if block is not None})
    roles = {role for block, role in places.values() if block is not None}
    inner = np.array_split(blocks[1:-1], max(2, _PROBES // max(1, len(roles)) - 2))
    bands = [blocks[:1], *(band.tolist() for band in inner), blocks[-1:]]
    band_of = {block: number for number, band in enumerate(bands) for block in band}
    groups = defaultdict(list)
    for name, (block, role) in places.items():
        groups[role, -1 if block is None else band_of[block]].append(name)
    return groups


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
