"""Stores a measurement beside its model, where it gets published: in the envelope, and in the record."""

from datetime import date
from pathlib import Path

from ablation.measuring.verdict import checks_of
from ablation.study import LIMITS, Study, describe_model
from surgery import provenance
from surgery.provenance.envelope import MAX_BYTES, SCHEMA_VERSION, EnvelopeDocument, read_envelope, sidecar_path
from surgery.provenance.results import Measurement
from surgery.provenance.surgery_json import without_quotes
from surgery.support.atomic import aside, to_json, write_json
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError

_MEASUREMENT_BYTES = 24 << 10  # generous


def _earlier_measurements(study: Study) -> list[Measurement] | None:
    """Those in the model's sidecar, as they will be kept. None if it is not ours, is damaged or is another file's."""
    if not (envelope := read_envelope(study.network.file.path)):
        return []
    if not (ours := envelope.written_by("gguf-surgery")):
        return None
    return ours["measurements"] if study.settings.passages else list(map(without_quotes, ours["measurements"]))


def check_room(study: Study) -> None:
    size = len(to_json({"measurements": _earlier_measurements(study)}))
    if size + _MEASUREMENT_BYTES > MAX_BYTES:
        raise _too_large(sidecar_path(study.network.file.path))


def _too_large(sidecar: Path) -> SurgeryError:
    return SurgeryError(
        f"{sidecar.name} would pass the {MAX_BYTES >> 20} MiB that runtimes read. Move it away and score again."
    )


def store_measurement(study: Study, measurement: Measurement) -> EnvelopeDocument:
    """This measurement gives the envelope's verdict; those on other references, text or protocols are kept.

    Its passages are only in the document that is returned.
    """

    def subject(entry: Measurement) -> tuple[object, ...]:
        return entry["reference"]["sha256"], entry["corpus"]["sha256"], entry["protocol"]

    file = study.network.file
    sidecar, model = sidecar_path(file.path), describe_model(study.network)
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
    if provenance.find_record(file.path, model["sha256"]):
        provenance.add_measurement(file.path, model["sha256"], measurement, quotes=study.settings.passages > 0)
    return document | {"measurements": [measurement, *kept]}


def remove_quotes(model: Path) -> None:
    """From the envelope and the SURGERY.json of a model that was measured here. Release 0.1 stored passages in both."""
    envelope = read_envelope(model)
    if ours := envelope and envelope.written_by("gguf-surgery"):
        write_json(sidecar_path(model), ours | {"measurements": list(map(without_quotes, ours["measurements"]))})
        provenance.add_measurement(model, ours["artifact"]["sha256"], ours["measurements"][0], quotes=False)
