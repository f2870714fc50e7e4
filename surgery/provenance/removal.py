"""Cut a model: check everything that can be checked, stream the child, and record how it was made."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import KINDS, Cut
from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from surgery.plan import Plan, plan
from surgery.plan.edits import Replace, Request, Slice, cuts_of, pack_repair, parse_edits
from surgery.provenance import surgery_json
from surgery.provenance.documents import FileName, Record
from surgery.provenance.evidence import Evidence, cautions, excerpt
from surgery.provenance.rankings import ranking_cautions, read_rankings, slices_keeping
from surgery.provenance.record import make_record
from surgery.sources.locate import locate, source_of
from surgery.support import arguments, console, hashing
from surgery.support.atomic import check_target, discard_abandoned, whole_or_nothing
from surgery.support.errors import SurgeryError
from surgery.writing import stream

SPARE_BYTES = 1 << 20  # for SURGERY.json
MAX_LABEL_CHARACTERS = 60
_NOT_REPRODUCIBLE = (
    "An encoding is reproducible only with the same instruction set and the same libraries; `surgery verify` checks a "
    "copy on any machine. "
)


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
        unmeasured = ["The map did not measure the loss of experts: run `ablate score`."] * bool(self.plan.slices)
        return cautions(evidence, cuts) + unmeasured


@arguments.checked(
    model=arguments.path_or_object,
    output=arguments.path,
    form=arguments.text,
    min_build=arguments.whole(1),
    keep_experts=arguments.whole(1),
    drop_prediction=arguments.flag,
    evidence=arguments.path_or_object,
    parent_source=arguments.text,
    repairs=arguments.by_block,
    encoding=arguments.json_object,
    fit=arguments.json_object,
    dry_run=arguments.flag,
    sync=arguments.flag,
    expected_sha256=arguments.text,
)
def remove(
    model: str | Path | ModelFile | None,
    cuts: Request = (),
    output: str | Path | None = None,
    *,
    form: str = "declared",
    min_build: int | None = None,
    keep_experts: int | None = None,
    drop_prediction: bool = False,
    evidence: Evidence | None = None,
    parent_source: str | None = None,
    repairs: Mapping[int, ArrayLike] | None = None,
    encoding: Mapping[str, Any] | None = None,
    fit: Mapping[str, Any] | None = None,
    kv_ctx: int = 4096,
    kv_cache: str = "full",
    kv: KvCache | None = None,
    dry_run: bool = False,
    sync: bool = False,
    show_progress: bool = False,
    expected_sha256: str | None = None,
) -> Removal:
    """Write `model` without `cuts`, and its record in SURGERY.json. The same request gives the same bytes.

    With `min_build`, the stock form may write what builds of llama.cpp before that one run wrongly without a warning.
    `evidence` is a map.json or an equal dict; for `keep_experts`, the number that each block keeps, it is an
    experts.json or an imatrix. `parent_source` is `owner/repo@revision`. `repairs` holds a
    [width, width] matrix for each block whose cut attention it replaces. With `sync`, the call returns only when the
    file is on the disk. A child whose hash is not `expected_sha256` is discarded. A dry run does not look at the
    output's folder; `check_output` does.

    With `Requantise` edits, `encoding` is what a replay gives to its `encoder` to get their bytes again. `fit` says how
    the edits were chosen. Both are stored as they are.
    """
    if encoding is not None and not (isinstance(encoder := encoding.get("encoder"), str) and encoder):
        raise SurgeryError('an encoding must name its encoder, as in {"encoder": "fit"}.')
    edits = parse_edits(cuts, dict.fromkeys(repairs or ()))
    parent = model if isinstance(model, ModelFile) else ModelFile.open(locate(model))
    rankings = read_rankings(evidence, parent, lambda: hash_model(parent, show_progress))
    if drop_prediction:
        if not (heads := Anatomy.of(parent).prediction_cuts):
            raise SurgeryError(f"{parent.path.name} has no multi-token-prediction block. Leave out --drop-prediction.")
        edits = parse_edits([*edits, *(cut for cut in heads if cut not in cuts_of(edits))])
    if keep_experts is not None:
        if any(isinstance(edit, Slice) for edit in edits):
            raise SurgeryError("--keep-experts chooses the experts itself. Name no expert with --sublayer beside it.")
        without_mlp = [cut.block for cut in cuts_of(edits) if cut.covers("mlp")]
        edits += slices_keeping(rankings, parent, keep_experts, without_mlp)
    planned = plan(parent, edits, form, kv_ctx, kv_cache, kv=kv, min_build=min_build)
    chosen, width = planned.cuts, planned.child.width
    matrices = {edit.cut.block: _matrix(edit, repairs or {}, width) for edit in edits if isinstance(edit, Replace)}
    path = default_output(parent, chosen, planned.slices) if output is None else Path(output)
    if not dry_run:
        planned.check_has_bytes()
        discard_abandoned(path)
        check_output(parent, path, planned.size)
    history = surgery_json.records_beside(parent.path)
    source, revision = _origin(parent_source or source_of(parent.path if isinstance(model, ModelFile) else model))
    justification = None
    if rankings and planned.slices:
        justification = rankings.justifying(Anatomy.of(parent), planned.slices)
    elif evidence is not None:
        justification = excerpt(evidence, chosen, lambda: hash_model(parent, show_progress))

    encoded = stream.EncodedHashes()

    def record(parent_sha256: Any, child_sha256: Any) -> Record:
        names = FileName(name=parent.path.name, sha256=parent_sha256, source=source, revision=revision)
        child = FileName(name=path.name, sha256=child_sha256)
        made: Record = {
            **make_record(planned, matrices, names, child, encoding, encoded.by_name()),
            "evidence": justification,
            "measurements": [],
            "earlier": _earlier(history, parent_sha256),
            "tool": f"gguf-surgery {version('gguf-surgery')}",
        }
        return made if fit is None else made | {"fit": dict(fit)}

    if dry_run:
        return Removal(path, planned, record(None, None))
    with whole_or_nothing(path, overwrite=False, sync=sync) as partial:
        with _progress(f"Writing {path.name}", planned.size, show_progress) as advance:
            parent_sha256, child_sha256 = stream.write(
                planned, partial, matrices, parent.known_sha256(), advance, encoded
            )
        parent.check_unchanged()
        hashing.remember(parent.fingerprint, parent_sha256)
        if expected_sha256 not in (None, child_sha256):
            raise SurgeryError(
                f"the result has SHA-256 {child_sha256[:12]}, not the expected {str(expected_sha256)[:12]}. "
                + _NOT_REPRODUCIBLE * bool(planned.requantised)
                + "Nothing was written."
            )
        # The record goes first: one without a model is harmless, but a model without one has lost its history.
        check_target(path, overwrite=False)
        stored = surgery_json.store(path, record(parent_sha256, child_sha256), sync=sync)
    hashing.remember(hashing.fingerprint([path]), child_sha256)
    return Removal(path, planned, stored)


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
        label = f"{len(cuts)}cuts-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    if slices:
        label += f"{'-' * bool(label)}{len(slices[0].experts)}of{Anatomy.of(parent).experts}experts"
    return Path(f"{parent.stem}-{label}-removed.gguf" if label else f"{parent.stem}-requantised.gguf")


def check_output(parent: ModelFile, path: Path, size: int) -> None:
    """Refuse an output that is the input, exists, cannot be recorded or has no room for `size` bytes."""
    if path.exists() and any(path.samefile(shard) for shard in parent.paths):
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


def hash_model(model: ModelFile, show_progress: bool) -> str:
    if known := model.known_sha256():
        return known
    with _progress(f"Hashing {model.path.name}", model.size, show_progress) as advance:
        return model.sha256(advance)


def _progress(description: str, total: int, shown: bool) -> AbstractContextManager[Any]:
    return console.progress(description, total) if shown else nullcontext(lambda _: None)


def _matrix(edit: Replace, given: Mapping[int, ArrayLike], width: int) -> bytes:
    block = edit.cut.block
    return (pack_repair(block, given.get(block, ()), width) if edit.packed is None else edit.packed).tobytes()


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
