"""The changes that can be made to a model. The planner prices one, the writer writes it, the recipe stores it and the
engine applies it in memory. Each matches on `Edit` and ends in `assert_never`, so mypy finds any that lacks a kind.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import gguf
import numpy as np
from numpy.typing import ArrayLike

from surgery.anatomy.cuts import Cut, parse_cuts
from surgery.support.errors import SurgeryError

REPAIR_TYPE = gguf.GGMLQuantizationType.Q8_0


@dataclass(frozen=True)
class SublayerEdit:
    cut: Cut
    repaired: ClassVar[bool] = False

    def __lt__(self, other: "SublayerEdit") -> bool:
        return (self.cut, self.repaired) < (other.cut, other.repaired)


class Remove(SublayerEdit):
    """The sublayer or block adds nothing to the stream."""

    def __str__(self) -> str:
        return str(self.cut)


@dataclass(frozen=True)
class Replace(SublayerEdit):
    """An attention gives way to one square matrix on its normed input. It can be priced before it has the matrix."""

    packed: np.ndarray | None = field(default=None, compare=False, repr=False)  # uint8 [width, bytes of a Q8_0 row]
    digest: str = field(default="", init=False)
    repaired: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.packed is not None:
            object.__setattr__(self, "digest", hashlib.sha256(self.packed.data).hexdigest()[:12])

    def __str__(self) -> str:
        """With the digest, so that a sweep's store never mistakes one fit for another."""
        return f"{self.cut}~{self.digest}"


Edit = Remove | Replace
Request = str | Iterable[str | Cut | Edit]


def parse_edits(request: Request, repairs: Mapping[int, np.ndarray | None] | None = None) -> tuple[Edit, ...]:
    """Edits, sorted. A cut as users spell it is a `Remove`, or a `Replace` if its block is in `repairs`."""
    items = [request] if isinstance(request, str) else list(request)
    given = {item.cut: item for item in items if isinstance(item, Edit)}
    cuts = parse_cuts(item.cut if isinstance(item, Edit) else item for item in items)
    for block, packed in (repairs or {}).items():
        if (cut := Cut("attn", int(block))) not in cuts:
            raise SurgeryError(f"cannot repair block {block}: a repair replaces a cut attention, and {cut} is not cut.")
        given[cut] = Replace(cut, packed)
    return tuple(given.get(cut, Remove(cut)) for cut in cuts)


def pack_repair(block: int, matrix: ArrayLike, width: int) -> np.ndarray:
    values = np.asarray(matrix, np.float32)
    if values.shape != (width, width):
        raise SurgeryError(
            f"the repair of block {block} has shape {list(values.shape)}; it must be [{width}, {width}]."
        )
    if not np.abs(values).max() <= 127 * float(np.finfo(np.float16).max):
        raise SurgeryError(f"the repair of block {block} holds values that are not finite, or too large for Q8_0.")
    return gguf.quantize(values, REPAIR_TYPE)
