"""What the `surgery` commands print with --json."""

from typing import Annotated, Any, NotRequired

from typing_extensions import TypedDict

from surgery.provenance.documents import FileRecord, Recipe, Record, ValidRecipe
from surgery.provenance.results import Count, FormName, Sha256
from surgery.provenance.runtimes import Runtime
from surgery.support.validation import CheckedAs, Spec, one_of


class KvSizes(TypedDict):
    full_bytes: Count
    window_bytes: Count


class KvTotals(KvSizes):
    type: Annotated[str, one_of("f16")]
    context: Count


class ModelShape(TypedDict):
    blocks: Count
    prediction_blocks: Count
    recurrent_blocks: Count
    state_bytes: Annotated[Count, Spec("Of the recurrent mixers, for one sequence.")]
    width: Count
    vocabulary: Count
    context_length: Count
    experts: Count
    experts_used: Count
    expert_bytes: Annotated[Count, Spec("Freed by one expert fewer in every block.")]


class BlockRow(TypedDict):
    index: Count
    kind: Annotated[str, one_of("global", "sliding", "linear", "no attention", "empty", "recurrent", "prediction")]
    mixer: Annotated[str | None, one_of("attention", "linear", "delta net", "Mamba-2", "convolution", None)]
    heads: Count
    kv_heads: Count
    head_size: Count
    window: int | None
    kv_donor: int | None
    mlp_width: Count
    experts: bool
    expert_width: Annotated[Count, Spec("Of each routed expert.")]
    latent: Annotated[bool, Spec("The cache holds one latent, and no values.")]
    types: list[str]
    bytes: Count
    kv: KvSizes
    state_bytes: Count


class Cost(TypedDict):
    """What a cut frees in this `form`, or nulls and a `refusal`."""

    cut: str
    method: str | None
    bytes_freed: int | None
    kv_bytes_freed: int | None
    kv_window_bytes_freed: int | None
    state_bytes_freed: int | None
    refusal: str | None


class TypeShare(TypedDict):
    type: str
    tensors: Count
    bytes: Count


class FileSummary(TypedDict):
    name: str
    bytes: Count
    tensors: Count


class Inspection(FileSummary):
    """What `surgery inspect --json` prints."""

    schema_version: Annotated[str, one_of("gguf-surgery.inspect.v1")]
    shards: Count
    gguf_version: Count
    alignment: Count
    architecture: str | None
    keys: Count
    types: list[TypeShare]
    form: FormName
    shape: ModelShape | None
    kv: KvTotals | None
    absent: Annotated[list[str], Spec("The cuts that the file already declares.")]
    blocks: list[BlockRow]
    cuts: list[Cost]
    runtimes: list[Runtime]
    notes: list[str]


class Value(TypedDict):
    type: str
    value: Annotated[Any, Spec("Null if it is too long to show.")]


class Items(TypedDict):
    """Where two arrays of one length differ."""

    count: Count
    first: list[Count]


class KeyChange(TypedDict):
    key: str
    change: Annotated[str, one_of("only_in_a", "only_in_b", "type", "value")]
    a: Value | None
    b: Value | None
    items: Items | None


class TensorChange(TypedDict):
    change: Annotated[str, one_of("only_in_a", "only_in_b", "moved", "sliced", "shape", "type", "bytes")]
    name: Annotated[str, Spec("With N for the block's number.")]
    blocks: list[Count]
    shift: NotRequired[Annotated[int, Spec("How many blocks further on A holds the bytes of a moved tensor.")]]
    a: NotRequired[str | None]
    b: NotRequired[str | None]
    tensors: list[str]


class LostExperts(TypedDict):
    """Of a block whose tensors are `sliced`, the experts of A that B lacks."""

    block: Count
    experts: list[Count]


class Diff(TypedDict):
    """What `surgery diff --json` prints."""

    schema_version: Annotated[str, one_of("gguf-surgery.diff.v1")]
    a: FileSummary
    b: FileSummary
    bytes_compared: bool
    same: bool
    same_tensors: Count
    keys: list[KeyChange]
    tensors: list[TensorChange]
    experts_lost: list[LostExperts]


class MaybeHashed(TypedDict):
    name: str
    sha256: Sha256 | None


class RemoveDocument(Record):
    """What `surgery remove --json` and `surgery replay --json` print: a record of SURGERY.json, and two more fields."""

    schema_version: Annotated[str, one_of("gguf-surgery.remove.v1")]
    output: str
    dry_run: Annotated[bool, Spec("If so, nothing was written and the hashes are null.")]
    parent: Annotated[FileRecord, CheckedAs(MaybeHashed)]
    child: Annotated[FileRecord, CheckedAs(MaybeHashed)]
    recipe: Annotated[Recipe, CheckedAs(dict[str, Any])]


class VerifyDocument(TypedDict):
    """What `surgery verify --json` prints."""

    schema_version: Annotated[str, one_of("gguf-surgery.verify.v1")]
    ok: bool
    difference: Annotated[str | None, Spec("The first one found.")]
    child: MaybeHashed
    parent: MaybeHashed
    recipe: ValidRecipe
