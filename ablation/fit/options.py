"""What the user asks of a fit. Nothing heavy is imported here."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal, cast, get_args

from ablation.settings import KvOptions, Lever, Positions, ProbeLength, Settings, Voucher, Words
from surgery.support.arguments import PathName, byte_size, choice, several
from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    from ablation.documents.fit import GoalRecord

LEVERS: tuple[Lever, ...] = get_args(Lever)
# These give up what the text never reaches, which no proof on that text can see.
OFF_BY_DEFAULT: tuple[Lever, ...] = ("experts", "cuts", "repairs")
MOST_GOALS = 32
_Sizes = int | str | Sequence[int | str]  # kept as a tuple of bytes


@dataclass(frozen=True)
class FitOptions(Settings, KvOptions):
    model: PathName | None
    out: PathName | None = None
    _: KW_ONLY
    file_size: Annotated[_Sizes, several(byte_size(decimal=True))] = ()
    budget: Annotated[_Sizes, several(byte_size())] = ()
    effort: Literal["quick", "normal", "best"] = "normal"
    types: Words = ()  # none: all
    with_: Words = ()  # levers
    without: Words = ()
    reference: PathName | None = None
    folder: PathName | None = None
    fit_positions: Positions | None = None
    recall_ctx: ProbeLength | None = None
    held_out_by: Voucher | None = None
    presets: bool = True
    keep_work: bool = False
    kv_cache: Literal["full", "window"] = "window"  # as in llama.cpp

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_levers()
        self._settle_types()
        if self.file_size and self.budget:
            raise SurgeryError(
                "--file-size limits the file, and --budget all the memory that it runs in. Give one of them."
            )
        if len(self.goals) > MOST_GOALS:
            raise SurgeryError(f"{len(self.goals)} sizes were given, and one fit makes at most {MOST_GOALS}.")

    def _settle_levers(self) -> None:
        on = {choice(*LEVERS)("--with", word) for word in self.with_}
        off = {choice(*LEVERS)("--without", word) for word in self.without}
        if "cuts" in off:
            off.add("repairs")
        if on & off:
            raise SurgeryError(f"--with names {min(on & off)}, which --without rules out. Leave one of them out.")
        object.__setattr__(self, "with_", tuple(sorted(on)))
        object.__setattr__(self, "without", tuple(sorted(off)))

    def _settle_types(self) -> None:
        from engine.encoding.tensor import encodable_types

        object.__setattr__(self, "types", tuple(sorted({name.upper() for name in self.types})))
        if unknown := [name for name in self.types if name not in encodable_types()]:
            raise SurgeryError(
                f"--types takes tensor types that can be encoded here, and {unknown[0][:40]!r} is none. Choose from "
                f"{', '.join(encodable_types())}."
            )
        if self.types and "types" in self.without:
            raise SurgeryError("--types names types to use, and --without types uses none. Leave one of them out.")

    @property
    def levers(self) -> list[Lever]:
        """Those that may be used."""
        named = (lever for lever in LEVERS if lever in self.with_ or lever not in OFF_BY_DEFAULT)
        return [lever for lever in named if lever not in self.without]

    @property
    def goals(self) -> list["GoalRecord"]:
        """The smallest first."""
        sizes = sorted(set(cast(tuple[int, ...], self.file_size or self.budget)))
        if not sizes:
            return [{"kind": "bar", "bytes": None}]
        return [{"kind": "file-size" if self.file_size else "budget", "bytes": size} for size in sizes]
