"""What each tensor would add to the KLD in each type, from one pass over the text or a sample, which keeps no tensor.

A tensor's cost is in proportion to the error of its products, which a few rows show for every type. The factor comes
from the loss's curvature where there are gradients, and otherwise from probes.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ablation.fit.calibration import Calibrator, TokenWeights, tensors_of
from ablation.fit.checkpoints import steps_left
from ablation.fit.effort import EFFORTS, ROUGH_SPAN, ROUGH_TRIES
from ablation.fit.encoding import encoded
from ablation.fit.farm import Bench, Farm
from ablation.fit.inputs import FitInputs, check_reachable
from ablation.fit.menus import Menus, menus_of
from ablation.fit.moves import MovesTap, rounding_key
from ablation.fit.options import FitOptions
from ablation.fit.parent import used_tensors
from ablation.fit.prices import Prices
from ablation.fit.probing import Groups, Rates, groups_of, rates_of
from ablation.fit.resources import Needs
from ablation.fit.sampling import sample_errors
from ablation.fit.sizes import Structure, probe_type
from ablation.fit.text import probe_windows
from ablation.fit.trials import Edits, Entrant, Trial, in_groups, rough_rows
from ablation.fit.weighing import Weighing
from ablation.fit.work import WorkFolder
from ablation.probes.overflow import FLOAT16_MAX
from ablation.settings import Bar
from ablation.walk import Ids, Side, Walk
from ablation.windows import Window
from engine.architectures.sublayer import Sublayer
from engine.encoding.encoder import Encoder, Factors
from engine.encoding.peaks import Peak, highest
from engine.network import Network
from engine.tensor_types import is_quantised
from surgery.support.console import progress
from surgery.support.hashing import hashed_name

_MOVED_WINDOWS, _MOVED_TOKENS = 4, 64
_LOUD = FLOAT16_MAX / 8  # no quieter input bars any type


def price(inputs: FitInputs, weighing: Weighing, peaks: Mapping[str, Peak], farm: Farm, work: WorkFolder) -> Prices:
    """`peaks` are those of any text that is known to be louder than the sample."""
    parent, options, effort = inputs.parent, inputs.options, EFFORTS[inputs.options.effort]
    curvature = weighing.curvature
    types = {} if curvature else _probe_types(parent, inputs.sizes.menus)
    groups = groups_of(types, effort.probes)
    menus = _SafeMenus(options, inputs.largest_weights, inputs.sizes.menus, peaks)
    subject = hashed_name(json.dumps([inputs.sizes.menus, peaks, bool(curvature)]))
    windows = [] if curvature else probe_windows(inputs.text, effort.probed)
    felt = (
        _Felt(curvature.token_weights, curvature.of_rows, curvature.of_table_rows) if curvature else _Felt({}, {}, {})
    )
    whole = _PricePass(subject, weighing.windows, inputs.study.ctx, windows, [], menus, types, felt)
    found = work.once(f"prices-{subject}.json", lambda: _run_passes(whole, groups, farm))
    safe = menus.given(parent, {name: Peak(*peak) for name, peak in found["peaks"].items()})
    sizes = inputs.sizes.with_menus(safe.by_tensor)
    check_reachable(sizes, options, parent, "without types that would overflow in llama.cpp ")
    errors, looked_up = found["errors"], found["looked_up"]
    if curvature:
        rates = Rates(curvature.per_error, curvature.of_rounding, curvature.of_removal)
    else:
        probed = {name: {**looked_up, **errors}[name][kind] for name, kind in types.items()}
        rates = rates_of(parent, groups, found["klds"], found["moves"], probed)

    def cost(name: str, kind: str) -> float:
        total = rates.of_rounding.get(rounding_key(name, kind), 0.0)
        if name in errors:
            total += rates.per_error[name] * errors[name][kind]
        if name in looked_up and (curvature or name not in errors):  # a probe of a tied table covers both its uses
            total += (curvature.per_table_error if curvature else rates.per_error)[name] * looked_up[name][kind]
        return float(total)

    priced = [name for name in _priced(parent, inputs.sizes.menus) if curvature or name in types]
    costs = {name: {kind: cost(name, kind) for kind in sizes.menus[name]} for name in priced}
    of_removal = {
        cut: rates.of_removal[str(cut)] for cut in parent.anatomy.possible_cuts() if str(cut) in rates.of_removal
    }
    return Prices(sizes, safe.warnings, costs, rates.power, of_removal)


def _priced(network: Network, menus: Mapping[str, list[str]]) -> list[str]:
    """The tensors that the text runs through, and that could be quantised anew."""
    used, tensors = used_tensors(network), network.source.tensors
    return [
        name
        for name, menu in menus.items()
        if name in used and any(is_quantised(kind) and kind != tensors[name].type.name for kind in menu)
    ]


def _probe_types(network: Network, menus: Mapping[str, list[str]]) -> dict[str, str]:
    return {name: kind for name in _priced(network, menus) if (kind := probe_type(network.source.tensors[name]))}


@dataclass(frozen=True)
class _SafeMenus:
    """Loud inputs bar some types, and may bring in others."""

    options: FitOptions
    largest_weights: Mapping[str, float]
    usual: Mapping[str, list[str]]
    peaks: Mapping[str, Peak]

    def given(self, network: Network, peaks: Mapping[str, Peak]) -> Menus:
        both = {name: highest([peak, self.peaks.get(name, peak)]) for name, peak in {**self.peaks, **peaks}.items()}
        return menus_of(network, self.options, self.largest_weights, both)

    def of(self, network: Network, peaks: Mapping[str, Peak]) -> Mapping[str, list[str]]:
        is_loud = any(max(peak) > _LOUD for peak in (*peaks.values(), *self.peaks.values()))
        return self.given(network, peaks).by_tensor if is_loud else self.usual


def _run_passes(whole: "_PricePass", groups: Groups, farm: Farm) -> dict[str, Any]:
    """The first task finds the errors and the moves too. It encodes every tensor, so the other workers probe."""
    probes = [whole.types, *({name: whole.types[name] for name in members} for members in groups.values())]
    if not groups:
        return next(farm.run([whole]))
    stream = Needs(farm.here.parent, sum(len(window.ids) for window in whole.windows), whole.ctx, False).stream
    most = farm.here.memory // 3 // stream
    shares = (
        [*in_groups(probes, most)]
        if farm.workers == 1
        else [probes[:1], *in_groups(probes[1:], most, farm.workers - 1)]
    )
    tasks = [
        replace(whole, name=f"{whole.name}-{len(shares)}-{number}", probes=share, menus=None if number else whole.menus)
        for number, share in enumerate(shares)
    ]
    first, *others = farm.run(tasks)
    return first | {"klds": [kld for found in (first, *others) for kld in found["klds"]]}


class _Felt(NamedTuple):
    """What a task needs of the curvature, most of which is too large to send to a worker."""

    token_weights: TokenWeights
    of_rows: Mapping[str, np.ndarray]
    of_table_rows: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class _PricePass:
    """A task. With `menus` it finds each tensor's errors and peak, and with `windows` the moves and probes' KLD."""

    name: str
    sample: Ids
    ctx: int
    windows: Sequence[Window]
    probes: Sequence[Mapping[str, str]]
    menus: _SafeMenus | None
    types: Mapping[str, str]  # of all the probes
    felt: _Felt = field(repr=False)

    def __call__(self, bench: Bench) -> dict[str, Any]:
        flops = sum(step.flops for step in bench.parent.steps)
        with bench.encoder() as encoder, progress("Pricing types", flops) as advance:
            return self._run(bench, encoder, advance)

    def _run(self, bench: Bench, encoder: Encoder, advance: Callable[[float], None]) -> dict[str, Any]:
        parent = bench.parent
        notes: dict[str, Any] = {"errors": {}, "looked_up": {}, "peaks": {}, "moves": {}, "klds": []}
        calibrator = Calibrator(parent, encoder, self.sample, self.ctx, ROUGH_SPAN, self.felt.token_weights)
        entrants = [Entrant.of(parent, Structure(), types) for types in ({}, *self.probes)]
        trial = Trial(parent, entrants, self.windows, self.ctx, rough_rows(parent, encoder)) if self.probes else None
        short = [window.ids[:_MOVED_TOKENS] for window in self.windows[:_MOVED_WINDOWS]]
        moving = Walk(parent, [short] if short and self.menus else [], self.ctx)
        priced = set(_priced(parent, self.menus.usual) if self.menus else ())

        def take(sublayer: Sublayer) -> Edits:
            pairs = trial.pairs(sublayer) if trial else []
            factors, totals = calibrator.take(sublayer, priced.union(name for name, _ in pairs))
            peaks = {name: found.peak for name, found in totals.items()}
            notes["peaks"] |= peaks
            notes["errors"] |= self._errors(parent, encoder, priced.intersection(tensors_of(sublayer)), factors, peaks)
            edits = encoded(parent, encoder, pairs, factors, ROUGH_TRIES)
            moves = MovesTap(parent, {name: edit for (name, _), edit in edits.items()})
            moving.take(sublayer, Side(moves))
            notes["moves"] |= moves.totals
            return edits

        for step in steps_left(
            parent, bench.work, self.name, [calibrator.walk, moving], trial.streams if trial else (), notes
        ):
            edits = take(step)
            if trial:
                trial.take(step, edits)
            advance(step.flops)
        edits = take(parent.head)
        if trial:
            notes["klds"] = [tried["row"]["kld"] for tried in trial.finish(edits, bench, Bar(), None)[1:]]
        peaks = {name: Peak(*peak) for name, peak in notes["peaks"].items()}
        notes["looked_up"] = self._errors(
            parent, encoder, priced.intersection(tensors_of(parent.embedding)), None, peaks
        )
        return notes

    def _errors(
        self,
        network: Network,
        encoder: Encoder,
        names: set[str],
        factors: Mapping[str, Factors] | None,
        peaks: Mapping[str, Peak],
    ) -> dict[str, dict[str, float]]:
        """With no factors, they are tables."""
        if not (self.menus and names):
            return {}
        menus = self.menus.of(network, peaks)
        shares = self.felt.of_table_rows if factors is None else self.felt.of_rows
        kinds = {
            name: list(dict.fromkeys([*menus[name], self.types.get(name, menus[name][0])])) for name in sorted(names)
        }
        return sample_errors(network, encoder, kinds, factors or {}, shares)
