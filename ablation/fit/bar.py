"""With no size given: the search for a file that just clears the bar, in few attempts, as each is a whole encoding."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import TypedDict

from ablation.documents.fit import RaceEntry
from ablation.fit.allocation import Allocator
from ablation.fit.inputs import FitInputs
from ablation.fit.prices import Prices
from ablation.fit.sizes import Sizes, Structure
from ablation.fit.structures import smallest_structure
from surgery.provenance.results import Metrics
from surgery.support.errors import SurgeryError

_NEAR, _AIM = 0.8, 0.9  # of the bar. A sixth of a bit for each weight lies between the first and the bar itself.
_MOST_TO_SHRINK, _MOST_ATTEMPTS = 3, 6
_STEPS_A_BIT = 16


class Attempt(TypedDict):
    size: int  # that it was allowed
    excess: float
    entry: RaceEntry


def excess_of(inputs: FitInputs, row: Metrics) -> float:
    """By what factor the worse end of an interval misses the bar. One window gives none for the margin."""
    if row["kld_high"] is None or row["margin_top1"] is None:
        return 64.0
    bar, margin = inputs.study.bar, row["margin_top1_low"] if len(inputs.text.select) > 1 else row["margin_top1"]
    pairs = ((row["kld_high"], bar.max_kld), (1 - margin, 1 - bar.min_margin_top1))
    return min(64.0, max(found / allowed if allowed else 64.0 if found else 0.0 for found, allowed in pairs))


def _limits(inputs: FitInputs, sizes: Sizes) -> tuple[int, int]:
    return sizes.least(smallest_structure(inputs.parent.anatomy, inputs.options)), sizes.most(Structure())


def next_size(inputs: FitInputs, prices: Prices, attempts: Sequence[Attempt]) -> int:
    least, most = _limits(inputs, prices.sizes)
    per_bit = sum(prices.sizes.layout(Structure()).weights.values()) / 8
    if not attempts:
        sizes, allocator = [*range(least, most, math.ceil(per_bit / _STEPS_A_BIT)), most], Allocator(prices)

        def clears(size: int) -> bool:
            best = allocator.best(Structure(), size)
            return best is not None and best.types_kld <= _AIM * inputs.study.bar.max_kld

        return sizes[min(bisect_left(sizes, True, key=clears), len(sizes) - 1)]
    failing = max((one["size"] for one in attempts if one["excess"] > 1), default=least - 1)
    passing = min((one["size"] for one in attempts if one["excess"] <= 1), default=None)
    if len(attempts) >= (_MOST_TO_SHRINK + 1 if passing else _MOST_ATTEMPTS):
        return passing or most
    # A bit for each weight quarters the cost.
    step = math.log(max(attempts[-1]["excess"] / _AIM, 1 / 64), 4) / prices.power * per_bit
    size = min(max(attempts[-1]["size"] + int(step), least), most)
    return size if failing < size < (passing or most + 1) else (failing + (passing or most) + 1) // 2


def will_do(inputs: FitInputs, sizes: Sizes, attempts: Sequence[Attempt]) -> bool:
    """Whether to keep the last of them."""
    last, least = attempts[-1], _limits(inputs, sizes)[0]
    return last["excess"] <= 1 and (
        last["excess"] >= _NEAR or len(attempts) >= _MOST_TO_SHRINK or last["size"] <= least
    )


def check_hope(inputs: FitInputs, sizes: Sizes, failed: Attempt) -> None:
    if failed["excess"] > 1 and failed["size"] >= _limits(inputs, sizes)[1]:
        kld = failed["entry"]["kld"]
        raise SurgeryError(
            f"no file clears the bar: even the largest {'does not run' if kld is None else f'has a KLD of {kld:.4f}'}, "
            "so no model was written. Loosen --max-kld and --min-margin-top1, or give --file-size."
        )
