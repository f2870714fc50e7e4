"""The heat map's cells. They are laid out as HTML, so that a deep model wraps on a narrow screen."""

import math
from dataclasses import dataclass

from matplotlib.colors import LinearSegmentedColormap, to_hex

from ablation.documents.records import MapDocument
from ablation.report.charts import SMALLEST_KLD
from surgery.anatomy.cuts import KINDS

_BLOCKS_IN_A_STRIP = 10
# Blue and red stay apart for the colour-blind.
_UNDER = LinearSegmentedColormap.from_list("under", ["#d5e6f5", "#2a76b8"])  # from the bar to a tenth of it
_OVER = LinearSegmentedColormap.from_list(
    "over", ["#fdeedd", "#f5b27e", "#e07a45", "#b0342a", "#5e1420"]
)  # to 100 times


@dataclass(frozen=True)
class CutStrip:
    blocks: range
    kinds: list[str]


def strips(document: MapDocument) -> list[CutStrip]:
    """Runs of blocks, with the kinds of cut that the map holds. A run with no cut in the map is left out."""
    cuts = {row["cut"] for row in document["rows"]} | set(document["unmeasured"])
    kinds = [kind for kind in KINDS if any(cut.startswith(f"{kind}:") for cut in cuts)]
    count = document["model"]["blocks"]
    runs = (range(first, min(first + _BLOCKS_IN_A_STRIP, count)) for first in range(0, count, _BLOCKS_IN_A_STRIP))
    return [CutStrip(run, kinds) for run in runs if any(f"{kind}:{block}" in cuts for kind in kinds for block in run)]


def shade(kld: float, max_kld: float) -> str:
    """The CSS of a cell."""
    decades = math.log10(max(kld, SMALLEST_KLD) / max(max_kld, SMALLEST_KLD))
    colour = _OVER(decades / 2) if kld > max_kld else _UNDER(-decades)
    return f"background:{to_hex(colour)}" + ("" if -0.8 < decades < 1.25 else ";color:#fff")


def brief(kld: float) -> str:
    """A KLD in four characters."""
    return f"{kld:.3f}"[1:] if kld < 0.0995 else f"{kld:.2f}"[1:] if kld < 0.995 else f"{kld:.1f}"[:4].rstrip(".")
