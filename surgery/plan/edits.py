"""The changes that can be made to a model. The planner prices one, the writer writes it, the recipe stores it and the
engine applies it in memory. Each matches on `Edit` and ends in `assert_never`, so mypy finds any that lacks a kind.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, assert_never

import gguf
import numpy as np
from numpy.typing import ArrayLike

from surgery.anatomy.cuts import MAX_BLOCKS, Cut, parse_cuts, words_of
from surgery.loading.limits import TENSOR_TYPES
from surgery.support.errors import SurgeryError

REPAIR_TYPE = gguf.GGMLQuantizationType.Q8_0
EXPERT = "expert:"
MAX_EXPERTS = 4096  # in a block; several times what llama.cpp loads
_EXPERTS = re.compile(EXPERT + r"([0-9]{1,12})(?:-([0-9]{1,12}))?\.([0-9]{1,12})(?:-([0-9]{1,12}))?")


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
            object.__setattr__(self, "digest", digest_of(self.packed))

    def __str__(self) -> str:
        """With the digest, so that a sweep's store never mistakes one fit for another."""
        return f"{self.cut}~{self.digest}"

    def values(self) -> np.ndarray:
        """float32 [width, width]. Rounding them to Q8_0 again changes nothing."""
        assert self.packed is not None, f"{self.cut} has no matrix yet"
        return gguf.dequantize(self.packed, REPAIR_TYPE)


@dataclass(frozen=True)
class Slice:
    """A block loses some experts, and routes every token among the others."""

    block: int
    experts: tuple[int, ...]  # those that go, in order

    @property
    def names(self) -> list[str]:
        return [f"{EXPERT}{self.block}.{expert}" for expert in self.experts]

    def __str__(self) -> str:
        return ",".join(self.names)


@dataclass(frozen=True, eq=False)
class Requantise:
    """One matrix, by its full name in the parent, gets another type. It can be priced before it has its bytes.

    A norm can get new values in the same way, in the type that it has.

    `packed` is uint8 [..., rows, row bytes], with all of the parent's experts. It may be a large read-only map, and is
    never copied. `known_digest` is any name that changes whenever those bytes do, and saves reading them for one.
    """

    tensor: str
    type_name: str
    packed: np.ndarray | None = field(default=None, repr=False)
    known_digest: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.type_name not in TENSOR_TYPES:
            raise SurgeryError(
                f"cannot requantise {self.tensor}: {self.type_name!r} is not a type of weights. Use one of "
                f"{', '.join(sorted(TENSOR_TYPES))}."
            )
        if self.packed is not None and not (self.packed.dtype == np.uint8 and self.packed.flags.c_contiguous):
            raise SurgeryError(f"the new bytes of {self.tensor} must be a contiguous array of uint8.")

    @property
    def type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.type_name]

    @cached_property
    def digest(self) -> str:
        return self.known_digest or ("" if self.packed is None else digest_of(self.packed))

    def __hash__(self) -> int:
        return hash((self.tensor, self.type_name))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Requantise) or (self.tensor, self.type_name) != (other.tensor, other.type_name):
            return False
        return self.packed is other.packed or self.digest == other.digest

    def __str__(self) -> str:
        """With the digest, so that a sweep's store never mistakes one encoding for another."""
        return f"type:{self.tensor}={self.type_name}~{self.digest}"


CutEdit = Remove | Replace
Edit = CutEdit | Slice | Requantise
Request = str | Iterable[str | Cut | Edit]


def parse_edits(request: Request, repairs: Mapping[int, np.ndarray | None] | None = None) -> tuple[Edit, ...]:
    """Edits, sorted. A cut as users spell it is a `Remove`, or a `Replace` if its block is in `repairs`."""
    given: dict[Cut, Edit] = {}
    types: dict[str, Requantise] = {}
    words, experts = list[str | Cut](), defaultdict[int, list[int]](list)
    for item in [request] if isinstance(request, str) else request:
        match item:
            case Remove(cut) | Replace(cut):
                words.append(cut)
                given[cut] = item
            case Slice():
                experts[item.block] += item.experts
            case Requantise(tensor):
                if tensor in types:
                    raise SurgeryError(f"{tensor} is requantised twice. Give each tensor one type.")
                types[tensor] = item
            case Cut():
                words.append(item)
            case str():
                for word in words_of(item):
                    if word.startswith(EXPERT):
                        _add_experts(experts, word)
                    else:
                        words.append(word)
            case _:
                assert_never(item)
    cuts = parse_cuts(words)
    for block, packed in (repairs or {}).items():
        if (cut := Cut("attn", int(block))) not in cuts:
            raise SurgeryError(f"cannot repair block {block}: a repair replaces a cut attention, and {cut} is not cut.")
        given[cut] = Replace(cut, packed)
    slices = [Slice(block, tuple(sorted(map(int, gone)))) for block, gone in sorted(experts.items()) if gone]
    for edit in slices:
        if twice := [first for first, second in pairwise(edit.experts) if first == second]:
            raise SurgeryError(f"{EXPERT}{edit.block}.{twice[0]} is listed twice. Name each expert once.")
    return (*(given.get(cut, Remove(cut)) for cut in cuts), *slices, *(types[name] for name in sorted(types)))


def _add_experts(experts: defaultdict[int, list[int]], word: str) -> None:
    found = _EXPERTS.fullmatch(word)
    blocks, gone = (range(int(found[n]), int(found[n + 1] or found[n]) + 1) if found else range(0) for n in (1, 3))
    if not (blocks and gone):
        raise SurgeryError(
            f"{word[:60]!r} names no expert. Write expert:3.7 for expert 7 of block 3, counted from 0; either number "
            "may be a rising range, as in expert:0-23.28-31."
        )
    if blocks.stop > MAX_BLOCKS or any(len(experts[block]) + len(gone) > MAX_EXPERTS for block in blocks):
        raise SurgeryError(f"{word} is out of range: the limits are {MAX_BLOCKS:,} blocks of {MAX_EXPERTS:,} experts.")
    for block in blocks:
        experts[block] += gone


def cuts_of(edits: Iterable[Edit]) -> tuple[Cut, ...]:
    return tuple(edit.cut for edit in edits if isinstance(edit, CutEdit))


def summarise(names: Iterable[str]) -> list[str]:
    """A recipe's cuts for people: its sublayers by name, and how many experts."""
    counts = Counter(EXPERT if name.startswith(EXPERT) else name for name in names)
    experts = "1 expert" if counts[EXPERT] == 1 else f"{counts[EXPERT]:,} experts"
    return [experts if name == EXPERT else name for name in counts]


def digest_of(packed: np.ndarray) -> str:
    return hashlib.sha256(packed.data).hexdigest()[:12]


def pack_repair(block: int, matrix: ArrayLike, width: int) -> np.ndarray:
    values = np.asarray(matrix, np.float32)
    if values.shape != (width, width):
        raise SurgeryError(
            f"the repair of block {block} has shape {list(values.shape)}; it must be [{width}, {width}]."
        )
    if not np.abs(values).max() <= 127 * float(np.finfo(np.float16).max):
        raise SurgeryError(f"the repair of block {block} holds values that are not finite, or too large for Q8_0.")
    return gguf.quantize(values, REPAIR_TYPE)
