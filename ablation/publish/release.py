"""All that will be published, under the names that it will have. Making one refuses bad input, and writes nothing."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import cast

from gguf import LlamaFileType

from ablation.documents.fit import FitDocument
from ablation.fit.credits import TOOL
from ablation.fit.parent import published_as
from ablation.publish.gathering import ProvedFile, gather, read_fit
from ablation.publish.options import PublishOptions
from ablation.settings import LICENCE_ID
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.anatomy.projector import Projector, check_belongs
from surgery.model_file import SHARD_NAME, ModelFile
from surgery.model_file.types import file_type_of
from surgery.model_file.virtual import VirtualFile
from surgery.provenance.documents import FileName
from surgery.sources.locate import locate
from surgery.support.console import warn
from surgery.support.errors import SurgeryError
from surgery.support.hashing import sha256_of
from surgery.writing.shards import split

IMATRIX, PROOF_TEXT, PLOT, CARD = "imatrix.gguf", "proof.txt", "kld.png", "README.md"
_FILE_TYPES = "|".join(kind.name.partition("_")[2] for kind in LlamaFileType if "_" in kind.name)
# A label in the model's name would answer for every file, and llama.cpp takes a file with the others for no model.
_MISLEADING = re.compile(
    rf"(UD-)?(?<![A-Z0-9])({_FILE_TYPES}|I?Q\d_K)(_[A-Z]+)*(?![A-Z0-9])|imatrix|mmproj|\b(gguf|fitted)\b", re.I
)
_DRAFT_HEADS = re.compile(r"mtp|dflash|eagle3|dspark")  # only in lower case
_LONGEST_NAME = 80


@dataclass(frozen=True)
class ReleasedFile:
    proved: ProvedFile
    name: str  # of the whole
    shards: list[VirtualFile]  # none if it stays whole

    @property
    def label(self) -> str:
        return self.proved.label

    @property
    def names(self) -> list[str]:
        """Of what is on the disk. Programs are given the first."""
        return [shard.path.name for shard in self.shards] or [self.name]

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy.of(self.proved.file)


@dataclass(frozen=True)
class Release:
    fit: FitDocument
    model_name: str
    files: list[ReleasedFile]  # the smallest first
    repo: str | None
    licences: list[str]
    base_model: str | None
    quantized_by: str
    kv: KvCache
    projector: Projector | None  # under its published name
    companions: dict[str, Path]  # by their published names: the imatrix and the projector
    proof_text: bytes | None  # never linked, since an edit of the user's own file would then be published

    @property
    def parent(self) -> FileName:
        return self.files[0].proved.record["parent"]

    @property
    def reference(self) -> FileName:
        """What the KLD is measured from."""
        if not (reference := self.fit["reference"]):
            return self.parent
        source, _, revision = (self.fit.get("reference_source") or "").partition("@")
        return FileName(name=reference["name"], sha256=reference["sha256"], source=source, revision=revision)


def plan_release(options: PublishOptions) -> Release:
    document, folder = read_fit(options.results)
    proved = gather(document, folder, options.without)
    header, anatomy = proved[0].file, Anatomy.of(proved[0].file)
    licences = [options.license] if options.license else _licences(header)
    base = options.base_model or published_as(header) or proved[0].record["parent"].get("source")
    name = _model_name(base.partition("/")[2] if base else (document["reference"] or document["model"])["name"])
    maker = options.quantized_by or _maker(header) or (options.repo.partition("/")[0] if options.repo else TOOL)
    context = min(options.kv_ctx or document["protocol"]["kv_ctx"], anatomy.context_length)
    companions, projector = _imatrix(document, folder), None
    text = _checked_proof_text(Path(options.proof_text), document) if options.proof_text else None
    if options.mmproj:
        mmproj = ModelFile.open(locate(options.mmproj))
        projector = replace(Projector.of(mmproj), name=f"mmproj-{name}-{file_type_of(mmproj) or 'F16'}.gguf")
        check_belongs(mmproj, name, anatomy.width)
        companions[projector.name] = mmproj.path
    files = [_released(one, f"{name}-fitted-{one.label}", cast(int | None, options.split_size)) for one in proved]
    kv = KvCache(context, document["protocol"]["kv_cache"])
    return Release(document, name, files, options.repo, licences, base, maker, kv, projector, companions, text)


def _released(proved: ProvedFile, stem: str, most_bytes: int | None) -> ReleasedFile:
    shards = split(proved.file, stem, most_bytes) if most_bytes and proved.file.size > most_bytes else []
    return ReleasedFile(proved, f"{stem}.gguf", shards)


def _model_name(original: str) -> str:
    shard = SHARD_NAME.fullmatch(original)
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", shard["stem"] if shard else original)
    name = _DRAFT_HEADS.sub(lambda found: found[0].upper(), _MISLEADING.sub("", name))
    return re.sub(r"[-.]{2,}", "-", name)[:_LONGEST_NAME].strip("-._") or "model"


def _licences(header: ModelFile) -> list[str]:
    """The importer joins several with commas."""
    stated = header.get("general.license")
    licences = [word.strip() for word in stated.lower().split(",")] if isinstance(stated, str) and stated else []
    if not licences or not all(re.fullmatch(LICENCE_ID, word) for word in licences):
        found = f"is {stated!r:.60}, which is not one of the Hub's identifiers" if licences else "is not in its header"
        raise SurgeryError(f"the model's licence {found}. Give the original's with --license, such as apache-2.0.")
    return licences


def _maker(header: ModelFile) -> str | None:
    stated = header.get("general.quantized_by")
    return stated if isinstance(stated, str) and stated != TOOL else None


def _imatrix(document: FitDocument, folder: Path) -> dict[str, Path]:
    stated = document.get("imatrix")
    path = folder / PureWindowsPath(stated["name"]).name if stated else None
    if not (stated and path and path.is_file()):
        warn(["the fit's folder has no imatrix, so none is published. Its `ablate fit` command writes one."])
        return {}
    if sha256_of(path) != stated["sha256"]:
        raise SurgeryError(f"{path} has changed since the fit. Delete it, and run the `ablate fit` command again.")
    return {IMATRIX: path}


def _checked_proof_text(path: Path, document: FitDocument) -> bytes:
    if not (proof := document.get("proof")):
        raise SurgeryError("--proof-text publishes a fit's --proof-corpus, and this fit had none. Leave it out.")
    if not path.is_file() or sha256_of(path) != proof["sha256"]:
        raise SurgeryError(f"{path} is not the text that the fit was proved on, which is {proof['name']}.")
    return path.read_bytes()
