"""What the user asks of a fit."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from ablation.documents.fit import GoalRecord, Lever
from ablation.study.exposure import voucher
from engine.encoding.tensor import encodable_types
from surgery.anatomy.kv import KvCache
from surgery.support.arguments import byte_size, check_fields, choice, flag, path, several, text, token_count
from surgery.support.errors import SurgeryError

LEVERS: tuple[Lever, ...] = get_args(Lever)
# These give up what the text never reaches, which no proof on that text can see.
OFF_BY_DEFAULT: tuple[Lever, ...] = ("experts", "cuts", "repairs")
MOST_GOALS = 32
Sizes = int | str | Sequence[int | str]


@dataclass(frozen=True)
class FitOptions:
    file_size: Sizes = ()
    budget: Sizes = ()
    types: str | Collection[str] = ()  # none: all
    with_: str | Collection[str] = ()  # levers
    without: str | Collection[str] = ()
    reference: str | Path | None = None
    folder: str | Path | None = None
    fit_positions: int | None = None
    recall_ctx: int | None = None
    held_out_by: str | None = None
    presets: bool = True
    keep_work: bool = False
    kv_ctx: int = KvCache.context
    kv_cache: str = KvCache.cache

    def __post_init__(self) -> None:
        check_fields(self, file_size=several(byte_size(decimal=True)), budget=several(byte_size()))
        check_fields(self, types=several(text), with_=several(text), without=several(text))
        check_fields(self, recall_ctx=token_count(0), held_out_by=voucher)
        check_fields(self, reference=path, folder=path, fit_positions=token_count(1), presets=flag, keep_work=flag)
        object.__setattr__(self, "kv_ctx", self.kv.context)
        object.__setattr__(self, "types", tuple(sorted(set(_words(self.types, str.upper)))))
        on, off = _levers("--with", self.with_), _levers("--without", self.without)
        if "cuts" in off:
            off.add("repairs")
        if on & off:
            raise SurgeryError(f"--with names {min(on & off)}, which --without rules out. Leave one of them out.")
        object.__setattr__(self, "with_", tuple(sorted(on)))
        object.__setattr__(self, "without", tuple(sorted(off)))
        if unknown := [name for name in self.types if name not in encodable_types()]:
            raise SurgeryError(
                f"--types takes tensor types that can be encoded here, and {unknown[0][:40]!r} is none. Choose from "
                f"{', '.join(encodable_types())}."
            )
        if self.types and "types" in self.without:
            raise SurgeryError("--types names types to use, and --without types uses none. Leave one of them out.")
        if self.file_size and self.budget:
            raise SurgeryError("--file-size limits the file, and --budget the file with its cache. Give one of them.")
        if len(self.goals) > MOST_GOALS:
            raise SurgeryError(f"{len(self.goals)} sizes were given, and one fit makes at most {MOST_GOALS}.")

    @property
    def levers(self) -> list[Lever]:
        """Those that may be used."""
        named = (lever for lever in LEVERS if lever in self.with_ or lever not in OFF_BY_DEFAULT)
        return [lever for lever in named if lever not in self.without]

    @property
    def kv(self) -> KvCache:
        return KvCache(self.kv_ctx, self.kv_cache)

    @property
    def goals(self) -> list[GoalRecord]:
        """The smallest first."""
        sizes = sorted(set(several(byte_size())("size", self.file_size or self.budget)))
        goals = [GoalRecord(kind="file-size" if self.file_size else "budget", bytes=size) for size in sizes]
        return goals or [GoalRecord(kind="bar", bytes=None)]


def _levers(option: str, values: str | Collection[str]) -> set[str]:
    return {choice(*LEVERS)(option, word) for word in _words(values, str.lower)}


def _words(values: str | Collection[str], case: Callable[[str], str]) -> list[str]:
    return case(",".join(values)).replace(",", " ").split()
