"""Which rows are on the frontier of size against KLD, and which pairs really differ."""

from collections.abc import Mapping, Sequence

import numpy as np

from ablation.documents.records import ComparedRow, Difference
from ablation.sweep.metrics import paired_difference, resampling_units
from ablation.windows import Window

NEIGHBOURS = 24  # each row is paired with this many better ones, so that the pairs grow no faster than the rows


def _kld(row: ComparedRow) -> float:
    return row["kld"] or 0.0


def mark_frontier(rows: Sequence[ComparedRow]) -> None:
    """A row is on it unless another is as small and as close, and one of the two by a strict margin.

    One that is off it has for its rival the closest row that is no larger. One that is on it has the next larger row
    there, so their difference is the price of the saving. A file that may overflow in llama.cpp takes no part.
    """
    measured = [row for row in rows if row["kld"] is not None and not row.get("overflows")]
    for row in measured:
        best = min((other for other in measured if other["size"] <= row["size"]), key=lambda r: (_kld(r), r["size"]))
        row["on_frontier"] = (_kld(best), best["size"]) == (_kld(row), row["size"])
        row["rival"] = None if row["on_frontier"] else best["label"]
    frontier = sorted((row for row in measured if row["on_frontier"]), key=lambda row: row["size"])
    for row in frontier:
        row["rival"] = next((other["label"] for other in frontier if other["size"] > row["size"]), None)


def differences(
    rows: Sequence[ComparedRow], totals: Mapping[str, Sequence[float]], windows: Sequence[Window]
) -> list[Difference]:
    """`totals` holds each row's KLD summed over each window, by label."""
    ranked = sorted((row for row in rows if row["kld"] is not None), key=lambda row: (_kld(row), row["size"]))
    units = resampling_units([window.document for window in windows])
    sizes = np.bincount(units, [len(window.ids) for window in windows])
    sums = {row["label"]: np.bincount(units, totals[row["label"]]) for row in ranked}
    found: list[Difference] = []
    for place, row in enumerate(ranked):
        labels = [other["label"] for other in ranked[max(0, place - NEIGHBOURS) : place]]
        for better in dict.fromkeys(labels + ([row["rival"]] if row["rival"] else [])):
            kld, low, high = paired_difference(sums[row["label"]] - sums[better], sizes)
            found.append(
                Difference(
                    worse=row["label"], better=better, kld=kld, kld_low=low, kld_high=high, differ=(low or 0) > 0
                )
            )
    return found
