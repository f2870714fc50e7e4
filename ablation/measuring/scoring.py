"""The envelope: one written model measured against its parent, on text that no choice has seen."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ablation.measuring.envelopes import check_room, store_measurement
from ablation.measuring.options import ScoreOptions
from ablation.measuring.verdict import CERTIFYING_POSITIONS, checks_of, verdict_of
from ablation.probes import recall
from ablation.probes.overflow import Peaks, peaks_on
from ablation.probes.task import Task
from ablation.study import Study, describe_model
from ablation.study.caches import UNROUNDED, kv_type_named, with_cache
from ablation.study.exposure import NO_EXPOSURE, Exposure, HeldOut
from ablation.study.models import is_stock
from ablation.study.privacy import without_file_names
from ablation.sweep import Sweep
from ablation.sweep.metrics import spread_of
from ablation.sweep.states import WithStates
from ablation.sweep.store import NUMERICS, rounds_as_llama_cpp
from ablation.windows import Windows
from engine.network import UNCUT, Variant
from engine.options import LLAMA_CPP
from surgery.provenance.descent import history_of
from surgery.provenance.envelope import EnvelopeDocument, sidecar_path
from surgery.provenance.results import Details, KldSpread, Measurement, Metrics
from surgery.provenance.surgery_json import record_file
from surgery.support.atomic import check_results
from surgery.support.cache import cache_dir
from surgery.support.console import say, warn
from surgery.support.hashing import hashed_name

_ROW = "model"


@dataclass(frozen=True)
class Shared:
    """What saves passes where several children of one model are measured on the same windows."""

    states_in: Path | None = None  # the folder for the reference's final states
    peaks: Peaks | None = None  # of a model that is much like the child
    only_for_verdict: bool = False  # a file is measured exactly too only if that could get it certified


NOTHING_SHARED = Shared()


class Probes:
    """The tests of a model beside its agreement on a corpus. Making one checks them against the study's models."""

    def __init__(self, study: Study, task: str | Path | None = None, recall_ctx: int | None = None) -> None:
        self._recall_ctx = recall.probe_length(study.networks, study.ctx, recall_ctx)
        self._task = None if task is None else Task(Path(task), study.tokenizer, study.networks)

    def run(self, study: Study, windows: Windows, variant: Variant = UNCUT) -> Details:
        assert study.reference
        results: Details = {}
        if recalled := recall.probe(
            study.reference, study.network, study.tokenizer, windows, self._recall_ctx, variant
        ):
            results["recall"] = recalled
        if self._task:
            results["task"] = self._task.run(study.reference, study.network, variant)
        return results


def score(options: ScoreOptions) -> tuple[Path, EnvelopeDocument]:
    """Measure `model` against `reference` and write its envelope. Returns the sidecar's path and its contents."""
    kv_type = kv_type_named(options.kv_type)
    study = Study(options.model, options.reference, options)
    assert study.reference
    with_cache(study.network, kv_type)  # refuses a cache that cannot hold its heads
    probes = Probes(study, options.task, options.recall_ctx)
    file = study.network.file
    check_results(sidecar_path(file.path), file.path.with_name(f"{file.path.name}.report.html"))
    if holder := record_file(file.path, describe_model(study.network)["sha256"]):
        check_results(holder)
    check_room(study)
    history = history_of(file, [study.reference.file])
    if history.note:
        warn([history.note])
        study.warnings.append(history.note)
    is_of_the_cache = kv_type != UNROUNDED and file.sha256() == describe_model(study.reference)["sha256"]
    exposure = NO_EXPOSURE if is_of_the_cache else Exposure.of(file, history)
    held_out = exposure.unseen_text(study.windows, options.positions, options.held_out_by)
    if held_out.why_not:
        say(f"This score is not held out: {held_out.why_not}.")
    folder = _cache_folder(study, kv_type)
    measurement = measure(study, held_out, probes, folder, kv_type)
    if history.inferred:
        measurement["inferred_history"] = history.inferred
    envelope = store_measurement(study, measurement)
    shutil.rmtree(folder, ignore_errors=True)
    return sidecar_path(file.path), envelope


def _cache_folder(study: Study, kv_type: str) -> Path:
    identity = {name: value for name, value in study.identity().items() if name != NUMERICS}  # as it always was
    if kv_type != UNROUNDED:  # a folder of its own, which a score with another cache neither locks nor deletes
        identity["cache"] = (kv_type, kv_type)
    return cache_dir() / "scores" / hashed_name(json.dumps(identity))


