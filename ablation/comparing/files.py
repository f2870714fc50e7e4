"""The files of a comparison. Each is checked and described in turn, and none is kept open."""

import gc
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ablation.documents.records import FileFacts
from ablation.study import Study
from ablation.study.caches import UNROUNDED, with_cache
from ablation.study.exposure import NO_EXPOSURE, Exposure
from ablation.study.models import check_vocabularies
from ablation.study.soundness import check_whole
from ablation.windows import Windows
from engine.network import Network
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache, cache_bytes
from surgery.model_file import ModelFile
from surgery.model_file.types import file_type_of
from surgery.plan.edits import summarise
from surgery.provenance.descent import history_of
from surgery.support.errors import SurgeryError


@dataclass(frozen=True)
class ComparedFile:
    path: Path
    rows: Sequence[FileFacts]  # one for each type of cache
    exposure: Exposure
    warnings: Sequence[str]

    @property
    def sha256(self) -> str:
        return self.rows[0]["sha256"]

    @property
    def bytes(self) -> int:
        return self.rows[0]["bytes"]

    def open(self, reference: Network) -> Network:
        """On the reference's back end."""
        if self.rows[0]["is_reference"]:
            return reference
        file = ModelFile.open(self.path)
        if file.sha256() != self.sha256:
            raise SurgeryError(f"{self.path} changed after it was checked. Try again once nothing is writing it.")
        return Network(file, reference.ops)

    def facts(self, windows: Windows) -> list[FileFacts]:
        """With whether these windows are held out from it."""
        rows = [row.copy() for row in self.rows]
        seen = self.exposure.shown_to_have_seen(windows)
        for row in rows:
            row["held_out"] = False if seen else None if self.exposure.unknown else True
            if reason := seen or self.exposure.unknown:
                row["not_held_out_because"] = reason
        return rows


def store_name(row: FileFacts) -> str:
    """By the file's bytes, so that its name may change and another file may take it."""
    return f"{row['sha256']}:{row['kv_type']}"


def cache_of(row: FileFacts) -> int:
    """In bytes, as a fit counts it."""
    return row["kv_bytes"] + row.get("state_bytes", 0)


def release_files() -> None:
    """A tokenizer's caches refer back to it, so its file stays mapped until the collector runs."""
    gc.collect()


def admit(
    paths: Iterable[Path], study: Study, caches: Sequence[KvCache], skip_unusable: bool
) -> tuple[list[ComparedFile], list[str]]:
    """The study's model is the reference. Returns the files, and a sentence for each file that is left out."""
    usable, skipped = dict[Path, list[str]](), []
    for path in {path.resolve(): path for path in paths}.values():
        try:
            usable[path] = check_file(path, study, caches)
        except SurgeryError as error:
            if not skip_unusable:
                raise SurgeryError(f"{error} To compare the other files without it, add --skip-unusable.") from error
            skipped.append(f"{path.name} is left out: {str(error).replace(f'{path.parent}{os.sep}', '')}")
        release_files()
    if not usable:
        raise SurgeryError(f"no file is left to compare. {' '.join(skipped[:1])}")
    # Hashing comes last, so that a bad file is refused before a hundred gigabytes are read.
    return [_describe(path, warnings, study, caches) for path, warnings in usable.items()], skipped


def check_file(path: Path, study: Study, caches: Sequence[KvCache]) -> list[str]:
    """Refuse a file that cannot be measured, or return what is assumed about it."""
    network = Network(ModelFile.open(path), study.network.ops)
    check_whole(network.file, study.settings.allow_zeros)
    try:
        network.check_length(study.ctx, "a window of --ctx")
    except SurgeryError as error:
        raise SurgeryError(f"cannot measure {path.name}: {error}") from None
    for cache in caches:
        with_cache(network, cache.type)
    warnings = [f"{path.name}: {text}" for text in network.assumptions if text not in study.network.assumptions]
    if _tokenizer_of(network) != _tokenizer_of(study.network):  # building one is slow, and quantisers copy its keys
        warnings += check_vocabularies(study.tokenizer, [network], study.windows)
        if (ours := network.anatomy.vocabulary_size) != (theirs := study.network.anatomy.vocabulary_size):
            raise SurgeryError(f"{path.name} has {ours:,} logits and the reference {theirs:,}: different vocabularies.")
    return warnings


def _tokenizer_of(network: Network) -> object:
    fields = network.file.fields
    return network.anatomy.vocabulary_size, {key: fields[key] for key in fields if key.startswith("tokenizer.ggml.")}


def _describe(path: Path, warnings: list[str], study: Study, caches: Sequence[KvCache]) -> ComparedFile:
    file, reference = ModelFile.open(path), study.network.file
    sha256, history = file.sha256(show_progress=True), history_of(file, [reference])
    is_reference, anatomy = sha256 == reference.sha256(show_progress=True), Anatomy.of(file)
    tensors = file.tensors.values()
    facts: FileFacts = {
        "label": path.name,
        "model": path.name,
        "sha256": sha256,
        "bytes": file.size,
        "kv_type": UNROUNDED,
        "kv_bytes": 0,
        "file_type": file_type_of(file),
        "bits_per_weight": 8 * sum(t.nbytes for t in tensors) / sum(math.prod(t.shape) for t in tensors),
        "is_reference": is_reference,
        "cuts": [cut for step in history.steps for cut in summarise(step["recipe"]["cuts"])],
        "held_out": None,
    }
    if state_bytes := anatomy.state_bytes:
        facts["state_bytes"] = state_bytes
    if history.inferred:
        facts["inferred_history"] = history.inferred
    rows = [facts | {"kv_type": cache.type, "kv_bytes": cache_bytes(anatomy, cache) - state_bytes} for cache in caches]
    exposure = NO_EXPOSURE if is_reference else Exposure.of(file, history)
    return ComparedFile(path, rows, exposure, warnings + ([history.note] if history.note else []))


def labelled(files: Sequence[ComparedFile]) -> list[ComparedFile]:
    """Files of one name are told apart by their folders, or failing that by their hashes."""
    names = Counter(file.path.name for file in files)
    longer = [f"{file.path.absolute().parent.name}/{file.path.name}" for file in files]
    result = []
    for number, (file, with_folder) in enumerate(zip(files, longer, strict=True), 1):
        name = file.path.name
        if names[name] > 1:
            name = with_folder if longer.count(with_folder) == 1 else f"{name} ({number}, {file.sha256[:8]})"
        rows = [
            row | {"label": name if row["kv_type"] == UNROUNDED else f"{name} + {row['kv_type']} cache"}
            for row in file.rows
        ]
        result.append(replace(file, rows=rows))
    return result
