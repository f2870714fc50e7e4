"""The envelope: one written model measured against its parent, on text that no choice has seen."""

import hashlib
import json
import shutil
from datetime import date
from pathlib import Path

import numpy as np

from ablation.probes import recall
from ablation.probes.task import Task
from ablation.settings import Settings
from ablation.study import LIMITS, Study, describe_model, unexercised_blocks
from ablation.study.caches import UNROUNDED, kv_type_named, with_cache
from ablation.study.exposure import NO_EXPOSURE, Exposure
from ablation.study.soundness import empty_comparison, is_zeroed
from ablation.sweep import Sweep
from ablation.sweep.lockstep import UNCUT
from ablation.sweep.metrics import INFINITE_KLD
from ablation.sweep.store import NUMERICS
from ablation.windows import Windows
from engine.network import Network, Variant
from surgery import provenance
from surgery.anatomy.cuts import Cut
from surgery.provenance.descent import history_of
from surgery.provenance.envelope import MAX_BYTES, SCHEMA_VERSION, EnvelopeDocument, read_envelope, sidecar_path
from surgery.provenance.results import Details, Measurement, Metrics, Verdict
from surgery.provenance.surgery_json import record_file, without_quotes
from surgery.support.arguments import checked, path, text, token_count
from surgery.support.atomic import check_results, to_json, write_json
from surgery.support.cache import cache_dir
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError

CERTIFYING_POSITIONS = 20_000
_ROW = "model"
_LONGEST_NAME = 200
_MEASUREMENT_BYTES, _PASSAGE_BYTES = 16 << 10, 2 << 10  # generous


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


@checked(model=path, reference=path, task=path, recall_ctx=token_count(0), kv_type=text, held_out_by=text)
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
    if held_out_by is not None and not 0 < len(held_out_by := held_out_by.strip()) <= _LONGEST_NAME:
        raise SurgeryError(
            f"--held-out-by takes the name of who vouches for the text, in 1 to {_LONGEST_NAME} characters."
        )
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
    if size + _MEASUREMENT_BYTES + _PASSAGE_BYTES * study.settings.passages > MAX_BYTES:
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
) -> Measurement:
    """One entry of an envelope's `measurements`. It resumes from `folder`, by default in the cache, and leaves that."""
    assert study.reference
    variant, name = with_cache(study.network, kv_type), _ROW + f":{kv_type}" * (kv_type != UNROUNDED)
    with study.bench(folder or _cache_folder(study, kv_type)) as bench:
        sweep = bench.sweep({name: variant}, windows, None)
        sweep.run(bench.runner, "Scoring")
        row, described = sweep.row(name), study.describe(windows, bench.store)
        assert row
        del described["corpus"]["fingerprint"]  # a score chooses nothing, so its text stays unused
        if kv_type != UNROUNDED:
            described["protocol"]["kv_type"] = kv_type
        details: Details = {}
        if row["status"] != "failed":
            details = _distribution(sweep, name) | probes.run(study, windows, variant)
            details["passages"] = study.passages(sweep, name)
    verdict, reasons = _verdict(study, row, not_held_out, kv_type)
    return {
        "reference": describe_model(study.reference),
        **described,
        "held_out": not_held_out is None,
        "verdict": verdict,
        "not_certified_because": reasons,
        "warnings": study.warnings,
        **row,
        **details,
    }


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


def _verdict(study: Study, row: Metrics, not_held_out: str | None, kv_type: str) -> tuple[Verdict, list[str]]:
    if row["kld_high"] is None:
        # Runtimes refuse a file on that word, whichever cache they are about to use.
        may_run = row["failure"] == INFINITE_KLD or kv_type != UNROUNDED
        return "experimental" if may_run else "outside-envelope", [row["failure"]]
    reasons = [f"the text is not held out: {not_held_out}"] if not_held_out else []
    if not row["passes"]:
        reasons.append("it misses the bar")
    elif not all(study.bar.checks(row["kld_high"], row["margin_top1_low"]).values()):
        reasons.append("its 95% intervals do not clear the bar")
    assert study.reference
    reasons += empty_comparison(study.network, study.reference, row, is_rounded=kv_type != UNROUNDED)
    if row["positions"] < CERTIFYING_POSITIONS:
        reasons.append(f"it was scored on fewer than {CERTIFYING_POSITIONS:,} positions")
    if lost_unexercised_attention(study):
        reasons.append("a global attention was cut, and the windows lie within the model's sliding window")
    return "experimental" if reasons else "certified", reasons


def lost_unexercised_attention(study: Study) -> bool:
    """Whether the model has fewer live global attentions than the reference, with too short a window to show it."""
    assert study.reference
    if not unexercised_blocks(study.reference, study.ctx):
        return False

    def live(network: Network) -> int:
        blocks = [block for block in network.anatomy.trunk if block.window is None and block.attends]
        # The zeroed and stock forms may leave an attention in place with an output matrix of zeros.
        return sum(not is_zeroed(network, Cut("attn", block.index)) for block in blocks)

    return live(study.network) < live(study.reference)


def write_envelope(study: Study, measurement: Measurement) -> EnvelopeDocument:
    """Write the sidecar. This measurement gives the verdict; those on other references, text or protocols are kept."""

    def subject(entry: Measurement) -> tuple[object, ...]:
        return entry["reference"]["sha256"], entry["corpus"]["sha256"], entry["protocol"]

    sidecar, model = sidecar_path(study.network.file.path), describe_model(study.network)
    if (earlier := _earlier_measurements(study)) is None:
        caution = "" if study.settings.passages else ", with any quotations that it holds"
        say(
            f"{sidecar.name} was damaged, not ours or not for this file. "
            f"It is kept as {_set_aside(sidecar).name}{caution}."
        )
    kept = [entry for entry in earlier or [] if subject(entry) != subject(measurement)]
    kld, margin, kv_type = measurement["kld"], measurement["margin_top1"], measurement["protocol"].get("kv_type")
    failed = "finite_logits" if measurement["verdict"] == "outside-envelope" else "kld"
    checks = {failed: False} if kld is None or margin is None else study.bar.checks(kld, margin)
    runtime = measurement["runtime"]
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
            "checks": {name: "pass" if met else "fail" for name, met in checks.items()},
        },
        "measured": {"date": date.today().isoformat()} | ({"kv_type": kv_type} if kv_type else {}),
        "limits": LIMITS,
        "measurements": [measurement, *kept],
    }
    if len(to_json(document)) > MAX_BYTES:
        raise _too_large(sidecar)
    write_json(sidecar, document)
    return document


def _set_aside(sidecar: Path) -> Path:
    names = (sidecar.with_name(f"{sidecar.name}.{number}.old") for number in range(1, 10_000))
    return sidecar.rename(next(name for name in names if not name.exists()))
