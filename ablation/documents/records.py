"""The documents, as their jobs write them and reports read them."""

from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from surgery.provenance.evidence import MAP_VERSION
from surgery.provenance.rankings import EXPERTS_VERSION
from surgery.provenance.results import (
    KLD_UNLESS_FAILED,
    Conditions,
    CorpusRecord,
    Count,
    FinalMetrics,
    FormName,
    Hashed,
    InferredHistory,
    Measurement,
    Metrics,
    ModelRecord,
    Nats,
    Overflow,
    Passage,
    Positive,
    ProtocolRecord,
    Row,
    RuntimeRecord,
    Savings,
    Sha256,
    Status,
)
from surgery.support.validation import Spec, one_of, with_keys

COMPARE_VERSION = "gguf-surgery.compare.v1"
SEARCH_VERSION = "gguf-surgery.search.v1"
IMATRIX_VERSION = "gguf-surgery.imatrix.v1"

KvTypeName = Annotated[str, one_of("f16", "q8_0", "q4_0")]
_CutName = Annotated[str, Spec(pattern="^(none|(attn|mlp|block):[0-9]{1,4})$")]
_RepairName = Annotated[str, one_of("none", "linear")]
_Order = Annotated[list[Count], Spec("All the experts, best first.")]
_Unreached = Annotated[
    list[Annotated[str, Spec(pattern="^expert:[0-9]+[.][0-9]+$")]], Spec("The experts that no token used.")
]


class _Document(Conditions):
    model: ModelRecord
    warnings: list[str]
    limits: str


class Suggestion(TypedDict):
    """The cut to write and its form; with no cut, the form for a search with repairs."""

    cut: _CutName | None
    form: Annotated[str, one_of("declared", "stock")]
    note: str


class MapRow(Row):
    cut: _CutName


class MapDocument(_Document):
    """map.json: every single cut of a model, measured against the parent."""

    schema_version: Annotated[str, one_of(MAP_VERSION)]
    protocol: Annotated[ProtocolRecord, with_keys("margin_nats", "exhaustive", "error_rate", "kv_ctx", "kv_cache")]
    partial: Annotated[bool, Spec("Whether the sweep has rows left to finish.")]
    reference: Annotated[ModelRecord | None, Spec("Null where the model is its own parent.")]
    rows: Annotated[list[Annotated[MapRow, KLD_UNLESS_FAILED]], Spec("Passing rows first, and then by rising KLD.")]
    unmeasured: list[_CutName]
    passages: Annotated[dict[str, list[Passage]], Spec("For the best cuts: quotations where the models differ most.")]
    next: NotRequired[Suggestion]


class ObjectiveRecord(TypedDict):
    maximize: Annotated[str, one_of("kv", "bytes", "flops")]
    target: Annotated[int | None, Spec("A saving to reach at the least KLD, in place of the bar.")]
    total: Annotated[Count, Spec("What the parent has of that quantity.")]
    form: FormName
    repair: _RepairName
    min_build: NotRequired[Annotated[Positive, Spec("As in a recipe.")]]


class SetResult(FinalMetrics, Savings):
    """What a set of cuts saves, and how it does on the selection text."""

    repaired: Annotated[list[Count], Spec("The blocks whose cut attention is replaced by a matrix.")]
    saving: Annotated[int, Spec("Of the objective, net, in the chosen form.")]
    flops_freed: Annotated[int, Spec("For one token.")]


class Point(SetResult):
    """A set of cuts, measured together on the selection text."""

    cuts: Annotated[list[str], Spec(min_length=1)]


class FrontierPoint(Point):
    """The set with the least KLD that was found for its saving."""

    repair: Annotated[_RepairName, Spec("Which frontier the point is on.")]


class ChosenRow(Row, SetResult):
    """A search's choice, as provenance keeps it."""


class SearchDocument(_Document):
    """search.json: the sets of cuts that a search measured, and the one that it chose."""

    schema_version: Annotated[str, one_of(SEARCH_VERSION)]
    protocol: Annotated[
        ProtocolRecord,
        with_keys("fit_positions", "held_out_positions", "error_rate", "shortlist", "kv_ctx", "kv_cache"),
    ]
    objective: ObjectiveRecord
    sets_measured: Count
    choice: Annotated[Point | None, Spec("Null if nothing met the objective.")]
    nearest_miss: Annotated[
        Point | None, Spec("The best that saves more and misses the bar, or with no choice the set that came closest.")
    ]
    frontier: Annotated[
        list[FrontierPoint], Spec("By rising saving: without repair, then with it if it was asked for.")
    ]
    rows: Annotated[list[Point], Spec("The single cuts that the search started from, best first.")]
    output: Hashed | None
    held_out: Annotated[Measurement | None, Spec("The written model on the held-out text.")]


