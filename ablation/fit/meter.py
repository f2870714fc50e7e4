"""Measures sets of edits against the parent, under names by which a store knows them again."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ablation.study import Bench
from ablation.windows import Window
from engine.network import Variant
from surgery.provenance.results import Metrics


@dataclass(frozen=True)
class Score:
    row: Metrics
    by_window: np.ndarray  # the KLD summed over each; empty if the model failed

    @property
    def kld(self) -> float:
        return math.inf if self.row["kld"] is None else self.row["kld"]


def measure_all(bench: Bench, variants: Iterable[Variant], windows: Sequence[Window], doing: str) -> list[Score]:
    variants = list(variants)
    spellings = (" ".join([variant.kv_type, *map(str, variant.edits)]) for variant in variants)
    names = ["fit:" + hashlib.sha256(spelling.encode()).hexdigest()[:24] for spelling in spellings]
    sweep = bench.sweep(dict(zip(names, variants, strict=True)), windows, None, is_stage=True)
    sweep.run(bench.runner, doing)
    return [
        Score(row, np.array([tally.sums["kld"] for tally in sweep.tallies(name) if row["kld"] is not None]))
        for name in names
        if (row := sweep.row(name))
    ]
