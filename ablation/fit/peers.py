"""Measures what a fit's files are set beside, presets and rivals, on the text that proves those files."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ablation.documents.fit import Preset, RivalRow
from ablation.fit.calibration import Calibration
from ablation.fit.checkpoints import steps_left
from ablation.fit.encoding import fresh_edit, matrix_of
from ablation.fit.farm import Bench, Farm
from ablation.fit.inputs import FitInputs
from ablation.fit.parent import used_tensors
from ablation.fit.presets import preset_types
from ablation.fit.resources import Needs
from ablation.fit.rivals import RivalFile
from ablation.fit.sizes import Structure
from ablation.fit.trials import Edits, Entrant, Trial, Tried, in_groups, rows_of
from ablation.fit.work import WorkFolder
from ablation.measuring.scoring import Shared, measure_once
from ablation.probes.overflow import overflows_of
from ablation.settings import Bar
from ablation.study import Study
from ablation.sweep.sizing import Sizer
from ablation.sweep.states import ReferenceStates
from ablation.sweep.store import window_key
from ablation.windows import Window
from engine.architectures.sublayer import Sublayer
from engine.encoding.tensor import encode_as_ggml
from engine.encoding.workers import workers
from surgery.support.console import progress, say
from surgery.support.errors import SurgeryError


def sizer_of(bench: Bench, ctx: int) -> Sizer:
    return Sizer(bench.reference, None, ctx, bench.memory, 1e15, bench.reference.ops.name, 1)


def study_for(path: Path, inputs: FitInputs, farm: Farm) -> Study:
    """The study of the proof, on the machines that can measure that file."""
    study = copy(inputs.proof_study)
    if farm.cluster and not farm.cluster.all_have(path):
        say(f"The workers cannot see {path}, so it is measured on this machine.")
        study.settings = replace(study.settings, scheduler=None)
    return study


def scores_folder(inputs: FitInputs, work: WorkFolder) -> Path:
    """The same work can be proved on one text and then on another."""
    return work.path / f"on-{inputs.proof.record['sha256'][:16]}" if inputs.proof else work.path


def measure_rival(rival: RivalFile, inputs: FitInputs, shared: Shared, farm: Farm, work: WorkFolder) -> RivalRow:
    study, sha256 = study_for(rival.path, inputs, farm).of_child(rival.path), rival.facts["sha256"]
    if study.network.file.sha256(show_progress=True) != sha256:
        raise SurgeryError(f"{rival.path} changed after it was checked. Try again once nothing is writing it.")
    folder = scores_folder(inputs, work) / "rivals" / sha256[:16]
    row, spread = measure_once(study, inputs.text.held_out.windows, folder, shared)
    return {**rival.facts, **row, **spread, "passes": row["passes"] and not inputs.stands_in_for_original}


def measure_presets(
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
        states = inputs.proof_study.reference_states(shared.states_in)
        states.fill([window.ids for window in windows], sizer_of(farm.here, windows.ctx))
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
            name = f"{'-'.join(self.types)}-{window_key(np.concatenate([window.ids for window in self.windows]))}"
            for step in steps_left(network, bench.work, name, [], trial.streams):
                trial.take(step, edits(step))
                advance(1)
            return trial.finish(edits(network.head), bench, self.bar, bench.reference, self.states)
