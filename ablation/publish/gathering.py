"""Finds a fit's files, and holds each to its proof."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ablation.documents.fit import FitDocument, FittedFile
from ablation.fit.labels import Unlabelled, labels_for
from ablation.fit.presets import preset_sizes
from ablation.report.stored import read_results
from surgery.model_file import ModelFile
from surgery.provenance import FILE_NAME, Record, find_record
from surgery.provenance.envelope import EnvelopeDocument, read_envelope, sidecar_path
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError


@dataclass(frozen=True)
class ProvedFile:
    label: str
    entry: FittedFile
    file: ModelFile
    record: Record
    envelope: EnvelopeDocument


def read_fit(results: str | Path) -> tuple[FitDocument, Path]:
    """With its folder."""
    path = Path(results)
    path = path / "fit.json" if path.is_dir() else path
    document = read_results(path).fit if path.suffix == ".json" and path.is_file() else None
    if not document:
        raise SurgeryError(
            f"{results} is not the results of a finished fit. Give the folder that `ablate fit` named; if that fit "
            "was stopped, run its command again first."
        )
    if document["partial"] or not document["files"] or not all(file["held_out"] for file in document["files"]):
        raise SurgeryError(f"the fit in {path.parent} is unfinished. Run its `ablate fit` command again.")
    return document, path.parent


def gather(document: FitDocument, folder: Path, without: Collection[str]) -> list[ProvedFile]:
    """The smallest first. Of two files with the same bytes, one is enough."""
    labels = {entry.get("label", "").lower() for entry in document["files"]}
    if unknown := [label for label in without if label not in labels]:
        known = ", ".join(entry["label"] for entry in document["files"] if "label" in entry) or "none"
        raise SurgeryError(f"--without names {unknown[0][:40].upper()}, and this fit's labels are {known}.")
    wanted = (entry for entry in document["files"] if entry.get("label", "").lower() not in without)
    entries = list({entry["output"]["sha256"]: entry for entry in wanted}.values())
    if not entries:
        raise SurgeryError("--without names every file. Keep at least one.")
    files = [ModelFile.open(_find(entry, folder)) for entry in entries]  # a missing one is refused before any is read
    return list(map(_proved, _labels(entries, files[0]), entries, files))


def _find(entry: FittedFile, folder: Path) -> Path:
    """Where the fit left it, or else beside the results, in case they were moved together."""
    name = PureWindowsPath(entry["output"]["name"]).name
    places = [folder.resolve() / place / name for place in (entry.get("directory", ".."), "..", ".")]
    found = [path.parent.resolve() / name for path in places if path.is_file()]
    if not found:
        way_out = f", or give --without {entry['label']}" if "label" in entry else ""
        raise SurgeryError(f"{name} is not in {places[0].parent.resolve()}. Put it back{way_out}.")
    return found[0]


def _labels(entries: list[FittedFile], any_file: ModelFile) -> list[str]:
    """Release 0.1 gave none."""
    older = [entry for entry in entries if "label" not in entry]
    if not older:
        return [entry["label"] for entry in entries]
    warn(
        ["these files are from a release that gave no labels, so the type that a header states may not be its name's."]
    )
    files = [Unlabelled(None, entry["bytes"], [tensor["type"] for tensor in entry["tensors"]]) for entry in older]
    given = iter(labels_for(files, preset_sizes(any_file), {entry["label"] for entry in entries if "label" in entry}))
    return [entry.get("label") or next(given) for entry in entries]


def _proved(label: str, entry: FittedFile, file: ModelFile) -> ProvedFile:
    path, sha256, measured = file.path, entry["output"]["sha256"], entry["held_out"]
    if file.size != entry["bytes"] or file.sha256(show_progress=True) != sha256:
        raise SurgeryError(
            f"{path} has changed since its proof. Restore it, or delete it and run its `ablate fit` command again."
        )
    if measured and measured["kld"] is None:
        raise SurgeryError(f"{path.name} failed its proof: {measured.get('failure')}. Give --without {label}.")
    if not (record := find_record(path, sha256)):
        raise SurgeryError(f"the {FILE_NAME} beside {path} has no record of it. Put back the one that the fit wrote.")
    sidecar = read_envelope(path)
    if not (envelope := sidecar and sidecar.written_by("gguf-surgery")):
        raise SurgeryError(f"{sidecar_path(path)} is missing or damaged. Put it back, or write one by `ablate score`.")
    say(f"{path.name} is as it was proved.")
    return ProvedFile(label, entry, file, record, envelope)
