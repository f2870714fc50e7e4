"""The envelope: one written model measured against its parent, on text that no choice has seen."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import numpy as np

from ablation.measuring.verdict import checks_of, verdict_of
from ablation.measuring.verdict import lost_unexercised_attention as lost_unexercised_attention
from ablation.probes import recall
from ablation.probes.overflow import overflows
from ablation.probes.task import Task
from ablation.settings import Settings
from ablation.study import LIMITS, Study, describe_model
from ablation.study.caches import UNROUNDED, kv_type_named, with_cache
from ablation.study.exposure import NO_EXPOSURE, Exposure, voucher
from ablation.study.models import is_stock
from ablation.sweep import Sweep
from ablation.sweep.lockstep import UNCUT
from ablation.sweep.store import NUMERICS, rounds_as_llama_cpp
from ablation.windows import Windows
from engine.network import Variant
from engine.options import LLAMA_CPP
from surgery import provenance
from surgery.provenance.descent import history_of
from surgery.provenance.envelope import MAX_BYTES, SCHEMA_VERSION, EnvelopeDocument, read_envelope, sidecar_path
from surgery.provenance.results import Details, Measurement
from surgery.provenance.surgery_json import record_file, without_quotes
from surgery.support.arguments import checked, path, text, token_count
from surgery.support.aside import aside
from surgery.support.atomic import check_results, to_json, write_json
from surgery.support.cache import cache_dir
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError

_ROW = "model"
_MEASUREMENT_BYTES = 24 << 10  # generous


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


@checked(model=path, reference=path, task=path, recall_ctx=token_count(0), kv_type=text, held_out_by=voucher)
def score(
    model: str | Path | None,
    reference: str | Path,
    settings: Settings,
    *,
    task: str | Path | None = None,
    recall_ctx: int | None = None,
    kv_type: str = UNROUNDED,
    held_out_by: str | None = None,
) -> tuple[Path, EnvelopeDocument]:
    """Measure `model` against `reference` and write its envelope. Returns the sidecar's path and its contents."""
    kv_type = kv_type_named(kv_type)
    study = Study(model, reference, settings)
    assert study.reference
    with_cache(study.network, kv_type)  # refuses a cache that cannot hold its heads
    probes = Probes(study, task, recall_ctx)
    file = study.network.file
    check_results(sidecar_path(file.path), file.path.with_name(f"{file.path.name}.report.html"))
    record = provenance.find_record(file.path, describe_model(study.network)["sha256"])
    if holder := record_file(file.path, file.sha256()):
        check_results(holder)
    _check_room(study)
    history = history_of(file, [study.reference.file.path])
    if history.note:
        warn([history.note])
        study.warnings.append(history.note)
    is_of_the_cache = kv_type != UNROUNDED and file.sha256() == describe_model(study.reference)["sha256"]
    exposure = NO_EXPOSURE if is_of_the_cache else Exposure.of(file, history)
    windows, not_held_out, vouched_by = exposure.unseen_text(study.windows, settings.positions, held_out_by)
    if not_held_out:
        say(f"This score is not held out: {not_held_out}.")
    folder = _cache_folder(study, kv_type)
    measurement = measure(study, windows, not_held_out, probes, folder, kv_type)
    if vouched_by:
        measurement["held_out_by"] = vouched_by
    if history.inferred:
        measurement["inferred_history"] = history.inferred
    envelope = write_envelope(study, measurement)
    if record:
        provenance.add_measurement(file.path, file.sha256(), measurement, quotes=settings.passages > 0)
    shutil.rmtree(folder, ignore_errors=True)
    return sidecar_path(file.path), envelope


def _cache_folder(study: Study, kv_type: str) -> Path:
    identity = {name: value for name, value in study.identity().items() if name != NUMERICS}  # as it always was
    if kv_type != UNROUNDED:  # a folder of its own, which a score with another cache neither locks nor deletes
        identity["cache"] = (kv_type, kv_type)
    return cache_dir() / "scores" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _earlier_measurements(study: Study) -> list[Measurement] | None:
    """Those in the model's sidecar, as they will be kept. None if it is not ours, is damaged or is another file's."""
    if not (envelope := read_envelope(study.network.file.path)):
        return []
    if not (ours := envelope.written_by("gguf-surgery")):
        return None
    return ours["measurements"] if study.settings.passages else list(map(without_quotes, ours["measurements"]))


def _check_room(study: Study) -> None:
    size = len(to_json({"measurements": _earlier_measurements(study)}))
    if size + _MEASUREMENT_BYTES > MAX_BYTES:
        raise _too_large(sidecar_path(study.network.file.path))


def _too_large(sidecar: Path) -> SurgeryError:
    return SurgeryError(
        f"{sidecar.name} would pass the {MAX_BYTES >> 20} MiB that runtimes read. Move it away and score again."
    )


