"""Measures sets of edits, under names by which a store knows them again."""

from collections.abc import Iterable, Sequence

from ablation.study import Evaluator
from ablation.study.race import Score, scores
from ablation.windows import Window
from engine.network import Variant
from surgery.support.hashing import hashed_name


def measure_all(
    evaluator: Evaluator, variants: Iterable[Variant], windows: Sequence[Window], doing: str
) -> list[Score]:
    named = [(_name(variant), variant) for variant in variants]
    found = scores(evaluator, dict(named), windows, doing)
    return [found[name] for name, _ in named]


def _name(variant: Variant) -> str:
    spelling = " ".join([variant.kv_type, *map(str, variant.edits)])
    return "fit:" + hashed_name(spelling, 24)
