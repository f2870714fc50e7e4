"""One tensor of a child, by where its bytes come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from surgery.model_file import TensorInfo
from surgery.plan.edits import Replace, Requantise


class Content(Enum):
    """Each kind's word in a record."""

    COPY, SLICE, ZEROS, ONES, REPAIR, ENCODED = "copy", "slice", "zeros", "ones", "repair", "encoded"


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
class Encoded:
    """The bytes that an edit brings: all of them, or some `shares`."""

    info: TensorInfo
    source: str | None  # None for a repair
    edit: Replace | Requantise
    shares: Shares | None = None

    @property
    def content(self) -> Content:
        return Content.REPAIR if isinstance(self.edit, Replace) else Content.ENCODED


Piece = Copy | Shares | Constant | Encoded


def shares_of(whole: Piece, axis: int, count: int, kept: Sequence[int]) -> Shares | Encoded:
    """What is left of a tensor that has `count` equal shares along a NumPy axis, 0 or 1."""
    old = whole.info
    shape = tuple(size // count * len(kept) if i == axis else size for i, size in enumerate(old.shape))
    share_bytes = old.nbytes // (old.shape[0] if axis else 1) // count
    shares = Shares(TensorInfo.of(old.name, old.type, shape), old.name, share_bytes, count, tuple(kept))
    return Encoded(shares.info, whole.source, whole.edit, shares) if isinstance(whole, Encoded) else shares
