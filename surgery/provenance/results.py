"""The parts that maps, searches, envelopes and SURGERY.json share. docs/formats.md says what each field means."""

from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from surgery.support.validation import Invariant, Spec, one_of

Count = Annotated[int, Spec(ge=0)]
Positive = Annotated[int, Spec(ge=1)]
Rate = Annotated[float, Spec(ge=0, le=1)]
Nats = Annotated[float, Spec(ge=0)]
Sha256 = Annotated[str, Spec(pattern="^[0-9a-f]{64}$")]
FormName = Annotated[str, one_of("declared", "stock", "zeroed")]
CacheSize = Annotated[str, one_of("full", "window")]
Status = Literal["complete", "stopped", "partial", "failed"]
Verdict = Literal["certified", "experimental", "outside-envelope"]


class Hashed(TypedDict):
    name: str
    sha256: Sha256


class ModelRecord(Hashed):
    bytes: Count
    architecture: str
    blocks: Annotated[Positive, Spec(le=1024)]
    mixers: NotRequired[Annotated[list[str | None], Spec("By block, in a hybrid.")]]


class CorpusRecord(Hashed):
    model_written: bool
    tokens: Count
    repeated_windows_dropped: NotRequired[Count]
    repeated_documents_dropped: NotRequired[Count]
    fingerprint: NotRequired[Annotated[str, Spec("The text that a fit or a choice has seen.")]]


class ProtocolRecord(TypedDict):
    """Each kind of document requires its own among the optional fields."""

    ctx: Count
    seed: Count
    positions: Annotated[Count, Spec("In a search or a fit, of the selection text, on which plans were compared.")]
    windows: Count
    margin_nats: NotRequired[float]
    parse_special: NotRequired[bool]  # only when true, so that other protocols equal those stored without it
    first_scored: NotRequired[
        Annotated[Count, Spec("The windows are llama-perplexity's, scored from this position to the last but one.")]
    ]
    kv_type: NotRequired[Annotated[str, Spec("The model's KV cache, in a score. Absent for f16.")]]
    error_rate: NotRequired[Rate | None]
    kv_ctx: NotRequired[Count]
    kv_cache: NotRequired[CacheSize]
    exhaustive: NotRequired[bool]
    fit_positions: NotRequired[Annotated[Count, Spec("Of the text that calibrated encoders, repairs or rankings.")]]
    held_out_positions: NotRequired[Count]
    shortlist: NotRequired[Count]


class RuntimeRecord(TypedDict):
    name: Annotated[str, one_of("gguf-surgery")]
    version: str
    kernel_set: dict[str, str]
    other_kernel_sets: NotRequired[list[dict[str, str]]]


class BarRecord(TypedDict):
    max_kld: Nats
    min_margin_top1: Rate


class Conditions(TypedDict):
    """What a result was measured on, and judged by."""

    corpus: CorpusRecord
    protocol: ProtocolRecord
    runtime: RuntimeRecord
    bar: BarRecord


class _FinerFigures(TypedDict, total=False):
    margin_top1_low: Rate
    margin_top1_high: Rate
    strict_top1: Rate | None
    top20_kld: Nats | None
    perplexity: float | None
    parent_perplexity: float | None
    accuracy: Rate | None
    parent_accuracy: Rate | None


class Estimates(_FinerFigures):
    """With a `failure`, which is a NaN or an infinite KLD, these figures are None and the finer ones are absent."""

    kld: Annotated[Nats | None, Spec("Null if it is infinite, a logit was not finite, or the model does not run.")]
    kld_low: Nats | None
    kld_high: Nats | None
    margin_top1: Rate | None
    top1: Rate | None
    top8_overlap: Rate | None
    positions: Count
    passes: Annotated[bool, Spec("By the point estimates, and only for a complete row.")]
    failure: NotRequired[str]


class SourceKld(TypedDict):
    """On one path of the corpus. With no position there are no figures, and with one window no interval."""

    name: str
    positions: Count
    kld: Nats | None
    kld_low: Nats | None
    kld_high: Nats | None


class Metrics(Estimates):
    status: Annotated[Status, Spec("A stopped or partial row was measured on only some of the windows.")]
    screened: NotRequired[
        Annotated[
            bool, one_of(True), Spec("Some of its windows took the fast path, so it is not exact and never passes.")
        ]
    ]
    by_source: NotRequired[Annotated[list[SourceKld], Spec("The KLD on each path of a corpus that has several.")]]


