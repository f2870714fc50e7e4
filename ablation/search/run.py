"""A whole search: fit, select, write the chosen model, and measure that file once on the held-out text."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ablation.documents.records import SEARCH_VERSION, ChosenRow, ObjectiveRecord, Point, SearchDocument, SetResult
from ablation.measuring.proving import prove_child, taken, written_record
from ablation.measuring.scoring import Probes
from ablation.repair import fit_repairs
from ablation.search.folder import SearchFolder
from ablation.search.frontier import Explorer
from ablation.search.options import Objective, SearchOptions
from ablation.search.space import CutSet, Space, repaired_blocks
from ablation.search.trials import Trials
from ablation.settings import Bar
from ablation.study import LIMITS, Study, describe_model
from ablation.study.exposure import Exposure
from ablation.study.models import unexercised_cuts
from ablation.study.privacy import without_file_names
from ablation.study.soundness import chance_warnings, zeroed_warnings
from ablation.study.split import Split
from ablation.sweep.store import rounds_as_llama_cpp
from ablation.windows import Windows
from engine.options import LLAMA_CPP
from surgery import provenance
from surgery.plan.edits import Replace
from surgery.provenance.descent import history_of
from surgery.provenance.envelope import sidecar_path
from surgery.provenance.evidence import Grounds
from surgery.provenance.removal import Provenance, check_output, write
from surgery.provenance.results import Conditions
from surgery.provenance.surgery_json import without_quotes
from surgery.sources.locate import source_of
from surgery.support.atomic import check_results
from surgery.support.console import say, warn


def split_for_search(study: Study, fit_positions: int | None, held_out_positions: int | None) -> tuple[Split, Windows]:
    """And the whole third that `select` is the start of. It is the same with and without repair, so results compare."""
    positions, parent = study.settings.positions, study.network.file
    fit_positions, held_out_positions = fit_positions or positions, held_out_positions or positions
    study.provide_for(fit_positions, held_out_positions)
    # The parent is the reference, so only what its records show counts against the text, and not their gaps.
    thirds = Split.in_thirds(study, replace(Exposure.of(parent, history_of(parent)), unknown=None), held_out_positions)
    return Split(thirds.calibration.take(fit_positions), thirds.select.take(positions), thirds.held_out), thirds.select


def search(options: SearchOptions) -> SearchDocument:
    """Search, or resume. Returns search.json, whose `choice` is None if no model was written."""
    study, out, folder = Study(options.model, None, options), Path(options.out), options.results_folder
    space, probes = Space(study.network, options, options.blocks), Probes(study, options.task, options.recall_ctx)
    parts, selectable = split_for_search(study, options.fit_positions, options.held_out_positions)
    parent = study.network.file
    results = SearchFolder(folder, out, study.identity())
    check_results(sidecar_path(out))
    provenance.records_beside(parent.path)  # the child's record will need them, so a damaged file is refused now
    source = source_of(options.model)
    written = written_record(parent, out, parent.size)
    if written and not (
        folder.is_dir() and written["evidence"] and "shortlist" in (written["evidence"]["protocol"] or ())
    ):
        raise taken(out, "search")
    to_repair = [move.cut.block for move in space.moves if move.repaired]
    exact, is_for_llama_cpp = study.network, _chooses_for_llama_cpp(options, written)
    if is_for_llama_cpp:
        study = study.with_activations(LLAMA_CPP)
    if parts.held_out.why_not:
        say(f"The proof will not be held out, since {parts.held_out.why_not}. Give other text with --corpus.")

    with study.evaluator(folder) as evaluator:
        conditions = study.describe(parts.select, evaluator.store)
        if to_repair:
            conditions["corpus"]["fingerprint"] += parts.calibration.fingerprint()
        conditions["protocol"] |= {
            "fit_positions": parts.calibration.positions if to_repair else 0,
            "held_out_positions": parts.held_out.windows.positions,
            "error_rate": options.error_rate,
            "shortlist": options.shortlist,
            "kv_ctx": options.kv_ctx,
            "kv_cache": options.kv_cache,
        }
        if written and not _was_chosen_under(written, conditions, space, results.earlier):
            raise taken(out, "search")
        evaluator.say_if_text_differs(selectable)
        repairs = {}
        if to_repair:  # exactly, so that every form can use them
            repairs = fit_repairs(
                exact, parts.calibration, study.ctx, to_repair, folder, evaluator.store.with_rounding(False)
            )
        trials = Trials(evaluator, parts.select, repairs, options.error_rate, by_intervals=is_for_llama_cpp)
        explorer = Explorer(space, trials, options.shortlist)
        explorer.explore()
        conditions["runtime"] = study.describe(parts.select, evaluator.store)["runtime"]
        document = _findings(study, conditions, space, trials, explorer)
        warn(warning for warning in document["warnings"] if warning not in study.warnings)
        document["warnings"] = without_file_names(document["warnings"], options)
        choice = explorer.choice(bool(repairs))
        if written:
            if not (choice and _holds(written, choice)):
                raise taken(out, "search")
            sha256 = written["child"]["sha256"]
        else:
            results.write_findings(document)
            if not choice:
                return document
            row: ChosenRow = {"cut": ",".join(_names(choice)), **_result(space, trials, choice)}
            evidence = Grounds.of_choice(document["model"], conditions, row)
            sha256 = _write(source, space, choice, repairs, evidence, out, results)
        measurement = prove_child(study, out, sha256, parts.held_out, probes, folder)
        # The folder too travels with the model, whose recipe needs it.
        document |= {"output": {"name": out.name, "sha256": sha256}, "held_out": without_quotes(measurement)}
        results.write_findings(document)
    return document | {"held_out": measurement}


def shortfall(document: SearchDocument) -> str:
    """Why a search wrote no model."""
    miss, objective = document["nearest_miss"], document["objective"]
    if not miss:
        return "no cut leaves the model's logits finite, so no model was written."
    cuts = ",".join(miss["cuts"]) + (" with repair" if miss["repaired"] else "")
    if objective["target"] is not None:
        return (
            f"no set of cuts that can be written reaches that saving, so no model was written. The nearest miss, "
            f"{cuts}, frees {miss['saving'] / objective['total']:.1%}."
        )
    checks = Bar(**document["bar"]).checks(miss["kld"] or 0, miss["margin_top1"] or 0)
    if miss["status"] == "complete" and all(checks.values()):
        return (
            f"the nearest miss, {cuts}, meets the bar with KLD {miss['kld']:.4f}, but its 95% intervals do not, so no "
            "model was written. Raise --positions, or loosen --max-kld and --min-margin-top1."
        )
    advice = "Try --repair linear, or loosen" if objective["repair"] == "none" else "Loosen"
    return (
        f"no set of cuts passes the bar, so no model was written; the nearest miss is {cuts}, with KLD "
        f"{miss['kld']:.4f} and margin top-1 {miss['margin_top1']:.1%}. {advice} --max-kld and --min-margin-top1."
    )


def _chooses_for_llama_cpp(objective: Objective, written: provenance.Record | None) -> bool:
    """A model that is written already keeps the rules that it was chosen by."""
    if written and (evidence := written["evidence"]):
        return rounds_as_llama_cpp(evidence["runtime"]["kernel_set"])
    return objective.form != "declared"


def _was_chosen_under(
    record: provenance.Record, conditions: Conditions, space: Space, earlier: SearchDocument | None
) -> bool:
    """As far as can be told before any work. A later release may record more than the record has."""
    evidence = record["evidence"]
    assert evidence
    objective = _objective(space)  # if search.json is lost or is another model's, the choice itself is still compared
    if earlier and (output := earlier["output"]) and output["sha256"] == record["child"]["sha256"]:
        objective = earlier["objective"]
    return (
        (evidence["bar"], objective, record["recipe"]["form"])
        == (conditions["bar"], _objective(space), space.objective.form)
        and evidence["protocol"].items() <= conditions["protocol"].items()
        and evidence["corpus"].get("fingerprint") == conditions["corpus"]["fingerprint"]
    )


def _holds(record: provenance.Record, choice: CutSet) -> bool:
    recipe = record["recipe"]
    return (set(recipe["cuts"]), recipe.get("repaired", [])) == (set(_names(choice)), repaired_blocks(choice))


def _objective(space: Space) -> ObjectiveRecord:
    objective = space.objective
    record: ObjectiveRecord = {
        "maximize": objective.maximize,
        "target": space.target,
        "total": space.total,
        "form": objective.form,
        "repair": objective.repair,
    }
    if objective.min_build:
        record["min_build"] = objective.min_build
    return record


def _names(cuts: CutSet) -> list[str]:
    return [str(move.cut) for move in cuts]


def _result(space: Space, trials: Trials, cuts: CutSet) -> SetResult:
    freed = space.savings(cuts)
    result: SetResult = {
        "repaired": repaired_blocks(cuts),
        "saving": space.saving(cuts),
        "bytes_freed": freed["bytes_freed"],
        "kv_bytes_freed": freed["kv_bytes_freed"],
        "flops_freed": freed["flops_freed"],
        **trials.known[cuts].row,
    }
    if space.network.anatomy.family.recurrence:
        result["state_bytes_freed"] = freed["state_bytes_freed"]
    return result


def _findings(study: Study, conditions: Conditions, space: Space, trials: Trials, explorer: Explorer) -> SearchDocument:
    def point(cuts: CutSet) -> Point:
        return {"cuts": _names(cuts), **_result(space, trials, cuts)}

    repairs = space.objective.repair == "linear"
    choice, miss = explorer.choice(repairs), explorer.nearest_miss(repairs)
    return {
        "schema_version": SEARCH_VERSION,
        "model": describe_model(study.network),
        **conditions,
        "objective": _objective(space),
        "warnings": [
            *study.warnings,
            *_warnings(study, choice or ()),
            *zeroed_warnings(study.network, (edit.cut for edit in choice or ())),
            *chance_warnings(study.network, (trial.row for trial in trials.known.values())),
        ],
        "limits": LIMITS,
        "sets_measured": len(trials.known),
        "choice": point(choice) if choice else None,
        "nearest_miss": point(miss) if miss else None,
        "frontier": [
            {"repair": "linear" if lane else "none", **point(cuts)}
            for lane in explorer.lanes
            for cuts in explorer.frontier(lane)
        ],
        "rows": [point(cuts) for cuts in sorted(trials.known, key=trials.kld) if len(cuts) == 1],
        "output": None,
        "held_out": None,
    }


def _warnings(study: Study, choice: CutSet) -> list[str]:
    return [
        f"{cut} removes a global attention, whose reach is not exercised by windows of {study.ctx} tokens, which "
        "lie within the model's sliding window. Look at the recall probe, or raise --ctx."
        for cut in unexercised_cuts(study.network, study.ctx, (edit.cut for edit in choice))
    ]


def _write(
    source: str | None,
    space: Space,
    choice: CutSet,
    repairs: Mapping[int, Replace],
    evidence: Grounds,
    out: Path,
    results: SearchFolder,
) -> str:
    """Write the model, and the matrices with which its recipe replays. Returns its SHA-256."""
    planned = space.plan(choice)
    check_output(planned.parent, out, planned.size)  # before an earlier model's matrices are moved
    matrices = {block: repairs[block].values() for block in repaired_blocks(choice)}
    if matrices:
        results.write_matrices(matrices)
        planned = planned.with_matrices(matrices)
    return write(planned, out, Provenance(source, evidence), sync=True, show_progress=True).sha256
