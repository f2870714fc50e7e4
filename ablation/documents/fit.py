"""fit.json, and what a recipe keeps of a fit. docs/formats.md says what each field means."""

from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from ablation.documents.records import KvTypeName
from ablation.settings import Lever
from surgery.provenance.results import (
    Conditions,
    Count,
    FinalMetrics,
    Hashed,
    KldSpread,
    Measurement,
    ModelRecord,
    Nats,
    Overflow,
    Positive,
    ProtocolRecord,
)
from surgery.support.validation import Spec, one_of, with_keys

FIT_VERSION = "gguf-surgery.fit.v1"
BREAKS_ADAPTERS = "a LoRA adapter that was made for the original loads, but gives wrong results"


class GoalRecord(TypedDict):
    kind: Literal["file-size", "budget", "vram", "bar"]
    bytes: Annotated[Positive | None, Spec("Null under the bar.")]
    name: NotRequired[Annotated[str, Spec("Of a size that was given as a preset's, or such as 4.5bpw.")]]
    ram: NotRequired[Annotated[Positive | None, Spec("Beside a GPU's `bytes`. Null if none was stated.")]]


class LeverRecord(TypedDict):
    lever: Lever
    state: Literal["used", "does not pay", "switched off", "not applicable"]
    note: str  # a sentence with the figures behind that


class TensorChoice(TypedDict):
    """A tensor that could be given a type, by its name and block in the parent."""

    name: str
    block: Annotated[Count, Spec(le=1023)] | None  # None for the embedding and the output
    type: str
    bytes: Annotated[Count, Spec("In the fitted file.")]
    changed: bool


class RaceEntry(TypedDict):
    """One plan that was measured on the selection text."""

    label: str
    bytes: Count
    positions: Count
    kld: Nats | None
    won: bool


class ChoiceOptions(TypedDict):
    """Those that decide a file, beside its goal and the conditions."""

    types: list[str]
    levers: list[Lever]  # that could be used
    reference: str | None  # its SHA-256
    recall_ctx: int | None
    effort: NotRequired[str]
    gradients: NotRequired[bool]  # only if they were refused
    mmproj: NotRequired[str]  # its SHA-256
    credits: NotRequired[dict[str, str]]  # those of `license`, `base_model` and `quantized_by` that were given


class MemoryRecord(TypedDict):
    """The most that llama-server takes of one pool of memory under the file's command, by part."""

    weights: Count
    cache: Count
    state: Count
    checkpoints: Count
    compute: Count
    output: Count
    program: Count
    projector: NotRequired[Count]
    driver: NotRequired[Count]
    margin: Count


class ProjectorRecord(TypedDict):
    name: str
    image_tokens: Annotated[Positive | None, Spec("The most for an image. Null if the projector fixes that.")]


class ServerRecord(TypedDict):
    """What bounds that memory, beside the context and the cache."""

    micro_batch: Positive
    checkpoints: Count
    gpu_layers: NotRequired[Annotated[Positive, Spec("-ngl, if the goal names a GPU.")]]
    cpu_moe: NotRequired[Annotated[Count, Spec("--n-cpu-moe, likewise.")]]
    projector: NotRequired[ProjectorRecord]


class Footprint(TypedDict):
    """A file's size, and the memory that it runs in. Release 0.1 wrote none of the fields that are not required."""

    bytes: Positive
    bits_per_weight: Annotated[float, Spec("Of the matrices that the file has.", ge=0)]
    kv_type: KvTypeName
    cache_bytes: Annotated[Count, Spec("As llama.cpp allocates it at `kv_ctx`, with any recurrent state.")]
    memory: NotRequired[Annotated[MemoryRecord, Spec("All of it, or with `gpu_memory` what is in RAM.")]]
    gpu_memory: NotRequired[MemoryRecord]
    server: NotRequired[ServerRecord]


class Choice(Footprint):
    """What was decided for one goal. It is the `fit` of the file's record in SURGERY.json too."""

    goal: GoalRecord
    label: NotRequired[
        Annotated[str, Spec("The preset's name that it goes by, as no other file here does.", pattern="^[A-Z0-9_]+$")]
    ]
    options: NotRequired[ChoiceOptions]
    warnings: NotRequired[list[str]]
    experts_kept: Annotated[Positive | None, Spec("In each block.")]
    cuts: list[str]
    repaired: list[Count]
    levers: list[LeverRecord]
    race: list[RaceEntry]


