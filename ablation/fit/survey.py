"""The structures that were weighed for one size, and what is then said of each lever."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ablation.documents.fit import BREAKS_ADAPTERS, Lever, LeverRecord
from ablation.fit.allocation import Candidate
from ablation.fit.options import LEVERS, FitOptions
from ablation.fit.sizes import Structure
from ablation.search.space import extended

_WHY_NOT = {
    "experts": "The model has no experts that could go.",
    "cuts": "No sublayer can be cut from a stock file of this model.",
    "repairs": "No attention could be repaired in a stock file for so little KLD that it was worth fitting.",
    "cache": "The cache counts only in a --budget or --vram, and only where its heads can be quantised.",
    "folds": "No scale can be folded into this model without changing it, or taking its weights off their grid.",
}


@dataclass(frozen=True)
class LeverFacts:
    retyped: bool
    has_experts: bool
    folds: int  # inputs


@dataclass(frozen=True, eq=False)
class Move:
    lever: Lever
    name: str
    change: Structure
    kld: float
    where: str = ""  # such as " at 4,096 tokens", if that is not on the selection text's windows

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

    @property
    def rank(self) -> tuple[bool, float]:
        """The least is the best. One that can stay on the GPU comes before any that cannot."""
        return self.candidate.outgrows_gpu, self.kld

    @property
    def levers(self) -> set[Lever]:
        return {move.lever for move in self.moves}

    def telling(self, lever: Lever) -> str:
        moves = [move for move in self.moves if move.lever == lever]
        names, kld = " and ".join(move.name for move in moves), sum(move.kld for move in moves)
        return f"{names} adds a KLD of {kld:.4f} by itself{moves[0].where}"


@dataclass(frozen=True)
class Survey:
    ranked: list[Weighed]  # the best first
    findings: Mapping[Lever, str]  # sentences on moves that were barred before they were weighed

    def of(self, structure: Structure) -> Weighed:
        return next(weighed for weighed in self.ranked if weighed.candidate.structure == structure)

    def without(self, structure: Structure, levers: Collection[Lever]) -> Candidate | None:
        """The best with the same cache that does without these levers, and adds no other."""
        left = self.of(structure).levers - set(levers)
        rivals = (weighed.candidate for weighed in self.ranked if weighed.levers <= left)
        return next((rival for rival in rivals if rival.structure.kv_type == structure.kv_type), None)

    def records(
        self, chosen: Structure, options: FitOptions, findings: Mapping[Lever, str], facts: LeverFacts
    ) -> list[LeverRecord]:
        """`findings` are sentences on what the race showed."""
        records = []
        for lever in LEVERS:
            record = self._record(lever, self.of(chosen), options, facts)
            notes = (record["note"], self.findings.get(lever), findings.get(lever))
            records.append(record | {"note": " ".join(filter(None, notes))})
        return records

    def _record(self, lever: Lever, taken: Weighed, options: FitOptions, facts: LeverFacts) -> LeverRecord:
        if lever in options.without:
            return LeverRecord(lever=lever, state="switched off", note=f"--without {lever} was given.")
        if lever not in options.levers and (facts.has_experts or lever != "experts"):
            harm = f"With it, {BREAKS_ADAPTERS}" if lever == "folds" else "It may lose what the text does not reach"
            return LeverRecord(lever=lever, state="switched off", note=f"{harm}, so it is used only by --with {lever}.")
        if lever == "folds" and facts.folds:
            note = f"Scales are folded into {facts.folds:,} inputs, so {BREAKS_ADAPTERS}."
            return LeverRecord(lever=lever, state="used", note=note)
        if lever == "types":
            note = f"The types add an estimated KLD of {taken.candidate.types_kld:.4f}."
            return LeverRecord(lever=lever, state="used" if facts.retyped else "does not pay", note=note)
        if lever in taken.levers:
            rest = "Nothing fits without it."
            if rival := next((weighed for weighed in self.ranked if lever not in weighed.levers), None):
                rest = f"The estimate is {taken.kld:.4f} with it and {rival.kld:.4f} without."
                if rival.candidate.outgrows_gpu and not taken.candidate.outgrows_gpu:
                    rest += " It keeps the whole model on the GPU."
            return LeverRecord(lever=lever, state="used", note=f"As it is used, {taken.telling(lever)}. {rest}")
        if nearest := next((weighed for weighed in self.ranked if lever in weighed.levers), None):
            note = (
                f"At best, {nearest.telling(lever)}. The estimate is {nearest.kld:.4f} with it and {taken.kld:.4f} "
                "without."
            )
            return LeverRecord(lever=lever, state="does not pay", note=note)
        if lever in self.findings:
            return LeverRecord(lever=lever, state="does not pay", note="")
        return LeverRecord(lever=lever, state="not applicable", note=_WHY_NOT[lever])
