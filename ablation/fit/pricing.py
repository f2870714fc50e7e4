"""What each tensor would add to the KLD in each type.

A tensor's cost is in proportion to the error of its products, which a few rows show for every type. The factor is
measured: tensors of one role in neighbouring blocks are encoded in one coarse type, and their KLD is shared among them
by how far each moves the stream. The number of such probes is bounded, so the work grows only as the model does.

A type also decides how llama.cpp rounds the matrix's input. That is priced at the same rate, by how far it moves the
stream. The probes themselves round no input: in the parent too, that would be a noise above most of their KLDs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.optimize import brentq

from ablation.fit.encodings import EncodingCache
from ablation.fit.inputs import FitInputs, check_reachable
from ablation.fit.menus import menus_of
from ablation.fit.meter import measure_all
from ablation.fit.moves import TINY, rounding_key, stream_moves
from ablation.fit.parent import used_tensors
from ablation.fit.prices import Prices, block_and_role
from ablation.fit.sizes import Sizes, probe_type
from ablation.fit.text import probe_windows
from ablation.fit.work import WorkFolder
from ablation.study.evaluator import open_evaluator
from ablation.sweep.store import window_key
from engine.network import Variant
from engine.tensor_types import is_quantised
from surgery.anatomy.cuts import Cut
from surgery.support.hashing import hashed_name

_PROBES = 48
_POWERS = (0.5, 1.25)
_FAILED_KLD = 100.0


def price(inputs: FitInputs, encodings: EncodingCache, work: WorkFolder) -> Prices:
    parent, windows, study = inputs.parent, probe_windows(inputs.text), inputs.study
    menus = menus_of(parent, inputs.options, inputs.largest_weights, encodings.calibration.peaks)
    sizes = inputs.sizes.with_menus(menus.by_tensor)
    check_reachable(sizes, inputs.options, parent, "without types that would overflow in llama.cpp ")
    types = _probe_types(encodings, sizes)
    edits = {edit.tensor: edit for edit in encodings.edits(types, "Encoding probes")}
    subject = hashed_name(" ".join([*types, *(window_key(window.ids) for window in windows)]))
    moves = work.once(f"moves-{subject}.json", lambda: stream_moves(parent, edits, windows, study.ctx))
    if not types:
        guesses = {cut: moves[str(cut)] for cut in parent.anatomy.possible_cuts() if str(cut) in moves}
        return Prices(sizes, menus.warnings, {}, 1.0, guesses)
    groups = _groups(edits)
    variants = [*(Variant(edits[name] for name in members) for members in groups.values()), Variant(edits.values())]
    # Against a reference, the parent's own KLD would drown a probe's.
    with open_evaluator(work.path / "prices", parent, None, study.text, study.settings) as evaluator:
        scores = measure_all(evaluator, variants, windows, "Measuring costs")
    *klds, together = np.clip([score.kld for score in scores], TINY, _FAILED_KLD)
    power = _power(np.array(klds), together)
    totals = np.array([sum(moves.get(name, 1.0) for name in members) for members in groups.values()])
    rates = _smoothed(list(groups), np.array(klds) ** (1 / power) / totals)
    rates *= together ** (1 / power) / (rates @ totals)
    rate_of = {name: rate for members, rate in zip(groups.values(), rates, strict=True) for name in members}
    probed = {name: rate * moves.get(name, 1.0) for name, rate in rate_of.items()}  # each one's cost in its probe
    errors = encodings.errors(types.items())
    per_error = {name: cost / max(errors[name, types[name]], TINY) for name, cost in probed.items()}
    of_rounding = {}
    for name, rate in rate_of.items():
        for key in {rounding_key(name, kind) for kind in sizes.menus[name]} & moves.keys():
            is_head = name.removesuffix(".weight") in parent.head.matrices
            of_rounding[key] = moves[key] ** (1 / power) if is_head else rate * moves[key]
    errors = encodings.errors((name, kind) for name in probed for kind in sizes.menus[name])
    costs = {
        name: {
            kind: per_error[name] * errors[name, kind] + of_rounding.get(rounding_key(name, kind), 0)
            for kind in sizes.menus[name]
        }
        for name in probed
    }
    of_removal = {}
    for step in parent.steps:
        known = [rate_of[name] for name in (f"{name}.weight" for name in step.matrices) if name in rate_of]
        if step.kind in ("attn", "mlp") and known:
            of_removal[Cut(step.kind, step.block)] = known[-1] * moves[f"{step.kind}:{step.block}"]
    return Prices(sizes, menus.warnings, costs, power, of_removal)


def _probe_types(encodings: EncodingCache, sizes: Sizes) -> dict[str, str]:
    """For the tensors that the text runs through, and that could be quantised anew."""
    used, types = used_tensors(encodings.parent), {}
    for name, tensor in encodings.tensors.items():
        may_change = any(is_quantised(kind) and kind != tensor.type.name for kind in sizes.menus[name])
        if name in used and may_change and (kind := probe_type(tensor)):
            types[name] = kind
    return types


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