class FileFacts(TypedDict):
    """A compared file with one type of cache, before anything is measured."""

    label: Annotated[str, Spec("No other row has it.")]
    model: str
    sha256: Sha256
    bytes: Count
    kv_type: KvTypeName
    kv_bytes: Count
    state_bytes: NotRequired[Annotated[Count, Spec("Of recurrent mixers. It is a part of the cache.")]]
    file_type: str | None  # as its header says
    bits_per_weight: float
    is_reference: bool
    cuts: list[str]
    inferred_history: NotRequired[InferredHistory]
    held_out: Annotated[bool | None, Spec("Null if no record says.")]
    not_held_out_because: NotRequired[str]


class ComparedRow(FileFacts, Metrics):
    """Its figures have the rounding that `runtime` names. It passes only if `exact` does too, and nothing overflows."""

    status: Annotated[Status, one_of("complete", "failed")]
    exact: NotRequired[Annotated[Metrics, Spec("The metrics in exact arithmetic.")]]
    overflows: NotRequired[list[Overflow]]  # with any, it is not on the frontier either
    size: Count  # by the document's `size_counts`
    kld_median: Nats | None
    kld_p99: Nats | None
    on_frontier: bool
    rival: str | None  # the label of the row that it is best weighed against


class Difference(TypedDict):
    """The KLD of `worse` less that of `better`, which are labels. Two windows or more give a paired 95% interval."""

    worse: str
    better: str
    kld: float
    kld_low: float | None
    kld_high: float | None
    differ: bool


class CompareDocument(Conditions):
    """compare.json: many files measured against one reference, on the same text."""

    schema_version: Annotated[str, one_of(COMPARE_VERSION)]
    protocol: Annotated[ProtocolRecord, with_keys("margin_nats", "kv_ctx", "kv_cache")]
    partial: bool
    reference: ModelRecord
    reference_source: Annotated[str | None, Spec("owner/repo@commit, for a reference from Hugging Face.")]
    size_counts: Annotated[
        Literal["file", "file and cache"],
        Spec("The cache counts when the rows' kv_bytes and state_bytes differ in sum."),
    ]
    warnings: list[str]
    limits: str
    rows: Annotated[list[Annotated[ComparedRow, KLD_UNLESS_FAILED]], Spec("For each file and KV type, largest first.")]
    differences: list[Difference]
    unmeasured: list[str]


class BlockWorth(TypedDict):
    block: Count
    share: Annotated[list[float], Spec("By expert: of the tokens, those that use it.")]
    saliency: Annotated[list[float], Spec("By expert: REAP's score.")]
    error: Annotated[list[float], Spec("By expert: the mean squared relative error without it alone.")]
    orders: dict[str, _Order]  # for each way to rank them


class RankedBlock(BlockWorth):
    ranking: Annotated[_Order, Spec("The one of `orders` that `rank_by` names.")]


class ExpertsRow(Metrics, Savings):
    status: Annotated[Status, one_of("complete", "partial", "failed")]
    kept: Annotated[Count, Spec("Experts in each block.")]


class ExpertsDocument(_Document):
    """experts.json: what each expert is worth, and the KLD at each count kept."""

    schema_version: Annotated[str, one_of(EXPERTS_VERSION)]
    protocol: Annotated[ProtocolRecord, with_keys("margin_nats", "fit_positions")]
    partial: Annotated[bool, Spec("Whether counts are left to measure. The rankings are whole.")]
    experts: Annotated[int, Spec("In each block.", ge=2, le=65536)]
    experts_used: Annotated[Count, Spec("By each token.")]
    rank_by: Annotated[str, one_of("error", "reap", "frequency")]
    rows: Annotated[list[Annotated[ExpertsRow, KLD_UNLESS_FAILED]], Spec("The largest count first.")]
    unreached: _Unreached
    rankings: list[RankedBlock]


class ImatrixDocument(TypedDict):
    """The summary that `ablate imatrix --json` prints, and that the imatrix holds."""

    schema_version: Annotated[str, one_of(IMATRIX_VERSION)]
    model: ModelRecord
    corpus: CorpusRecord
    protocol: ProtocolRecord
    runtime: RuntimeRecord
    tensors: Annotated[Count, Spec("The model's matrices that it covers.")]
    unreached: _Unreached
    warnings: list[str]
