"""fit.json, and what a recipe keeps of a fit. docs/formats.md says what each field means."""

from typing import Literal, NotRequired, TypedDict

from ablation.settings import Lever
from surgery.provenance.results import Conditions, Hashed, Measurement, Metrics, ModelRecord, Overflow

FIT_VERSION = "gguf-surgery.fit.v1"


class GoalRecord(TypedDict):
    kind: Literal["file-size", "budget", "bar"]
    bytes: int | None  # None under the bar


class LeverRecord(TypedDict):
    lever: Lever
    state: Literal["used", "does not pay", "switched off", "not applicable"]
    note: str  # a sentence with the figures behind that


class TensorChoice(TypedDict):
    name: str  # in the parent
    block: int | None  # None for the embedding and the output
    type: str
    bytes: int  # in the child
    changed: bool


class RaceEntry(TypedDict):
    """One plan that was measured on the selection text."""

    label: str
    bytes: int
    positions: int
    kld: float | None
    won: bool


class ChoiceOptions(TypedDict):
    """Those that decide a file, beside its goal and the conditions."""

    types: list[str]
    levers: list[Lever]  # that could be used
    reference: str | None  # its SHA-256
    recall_ctx: int | None


class Choice(TypedDict):
    """What was decided for one goal. It is the `fit` of the file's record in SURGERY.json too."""

    goal: GoalRecord
    options: NotRequired[ChoiceOptions]  # release 0.1 wrote neither these nor `warnings`, `runs_in` and `overflows`
    warnings: NotRequired[list[str]]
    bytes: int
    bits_per_weight: float  # of the matrices that the child has
    kv_type: str
    cache_bytes: int  # as llama.cpp allocates it at the protocol's `kv_ctx`, with any recurrent state
    experts_kept: int | None
    cuts: list[str]
    repaired: list[int]
    levers: list[LeverRecord]
    race: list[RaceEntry]


class FittedFile(Choice):
    output: Hashed
    tensors: list[TensorChoice]  # those that could be given a type
    tensor_type_file: str  # its name in the fit's folder
    command: list[str]  # runs it, in the folder that holds it; empty if llama-server does not
    runs_in: NotRequired[str]  # a sentence
    left_out: str  # what a budget does not count
    held_out: Measurement | None  # None until it has been measured


class Preset(Metrics):
    """llama-quantize's rules and encoders, with an imatrix of the same calibration text, on the held-out text."""

    name: str
    bytes: int
    overflows: NotRequired[list[Overflow]]  # by the parent's inputs on the calibration text


class FitDocument(Conditions):
    """The protocol's `positions` are the selection text's; it also has `fit_positions` and `held_out_positions`."""

    schema_version: str
    partial: bool
    model: ModelRecord
    reference: ModelRecord | None  # None: the KLD is measured from `model`
    options: dict[str, object]  # those that decide the result, beside the conditions
    warnings: list[str]
    limits: str
    files: list[FittedFile]  # the smallest first
    presets: list[Preset]  # the smallest first; their cache is f16


class EncodingRecord(TypedDict):
    """All that a replay needs, beside the parent and the text."""

    encoder: str
    method: str
    corpus: Hashed
    default_corpus: bool
    text_field: NotRequired[str]
    parse_special: bool
    ctx: int
    seed: int
    windows: list[str]  # the keys of those that were calibrated on, in order
    span: int
    platform: dict[str, str]  # what else the bytes depend on
