"""Cut a model: check everything that can be checked, stream the child, and record how it was made."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from numpy.typing import ArrayLike

from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import KINDS, Cut
from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from surgery.plan import Plan, plan
from surgery.plan.edits import Request, Slice, cuts_of, parse_edits
from surgery.provenance import surgery_json
from surgery.provenance.documents import FileName, Record
from surgery.provenance.evidence import Evidence, Excerpt, cautions, excerpt
from surgery.provenance.rankings import Rankings, ranking_cautions, read_rankings, slices_keeping
from surgery.provenance.record import make_record
from surgery.sources.locate import open_model, source_of
from surgery.support import console, hashing
from surgery.support.arguments import (
    Count,
    JsonObject,
    KvContext,
    PathName,
    by_block,
    check_fields,
    checked,
    path_or_object,
)
from surgery.support.atomic import check_target, discard_abandoned, whole_or_nothing
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name
from surgery.writing.draft_file import DraftFile
from surgery.writing.stream import stream_to

SPARE_BYTES = 1 << 20  # for SURGERY.json
MAX_LABEL_CHARACTERS = 60
_NOT_REPRODUCIBLE = (
    "An encoding is reproducible only with the same instruction set and the same libraries; `surgery verify` checks a "
    "copy on any machine. "
)


@dataclass(frozen=True)
class Provenance:
    """What a child's record holds that does not follow from its plan."""

    parent_source: str | None = None  # owner/repo@revision
    evidence: Evidence | Rankings | None = None
    encoding: JsonObject | None = None  # what a replay gives to its `encoder` to get the edits' bytes again
    fit: JsonObject | None = None  # how a fit chose the edits

    def __post_init__(self) -> None:
        check_fields(self)
        if self.encoding is not None and not (isinstance(encoder := self.encoding.get("encoder"), str) and encoder):
            raise SurgeryError('an encoding must name its encoder, as in {"encoder": "fit"}.')


@dataclass(frozen=True)
class Removal:
    path: Path
    plan: Plan
    record: Record  # after a dry run, the hashes are None

    @property
    def sha256(self) -> str:
        return self.record["child"]["sha256"]

    def cautions(self) -> list[str]:
        """Where the evidence falls short of justifying what was removed."""
        if not (evidence := self.record["evidence"]) or "fit" in self.record:  # a fit measures its own result
            return []
        if self.plan.requantised:
            return ["The evidence did not measure the new types: run `ablate score`."]
        cuts = [cut for cut in self.plan.cuts if cut not in Anatomy.of(self.plan.parent).prediction_cuts]
        if "ranked_by" in evidence:
            return ranking_cautions(evidence, len(cuts))
        if self.plan.slices:
            return [*cautions(evidence, cuts), "The map did not measure the loss of experts: run `ablate score`."]
        return cautions(evidence, cuts)


@checked
def remove(
    model: Annotated[str | Path | ModelFile, path_or_object] | None,
    cuts: Request = (),
    output: PathName | None = None,
    *,
    form: str = "declared",
    min_build: Count | None = None,
    keep_experts: Count | None = None,
    drop_prediction: bool = False,
    evidence: Annotated[Evidence, path_or_object] | None = None,
    parent_source: str | None = None,
    repairs: Annotated[Mapping[int, ArrayLike], by_block] | None = None,
    kv_ctx: KvContext = 4096,
    kv_cache: str = "full",
    dry_run: bool = False,
    sync: bool = False,
    show_progress: bool = False,
) -> Removal:
    """Write `model` without `cuts`, and its record in SURGERY.json. The same request gives the same bytes.

    `evidence` is a map.json or an equal dict; for `keep_experts`, the number that each block keeps, it is an
    experts.json or an imatrix. `repairs` holds a [width, width] matrix for each block whose cut attention it replaces.
    The other keywords are those of `plan`, `Provenance` and `write`.
    """
    edits = parse_edits(cuts, dict.fromkeys(repairs or ()))
    parent = model if isinstance(model, ModelFile) else open_model(model)
    rankings = read_rankings(evidence, parent, lambda: parent.sha256(show_progress=show_progress))
    if drop_prediction:
        if not (heads := Anatomy.of(parent).prediction_cuts):
            raise SurgeryError(f"{parent.path.name} has no multi-token-prediction block. Leave out --drop-prediction.")
        edits = parse_edits([*edits, *(cut for cut in heads if cut not in cuts_of(edits))])
    if keep_experts is not None:
        if any(isinstance(edit, Slice) for edit in edits):
            raise SurgeryError("--keep-experts chooses the experts itself. Name no expert with --sublayer beside it.")
        without_mlp = [cut.block for cut in cuts_of(edits) if cut.covers("mlp")]
        edits += slices_keeping(rankings, parent, keep_experts, without_mlp)
    planned = plan(parent, edits, form, kv=KvCache(kv_ctx, kv_cache), min_build=min_build)
    if repairs:
        planned = planned.with_matrices(repairs)
    out = default_output(parent, planned.cuts, planned.slices) if output is None else Path(output)
    if not (parent_source or isinstance(model, ModelFile)):
        parent_source = source_of(model)
    provenance = Provenance(parent_source, rankings if rankings and planned.slices else evidence)
    return write(planned, out, provenance, dry_run=dry_run, sync=sync, show_progress=show_progress)


