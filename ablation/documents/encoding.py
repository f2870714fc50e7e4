"""What a recipe keeps of how a fit encoded its tensors."""

from typing import Annotated, NotRequired

from typing_extensions import TypedDict

from surgery.provenance.results import Hashed, Positive
from surgery.support.validation import Spec


class GradientsRecord(TypedDict):
    rows: Positive  # of a batch, whose random signs are drawn together
    platform: dict[str, str]


class TrainingRecord(TypedDict):
    windows: Annotated[list[str], Spec(min_length=1)]  # the keys of those that were trained on, in order
    rows: Positive  # of each step's batch
    rate: Annotated[float, Spec(ge=0, le=1)]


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
    windows: Annotated[list[str], Spec(min_length=1)]  # the keys of those that were calibrated on, in order
    span: int
    tries: Annotated[int, Spec(ge=4, le=1024)]
    follows_child: bool
    folds: NotRequired[bool]  # only if channel scales were folded
    gradients: Annotated[GradientsRecord | None, Spec("Null unless tokens were weighed by them.")]
    training: NotRequired[TrainingRecord]  # only if the rows' scales were trained
    platform: dict[str, str]  # what else the bytes depend on
