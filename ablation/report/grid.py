"""Blocks by experts: the cells of that grid, which is HTML so that each can carry its figures."""

from dataclasses import dataclass
from statistics import median

from ablation.documents.records import RankedBlock

# A shade's lower bound, as a multiple of the block's median. The page has a colour for each.
BOUNDS = (0, 0.125, 0.25, 0.5, 0.8, 1.25, 2, 4, 8)


@dataclass(frozen=True)
class Cell:
    expert: int
    shade: str  # a CSS class
    title: str


def cells(block: RankedBlock, rank_by: str) -> list[Cell]:
    """Best first, shaded by what they were ranked by. Blocks differ in scale, so each is set against its own median."""
    values = {"reap": block["saliency"], "frequency": block["share"]}.get(rank_by, block["error"])
    typical = median([value for value in values if value > 0] or [1])
    return [
        Cell(
            expert,
            f"s{sum(values[expert] >= bound * typical for bound in BOUNDS[1:])}" if block["share"][expert] else "never",
            f"expert:{block['block']}.{expert}, rank {place}: error {block['error'][expert]:.2g}, "
            f"saliency {block['saliency'][expert]:.3g}, {block['share'][expert]:.1%} of tokens",
        )
        for place, expert in enumerate(block["ranking"], 1)
    ]