def write(
    planned: Plan,
    out: Path,
    provenance: Provenance,
    *,
    dry_run: bool = False,
    sync: bool = False,
    show_progress: bool = False,
    expected_sha256: str | None = None,
    draft: DraftFile | None = None,
) -> Removal:
    """Write a plan's child and its record, or neither. A child whose hash is not `expected_sha256` is discarded.

    With `sync`, it returns only when the file is on the disk. A dry run does not look at the output's folder. A
    `draft` of the plan, on the same disk, has the new tensors in their places, and becomes the child.
    """
    parent = planned.parent
    if not dry_run:
        if not draft:
            planned.check_has_bytes()
        discard_abandoned(out)
        check_output(parent, out, 0 if draft else planned.size)
    history = surgery_json.records_beside(parent.path)
    source, revision = _origin(provenance.parent_source or source_of(parent.path))
    justification = _justification(planned, provenance.evidence, show_progress)

    def record(parent_sha256: Any, child_sha256: Any, encoded: Mapping[str, str]) -> Record:
        names = FileName(name=parent.path.name, sha256=parent_sha256, source=source, revision=revision)
        made: Record = {
            **make_record(planned, names, FileName(name=out.name, sha256=child_sha256), provenance.encoding, encoded),
            "evidence": justification,
            "measurements": [],
            "earlier": _earlier(history, parent_sha256),
            "tool": f"gguf-surgery {version('gguf-surgery')}",
        }
        return made if provenance.fit is None else made | {"fit": dict(provenance.fit)}

    if dry_run:
        return Removal(out, planned, record(None, None, {}))
    with whole_or_nothing(out, overwrite=False, sync=sync) as partial:
        bar = console.progress(f"Writing {out.name}", planned.size) if show_progress else nullcontext(lambda _: None)
        with bar as advance:
            parent_sha256, child_sha256, encoded = (
                draft.finish(advance) if draft else stream_to(planned, partial, advance)
            )
        parent.check_unchanged()
        hashing.remember(parent.fingerprint, parent_sha256)
        if expected_sha256 not in (None, child_sha256):
            raise SurgeryError(
                f"the result has SHA-256 {child_sha256[:12]}, not the expected {str(expected_sha256)[:12]}. "
                f"{_NOT_REPRODUCIBLE if planned.requantised else ''}Nothing was written."
            )
        # The record goes first: one without a model is harmless, but a model without one has lost its history.
        check_target(out, overwrite=False)
        stored = surgery_json.store(out, record(parent_sha256, child_sha256, encoded), sync=sync)
        if draft:  # last of all, so that no refusal costs its hours of work
            draft.path.replace(partial)
    hashing.remember(hashing.fingerprint([out]), child_sha256)
    return Removal(out, planned, stored)


def _justification(planned: Plan, evidence: Evidence | Rankings | None, show_progress: bool) -> Excerpt | None:
    if evidence is None:
        return None
    if isinstance(evidence, Rankings):
        return evidence.justifying(Anatomy.of(planned.parent), planned.slices)
    return excerpt(evidence, planned.cuts, lambda: planned.parent.sha256(show_progress=show_progress))


def default_output(parent: ModelFile, cuts: Sequence[Cut], slices: Sequence[Slice] = ()) -> Path:
    """`<stem>-attn48-removed.gguf` in the current folder; runs of blocks are written `block10-12`."""
    runs = []
    for kind in KINDS:
        blocks = [cut.block for cut in cuts if cut.kind == kind]
        for _, run in groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
            first, *rest = (block for _, block in run)
            runs.append(f"{kind}{first}-{rest[-1]}" if rest else f"{kind}{first}")
    label = "-".join(runs)
    if len(label) > MAX_LABEL_CHARACTERS:
        label = f"{len(cuts)}cuts-{hashed_name(label, 8)}"
    if slices:
        label = f"{label}-{len(slices[0].experts)}of{Anatomy.of(parent).experts}experts".removeprefix("-")
    return Path(f"{parent.stem}-{label}-removed.gguf" if label else f"{parent.stem}-requantised.gguf")


def check_output(parent: ModelFile, path: Path, size: int) -> None:
    """Refuse an output that is the input, exists, cannot be recorded or has no room for `size` bytes."""
    if path.exists() and any(shard.exists() and path.samefile(shard) for shard in parent.paths):
        raise SurgeryError(f"the output {path} is the input, which is never changed. Choose another output.")
    if path.name.lower() == surgery_json.FILE_NAME.lower():
        raise SurgeryError(f"{path.name} is where the provenance goes. Give the model another name.")
    check_target(path, overwrite=False)
    surgery_json.records_to_extend(path.parent)
    free = shutil.disk_usage(path.parent).free
    if free < size + SPARE_BYTES:
        raise SurgeryError(
            f"there is not enough free space for {path}: it needs {console.human_bytes(size + SPARE_BYTES)} and the "
            f"disk has {console.human_bytes(free)}. Free some space or choose an output on another disk."
        )


def _origin(parent_source: str | None) -> tuple[str | None, str | None]:
    source, _, revision = (parent_source or "").strip().removeprefix("hf:").partition("@")
    if parent_source and (not source or source.startswith(("/", "~")) or Path(source).is_absolute()):
        raise SurgeryError(f"{parent_source!r} is not a published source. Write it as owner/repo@revision.")
    return source or None, revision or None


def _earlier(history: list[Record], parent_sha256: str | None) -> list[Record]:
    for record in history:
        if record["child"]["sha256"] == parent_sha256:
            step = record.copy()
            return [*step.pop("earlier", []), step]
    return []
