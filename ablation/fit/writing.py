"""Encodes each plan straight into its file, tries that on a little text, and gives it its name and its record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ablation.documents.encoding import EncodingRecord, TrainingRecord
from ablation.fit.calibration import Calibration, Calibrator
from ablation.fit.choosing import Chosen, race_entry
from ablation.fit.curvature import Curvature
from ablation.fit.describing import choice_of, plan_of
from ablation.fit.drafts import FileInProgress, folder_of
from ablation.fit.effort import EFFORTS
from ablation.fit.encode_pass import EncodePass
from ablation.fit.encoding import changed, matrix_of
from ablation.fit.farm import Farm
from ablation.fit.fold_sites import rewritten, with_norms
from ablation.fit.inputs import FitInputs
from ablation.fit.text import TRIED_POSITIONS, probe_windows
from ablation.fit.totals import has_totals, read_totals
from ablation.fit.trials import Edits, Entrant, Trial, in_groups
from ablation.fit.tuning import tune
from ablation.fit.work import WorkFolder
from ablation.fit.workplace import needs_of
from ablation.study import describe_model
from ablation.study.passes import unreached_warning
from engine.architectures.sublayer import Sublayer
from surgery.plan.edits import Requantise
from surgery.provenance.evidence import Grounds
from surgery.provenance.removal import Provenance, write
from surgery.provenance.results import Metrics, Row, Savings
from surgery.support.console import progress
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name


@dataclass(frozen=True)
class Drafted:
    chosen: Chosen
    file: FileInProgress
    row: Metrics  # on selection text, as llama.cpp rounds
    training: TrainingRecord | None


def encode(
    inputs: FitInputs, plans: Sequence[Chosen], curvature: Curvature | None, farm: Farm, work: WorkFolder
) -> list[Drafted]:
    files = [_begin(inputs, chosen, f"{work.path.name} {bool(curvature)}") for chosen in plans]
    at_once = needs_of(inputs).files_at_once(work.span, farm.here.memory, len(files))
    for group in in_groups(files, at_once):
        _run_pass(inputs, group, curvature, farm, work)
    trainings = tune(inputs, files, work) if curvature and inputs.text.training else [None] * len(files)
    return [
        Drafted(chosen, file, _try(inputs, chosen, file, farm), training)
        for chosen, file, training in zip(plans, files, trainings, strict=True)
    ]


def calibration_of(inputs: FitInputs, farm: Farm, work: WorkFolder) -> Calibration:
    """The encode pass leaves it. Where the files are from an earlier fit, it takes a pass of its own."""
    if not has_totals(inputs.parent, work):
        _run_pass(inputs, [], None, farm, work)
    return Calibration(read_totals(inputs.parent, work))


def _begin(inputs: FitInputs, chosen: Chosen, identity: str) -> FileInProgress:
    parent, candidate = inputs.parent, chosen.candidate
    types = rewritten(parent, inputs.fold_sites) | changed(parent, candidate.types)
    edits = [Requantise(*pair) for pair in types.items()]
    if not edits:  # a file that needs no change is still written, so that every goal has one, with its record
        name = min(candidate.types, key=lambda name: parent.file.tensors[name].nbytes)
        edits = [Requantise(name, candidate.types[name], matrix_of(parent.source, name).data)]
    planned = plan_of(inputs, chosen, edits)
    return FileInProgress(folder_of(chosen.goal.out), planned, candidate.structure, types, identity)


def _run_pass(
    inputs: FitInputs, files: Sequence[FileInProgress], curvature: Curvature | None, farm: Farm, work: WorkFolder
) -> None:
    parent, text, effort = inputs.parent, inputs.text.calibration, EFFORTS[inputs.options.effort]
    flops = sum(step.flops for step in parent.steps)
    weights, waves = (curvature.token_weights, curvature.waves) if curvature else (None, {})
    with farm.encoder() as encoder, progress("Encoding" if files else "Calibrating", flops) as advance:
        calibrator = Calibrator(parent, encoder, [window.ids for window in text], text.ctx, work.span, weights)
        name, sites = hashed_name(" ".join(file.name for file in files)), inputs.fold_sites if files else {}
        EncodePass(calibrator, files, effort.tries, effort.follows_child, work, advance, sites, waves).run(name)


def _try(inputs: FitInputs, chosen: Chosen, file: FileInProgress, farm: Farm) -> Metrics:
    """Only the bar needs all of the selection text."""
    windows = probe_windows(inputs.text, TRIED_POSITIONS) if chosen.goal.limit else inputs.text.select
    bench, network = farm.here, farm.here.rounding

    def edits(sublayer: Sublayer) -> Edits:
        return {(name, file.types[name]): file.edit(name) for name in with_norms(sublayer) if name in file.types}

    entrant = Entrant(file.structure, file.types)
    trial = Trial(
        network, [entrant], windows, inputs.study.ctx, lambda name, kind, ids: file.draft.packed(name, kind)[ids]
    )
    with progress(f"Trying {chosen.goal.out.name}", len(network.steps)) as advance:
        for step in network.steps:
            trial.take(step, edits(step))
            advance(1)
    return trial.finish(edits(network.head), bench, inputs.study.bar, bench.reference)[0]["row"]


def finish(inputs: FitInputs, drafted: Drafted, calibration: Calibration, encoding: EncodingRecord) -> None:
    chosen, planned, out = drafted.chosen, drafted.file.draft.plan, drafted.chosen.goal.out
    if drafted.row["kld"] is None:
        drafted.file.discard()
        raise SurgeryError(f"the best plan for {out.name} does not run: {drafted.row['failure']}. Ask for more bytes.")
    gone, unreached = {name for edit in planned.slices for name in edit.names}, calibration.unreached
    dropped = f"{out.name} lacks them, and nothing shows what other text loses by that"
    warnings = [
        *chosen.warnings,
        *unreached_warning([name for name in unreached if name in gone], dropped),
        *unreached_warning(
            [name for name in unreached if name not in gone], "they are rounded with no text of their own"
        ),
    ]
    race = [*chosen.race, race_entry(chosen.candidate, drafted.row, True)]
    choice = choice_of(inputs, replace(chosen, race=race, warnings=warnings), planned)
    freed = Savings(bytes_freed=planned.bytes_freed, kv_bytes_freed=planned.kv_bytes_freed)
    row: Row = {"cut": "fit", **drafted.row, **freed}
    evidence = Grounds.of_choice(describe_model(inputs.parent), inputs.conditions(trained=bool(drafted.training)), row)
    provenance = Provenance(inputs.source, evidence, encoding, choice)
    write(planned, out, provenance, sync=True, show_progress=True, draft=drafted.file.draft)
    drafted.file.discard()