def measure(
    study: Study,
    held_out: HeldOut,
    probes: Probes,
    folder: Path,
    kv_type: str = UNROUNDED,
    *,
    stands_in_for_original: bool = False,
    shared: Shared = NOTHING_SHARED,
) -> Measurement:
    """One entry of an envelope's `measurements`. It resumes from `folder`, and leaves that.

    It leads with the arithmetic of the study's back end. A stock file is measured both exactly and as llama.cpp rounds.
    """
    assert study.reference
    windows, variant = held_out.windows, with_cache(study.network, kv_type)
    name = _ROW if kv_type == UNROUNDED else f"{_ROW}:{kv_type}"

    def again(activations: str) -> Metrics | None:
        if all(tensor.type.name == "F32" for network in study.networks for tensor in network.file.tensors.values()):
            return None  # llama.cpp rounds nothing
        with _swept(study.with_activations(activations), {name: variant}, windows, folder, shared) as sweep:
            return sweep.row(name)

    with _swept(study, {name: variant}, windows, folder, shared) as sweep:
        row, described = sweep.row(name), study.describe(windows, sweep.store)
        assert row
        del described["corpus"]["fingerprint"]  # a score chooses nothing, so its text stays unused
        if kv_type != UNROUNDED:
            described["protocol"]["kv_type"] = kv_type
        details: Details = {}
        if row["status"] != "failed":
            details = _distribution(sweep, name) | probes.run(study, windows, variant)
            details["passages"] = study.passages(sweep, name)
    measurement: Measurement = {
        "reference": describe_model(study.reference),
        **described,
        "held_out": held_out.why_not is None,
        "verdict": "experimental",
        "not_certified_because": [],
        "warnings": without_file_names(study.warnings, study.settings),
        **row,
        **details,
    }
    if row["status"] != "failed" and is_stock(study.network.anatomy):
        if not rounds_as_llama_cpp(described["runtime"]["kernel_set"]):
            measurement["exact"], measurement["llama_cpp"] = row, again(LLAMA_CPP) or row
        else:
            measurement["llama_cpp"] = row
            if not shared.only_for_verdict or (row["passes"] and row["positions"] >= CERTIFYING_POSITIONS):
                measurement["exact"] = again("float32") or row
        peaks = shared.peaks or peaks_on(study.network, [window.ids for window in windows], study.ctx, study.settings)
        measurement["overflows"] = peaks.overflows(study.network)
    if held_out.vouched_by:
        measurement["held_out_by"] = held_out.vouched_by
    if stands_in_for_original:
        measurement["stands_in_for_original"] = True
    measurement["passes"] = all(checks_of(measurement).values())
    measurement["verdict"], measurement["not_certified_because"] = verdict_of(study, measurement, held_out.why_not)
    return measurement


def measure_once(study: Study, windows: Windows, folder: Path, shared: Shared) -> tuple[Metrics, KldSpread]:
    """In the study's own arithmetic only, with no probe and no verdict."""
    with _swept(study, {_ROW: UNCUT}, windows, folder, shared) as sweep:
        row = sweep.row(_ROW)
        assert row
        return row, {} if row["kld"] is None else spread_of(np.concatenate(list(sweep.kld_by_position(_ROW))))


@contextmanager
def _swept(
    study: Study, variants: Mapping[str, Variant], windows: Windows, folder: Path, shared: Shared
) -> Iterator[Sweep]:
    is_rounded = rounds_as_llama_cpp(study.network.ops.describe())
    with study.evaluator(folder / LLAMA_CPP if is_rounded else folder) as evaluator:
        sweep, runner = evaluator.sweep(variants, windows, None), evaluator.runner
        if shared.states_in:
            states = study.reference_states(shared.states_in)
            states.fill([window.ids for window in windows], evaluator.sizer)
            runner = WithStates(runner, states)
        sweep.run(runner, "Scoring as llama.cpp rounds" if is_rounded else "Scoring")
        yield sweep


def _distribution(sweep: Sweep, name: str) -> Details:
    """Quantiles over all positions, and the mean in ranges of position that double."""
    by_window = list(sweep.kld_by_position(name))
    kld = np.concatenate(by_window)
    positions = sweep.sizer.first_scored + np.concatenate([np.arange(len(window)) for window in by_window])
    ranges = np.frexp(positions)[1]  # 0, 1, 2-3, 4-7, ...
    counts, sums = np.bincount(ranges), np.bincount(ranges, kld)
    return {
        **spread_of(kld),
        "kld_by_position": [
            {
                "first": max((1 << i) // 2, int(positions.min())),
                "last": min((1 << i) - 1, int(positions.max())),
                "kld": float(total / count),
                "positions": int(count),
            }
            for i, (total, count) in enumerate(zip(sums, counts, strict=True))
            if count
        ],
    }
