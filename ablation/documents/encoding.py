"""What a recipe keeps of how a fit encoded its tensors."""

from typing import Annotated, NotRequired

from typing_extensions import TypedDict

from surgery.provenance.results import Hashed
from surgery.support.validation import Spec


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
    platform: dict[str, str]  # what else the bytes depend on
