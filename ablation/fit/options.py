"""What the user asks of a fit. Nothing heavy is imported here."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal, cast, get_args

from ablation.fit.preset_names import NamedSize, size_or_name
from ablation.settings import Credits, KvOptions, Lever, Positions, ProbeLength, Settings, Voucher, Words
from surgery.support.arguments import Memory, PathName, Paths, byte_size, choice, listed
from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    from ablation.documents.fit import GoalRecord
    from surgery.anatomy.budget import Budget

LEVERS: tuple[Lever, ...] = get_args(Lever)
# These give up what no proof can see: what the text never reaches, or with folds the parent's LoRA adapters.
OFF_BY_DEFAULT: tuple[Lever, ...] = ("experts", "cuts", "repairs", "folds")
MOST_GOALS = 32
AUTO = "auto"
_Sizes = int | str | Sequence[int | str]  # kept as a tuple of bytes


def size_or_auto(name: str, value: object) -> object:
    return AUTO if isinstance(value, str) and value.strip().lower() == AUTO else byte_size()(name, value)


@dataclass(frozen=True)
class FitOptions(Settings, KvOptions, Credits):
    model: PathName | None
    out: PathName | None = None
    _: KW_ONLY
    file_size: Annotated[int | str | Sequence[int | str | NamedSize], listed(size_or_name)] = ()
    ladder: bool = False
    budget: Annotated[_Sizes, listed(size_or_auto)] = ()
    vram: Annotated[_Sizes, listed(byte_size())] = ()
    ram: Memory | None = None
    mmproj: PathName | None = None
    effort: Literal["quick", "normal", "best"] = "normal"
    types: Words = ()  # none: all
    with_: Words = ()  # levers
    without: Words = ()
    reference: PathName | None = None
    proof_corpus: PathName | None = None
    rival: Paths = ()
    behaviour: bool = False
    task: PathName | None = None  # which implies that
    folder: PathName | None = None
    fit_positions: Positions | None = None
    recall_ctx: ProbeLength | None = None
    held_out_by: Voucher | None = None
    gradients: bool = True  # where PyTorch is installed
    presets: bool = True
    keep_work: bool = False
    kv_cache: Literal["full", "window"] = "window"  # as in llama.cpp

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_levers()
        self._settle_types()
        self._check_goals()

    def _check_goals(self) -> None:
        if self.budget and (self.vram or self.ram):
            raise SurgeryError("--budget is one pool of memory, and --vram with --ram are two. Give one or the other.")
        if self.ram and not self.vram:
            raise SurgeryError("--ram is the memory beside a GPU's. Give --vram too, or with no GPU give --budget.")
        if self.reads_machine and (self.ladder or self.sizes or set(cast(tuple[object, ...], self.budget)) != {AUTO}):
            raise SurgeryError("--budget auto makes one file, for this machine. Leave the other sizes and budgets out.")
        if len(self.goals) > MOST_GOALS:
            raise SurgeryError(f"{len(self.goals)} sizes were given, and one fit makes at most {MOST_GOALS}.")

    def _settle_levers(self) -> None:
        on = {choice(*LEVERS)("--with", word) for word in self.with_}
        off = {choice(*LEVERS)("--without", word) for word in self.without}
        if "cuts" in off:
            off.add("repairs")
        if on & off:
            raise SurgeryError(f"--with names {min(on & off)}, which --without rules out. Leave one of them out.")
        if {"folds", "repairs"} <= on:
            raise SurgeryError("--with names folds, which change the norm that a repair reads. Leave one of them out.")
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
    def sizes(self) -> tuple[int | NamedSize, ...]:
        return cast(tuple[int | NamedSize, ...], self.file_size)

    @property
    def limits_memory(self) -> bool:
        return bool(self.budget or self.vram)

    @property
    def reads_machine(self) -> bool:
        return AUTO in cast(tuple[object, ...], self.budget)

    @property
    def goals(self) -> list["GoalRecord"]:
        """The smallest first. They are whole only once the machine and the model's header have settled them."""
        if self.reads_machine:
            return []
        budgets, cards = (cast(tuple[int, ...], given) for given in (self.budget, self.vram))
        goals = list(map(_goal_of_size, dict.fromkeys(self.sizes)))
        goals += [{"kind": "budget", "bytes": size} for size in set(budgets)]
        goals += [{"kind": "vram", "bytes": size, "ram": self.ram} for size in set(cards)]
        return sorted(goals, key=lambda goal: goal["bytes"] or 0) or [{"kind": "bar", "bytes": None}]


def _goal_of_size(size: int | NamedSize) -> "GoalRecord":
    if isinstance(size, NamedSize):
        return {"kind": "file-size", "bytes": size.bytes, "name": size.name}
    return {"kind": "file-size", "bytes": size}


def budget_of(goal: "GoalRecord") -> "Budget | None":
    """None unless the goal is on memory."""
    from surgery.anatomy.budget import Budget

    if goal["kind"] == "vram":
        return Budget(goal.get("ram"), goal["bytes"])
    return Budget(goal["bytes"]) if goal["kind"] == "budget" else None
