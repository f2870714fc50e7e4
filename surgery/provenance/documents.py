"""A recipe, and a model's record in SURGERY.json."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, assert_never

from typing_extensions import TypedDict

from surgery.plan.edits import Edit, Remove, Replace, Requantise, Slice, parse_edits, summarise
from surgery.plan.pieces import Content
from surgery.provenance.evidence import Excerpt
from surgery.provenance.results import CacheSize, Count, FormName, Measurement, Positive, Sha256
from surgery.provenance.runtimes import Runtime
from surgery.support.validation import CheckedAs, Invariant, NotEmpty, Spec, one_of

RECIPE_VERSION = "gguf-surgery.recipe.v1"
TYPED_RECIPE_VERSION = "gguf-surgery.recipe.v2"
KEYED_RECIPE_VERSION = "gguf-surgery.recipe.v3"
RECIPE_VERSIONS = (RECIPE_VERSION, TYPED_RECIPE_VERSION, KEYED_RECIPE_VERSION)


class FileName(TypedDict):
    name: NotEmpty
    sha256: Annotated[Sha256, Spec("For shards, of their bytes joined in order.")]  # None after a dry run
    source: NotRequired[Annotated[str | None, Spec("Where it is published, as owner/repo.")]]
    revision: NotRequired[str | None]


class FileRecord(FileName):
    bytes: Count
    architecture: str
    blocks: Count
    tensors: Count


class EncoderName(TypedDict):
    """What the named encoder needs to make the requantised tensors' bytes again. Only it reads the other fields."""

    encoder: NotEmpty


class Recipe(TypedDict):
    """A recipe: enough to make one cut model again from its parent.

    It is v2 if it has `types` and v3 if it has `keys`, so that a release which cannot apply them refuses it.
    """

    schema_version: Annotated[str, one_of(*RECIPE_VERSIONS)]
    parent: FileName
    cuts: Annotated[list[str], Spec("Such as attn:3 or expert:3.7.")]
    form: FormName
    repaired: NotRequired[
        Annotated[
            list[Count], Spec("Blocks whose cut attention a fitted matrix replaces. The recipe does not hold it.")
        ]
    ]
    min_build: NotRequired[
        Annotated[Positive, Spec("The stock form was free to write what earlier builds of llama.cpp run wrongly.")]
    ]
    types: NotRequired[
        Annotated[dict[str, str], Spec("Of each requantised tensor, by its name in the parent.", min_length=1)]
    ]
    keys: NotRequired[
        Annotated[dict[str, Any], Spec("Those of the header that describe the child. Null drops one.", min_length=1)]
    ]
    encoding: NotRequired[Annotated[dict[str, Any], CheckedAs(EncoderName)]]
    child: NotRequired[Annotated[FileName, Spec("If given, a replay that comes to another hash is refused.")]]


def _has_its_version(recipe: Recipe) -> bool:
    if "keys" in recipe:
        return recipe["schema_version"] == KEYED_RECIPE_VERSION
    if "types" in recipe:
        return recipe["schema_version"] == TYPED_RECIPE_VERSION
    return recipe["schema_version"] == RECIPE_VERSION and bool(recipe["cuts"])


_VERSION_RULE = {
    "if": {"required": ["keys"]},
    "then": {"properties": {"schema_version": {"const": KEYED_RECIPE_VERSION}}},
    "else": {
        "if": {"required": ["types"]},
        "then": {"properties": {"schema_version": {"const": TYPED_RECIPE_VERSION}}},
        "else": {"properties": {"schema_version": {"const": RECIPE_VERSION}, "cuts": {"minItems": 1}}},
    },
}
ValidRecipe = Annotated[
    Recipe, Invariant(_has_its_version, "must be v3 with keys, v2 with types, or v1 with cuts", _VERSION_RULE)
]


_Origin = Annotated[list[Count], Spec("The parent's blocks of its attention and its MLP.", min_length=2, max_length=2)]


class MethodRecord(TypedDict):
    cut: str
    method: Annotated[str, one_of("declared", "repaired", "deleted", "merged", "deci", "stub", "zeroed", "sliced")]
    explanation: str


class TensorRecord(TypedDict):
    name: str
    type: str
    shape: Annotated[list[Count], Spec("NumPy order: [out, in].")]
    bytes: Count
    content: NotRequired[Annotated[str, one_of("zeros", "ones", "slice", "repair", "encoded")]]
    parent_type: NotRequired[Annotated[str, Spec("Of an encoded tensor, and of zeros in a new type.")]]
    sha256: NotRequired[Sha256]


class StateRecord(TypedDict):
    parent_bytes: Count
    child_bytes: Count


class KvRecord(StateRecord):
    type: Annotated[str, one_of("f16")]
    context: Positive
    cache: CacheSize


class PlanRecord(TypedDict):
    """The part of a record that follows from the parent and the recipe."""

    parent: FileRecord
    child: FileRecord
    recipe: ValidRecipe
    methods: Annotated[list[dict[str, str]], CheckedAs(list[MethodRecord])]
    declaration: Annotated[dict[str, Any], Spec("The header keys that are new or changed, with their values.")]
    block_origins: NotRequired[Annotated[list[_Origin] | None, Spec("For each block, after renumbering.")]]
    tensors_removed: Annotated[list[TensorRecord], Spec("By their names in the parent.")]
    tensors_added: Annotated[list[TensorRecord], Spec("Stubs and repairs, by their names in the child.")]
    tensors_changed: Annotated[list[TensorRecord], Spec("Zeroed, set to 1, shortened or encoded.")]
    tensors_unchanged: Count
    bytes_removed: Count
    bytes_added: Count
    bytes_freed: Annotated[int, Spec("Tensor bytes, net of what was added.")]
    file_bytes_freed: Annotated[int, Spec("The parent's size less the child's.")]
    kv_bytes_freed: int
    kv: KvRecord
    state_bytes_freed: NotRequired[int]
    state: NotRequired[Annotated[StateRecord, Spec("Any recurrent mixers' float32 state, for one sequence.")]]
    runtimes: NotRequired[list[Runtime]]
    llama_cpp_build: NotRequired[Annotated[int | None, Spec("The oldest known to run the child rightly, or null.")]]


class ShardsRecord(TypedDict):
    """The shards in which a child is published."""

    names: list[str]
    sha256: Annotated[Sha256, Spec("Of their bytes joined in order.")]


class Record(PlanRecord):
    evidence: Excerpt | None
    shards: NotRequired[ShardsRecord]
    fit: NotRequired[Annotated[dict[str, Any], Spec("How `ablate fit` chose the edits. `surgery` does not read it.")]]
    measurements: Annotated[list[Measurement], CheckedAs(list[dict[str, Any]])]  # a caller may add one of any shape
    earlier: NotRequired[
        Annotated[list["Record"], Spec("The surgeries that made the parent, oldest first, each without an `earlier`.")]
    ]
    tool: NotRequired[str]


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
    clauses = [f"without {cuts}"] if cuts else []
    if count:
        clauses.append(f"with {count:,} tensor{'s' if count > 1 else ''} requantised")
    return ", and ".join(clauses)


def encoded_tensors(record: PlanRecord) -> list[TensorRecord]:
    return [tensor for tensor in record["tensors_changed"] if tensor.get("content") == Content.ENCODED.value]
