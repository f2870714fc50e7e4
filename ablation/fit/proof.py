"""Measures each written file, and its peers, on the held-out text. The reference is run once for all."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial

import numpy as np

from ablation.documents.fit import FitDocument, FittedFile
from ablation.fit.behaviour import Exam
from ablation.fit.effort import EFFORTS
from ablation.fit.farm import Bench, Farm
from ablation.fit.imatrix import save_imatrix
from ablation.fit.inputs import FitInputs, Goal
from ablation.fit.long_context import long_length
from ablation.fit.peers import Peers, scores_folder, sizer_of, study_for
from ablation.fit.resources import states_bytes
from ablation.fit.results import Results
from ablation.fit.work import WorkFolder
from ablation.fit.writing import calibration_of
from ablation.measuring.proving import prove_child
from ablation.measuring.scoring import Probes, Shared
from ablation.probes.overflow import Peaks, PeakTap, overflow_sentence, peaks_on
from ablation.probes.recall import recall_warning
from ablation.study.caches import UNROUNDED, with_cache
from ablation.study.soundness import chance_warnings
from ablation.sweep.store import window_key
from engine.encoding import ggml
from engine.encoding.peaks import Peak
from surgery.provenance.results import Measurement
from surgery.provenance.surgery_json import without_quotes


def prove(inputs: FitInputs, results: Results, farm: Farm, work: WorkFolder) -> FitDocument:
    """fit.json is saved after each measurement."""
    files, shared = results.files(), _shared(inputs, work)
    unproved = [(goal, file) for goal, file in files if not file["held_out"]]
    if unproved:
        shared = replace(shared, peaks=_reference_peaks(inputs, shared, farm.here, work))
    for goal, file in unproved:
        study = study_for(goal.out, inputs, farm)
        # Short windows miss a loss of reach, which a cut or a coarse cache may bring.
        may_lose_reach = file["cuts"] or file["kv_type"] != UNROUNDED
        probes = Probes(study, None, long_length(inputs) if may_lose_reach else inputs.options.recall_ctx or 0)
        measurement = prove_child(
            study,
            goal.out,
            file["output"]["sha256"],
            inputs.text.held_out,
            probes,
            scores_folder(inputs, work),
            file["kv_type"],
            stands_in_for_original=inputs.stands_in_for_original,
            shared=replace(shared, peaks=None) if file["cuts"] or file["experts_kept"] else shared,
        )
        file["held_out"] = without_quotes(measurement)
        file["warnings"] = [*file.get("warnings", []), *_warnings(inputs, file, measurement)]
        results.save()
    calibration = cache(partial(calibration_of, inputs, farm, work))
    if "imatrix" not in results.document:
        results.document["imatrix"] = save_imatrix(inputs, calibration())
    if inputs.options.presets and not ggml.is_available():
        results.document["warnings"].append("ggml's encoders are not available here, so no preset was measured.")
    peers = Peers(inputs, shared, _examine(inputs, results, files), farm, work)
    if missing := results.missing_presets():
        for preset in peers.presets(missing, calibration()):
            results.add_preset(preset)
    for rival in results.missing_rivals():
        results.add_rival(peers.rival(rival))
    results.save(finished=True)
    return results.document


def _examine(inputs: FitInputs, results: Results, files: Sequence[tuple[Goal, FittedFile]]) -> Exam | None:
    """Score the behaviour of the reference and the files, if that was asked for. Their peers take the same exam."""
    if not results.behaviour:
        return None
    exam = Exam(inputs, results.behaviour)
    if "behaviour" not in results.document:
        results.document["behaviour"] = {"protocol": results.behaviour, "reference": exam.score(exam.reference)}
        results.save()
    for goal, file in files:
        if "behaviour" not in file:
            network = inputs.study.of_child(goal.out).network
            file["behaviour"] = exam.score(network, with_cache(network, file["kv_type"]))
            results.save()
    return exam


def _shared(inputs: FitInputs, work: WorkFolder) -> Shared:
    """Only a toy's states are too large for the work folder, and it is soon run again."""
    size = states_bytes(inputs.parent, inputs.text.held_out.windows.positions)
    is_brief = EFFORTS[inputs.options.effort].proves_briefly
    return Shared(work.path if size <= work.room else None, only_for_verdict=is_brief)


def _reference_peaks(inputs: FitInputs, shared: Shared, bench: Bench, work: WorkFolder) -> Peaks:
    """They stand for those of any file that has all its sublayers, and come from the pass that leaves its states."""
    study, ids = inputs.proof_study, [window.ids for window in inputs.text.held_out.windows]

    def find() -> Peaks:
        if not shared.states_in:
            return peaks_on(bench.reference, ids, study.ctx, study.settings)
        with bench.encoder() as encoder:
            tap = PeakTap(encoder)
            study.reference_states(shared.states_in).fill(ids, sizer_of(bench, study.ctx), tap)
        return tap.peaks

    found = work.once(f"peaks-{window_key(np.concatenate(ids))}.json", lambda: asdict(find()))
    return Peaks({name: Peak(*peak) for name, peak in found["by_tensor"].items()}, found["of_cache"])


def _warnings(inputs: FitInputs, file: FittedFile, measurement: Measurement) -> Iterator[str]:
    name = file["output"]["name"]
    yield from chance_warnings(inputs.study.reference or inputs.parent, [measurement])
    if found := measurement.get("overflows"):
        yield f"with {name}, {overflow_sentence(found)}."
    if lost := recall_warning(measurement):
        yield f"{name}: {lost}"
    if file["goal"]["kind"] == "bar" and not (measurement["passes"] or found or inputs.stands_in_for_original):
        yield f"{name} cleared the bar on the selection text, but misses it on the held-out text."
    if not (file["cuts"] or file["experts_kept"] or any(tensor["changed"] for tensor in file["tensors"])):
        yield f"{name} has the parent's own tensors, since no change to them was needed or paid."
