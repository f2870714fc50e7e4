"""Measures each written file, and the presets beside it, on the held-out text. The reference is run once for all."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace

import numpy as np

from ablation.documents.fit import FitDocument, FittedFile, Preset
from ablation.fit.calibration import Calibration
from ablation.fit.checkpoints import steps_left
from ablation.fit.encoding import fresh_edit, matrix_of
from ablation.fit.farm import Bench, Farm
from ablation.fit.imatrix import save_imatrix
from ablation.fit.inputs import FitInputs
from ablation.fit.long_context import long_length
from ablation.fit.parent import used_tensors
from ablation.fit.presets import preset_types
from ablation.fit.resources import Needs, states_bytes
from ablation.fit.results import Results
from ablation.fit.sizes import Structure
from ablation.fit.trials import Edits, Entrant, Trial, Tried, in_groups, rows_of
from ablation.fit.work import WorkFolder
from ablation.fit.writing import calibration_of
from ablation.measuring.proving import prove_child
from ablation.measuring.scoring import Probes, Shared
from ablation.probes.overflow import Peaks, PeakTap, overflow_sentence, overflows_of, peaks_on
from ablation.probes.recall import recall_warning
from ablation.settings import Bar
from ablation.study.caches import UNROUNDED
from ablation.study.soundness import chance_warnings
from ablation.sweep.sizing import Sizer
from ablation.sweep.states import ReferenceStates
from ablation.sweep.store import window_key
from ablation.windows import Window
from engine.architectures.sublayer import Sublayer
from engine.encoding import ggml
from engine.encoding.peaks import Peak
from engine.encoding.tensor import encode_as_ggml
from engine.encoding.workers import workers
from surgery.provenance.results import Measurement
from surgery.provenance.surgery_json import without_quotes
from surgery.support.console import progress, say


def prove(inputs: FitInputs, results: Results, farm: Farm, work: WorkFolder) -> FitDocument:
    """fit.json is saved after each measurement."""
    unproved, shared = [(goal, file) for goal, file in results.files() if not file["held_out"]], _shared(inputs, work)
    if unproved:
        shared = replace(shared, peaks=_reference_peaks(inputs, shared, farm.here, work))
    for goal, file in unproved:
        study = copy(inputs.study)
        if farm.cluster and not farm.cluster.all_have(goal.out):
            say(f"The workers cannot see {goal.out}, so it is measured on this machine.")
            study.settings = replace(study.settings, scheduler=None)
        # Short windows miss a loss of reach, which a cut or a coarse cache may bring.
        may_lose_reach = file["cuts"] or file["kv_type"] != UNROUNDED
        probes = Probes(study, None, long_length(inputs) if may_lose_reach else inputs.options.recall_ctx or 0)
        measurement = prove_child(
            study,
            goal.out,
            file["output"]["sha256"],
            inputs.text.held_out,
            probes,
            work.path,
            file["kv_type"],
            stands_in_for_original=inputs.stands_in_for_original,
            shared=replace(shared, peaks=None) if file["cuts"] or file["experts_kept"] else shared,
        )
        file["held_out"] = without_quotes(measurement)
        file["warnings"] = [*file.get("warnings", []), *_warnings(inputs, file, measurement)]
        results.save()
    if "imatrix" not in results.document:
        results.document["imatrix"] = save_imatrix(inputs, calibration_of(inputs, farm, work))
    if inputs.options.presets and not ggml.is_available():
        results.document["warnings"].append("ggml's encoders are not available here, so no preset was measured.")
    if missing := results.missing_presets():
        for preset in _presets(inputs, missing, calibration_of(inputs, farm, work), shared, farm):
            results.add_preset(preset)
    results.save(finished=True)
    return results.document


def _shared(inputs: FitInputs, work: WorkFolder) -> Shared:
    """Only a toy's states are too large for the work folder, and it is soon run again."""
    size = states_bytes(inputs.parent, inputs.text.held_out.windows.positions)
    return Shared(work.path if size <= work.room else None)


def _sizer(bench: Bench, ctx: int) -> Sizer:
    return Sizer(bench.reference, None, ctx, bench.memory, 1e15, bench.reference.ops.name, 1)


def _reference_peaks(inputs: FitInputs, shared: Shared, bench: Bench, work: WorkFolder) -> Peaks:
    """They stand for those of any file that has all its sublayers, and come from the pass that leaves its states."""
    study, ids = inputs.study, [window.ids for window in inputs.text.held_out.windows]

    def find() -> Peaks:
        if not shared.states_in:
            return peaks_on(bench.reference, ids, study.ctx, study.settings)
        with bench.encoder() as encoder:
            tap = PeakTap(encoder)
            study.reference_states(shared.states_in).fill(ids, _sizer(bench, study.ctx), tap)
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


def _presets(
    inputs: FitInputs, sizes: Mapping[str, int], calibration: Calibration, shared: Shared, farm: Farm
) -> Iterator[Preset]:
    used, windows = used_tensors(inputs.parent), inputs.text.held_out.windows
    types = {
        name: {tensor: kind for tensor, kind in preset_types(inputs.parent.anatomy, name).items() if tensor in used}
        for name in sizes
    }
    stream = Needs(inputs.parent, windows.positions, windows.ctx, False).stream
    groups = list(in_groups(list(sizes), farm.here.memory // 3 // stream, farm.workers))
    states = None
    if shared.states_in and not farm.cluster:
        states = inputs.study.reference_states(shared.states_in)
        states.fill([window.ids for window in windows], _sizer(farm.here, windows.ctx))
    tasks = [
        _PresetTrial({name: types[name] for name in group}, calibration, windows, windows.ctx, inputs.study.bar, states)
        for group in groups
    ]
    for group, found in zip(groups, farm.run(tasks), strict=True):
        for name, tried in zip(group, found, strict=True):
            overflows = overflows_of(types[name], calibration.peaks)
            preset: Preset = {"name": name, "bytes": sizes[name], **tried["row"], **tried["spread"]}
            preset["overflows"] = overflows
            if overflows or inputs.stands_in_for_original:
                preset["passes"] = False
            yield preset


@dataclass(frozen=True)
class _PresetTrial:
    """A task: llama-quantize's bytes, made a sublayer at a time and never stored."""

    types: Mapping[str, Mapping[str, str]]  # by preset
    calibration: Calibration
    windows: Sequence[Window]
    ctx: int
    bar: Bar
    states: ReferenceStates | None

    def __call__(self, bench: Bench) -> list[Tried]:
        network, names = bench.rounding, ", ".join(self.types)
        with workers(bench.threads) as each, progress(f"Scoring {names}, to compare", len(network.steps)) as advance:

            def table_rows(name: str, kind: str, ids: np.ndarray) -> np.ndarray:
                return encode_as_ggml(rows_of(network, name, ids), kind, None, each)

            def edits(sublayer: Sublayer) -> Edits:
                return {
                    (name, kind): fresh_edit(
                        name,
                        kind,
                        encode_as_ggml(matrix_of(network, name), kind, self.calibration.importance(name), each),
                    )
                    for name, kind in trial.pairs(sublayer)
                }

            entrants = [Entrant(Structure(), types) for types in self.types.values()]
            trial = Trial(network, entrants, self.windows, self.ctx, table_rows)
            name = f"{'-'.join(self.types)}-{sum(len(window.ids) for window in self.windows)}"
            for step in steps_left(network, bench.work, name, [], trial.streams):
                trial.take(step, edits(step))
                advance(1)
            return trial.finish(edits(network.head), bench, self.bar, bench.reference, self.states)
