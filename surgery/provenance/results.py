"""The parts that maps, searches, envelopes and SURGERY.json share. docs/formats.md says what each field means."""

from typing import Literal, NotRequired, TypedDict

Verdict = Literal["certified", "experimental", "outside-envelope"]


class Hashed(TypedDict):
    name: str
    sha256: str


class ModelRecord(Hashed):
    bytes: int
    architecture: str
    blocks: int
    mixers: NotRequired[list[str | None]]  # each block's kind, in a family that has recurrent ones


class CorpusRecord(Hashed):
    model_written: bool
    tokens: int
    repeated_windows_dropped: int
    repeated_documents_dropped: int
    fingerprint: NotRequired[str]  # of the text that a fit or a choice has seen


class ProtocolRecord(TypedDict):
    ctx: int
    seed: int
    positions: int
    windows: int
    margin_nats: float
    parse_special: NotRequired[bool]  # only when true, so that other protocols equal those stored without it
    kv_type: NotRequired[str]  # in a score, and likewise only when it is not f16
    error_rate: NotRequired[float | None]  # these three in a map or a search
    kv_ctx: NotRequired[int]
    kv_cache: NotRequired[str]
    exhaustive: NotRequired[bool]  # in a map
    fit_positions: NotRequired[int]  # these three in a search
    held_out_positions: NotRequired[int]
    shortlist: NotRequired[int]


class RuntimeRecord(TypedDict):
    name: str
    version: str
    kernel_set: dict[str, str]
    other_kernel_sets: NotRequired[list[dict[str, str]]]


class BarRecord(TypedDict):
    max_kld: float
    min_margin_top1: float


class Conditions(TypedDict):
    """What a result was measured on, and judged by."""

    corpus: CorpusRecord
    protocol: ProtocolRecord
    runtime: RuntimeRecord
    bar: BarRecord


class _FinerFigures(TypedDict, total=False):
    margin_top1_low: float
    margin_top1_high: float
    strict_top1: float | None
    top20_kld: float | None
    perplexity: float | None
    parent_perplexity: float | None
    accuracy: float | None
    parent_accuracy: float | None


class Estimates(_FinerFigures):
    """With a `failure`, which is a NaN or an infinite KLD, these figures are None and the finer ones are absent."""

    kld: float | None
    kld_low: float | None
    kld_high: float | None
    margin_top1: float | None
    top1: float | None
    top8_overlap: float | None
    positions: int
    passes: bool
    failure: NotRequired[str]


class SourceKld(TypedDict):
    """On one path of the corpus. With no position there are no figures, and with one window no interval."""

    name: str
    positions: int
    kld: float | None
    kld_low: float | None
    kld_high: float | None


class Metrics(Estimates):
    status: Literal["complete", "stopped", "partial", "failed"]
    screened: NotRequired[bool]  # true if some of its windows took the fast path. Such a row never passes.
    by_source: NotRequired[list[SourceKld]]  # if the corpus has several paths


class Savings(TypedDict):
    bytes_freed: int
    kv_bytes_freed: int
    state_bytes_freed: NotRequired[int]  # in a family that has recurrent mixers
    reason: NotRequired[str]  # why `surgery` cannot write the cut


class Row(Metrics, Savings):
    cut: str  # or several with commas between, measured together
    mixer: NotRequired[str]  # the kind that the cut takes, in such a family


class Passage(TypedDict):
    kld: float
    position: int
    context: str
    actual: str
    parent_choice: str
    choice: str


class PositionRange(TypedDict):
    first: int
    last: int
    kld: float
    positions: int


class PairedAccuracy(TypedDict):
    accuracy: float
    parent_accuracy: float
    only_parent_right: int
    only_child_right: int
    p_value: float


class RecallAtDistance(PairedAccuracy):
    distance: int
    trials: int
    logprob: float | None
    parent_logprob: float | None


class Recall(TypedDict):
    ctx: int
    sequences: int
    by_distance: list[RecallAtDistance]


class TaskResult(Hashed, PairedAccuracy):
    questions: int


class Details(TypedDict, total=False):
    """Of a model that runs."""

    kld_median: float
    kld_p99: float
    kld_max: float
    kld_by_position: list[PositionRange]
    recall: Recall
    task: TaskResult
    passages: list[Passage]


class Overflow(TypedDict):
    """A matrix whose inputs pass, or come near, what llama.cpp can hold in a float16 for its type."""

    tensor: str
    type: str
    peak: float
    limit: float
    where: str  # llama.cpp's back ends that have this limit


class InferredHistory(TypedDict):
    """Of a file with no record, which was found to be a quantised copy of a child that has one."""

    child: Hashed
    checked_against: Hashed  # that child, or its parent
    cuts: list[str]  # for people: experts are only counted


class Measurement(Conditions, Metrics, Details):
    """One written model against a reference. Its own figures have the arithmetic that `runtime` names."""

    reference: ModelRecord
    held_out: bool
    verdict: Verdict
    not_certified_because: list[str]
    warnings: NotRequired[list[str]]  # the first release wrote none
    held_out_by: NotRequired[str]  # whose word `held_out` rests on, where no record shows it
    inferred_history: NotRequired[InferredHistory]
    exact: NotRequired[Metrics]  # these three, of a file that llama.cpp runs. It `passes` only if both ways do.
    llama_cpp: NotRequired[Metrics]  # with activations rounded as llama.cpp rounds them, in the reference too
    overflows: NotRequired[list[Overflow]]
    stands_in_for_original: NotRequired[bool]  # the reference is quantised, and nobody chose it as one; so no pass
