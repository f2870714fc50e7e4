"""How far the levers beside types can go, by the header alone."""

from contextlib import suppress

from ablation.fit.options import FitOptions
from ablation.fit.sizes import Structure
from ablation.measuring.ladder import default_counts
from ablation.study.caches import MEASURED_KV_TYPES, UNROUNDED
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import check_kv_type
from surgery.plan.experts import check_count, keeping
from surgery.support.errors import SurgeryError


def expert_counts(anatomy: Anatomy, options: FitOptions) -> list[int]:
    """The most first."""
    counts = set()
    with suppress(SurgeryError):
        for count in default_counts(anatomy) if "experts" in options.levers else ():
            check_count(anatomy, count)
            counts.add(count)
    return sorted(counts, reverse=True)


def cache_types(anatomy: Anatomy, options: FitOptions) -> list[str]:
    """Beside f16, the largest first."""
    usable = []
    with suppress(SurgeryError):
        for kv_type in MEASURED_KV_TYPES if options.limits_memory and "cache" in options.levers else ():
            check_kv_type(kv_type, anatomy.blocks)
            usable.append(kv_type)
    return [kv_type for kv_type in usable if kv_type != UNROUNDED]


def smallest_structure(anatomy: Anatomy, options: FitOptions) -> Structure:
    """Without cuts: those are only made where they pay, and never just to reach a size."""
    any_order = {block.index: range(anatomy.experts) for block in anatomy.expert_blocks}
    counts = expert_counts(anatomy, options)
    slices = keeping(anatomy, any_order, counts[-1]) if counts else ()
    return Structure((), slices, [UNROUNDED, *cache_types(anatomy, options)][-1])
