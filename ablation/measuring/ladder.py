"""`ablate experts`: rank every block's experts on one part of the text, and measure a ladder of counts on another."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ablation.documents.records import BlockWorth, ExpertsDocument, ExpertsRow
from ablation.experts.parts import divide
from ablation.experts.worth import ExpertRanker
from ablation.measuring.options import ExpertsOptions
from ablation.study import LIMITS, Study, describe_model
from ablation.study.ownership import earlier_results
from ablation.study.passes import unreached_experts, unreached_warning
from ablation.study.soundness import chance_warnings
from ablation.sweep import Sweep
from engine.network import Variant
from surgery.anatomy import Anatomy
from surgery.plan import plan
from surgery.plan.edits import Slice
from surgery.plan.experts import check_count, keeping
from surgery.provenance.rankings import EXPERTS_VERSION
from surgery.support.atomic import check_results, write_json
from surgery.support.console import say, warn
from surgery.support.hashing import hashed_name

_SIXTEENTHS_KEPT = (15, 14, 12, 10, 8)


class ExpertLadder:
    """Making one checks all the input, and writes nothing."""

    def __init__(self, options: ExpertsOptions) -> None:
        self._study = study = Study(options.model, None, options)
        self._options, file, anatomy = options, study.network.file, study.network.anatomy
        self.folder = Path(options.out or f"{file.stem}-experts")
        check_results(self.folder / "experts.json", self.folder / "report.html")
        self.has_written = False
        # Which experts go makes no difference to the size, or to whether the file can be written.
        any_order = {block.index: range(anatomy.experts) for block in anatomy.expert_blocks}
        self._freed = {
            kept: plan(file, keeping(anatomy, any_order, kept), "stock").bytes_freed
            for kept in sorted(set(options.keep or default_counts(anatomy)), reverse=True)
        }
        study.provide_for(options.fit_positions)
        self._parts = parts = divide(study.windows, options.fit_positions, options.positions)
        ids = [window.ids for window in parts.fit]
        self._ranker = ExpertRanker(study.network, ids, parts.weights, study.ctx, options.memory)
        earlier_results(self.folder / "experts.json", EXPERTS_VERSION, study.identity())

    def run(self) -> ExpertsDocument:
        """Do what is left of both stages, and write experts.json."""
        study, parts = self._study, self._parts
        with study.evaluator(self.folder) as evaluator:
            say(f"Ranking on {parts.fit.positions:,} positions, then measuring on {parts.measured.positions:,} others.")
            worth = self._ranker.run(self.folder)
            warn(self._warnings(worth))
            rankings = {block["block"]: block["orders"][self._options.rank_by] for block in worth}
            slices = {kept: keeping(study.network.anatomy, rankings, kept) for kept in self._freed}
            names = {kept: _row_name(edits) for kept, edits in slices.items()}
            sweep = evaluator.sweep(
                {names[kept]: Variant(edits) for kept, edits in slices.items()}, parts.measured, None
            )
            try:
                sweep.run(evaluator.runner, "Measuring counts")
            except KeyboardInterrupt:
                self._write(worth, sweep, names)
                say(f"{self.folder / 'experts.json'} holds a partial ladder. The same command goes on from there.")
                raise
            document = self._write(worth, sweep, names)
        warn(chance_warnings(study.network, document["rows"]))
        return document

    def _warnings(self, worth: Sequence[BlockWorth]) -> list[str]:
        fit = self._parts.fit
        seen = {source for window in fit for source, _ in window.stretches()}
        warnings = unreached_warning(_unreached(worth), "they rank low, though other text may need them")
        if unseen := [name for source, name in enumerate(fit.sources) if source not in seen]:
            listed = ", ".join(unseen if len(unseen) <= 5 else [*unseen[:5], "..."])
            warnings.append(
                f"no text of {listed} helped to rank the experts. Raise --fit-positions, or give each path two windows "
                "of text or more."
            )
        return warnings

    def _write(self, worth: Sequence[BlockWorth], sweep: Sweep, names: Mapping[int, str]) -> ExpertsDocument:
        study, fit, rank_by = self._study, self._parts.fit, self._options.rank_by
        conditions = study.describe(self._parts.measured, sweep.store)
        conditions["corpus"]["fingerprint"] += fit.fingerprint()  # one part chose the experts, and the other the count
        conditions["protocol"]["fit_positions"] = fit.positions
        rows: list[ExpertsRow] = [
            {"kept": kept, **row, "bytes_freed": self._freed[kept], "kv_bytes_freed": 0}
            for kept, name in names.items()
            if (row := sweep.row(name))
        ]
        document: ExpertsDocument = {
            "schema_version": EXPERTS_VERSION,
            "partial": not sweep.is_finished,
            "model": describe_model(study.network),
            **conditions,
            "warnings": study.warnings + self._warnings(worth) + chance_warnings(study.network, rows),
            "limits": LIMITS,
            "experts": study.network.anatomy.experts,
            "experts_used": study.network.anatomy.experts_used,
            "rank_by": rank_by,
            "rows": rows,
            "unreached": _unreached(worth),
            "rankings": [{**block, "ranking": block["orders"][rank_by]} for block in worth],
        }
        write_json(self.folder / "experts.json", document)
        self.has_written = True
        return document


def default_counts(anatomy: Anatomy) -> list[int]:
    """From a sixteenth fewer to half, as far as the model allows."""
    groups, counts = anatomy.expert_groups, []
    for sixteenths in _SIXTEENTHS_KEPT:
        counts.append(max(anatomy.experts * sixteenths // 16 // groups * groups, anatomy.experts_used))
    check_count(anatomy, counts[0])
    return counts


def _unreached(worth: Sequence[BlockWorth]) -> list[str]:
    return unreached_experts({block["block"]: block["share"] for block in worth})


def _row_name(slices: Sequence[Slice]) -> str:
    """By the experts themselves, so that every ranking and every --fit-positions can share one store."""
    return "experts:" + hashed_name(" ".join(map(str, slices)), 24)
