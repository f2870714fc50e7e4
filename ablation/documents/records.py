"""The documents, as their jobs write them and reports read them."""

from typing import Literal, NotRequired, TypedDict

from surgery.provenance.results import (
    Conditions,
    CorpusRecord,
    Hashed,
    InferredHistory,
    Measurement,
    Metrics,
    ModelRecord,
    Overflow,
    Passage,
    ProtocolRecord,
    Row,
    RuntimeRecord,
    Savings,
)

COMPARE_VERSION = "gguf-surgery.compare.v1"
SEARCH_VERSION = "gguf-surgery.search.v1"
IMATRIX_VERSION = "gguf-surgery.imatrix.v1"


class _Document(Conditions):
    schema_version: str
    model: ModelRecord
    warnings: list[str]
    limits: str


class Suggestion(TypedDict):
    cut: str | None  # None if no cut passes; the form is then that of a search with repairs
    form: str
    note: str


class MapDocument(_Document):
    partial: bool
    reference: ModelRecord | None
    rows: list[Row]
    unmeasured: list[str]
    passages: dict[str, list[Passage]]
    next: NotRequired[Suggestion]


class ObjectiveRecord(TypedDict):
    maximize: str
    target: int | None
    total: int
    form: str
    repair: str
    min_build: NotRequired[int]


class SetResult(Metrics, Savings):
    """What a set of cuts saves, and how it does on the selection text."""

    repaired: list[int]
    saving: int
    flops_freed: int


class Point(SetResult):
    cuts: list[str]


class FrontierPoint(Point):
    repair: str


class ChosenRow(Row, SetResult):
    """A search's choice, as provenance keeps it."""


class SearchDocument(_Document):
    objective: ObjectiveRecord
    sets_measured: int
    choice: Point | None
    nearest_miss: Point | None
    frontier: list[FrontierPoint]
    rows: list[Point]
    output: Hashed | None
    held_out: Measurement | None


class FileFacts(TypedDict):
    """A compared file with one type of cache, before anything is measured."""

    label: str  # no other row has it
    model: str
    sha256: str
    bytes: int
    kv_type: str
    kv_bytes: int
    state_bytes: NotRequired[int]  # of its recurrent mixers, if it has any
    file_type: str | None  # as its header says
    bits_per_weight: float
    is_reference: bool
    cuts: list[str]
    inferred_history: NotRequired[InferredHistory]
    held_out: bool | None  # None: no record says
    not_held_out_because: NotRequired[str]


class ComparedRow(FileFacts, Metrics):
    """Its figures have the arithmetic that the document's `runtime` names. It passes only if `exact` does too."""

    exact: NotRequired[Metrics]
    overflows: NotRequired[list[Overflow]]  # with any, it neither passes nor is on the frontier
    size: int  # by the document's `size_counts`
    kld_median: float | None
    kld_p99: float | None
    on_frontier: bool
    rival: str | None  # the label of the row that it is best weighed against


class Difference(TypedDict):
    """The KLD of `worse` less that of `better`, with a 95% interval if there are two windows or more."""

    worse: str
    better: str
    kld: float
    kld_low: float | None
    kld_high: float | None
    differ: bool


class CompareDocument(Conditions):
    schema_version: str
    partial: bool
    reference: ModelRecord
    reference_source: str | None
    size_counts: Literal["file", "file and cache"]
    warnings: list[str]
    limits: str
    rows: list[ComparedRow]
    differences: list[Difference]
    unmeasured: list[str]


class BlockWorth(TypedDict):
    """The lists of figures are by expert."""

    block: int
    share: list[float]
    saliency: list[float]
    error: list[float]
    orders: dict[str, list[int]]  # for each way to rank them, all the experts, best first


class RankedBlock(BlockWorth):
    ranking: list[int]


class ExpertsRow(Metrics, Savings):
    kept: int


class ExpertsDocument(_Document):
    partial: bool
    experts: int
    experts_used: int
    rank_by: str
    rows: list[ExpertsRow]
    unreached: list[str]
    rankings: list[RankedBlock]


class ImatrixDocument(TypedDict):
    schema_version: str
    model: ModelRecord
    corpus: CorpusRecord
    protocol: ProtocolRecord
    runtime: RuntimeRecord
    tensors: int
    unreached: list[str]
    warnings: list[str]
