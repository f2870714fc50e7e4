"""The levers beside types: fewer experts, cuts, repairs and a smaller cache.

Each move's KLD is measured alone. It pays if the bytes that it frees, spent on types, gain more than that.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ablation.experts.worth import Appraisal
from ablation.fit.allocation import Allocator, Candidate
from ablation.fit.costs import removal_guesses
from ablation.fit.meter import measure_all
from ablation.fit.options import LEVERS, FitOptions
from ablation.fit.sizes import Structure
from ablation.fit.text import Parts
from ablation.fit.workshop import Workshop
from ablation.fit_records import Lever, LeverRecord
from ablation.measuring.ladder import default_counts
from ablation.repair import fit_repairs
from ablation.search.space import extended
from ablation.study import Bench
from ablation.study.caches import MEASURED_KV_TYPES, UNROUNDED
from ablation.study.models import unexercised_cuts
from ablation.windows import Window
from engine.encoding.tensor import workers
from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import Cut
from surgery.anatomy.kv import check_kv_type
from surgery.plan.edits import Remove, Replace
from surgery.plan.experts import check_count, keeping
from surgery.support.errors import SurgeryError

_SHORT_POSITIONS = 8192  # of the calibration text, for ranking experts and fitting repairs
_CUTS_TRIED = {"attn": 4, "mlp": 2, "block": 2}
_BEST_REPAIR = 0.2  # no repair is expected to leave less of a cut's KLD


def expert_counts(anatomy: Anatomy, options: FitOptions) -> list[int]:
    """The most first."""
    counts = set()
    with suppress(SurgeryError):
        for count in () if "experts" in options.without else default_counts(anatomy):
            check_count(anatomy, count)
            counts.add(count)
    return sorted(counts, reverse=True)


def cache_types(anatomy: Anatomy, options: FitOptions) -> list[str]:
    """Beside f16, the largest first."""
    usable = []
    with suppress(SurgeryError):
        for kv_type in MEASURED_KV_TYPES if options.budget and "cache" not in options.without else ():
            check_kv_type(kv_type, anatomy.blocks)
            usable += [kv_type] * (kv_type != UNROUNDED)
    return usable


def smallest_structure(anatomy: Anatomy, options: FitOptions) -> Structure:
    """Without cuts: those are only made where they pay, and never just to reach a size."""
    any_order = {block.index: range(anatomy.experts) for block in anatomy.expert_blocks}
    counts = expert_counts(anatomy, options)
    slices = keeping(anatomy, any_order, counts[-1]) if counts else ()
    return Structure((), slices, [UNROUNDED, *cache_types(anatomy, options)][-1])


def short_text(windows: Sequence[Window], ctx: int) -> Sequence[Window]:
    return windows[: -(-_SHORT_POSITIONS // ctx)]


def repairs_of(workshop: Workshop, windows: Sequence[Window], ctx: int, blocks: Iterable[int]) -> list[Replace]:
    with workers(1):  # one thread, or a replay's sums would depend on the cores
        fitted = fit_repairs(workshop.network, short_text(windows, ctx), ctx, list(blocks), workshop.folder)
    return [Replace(Cut("attn", block), repair.matrix.data) for block, repair in fitted.items()]


@dataclass(frozen=True, eq=False)
class Move:
    lever: Lever
    name: str
    change: Structure
    kld: float

    def after(self, structure: Structure) -> Structure:
        cuts = extended(structure.cuts, *self.change.cuts) if self.change.cuts else structure.cuts
        kv_type = self.change.kv_type if self.lever == "cache" else structure.kv_type
        return Structure(cuts, self.change.slices or structure.slices, kv_type)


@dataclass(frozen=True)
class Weighed:
    """A candidate, with the moves that make its structure."""

    candidate: Candidate
    moves: tuple[Move, ...]

    @property
    def kld(self) -> float:
        return self.candidate.types_kld + sum(move.kld for move in self.moves)


@dataclass(frozen=True)
class Survey:
    ranked: list[Weighed]  # every structure that was weighed for one size, the best first

    def records(self, chosen: Structure, has_types: bool, options: FitOptions) -> list[LeverRecord]:
        taken = next(weighed for weighed in self.ranked if weighed.candidate.structure == chosen)
        return [self._record(lever, taken, has_types, options) for lever in LEVERS]

    def _record(self, lever: Lever, taken: Weighed, has_types: bool, options: FitOptions) -> LeverRecord:
        def moves(weighed: Weighed) -> list[Move]:
            return [move for move in weighed.moves if move.lever == lever]

        def telling(weighed: Weighed) -> str:
            names, kld = " and ".join(move.name for move in moves(weighed)), sum(move.kld for move in moves(weighed))
            return f"{names} adds a KLD of {kld:.4f} by itself"

        if lever in options.without:
            return LeverRecord(lever=lever, state="switched off", note=f"--without {lever} was given.")
        if lever == "types":
            note = f"The types add an estimated KLD of {taken.candidate.types_kld:.4f}."
            return LeverRecord(lever=lever, state="used" if has_types else "does not pay", note=note)
        if moves(taken):
            rival = next((weighed for weighed in self.ranked if not moves(weighed)), None)
            rest = (
                f"The estimate is {taken.kld:.4f} with it and {rival.kld:.4f} without."
                if rival
                else "Nothing fits without it."
            )
            return LeverRecord(lever=lever, state="used", note=f"As it is used, {telling(taken)}. {rest}")
        if nearest := next((weighed for weighed in self.ranked if moves(weighed)), None):
            note = (
                f"At best, {telling(nearest)}. The estimate is {nearest.kld:.4f} with it and {taken.kld:.4f} without."
            )
            return LeverRecord(lever=lever, state="does not pay", note=note)
        if lever == "repairs" and any(move.lever == "cuts" for weighed in self.ranked for move in weighed.moves):
            note = "No attention could be repaired in a stock file for so little KLD that it was worth fitting."
            return LeverRecord(lever=lever, state="does not pay", note=note)
        return LeverRecord(lever=lever, state="not applicable", note=_WHY_NOT[lever])


_WHY_NOT = {
    "experts": "The model has no experts that could go.",
    "cuts": "No sublayer can be cut from a stock file of this model.",
    "repairs": "No attention can be repaired in a stock file of this model.",
    "cache": "The cache counts only in a --budget, and only where its heads can be quantised.",
}


class Levers:
    """Moves are measured when they are first needed, and serve every size."""

    def __init__(self, allocator: Allocator, bench: Bench, parts: Parts, options: FitOptions, memory: int) -> None:
        self._allocator, self._bench, self._parts, self._options, self._memory = (
            allocator,
            bench,
            parts,
            options,
            memory,
        )
        self._workshop, self._network = allocator.workshop, allocator.workshop.network
        self._with_cache, self._ctx = bool(options.budget), parts.fit.ctx

    def survey(self, limit: int) -> Survey:
        ranked: list[Weighed] = []

        def weigh(*moves: Move) -> Weighed | None:
            structure = Structure()
            for move in moves:
                structure = move.after(structure)
            try:
                candidate = self._allocator.best(structure, limit, self._with_cache)
            except SurgeryError:  # the stock form cannot hold these together
                if not structure.cuts:
                    raise
                return None
            label = " and ".join(move.name for move in moves) or "types alone"
            ranked.extend([Weighed(replace(candidate, label=label), moves)] if candidate else [])
            return ranked[-1] if candidate else None

        def best() -> Weighed:
            return min(ranked, key=lambda weighed: weighed.kld)

        for cache in [(), *((move,) for move in self._caches)]:
            fitting = weigh(*cache)
            for rung in self._rungs:
                fitting = weigh(*cache, rung) or fitting
                if fitting and rung.kld >= best().kld:  # fewer experts can only cost more
                    break
        for cut in self._cuts:
            taken = best()
            cuts = cut.after(taken.candidate.structure).cuts  # in place of any that it overlaps
            kept = [move for move in taken.moves if set(move.change.cuts) <= set(cuts)]
            weighed = weigh(*kept, cut)
            if weighed and weighed.kld - (1 - _BEST_REPAIR) * cut.kld < taken.kld and (repair := self._repair(cut)):
                weigh(*kept, repair)
        return Survey(sorted(ranked, key=lambda weighed: weighed.kld))

    def _measured(self, lever: Lever, changes: dict[str, Structure], doing: str) -> list[Move]:
        if not changes:
            return []
        variants = (change.variant() for change in changes.values())
        readings = measure_all(self._bench, variants, self._parts.probes, doing)
        return [Move(lever, *item, reading.kld) for item, reading in zip(changes.items(), readings, strict=True)]

    @cached_property
    def _caches(self) -> list[Move]:
        names = cache_types(self._network.anatomy, self._options)
        return self._measured(
            "cache", {f"a {name} cache": Structure(kv_type=name) for name in names}, "Measuring caches"
        )

    @cached_property
    def _rungs(self) -> list[Move]:
        if not (counts := expert_counts(anatomy := self._network.anatomy, self._options)):
            return []
        ids = [window.ids for window in short_text(self._parts.fit, self._ctx)]
        worth = Appraisal(self._network, ids, [1.0] * len(ids), self._ctx, self._memory).run(self._workshop.folder)
        orders = {block["block"]: block["orders"]["error"] for block in worth}
        changes = {
            f"keeping {n} of {anatomy.experts} experts": Structure(slices=keeping(anatomy, orders, n)) for n in counts
        }
        return self._measured("experts", changes, "Measuring experts")

    @cached_property
    def _cuts(self) -> list[Move]:
        """The few that seem cheapest, and of those the cheapest first."""
        if "cuts" in self._options.without:
            return []
        guesses = dict(
            self._allocator.costs.of_removal or removal_guesses(self._network, self._parts.probes, self._ctx)
        )
        for cut, guess in list(guesses.items()):
            guesses[Cut("block", cut.block)] = guesses.get(Cut("block", cut.block), 0.0) + guess
        # Windows within the sliding window cannot show what such a cut loses.
        usable = set(self._network.anatomy.possible_cuts()) - set(
            unexercised_cuts(self._network, len(self._parts.probes[0].ids), guesses)
        )
        changes = {}
        for kind, count in _CUTS_TRIED.items():
            for cut in sorted((cut for cut in guesses if cut in usable and cut.kind == kind), key=guesses.__getitem__)[
                :count
            ]:
                if self._frees_bytes(change := Structure((Remove(cut),))):
                    changes[f"the cut of {cut}"] = change
        return sorted(self._measured("cuts", changes, "Measuring cuts"), key=lambda move: move.kld)

    def _frees_bytes(self, change: Structure) -> bool:
        try:
            layout, whole = self._allocator.sizes.layout(change), self._allocator.sizes.layout(Structure())
        except SurgeryError:
            return False
        own = {name: tensor.type.name for name, tensor in self._allocator.sizes.tensors.items()}
        return bool(layout.silent) or layout.file_bytes(own) < whole.file_bytes(own)

    def _repair(self, move: Move) -> Move | None:
        cut = move.change.cuts[0].cut
        if (
            "repairs" in self._options.without
            or cut.kind != "attn"
            or not self._frees_bytes(Structure((Replace(cut),)))
        ):
            return None
        change = Structure(tuple(repairs_of(self._workshop, self._parts.fit, self._ctx, [cut.block])))
        return self._measured("repairs", {f"the repaired cut of {cut}": change}, "Measuring a repair")[0]