def measure(
    study: Study,
    windows: Windows,
    not_held_out: str | None,
    probes: Probes,
    folder: Path | None = None,
    kv_type: str = UNROUNDED,
    *,
    stands_in_for_original: bool = False,
) -> Measurement:
    """One entry of an envelope's `measurements`. It resumes from `folder`, by default in the cache, and leaves that.

    It leads with the arithmetic of the study's back end. A stock file is measured both exactly and as llama.cpp rounds.
    """
    assert study.reference
    folder, variant = folder or _cache_folder(study, kv_type), with_cache(study.network, kv_type)
    name = _ROW + f":{kv_type}" * (kv_type != UNROUNDED)
    with _swept(study, {name: variant}, windows, folder) as sweep:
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
        "held_out": not_held_out is None,
        "verdict": "experimental",
        "not_certified_because": [],
        "warnings": study.warnings,
        **row,
        **details,
    }
    if row["status"] != "failed" and is_stock(study.network.anatomy):
        is_rounded, other = rounds_as_llama_cpp(described["runtime"]["kernel_set"]), row
        if any(tensor.type.name != "F32" for network in study.networks for tensor in network.file.tensors.values()):
            otherwise = study.with_activations("float32" if is_rounded else LLAMA_CPP)
            with _swept(otherwise, {name: variant}, windows, folder) as sweep:
                other = sweep.row(name) or row
        measurement["exact"], measurement["llama_cpp"] = (other, row) if is_rounded else (row, other)
        measurement["overflows"] = overflows(study.network, [window.ids for window in windows], study.ctx)
    if stands_in_for_original:
        measurement["stands_in_for_original"] = True
    measurement["passes"] = all(checks_of(measurement).values())
    measurement["verdict"], measurement["not_certified_because"] = verdict_of(study, measurement, not_held_out)
    return measurement


@contextmanager
def _swept(study: Study, variants: Mapping[str, Variant], windows: Windows, folder: Path) -> Iterator[Sweep]:
    is_rounded = rounds_as_llama_cpp(study.network.ops.describe())
    with study.bench(folder / LLAMA_CPP if is_rounded else folder) as bench:
        sweep = bench.sweep(variants, windows, None)
        sweep.run(bench.runner, "Scoring as llama.cpp rounds" if is_rounded else "Scoring")
        yield sweep


def _distribution(sweep: Sweep, name: str) -> Details:
    """Quantiles over all positions, and the mean in ranges of position that double."""
    by_window = list(sweep.kld_by_position(name))
    kld = np.concatenate(by_window)
    positions = np.concatenate([np.arange(len(window)) for window in by_window])
    ranges = np.frexp(positions)[1]  # 0, 1, 2-3, 4-7, ...
    counts, sums = np.bincount(ranges), np.bincount(ranges, kld)
    median, p99, largest = np.quantile(kld, [0.5, 0.99, 1]).tolist()
    return {
        "kld_median": median,
        "kld_p99": p99,
        "kld_max": largest,
        "kld_by_position": [
            {
                "first": (1 << i) // 2,
                "last": min((1 << i) - 1, int(positions.max())),
                "kld": float(total / count),
                "positions": int(count),
            }
            for i, (total, count) in enumerate(zip(sums, counts, strict=True))
        ],
    }


def write_envelope(study: Study, measurement: Measurement) -> EnvelopeDocument:
    """Write the sidecar. This measurement gives the verdict; those on other references, text or protocols are kept.

    The sidecar gets published, so the measurement's passages are only in the document that is returned.
    """

    def subject(entry: Measurement) -> tuple[object, ...]:
        return entry["reference"]["sha256"], entry["corpus"]["sha256"], entry["protocol"]

    sidecar, model = sidecar_path(study.network.file.path), describe_model(study.network)
    if (earlier := _earlier_measurements(study)) is None:
        caution = "" if study.settings.passages else ", with any quotations that it holds"
        say(
            f"{sidecar.name} was damaged, not ours or not for this file. "
            f"It is kept as {sidecar.rename(aside(sidecar)).name}{caution}."
        )
    kept = [entry for entry in earlier or [] if subject(entry) != subject(measurement)]
    if any(entry.get("passages") for entry in kept):
        warn([f"earlier measurements in {sidecar.name} quote their text. Before you publish it, give --passages 0."])
    kv_type, runtime = measurement["protocol"].get("kv_type"), measurement["runtime"]
    document: EnvelopeDocument = {
        "schema_version": SCHEMA_VERSION,
        "verdict": measurement["verdict"],
        "artifact": {
            "path": model["name"],
            "sha256": model["sha256"],
            "bytes": model["bytes"],
            "architecture": model["architecture"],
            "blocks": model["blocks"],
            "reference": measurement["reference"]["name"],
        },
        # xyntetik-runner takes a sidecar for its own if this version equals its own, whatever the name.
        "runtime": runtime | {"version": f"{runtime['name']}-{runtime['version']}"},
        "quality": {
            "gate": measurement["bar"],
            "checks": {name: "pass" if met else "fail" for name, met in checks_of(measurement).items()},
        },
        "measured": {"date": date.today().isoformat()} | ({"kv_type": kv_type} if kv_type else {}),
        "limits": LIMITS,
        "measurements": [without_quotes(measurement), *kept],
    }
    if len(to_json(document)) > MAX_BYTES:
        raise _too_large(sidecar)
    write_json(sidecar, document)
    return document | {"measurements": [measurement, *kept]}


def remove_quotes(model: Path) -> None:
    """From the envelope and the SURGERY.json of a model that was measured here. Release 0.1 stored passages in both."""
    envelope = read_envelope(model)
    if ours := envelope and envelope.written_by("gguf-surgery"):
        write_json(sidecar_path(model), ours | {"measurements": list(map(without_quotes, ours["measurements"]))})
        provenance.add_measurement(model, ours["artifact"]["sha256"], ours["measurements"][0], quotes=False)
