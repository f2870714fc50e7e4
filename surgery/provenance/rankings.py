"""Evidence of which experts matter: an experts.json, or the routing counts in an importance matrix."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, cast

import numpy as np
from gguf import GGMLQuantizationType

from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.model_file.imatrix import FINGERPRINT_KEY
from surgery.plan.edits import Slice
from surgery.plan.experts import check_count, keeping
from surgery.provenance.evidence import Evidence, Excerpt, check_model
from surgery.provenance.results import Conditions
from surgery.support.console import say
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, version_of

EXPERTS_VERSION = "gguf-surgery.experts.v1"
_ADVICE = "Give the experts.json that `ablate experts` wrote for this model, or an imatrix in GGUF format."


@dataclass(frozen=True)
class Rankings:
    by_block: Mapping[int, Sequence[int]]  # best first
    excerpt: Excerpt  # with the rows of every count

    def slices(self, anatomy: Anatomy, kept: int, skipped: Sequence[int] = ()) -> tuple[Slice, ...]:
        """`skipped` lists the blocks whose MLP goes whole."""
        blocks = [block for block in anatomy.expert_blocks if block.index not in skipped]
        if unranked := [str(block.index) for block in blocks if block.index not in self.by_block]:
            say(f"Nothing ranks the experts of the prediction head in block {', '.join(unranked)}, so its first stay.")
        return tuple(edit for edit in keeping(anatomy, self.by_block, kept) if edit.block not in skipped)

    def justifying(self, anatomy: Anatomy, slices: Sequence[Slice]) -> Excerpt:
        """With the row that measured just these experts, if there is one."""
        kept = anatomy.experts - len(slices[0].experts)
        differing = set(keeping(anatomy, self.by_block, kept)) ^ set(slices)
        is_measured = all(anatomy.blocks[edit.block].is_prediction for edit in differing)
        rows = [row for row in self.excerpt["rows"] if is_measured and row.get("kept") == kept]
        return self.excerpt | {"rows": rows}


def read_rankings(evidence: Evidence | None, model: ModelFile, sha256: Callable[[], str]) -> Rankings | None:
    """None if the evidence is of another kind, such as a map."""
    if not isinstance(evidence, str | Path):
        return None
    path = Path(evidence).expanduser()
    path = path / "experts.json" if (path / "experts.json").exists() else path
    if path.is_dir():
        return None
    if path.suffix.lower() != ".json" and path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                return _from_imatrix(ModelFile.open(path), model)
        if "imatrix" in path.name.lower() or path.suffix == ".dat":
            raise SurgeryError(f"{path} is not a GGUF, and the older imatrix format has no routing counts. {_ADVICE}")
    document = read_json(path, "a map.json or an experts.json")
    return _from_experts(document, path, model, sha256) if version_of(document) == EXPERTS_VERSION else None


def slices_keeping(rankings: Rankings | None, model: ModelFile, kept: int, skipped: Sequence[int]) -> tuple[Slice, ...]:
    check_count(anatomy := Anatomy.of(model), kept)
    if rankings is None:
        raise SurgeryError(f"--keep-experts needs --evidence to say which are the best. {_ADVICE}")
    return rankings.slices(anatomy, kept, skipped)


def _from_experts(document: dict[str, Any], path: Path, model: ModelFile, sha256: Callable[[], str]) -> Rankings:
    anatomy = Anatomy.of(model)
    try:
        check_model(str(path), document["model"], sha256, "Run `ablate experts` on this model.")
        by_block = {entry["block"]: entry["ranking"] for entry in document["rankings"]}
        rows = [{"cut": f"experts:{row['kept']}", **row} for row in document["rows"]]
        ranked = [sorted(by_block[block.index]) for block in anatomy.expert_blocks if not block.is_prediction]
        if any(experts != list(range(anatomy.experts)) for experts in ranked):
            raise ValueError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SurgeryError(f"{path} is damaged: it does not rank every expert. Run `ablate experts` again.") from None
    conditions = {key: document.get(key) for key in Conditions.__annotations__}
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return Rankings(
        by_block, cast(Excerpt, {"map_sha256": digest, "ranked_by": "experts.json", **conditions, "rows": rows})
    )


def _from_imatrix(imatrix: ModelFile, model: ModelFile) -> Rankings:
    if imatrix.get("general.type") != "imatrix":
        raise SurgeryError(f"{imatrix.path} is a GGUF, but not an importance matrix. {_ADVICE}")
    _check_shapes(imatrix, model)
    anatomy, by_block = Anatomy.of(model), {}
    for block in anatomy.expert_blocks:
        counts = imatrix.tensors.get(f"blk.{block.index}.ffn_down_exps.weight.counts")
        is_usable = counts and counts.type == GGMLQuantizationType.F32 and counts.nbytes == 4 * anatomy.experts
        values = imatrix.data(counts.name).view("<f4") if counts and is_usable else np.zeros(1)
        # A file converted from the older format gives every expert the same count.
        if np.isfinite(values).all() and np.ptp(values) > 0:
            by_block[block.index] = np.argsort(-values, kind="stable").tolist()
        elif not block.is_prediction:
            raise SurgeryError(
                f"{imatrix.path} has no counts that tell the experts of block {block.index} apart. Make an imatrix of "
                "this model with `ablate imatrix`, or run `ablate experts`."
            )
    datasets = imatrix.get("imatrix.datasets")
    names = [PureWindowsPath(str(name)).name for name in datasets] if isinstance(datasets, list) else []
    corpus = {"name": ", ".join(names) or "unnamed text"}
    if isinstance(fingerprint := imatrix.get(FINGERPRINT_KEY), str):  # `ablate imatrix` wrote it
        corpus["fingerprint"] = fingerprint
    conditions = dict.fromkeys(Conditions.__annotations__) | {"corpus": corpus}
    return Rankings(
        by_block, cast(Excerpt, {"map_sha256": imatrix.sha256(), "ranked_by": "imatrix", **conditions, "rows": []})
    )


def _check_shapes(imatrix: ModelFile, model: ModelFile) -> None:
    """An imatrix does not name its model, so its shapes are all that can be checked."""
    for name, sums in imatrix.tensors.items():
        weight = model.tensors.get(stem := name.removesuffix(".in_sum2"))
        if stem == name or (weight is None and not name.startswith("blk.")):  # a tied output may be listed or not
            continue
        needed = weight and [size for size in (*weight.shape[:-2], *weight.shape[-1:]) if size > 1]
        if needed != [size for size in sums.shape if size > 1]:
            found = f"has the shape {list(weight.shape)}" if weight else "is missing"
            raise SurgeryError(
                f"{imatrix.path} is of another model: it holds {list(sums.shape)} sums for {stem}, which in "
                f"{model.path.name} {found}. Give this model's imatrix."
            )


def ranking_cautions(evidence: Excerpt, cuts: int) -> list[str]:
    """Where the evidence falls short of justifying the experts removed, and `cuts` other cuts."""
    notes = [f"The experts were chosen on {evidence['corpus']['name']}, and may be missed on other kinds of text."]
    if evidence["ranked_by"] == "imatrix":
        notes.append(
            "An imatrix says only how often each expert was used, and not which model it is of. `ablate experts` "
            "measures what each is worth."
        )
    if cuts or not evidence["rows"]:
        return [*notes, "The evidence did not measure this model: run `ablate score`."]
    if evidence["rows"][0].get("passes") is False:
        notes.append("This count of experts does not pass the bar.")
    return notes