class FinalMetrics(Metrics):
    """Of a model that will not be measured further."""

    status: Annotated[
        Status, one_of("complete", "stopped", "failed"), Spec("A stopped row was measured on only some of the windows.")
    ]


_KLDS = ("kld", "kld_low", "kld_high")
KLD_UNLESS_FAILED = Invariant(
    lambda row: row["status"] == "failed" or all(row[name] is not None for name in _KLDS),
    "must have a KLD and its interval, unless it failed",
    {
        "if": {"properties": {"status": {"const": "failed"}}},
        "else": {"properties": {name: {"type": "number"} for name in _KLDS}},
    },
)


class Savings(TypedDict):
    bytes_freed: int
    kv_bytes_freed: int
    state_bytes_freed: NotRequired[Annotated[int, Spec("Of recurrent mixers, for one sequence.")]]
    reason: NotRequired[Annotated[str, Spec("Why `surgery` cannot write this cut.")]]


class Row(Metrics, Savings):
    cut: str  # or several with commas between, measured together
    mixer: NotRequired[Annotated[str, Spec("The kind that the cut takes, in a hybrid.")]]


class Passage(TypedDict):
    kld: Nats
    position: Count
    context: str
    actual: str
    parent_choice: str
    choice: str


class PositionRange(TypedDict):
    first: Count
    last: Count
    kld: Nats
    positions: Count


class PairedAccuracy(TypedDict):
    accuracy: Rate
    parent_accuracy: Rate
    only_parent_right: Count
    only_child_right: Count
    p_value: Annotated[Rate, Spec("Exact, paired and two-sided (McNemar).")]


class RecallAtDistance(PairedAccuracy):
    distance: Annotated[Count, Spec("In tokens.")]
    trials: Count
    logprob: Annotated[float | None, Spec("Mean, of the whole answer.")]
    parent_logprob: float | None


class Recall(TypedDict):
    """The generated recall probe. Absent if it was turned off or no fact fits in its sequences."""

    ctx: Count
    sequences: Count
    by_distance: list[RecallAtDistance]


class TaskResult(Hashed, PairedAccuracy):
    """The multiple-choice test of --task."""

    questions: Count


class KldSpread(TypedDict, total=False):
    """Over all the positions."""

    kld_median: Nats
    kld_p99: Nats
    kld_p999: Annotated[Nats, Spec("The 99.9th percentile.")]
    kld_max: Nats


class Details(KldSpread, total=False):
    """Of a model that runs."""

    kld_by_position: list[PositionRange]
    recall: Recall
    task: TaskResult
    passages: Annotated[
        list[Passage], Spec("Where the models differ most. Printed, but stored only by earlier releases.")
    ]


class Overflow(TypedDict):
    """A matrix whose inputs pass, or come near, what llama.cpp can hold in a float16 for its type."""

    tensor: str
    type: str
    peak: float
    limit: float
    where: Annotated[str, Spec("llama.cpp's back ends that have this limit.")]


class InferredHistory(TypedDict):
    """Of a file with no record, which was found to be a quantised copy of a child that has one."""

    child: Hashed
    checked_against: Hashed  # that child, or its parent
    cuts: list[str]  # for people: experts are only counted


class Measurement(Conditions, FinalMetrics, Details):
    """One written model against a reference. Its own figures have the arithmetic that `runtime` names.

    A file that llama.cpp runs has `exact`, `llama_cpp` and `overflows`, and passes only if both ways do. A quick
    fit leaves out `exact` unless the file could be certified, and `llama_cpp` alone then decides `passes`.
    """

    reference: ModelRecord
    held_out: bool
    verdict: Verdict
    not_certified_because: list[str]
    warnings: NotRequired[list[str]]  # the first release wrote none
    held_out_by: NotRequired[Annotated[str, Spec("Whose word `held_out` rests on, where no record shows it.")]]
    inferred_history: NotRequired[InferredHistory]
    exact: NotRequired[Annotated[FinalMetrics, Spec("In float32.")]]
    llama_cpp: NotRequired[Annotated[FinalMetrics, Spec("With both models' activations rounded as llama.cpp does.")]]
    overflows: NotRequired[list[Overflow]]
    stands_in_for_original: NotRequired[Annotated[bool, Spec("The reference is a fit's quantised parent, so no pass.")]]
