"""Measures what a fit's files are set beside, presets and rivals, on the text that proves those files."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ablation.comparing.files import release_files
from ablation.documents.fit import BehaviourScores, Preset, RivalRow
from ablation.fit.behaviour import Exam
from ablation.fit.calibration import Calibration
from ablation.fit.checkpoints import steps_left
from ablation.fit.encoding import Types, changed, fresh_edit, matrix_of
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
from engine.encoding.workers import Each, workers
from engine.network import Network
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.plan.edits import Requantise
from surgery.provenance.results import KldSpread, Metrics
from surgery.support.console import progress, say
from surgery.support.errors import SurgeryError
from surgery.writing.draft_file import DraftFile

_Found = tuple[Metrics, KldSpread, BehaviourScores | None]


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


@dataclass(frozen=True)
class Peers:
    inputs: FitInputs
    shared: Shared
    exam: Exam | None
    farm: Farm
    work: WorkFolder

    def rival(self, rival: RivalFile) -> RivalRow:
        with ModelFile.open(rival.path) as file:
            if file.sha256(show_progress=True) != rival.facts["sha256"]:
                raise SurgeryError(f"{rival.path} changed after it was checked. Try again once nothing is writing it.")
        row, spread, behaviour = self._of_file(rival.path)
        found: RivalRow = {**rival.facts, **row, **spread}
        found["passes"] &= not self.inputs.stands_in_for_original
        if behaviour is not None:
            found["behaviour"] = behaviour
        return found

    def presets(self, sizes: Mapping[str, int], calibration: Calibration) -> Iterator[Preset]:
        parent, used = self.inputs.parent, used_tensors(self.inputs.parent)
        types = {
            name: {tensor: kind for tensor, kind in preset_types(parent.anatomy, name).items() if tensor in used}
            for name in sizes
        }
        measured = self._one_by_one(types, calibration) if self.exam else self._unstored(types, calibration)
        for name, (row, spread, behaviour) in zip(sizes, measured, strict=True):
            overflows = overflows_of(types[name], calibration.peaks)
            preset: Preset = {"name": name, "bytes": sizes[name], **row, **spread, "overflows": overflows}
            preset["passes"] &= not (overflows or self.inputs.stands_in_for_original)
            if behaviour is not None:
                preset["behaviour"] = behaviour
            yield preset

    def _of_file(self, path: Path) -> _Found:
        study = study_for(path, self.inputs, self.farm).of_child(path)
        folder = scores_folder(self.inputs, self.work) / "peers" / study.network.file.sha256(show_progress=True)[:16]
        row, spread = measure_once(study, self.inputs.text.held_out.windows, folder, self.shared)
        return row, spread, self.exam.score(study.network) if self.exam else None

    def _one_by_one(self, types: Mapping[str, Types], calibration: Calibration) -> Iterator[_Found]:
        """The probes read too much text for its streams to be held, so each preset is a file while they run."""
        path = self.work.path / "preset.gguf"
        for name, own in types.items():
            path.unlink(missing_ok=True)
            self._write(name, own, calibration, path)
            found = self._of_file(path)
            release_files()
            path.unlink()
            yield found

    def _write(self, name: str, types: Types, calibration: Calibration, path: Path) -> None:
        parent = self.inputs.parent
        types = changed(parent, types) or types
        draft = DraftFile(plan(parent.file, map(Requantise, types, types.values()), "stock"), path)
        with workers(self.farm.here.threads) as each, progress(f"Making {name}, to compare", len(types)) as advance:
            for tensor, kind in types.items():
                draft.put(_as_ggml(parent, tensor, kind, calibration, each))
                advance(1)
        draft.finish(lambda _: None)

    def _unstored(self, types: Mapping[str, Types], calibration: Calibration) -> Iterator[_Found]:
        """As many in one pass as the memory holds, so that they share each tensor that they give the same type."""
        inputs, farm, windows = self.inputs, self.farm, self.inputs.text.held_out.windows
        stream = Needs(inputs.parent, windows.positions, windows.ctx, False).stream
        states = None
        if self.shared.states_in and not farm.cluster:
            states = inputs.proof_study.reference_states(self.shared.states_in)
            states.fill([window.ids for window in windows], sizer_of(farm.here, windows.ctx))
        tasks = [
            _PresetTrial(
                {name: types[name] for name in group}, calibration, windows, windows.ctx, inputs.study.bar, states
            )
            for group in in_groups(list(types), farm.here.memory // 3 // stream, farm.workers)
        ]
        return ((tried["row"], tried["spread"], None) for found in farm.run(tasks) for tried in found)


def _as_ggml(network: Network, tensor: str, kind: str, calibration: Calibration, each: Each) -> Requantise:
    packed = encode_as_ggml(matrix_of(network.source, tensor), kind, calibration.importance(tensor), each)
    return fresh_edit(tensor, kind, packed)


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
                return {pair: _as_ggml(network, *pair, self.calibration, each) for pair in trial.pairs(sublayer)}

            entrants = [Entrant.of(network, Structure(), types) for types in self.types.values()]
            trial = Trial(network, entrants, self.windows, self.ctx, table_rows)
            name = f"{'-'.join(self.types)}-{window_key(np.concatenate([window.ids for window in self.windows]))}"
            for step in steps_left(network, bench.work, name, [], trial.streams):
                trial.take(step, edits(step))
                advance(1)
            return trial.finish(edits(network.head), bench, self.bar, bench.reference, self.states)
