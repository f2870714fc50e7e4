"""What the user asks of a search. Nothing heavy is imported here."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from ablation.settings import DEFAULT_ERROR_RATE, KvOptions, Numbers, Positions, Probability, ProbeLength, Settings
from surgery.plan.forms import FORMS
from surgery.support.arguments import Count, PathName, choice, whole


def _saving(name: str, value: Any) -> str | int:
    """Text is read when the model is known, since it may be a share."""
    return value if isinstance(value, str) else whole(1)(name, value)


@dataclass(frozen=True, kw_only=True)
class Objective(KvOptions):
    maximize: Literal["kv", "bytes", "flops"] = "kv"
    saving: Annotated[str | int, _saving] | None = None  # to reach at the least KLD; None for the most under the bar
    form: Annotated[str, choice(*FORMS)] = "declared"
    repair: Literal["none", "linear"] = "none"
    min_build: Count | None = None  # as `surgery.remove` takes it


@dataclass(frozen=True)
class SearchOptions(Settings, Objective):
    model: PathName | None
    out: PathName
    _: KW_ONLY
    folder: PathName | None = None
    blocks: Numbers | None = None
    shortlist: Annotated[int, whole(1, 1000)] = 6
    error_rate: Probability = DEFAULT_ERROR_RATE
    fit_positions: Positions | None = None
    held_out_positions: Positions | None = None
    task: PathName | None = None
    recall_ctx: ProbeLength | None = None

    @property
    def results_folder(self) -> Path:
        out = Path(self.out)
        return Path(self.folder or out.parent / f"{out.stem}-search")
