"""The disjoint parts of a text on which a search or a fit calibrates, chooses and proves."""

from dataclasses import dataclass

from ablation.study.exposure import Exposure, HeldOut
from ablation.study.study import Study
from ablation.windows import Windows


@dataclass(frozen=True)
class Split:
    calibration: Windows  # for Hessians, repairs and the experts' ranking
    select: Windows  # for prices and races
    held_out: HeldOut

    @classmethod
    def in_thirds(cls, study: Study, inherited: Exposure, positions: int | None, word_of: str | None = None) -> "Split":
        """The first two are whole, for the caller to take from. `inherited` is the text that the parent has seen."""
        first, second, third = study.windows.split(3)
        return cls(first, second, inherited.unseen_text(third, positions, word_of))