class ScoreInterval(TypedDict):
    """A mean over `count` trials, with its 95% interval."""

    mean: float
    low: float
    high: float
    count: Positive


class BehaviourScores(TypedDict, total=False):
    task: Annotated[ScoreInterval, Spec("The share of the questions that it answers rightly.")]
    recall: Annotated[ScoreInterval, Spec("The share of the planted facts that it recalls.")]
    replies: Annotated[ScoreInterval, Spec("The tokens for which its greedy reply is the reference's.")]


class BehaviourProtocol(TypedDict):
    task: Hashed | None
    recall_ctx: Count
    reply_tokens: Annotated[Positive, Spec("The most in a reply.")]


class BehaviourRecord(TypedDict):
    protocol: BehaviourProtocol
    reference: BehaviourScores


class FittedFile(Choice):
    output: Hashed
    directory: NotRequired[Annotated[str, Spec("The way from the fit's folder to the model's, unless that is `..`.")]]
    tensors: list[TensorChoice]
    tensor_type_file: Annotated[str, Spec("Its name in the fit's folder.")]
    modelfile: NotRequired[Annotated[str, Spec("Its name in the fit's folder.")]]
    stop_tokens: NotRequired[list[str]]
    has_prediction_head: NotRequired[bool]
    command: Annotated[list[str], Spec("Runs it in its folder. Empty if llama-server cannot.")]
    runs_in: NotRequired[Annotated[str, Spec("A sentence on the runtimes and builds that load it.")]]
    left_out: Annotated[str, Spec("What a budget does not count.")]
    held_out: Annotated[Measurement | None, Spec("Null until it has been measured.")]
    behaviour: NotRequired[BehaviourScores]


class Preset(FinalMetrics, KldSpread):
    """llama-quantize's rules and encoders, with an imatrix of the same calibration text, on the held-out text."""

    name: str
    bytes: Positive
    overflows: NotRequired[list[Overflow]]  # by the parent's inputs on the calibration text
    behaviour: NotRequired[BehaviourScores]


class RivalFacts(Hashed):
    bytes: Positive
    source: NotRequired[Annotated[str, Spec("owner/repo@commit, for a file from Hugging Face.")]]
    not_held_out_because: NotRequired[str]


class RivalRow(RivalFacts, FinalMetrics, KldSpread):
    """Someone else's file, on the held-out text."""

    behaviour: NotRequired[BehaviourScores]


class ProofRecord(Hashed):
    """The file of --proof-corpus, by the hash of its bytes. Its windows are then the held-out text."""

    chunks: Annotated[Positive, Spec("As llama-perplexity's --chunks.")]


class FitDocument(Conditions):
    """fit.json: the closest file that was found for each size, beside llama-quantize's presets."""

    schema_version: Annotated[str, one_of(FIT_VERSION)]
    protocol: Annotated[
        ProtocolRecord, with_keys("margin_nats", "kv_ctx", "kv_cache", "fit_positions", "held_out_positions")
    ]
    partial: bool
    model: ModelRecord
    reference: Annotated[ModelRecord | None, Spec("Null if KLD is measured from `model`.")]
    reference_source: NotRequired[Annotated[str, Spec("owner/repo@commit, for a reference from Hugging Face.")]]
    imatrix: NotRequired[Annotated[Hashed, Spec("Of the calibration text, in the fit's folder.")]]
    options: Annotated[dict[str, object], Spec("Those that decide the result, beside the conditions.")]
    warnings: list[str]
    limits: str
    files: Annotated[list[FittedFile], Spec("The smallest first.")]
    presets: Annotated[list[Preset], Spec("The smallest first, each with an f16 cache.")]
    rivals: NotRequired[Annotated[list[RivalRow], Spec("Likewise.")]]
    proof: NotRequired[ProofRecord]
    behaviour: NotRequired[BehaviourRecord]
