"""A whole `ablate publish`. All that can be refused is refused before anything is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ablation.fit.parent import published_as
from ablation.publish.card import card_of, ladder_of
from ablation.publish.folder import UploadFolder
from ablation.publish.options import PublishOptions
from ablation.publish.records import published_envelope, published_record
from ablation.publish.release import CARD, PLOT, PROOF_TEXT, Release, ReleasedFile, plan_release
from ablation.publish.repeating import text_for_readers
from ablation.report.charts import fits_as_png
from surgery.model_file import ModelFile
from surgery.provenance import Record
from surgery.provenance.envelope import sidecar_path
from surgery.support.atomic import to_json
from surgery.support.console import as_file, say, warn


@dataclass(frozen=True)
class Publication:
    folder: Path
    files: dict[str, list[str]]  # by label: the model's name, or those of its shards
    command: list[str]  # that uploads the folder


def publish(options: PublishOptions) -> Publication:
    folder = UploadFolder(Path(options.out))
    release = plan_release(options)
    pages = {PLOT: fits_as_png(ladder_of(release).measured), CARD: card_of(release).encode()}
    if release.proof_text:
        pages[PROOF_TEXT] = release.proof_text
    linked = release.companions | {file.name: file.proved.file.path for file in release.files if not file.shards}
    shards = {shard.path.name: shard.size for file in release.files for shard in file.shards}
    copied = {name: path.stat().st_size for name, path in linked.items() if folder.needs_copy(path)}
    names = [*linked, *shards, *(sidecar_path(file.names[0]).name for file in release.files), *pages]
    models = {entry["output"]["sha256"] for entry in release.fit["files"]}
    folder.begin(names, release.parent["sha256"], models, shards | copied)

    for name, path in linked.items():
        folder.link(name, path)
    records = [_complete(file, folder) for file in release.files]
    for name, data in pages.items():
        folder.write(name, data)
    if stale := folder.finish(records):
        say(f"Removed what an earlier run wrote and this one does not: {', '.join(stale)}.")
    warn(_cautions(release, folder))
    command = ["hf", "upload", release.repo or f"{release.model_name}-fitted-GGUF", as_file(str(folder.path)), "."]
    command += [word for name in stale for word in ("--delete", name)]
    return Publication(folder.path, {file.label: file.names for file in release.files}, command)


def _complete(file: ReleasedFile, folder: UploadFolder) -> Record:
    """Write any shards, and the envelope."""
    for shard in file.shards:
        folder.write_shard(shard)
    shards = ModelFile.open(folder.path / file.names[0]) if file.shards else None
    folder.write(sidecar_path(file.names[0]).name, to_json(published_envelope(file, shards)).encode())
    return published_record(file, shards)


def _cautions(release: Release, folder: UploadFolder) -> Iterator[str]:
    yield from release.fit["warnings"]
    headers = [file.proved.file for file in release.files]
    stated = {
        "--license": all(str(one.get("general.license")).lower() == ",".join(release.licences) for one in headers),
        "--base-model": not release.base_model or all(published_as(one) == release.base_model for one in headers),
        "--quantized-by": all(one.get("general.quantized_by") == release.quantized_by for one in headers),
    }
    if flags := [flag for flag, agrees in stated.items() if not agrees]:
        yield (
            f"the files' headers do not say what the card does, since a proved file is never rewritten. `ablate fit` "
            f"puts it there, given {' and '.join(flags)}."
        )
    for key in ("quantize.imatrix.file", "quantize.imatrix.dataset"):
        if any(mark in str(headers[0].get(key)) for mark in "/\\"):
            yield f"the files have the parent's {key}, which is a path: {headers[0].get(key)}."
    if not release.base_model:
        yield "the card names no base model, since none is recorded. Give --base-model OWNER/NAME."
    if "proof" not in release.fit:
        yield "readers cannot repeat the card's figures. Run the fit's command again with a --proof-corpus."
    elif not text_for_readers(release):
        yield f"readers must find {release.fit['proof']['name']} themselves. If it may be shared, give --proof-text."
    if not release.repo:
        yield "the card's commands download nothing, since its repository is not known. Give --repo OWNER/NAME."
    if not release.projector and any("projector" in file.proved.entry.get("server", {}) for file in release.files):
        yield "the fit counted a projector, and none is published. Name it with --mmproj."
    if others := folder.others():
        yield f"{folder.path} also holds {', '.join(others[:10])}, which will be uploaded too."
