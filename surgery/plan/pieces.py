"""One tensor of a child, by where its bytes come from."""

from dataclasses import dataclass
from enum import Enum

from surgery.model_file import TensorInfo


class Content(Enum):
    """Each kind's word in a record."""

    COPY, SLICE, ZEROS, ONES, REPAIR = "copy", "slice", "zeros", "ones", "repair"


@dataclass(frozen=True)
class Copy:
    info: TensorInfo
    source: str  # the parent's tensor that this one continues
    content = Content.COPY


@dataclass(frozen=True)
class Shares:
    """The source is one or more cycles of `count` equal shares, and the `kept` ones of each cycle are copied."""

    info: TensorInfo
    source: str
    share_bytes: int
    count: int
    kept: tuple[int, ...]
    content = Content.SLICE


@dataclass(frozen=True)
class Constant:
    info: TensorInfo
    source: str | None  # None for a new tensor
    content: Content  # ZEROS, since zero bytes decode to zero in every type, or ONES in F32


@dataclass(frozen=True)
class Fitted:
    """The matrix of a `Replace`, supplied when the file is written."""

    info: TensorInfo
    block: int  # in the parent
    source = None
    content = Content.REPAIR


Piece = Copy | Shares | Constant | Fitted
