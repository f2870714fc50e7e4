"""A recipe, and a model's record in SURGERY.json. The schemas say what each field means."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, assert_never

from surgery.plan.edits import Edit, Remove, Replace, Requantise, Slice, parse_edits, summarise
from surgery.plan.pieces import Content
from surgery.provenance.evidence import Excerpt
from surgery.provenance.results import Measurement
from surgery.provenance.runtimes import Runtime

RECIPE_VERSION = "gguf-surgery.recipe.v1"
TYPED_RECIPE_VERSION = "gguf-surgery.recipe.v2"  # a release that would ignore `types` refuses this instead


class FileName(TypedDict):
    name: str
    sha256: str  # None after a dry run
    source: NotRequired[str | None]
    revision: NotRequired[str | None]


class FileRecord(FileName):
    bytes: int
    architecture: str
    blocks: int
    tensors: int


class Recipe(TypedDict):
    schema_version: str
    parent: FileName
    cuts: list[str]
    form: str
    repaired: NotRequired[list[int]]
    min_build: NotRequired[int]
    types: NotRequired[dict[str, str]]
    encoding: NotRequired[dict[str, Any]]
    child: NotRequired[FileName]


class TensorRecord(TypedDict):
    name: str
    type: str
    shape: list[int]
    bytes: int
    content: NotRequired[str]
    parent_type: NotRequired[str]
    sha256: NotRequired[str]


class KvRecord(TypedDict):
    type: str
    context: int
    cache: str
    parent_bytes: int
    child_bytes: int


class StateRecord(TypedDict):
    parent_bytes: int
    child_bytes: int


class PlanRecord(TypedDict):
    """The part of a record that follows from the parent and the recipe."""

    parent: FileRecord
    child: FileRecord
    recipe: Recipe
    methods: list[dict[str, str]]
    declaration: dict[str, Any]
    block_origins: list[list[int]] | None
    tensors_removed: list[TensorRecord]
    tensors_added: list[TensorRecord]
    tensors_changed: list[TensorRecord]
    tensors_unchanged: int
    bytes_removed: int
    bytes_added: int
    bytes_freed: int
    file_bytes_freed: int
    kv_bytes_freed: int
    kv: KvRecord
    state_bytes_freed: NotRequired[int]  # these two, if the parent has recurrent mixers
    state: NotRequired[StateRecord]
    runtimes: list[Runtime]
    llama_cpp_build: NotRequired[int | None]


class Record(PlanRecord):
    evidence: Excerpt | None
    fit: NotRequired[dict[str, Any]]
    measurements: list[Measurement]
    earlier: NotRequired[list["Record"]]
    tool: str


def make_recipe(
    edits: Sequence[Edit], form: str, parent: FileName, child: FileName, encoding: Mapping[str, Any] | None = None
) -> Recipe:
    recipe = Recipe(schema_version=RECIPE_VERSION, parent=parent, cuts=[], form=form, repaired=[], child=child)
    for edit in edits:
        match edit:
            case Remove(cut):
                recipe["cuts"].append(str(cut))
            case Replace(cut):
                recipe["cuts"].append(str(cut))
                recipe["repaired"].append(cut.block)
            case Slice():
                recipe["cuts"] += edit.names
            case Requantise(tensor, type_name):
                recipe["schema_version"] = TYPED_RECIPE_VERSION
                recipe.setdefault("types", {})[tensor] = type_name
            case _:
                assert_never(edit)
    if encoding is not None:
        recipe["encoding"] = dict(encoding)
    return recipe


def edits_of(recipe: Recipe) -> tuple[Edit, ...]:
    """A recipe holds no weights, so its `Replace` has no matrix and its `Requantise` no bytes."""
    types = (Requantise(tensor, type_name) for tensor, type_name in recipe.get("types", {}).items())
    return parse_edits([*recipe["cuts"], *types], dict.fromkeys(recipe.get("repaired", ())))


def in_words(recipe: Recipe) -> str:
    """Such as `without attn:3, and with 120 tensors requantised`: short, however much it names."""
    cuts, count = ", ".join(summarise(recipe["cuts"])), len(recipe.get("types", ()))
    clauses = {f"without {cuts}": cuts, f"with {count:,} tensor{'s' * (count > 1)} requantised": count}
    return ", and ".join(clause for clause, applies in clauses.items() if applies)


def encoded_tensors(record: PlanRecord) -> list[TensorRecord]:
    return [tensor for tensor in record["tensors_changed"] if tensor.get("content") == Content.ENCODED.value]
