"""What a user may ask to remove, and how it is spelt: `attn:48`, `mlp:3`, `block:10-12`."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import total_ordering

from surgery.support.errors import SurgeryError

KINDS = ("attn", "mlp", "block")
MAX_BLOCKS = 1024  # twice what llama.cpp loads

_CUT = re.compile(r"(attn|mlp|block):([0-9]{1,12})(?:-([0-9]{1,12}))?")


@total_ordering
@dataclass(frozen=True)
class Cut:
    """One sublayer or one whole block, counted from 0. Cuts sort by block, then attention, MLP, block."""

    kind: str
    block: int

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise SurgeryError(f"{self.kind!r} is not a kind of cut. Use attn, mlp or block.")

    def __str__(self) -> str:
        return f"{self.kind}:{self.block}"

    def covers(self, sublayer: str) -> bool:
        """Whether it takes away that part of its block, such as "attn" or "mlp"."""
        return self.kind in (sublayer, "block")

    def __lt__(self, other: "Cut") -> bool:
        return (self.block, KINDS.index(self.kind)) < (other.block, KINDS.index(other.kind))


def parse_cuts(request: str | Iterable[str | Cut]) -> tuple[Cut, ...]:
    """The cuts in lists such as `attn:48,mlp:3` and inclusive ranges such as `block:10-12`, sorted."""
    cuts: list[Cut] = []
    for item in [request] if isinstance(request, str) else request:
        if isinstance(item, Cut):
            cuts.append(item)
            continue
        for word in words_of(item):
            cuts += _expand(word)
            if len(cuts) > len(KINDS) * MAX_BLOCKS:
                raise SurgeryError(f"the list holds more cuts than a model of {MAX_BLOCKS:,} blocks has.")
    for cut, count in Counter(cuts).items():
        if count > 1:
            raise SurgeryError(f"{cut} is listed twice. Name each cut once.")
    return tuple(sorted(cuts))


def words_of(typed: str) -> list[str]:
    return re.sub(r" ?([:-]) ?", r"\1", " ".join(typed.lower().split())).replace(",", " ").split()


def _expand(word: str) -> list[Cut]:
    match = _CUT.fullmatch(word)
    if not match:
        raise SurgeryError(
            f"{word[:60]!r} is not a cut. Write attn:N, mlp:N or block:N, counted from 0, or a range such as "
            "block:10-12."
        )
    kind, first, last = match[1], int(match[2]), int(match[3] or match[2])
    if last < first:
        raise SurgeryError(f"the range {word} runs backwards. Write {kind}:{last}-{first}.")
    if last - first >= MAX_BLOCKS:
        raise SurgeryError(f"{word} is out of range: a model has at most {MAX_BLOCKS:,} blocks.")
    return [Cut(kind, block) for block in range(first, last + 1)]
