"""A file's size and memory as its record gives them, and the same foreseen from the parent's header alone."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import cast

import numpy as np

from ablation.documents.fit import Footprint, MemoryRecord, ServerRecord
from ablation.fit.allocation import Allocator, Candidate
from ablation.fit.menus import bits
from ablation.fit.options import FitOptions
from ablation.fit.sizes import Allowance, Limit, Sizes, Structure
from ablation.fit.structures import cache_types, smallest_structure
from ablation.study.caches import UNROUNDED
from surgery.anatomy import Anatomy
from surgery.anatomy.budget import ways_to_run
from surgery.anatomy.memory import FileBytes, ServerMemory, ServerSettings, Usage, usage

# Rough figures, which only decide what a file is likely to look like. A bit for each weight quarters the KLD.
_KLD_AT_FOUR_BITS = 0.05
_KLD_OF_CACHE = {UNROUNDED: 0.0, "q8_0": 0.002, "q4_0": 0.05}


def footprint(sizes: Sizes, structure: Structure, limit: Limit | None, types: Mapping[str, str]) -> Footprint:
    """The types must meet the limit."""
    layout = sizes.layout(structure)
    return footprint_of(layout.file_bytes(types), layout.bits_per_weight(types), sizes.usage(structure, limit, types))


def likely_footprint(sizes: Sizes, options: FitOptions, limit: Limit) -> Footprint:
    """As if every weight mattered about alike. The limit must have passed `check_reachable`."""
    allocator, anatomy = Allocator(_EvenCosts.of(sizes)), Anatomy.of(sizes.file)
    caches = [UNROUNDED, *cache_types(anatomy, options)] if isinstance(limit, Allowance) else [UNROUNDED]
    found = [allocator.best(Structure(kv_type=kind), limit, _KLD_OF_CACHE[kind]) for kind in caches]
    if not any(found):  # experts have to go too
        found = [allocator.best(smallest_structure(anatomy, options), limit)]

    def rank(candidate: Candidate) -> tuple[bool, float]:
        return candidate.outgrows_gpu, candidate.types_kld + _KLD_OF_CACHE[candidate.structure.kv_type]

    best = min(filter(None, found), key=rank)
    return footprint(sizes, best.structure, limit, best.types)


def parents_footprint(sizes: Sizes, limit: Limit) -> Footprint | None:
    """If the parent meets the limit as it is: whole on any GPU, or with only experts in a RAM that was stated."""
    file, anatomy = sizes.file, Anatomy.of(sizes.file)
    if isinstance(limit, Allowance):
        ways = ways_to_run(anatomy, sizes.kv, limit.budget, FileBytes.of(file), sizes.projector)
        placement = ways[0].settings.placement if ways else None
        if placement and (placement.first_on_gpu(anatomy) or (placement.cpu_moe and not limit.budget.ram)):
            return None
    elif file.size <= limit:
        ways = [usage(anatomy, ServerSettings(sizes.kv, projector=sizes.projector), FileBytes.of(file))]
    else:
        return None
    own = {name: tensor.type.name for name, tensor in file.tensors.items()}
    return footprint_of(file.size, sizes.layout(Structure()).bits_per_weight(own), ways[0]) if ways else None


@dataclass(frozen=True)
class _EvenCosts:
    sizes: Sizes
    costs: Mapping[str, Mapping[str, float]]

    @classmethod
    def of(cls, sizes: Sizes) -> "_EvenCosts":
        weights = sizes.layout(Structure()).weights
        # Tensors that were all exactly alike would give the knapsack countless equal answers to look through.
        shares = np.linspace(0.75, 1.25, len(weights)) / sum(weights.values())
        at_four_bits = {
            name: _KLD_AT_FOUR_BITS * weights[name] * share for name, share in zip(weights, shares, strict=True)
        }

        def cost(name: str, kind: str) -> float:
            return 0.0 if kind == sizes.file.tensors[name].type.name else at_four_bits[name] * 4 ** (4 - bits(kind))

        return cls(sizes, {name: {kind: cost(name, kind) for kind in sizes.menus[name]} for name in weights})

    def kld(self, cost: float) -> float:
        return cost


def footprint_of(file_bytes: int, bits_per_weight: float, used: Usage) -> Footprint:
    settings = used.settings
    server = ServerRecord(micro_batch=settings.micro_batch, checkpoints=settings.checkpoints)
    if settings.placement:
        server |= {"gpu_layers": settings.placement.gpu_layers, "cpu_moe": settings.placement.cpu_moe}
    if settings.projector:
        server["projector"] = {"name": settings.projector.name, "image_tokens": settings.projector.image_tokens}
    record = Footprint(
        bytes=file_bytes,
        bits_per_weight=bits_per_weight,
        kv_type=settings.kv.type,
        cache_bytes=sum(pool.cache + pool.state for pool in (used.ram, used.gpu) if pool),
        memory=_parts(used.ram),
        server=server,
    )
    if used.gpu:
        record["gpu_memory"] = _parts(used.gpu)
    return record


def _parts(memory: ServerMemory) -> MemoryRecord:
    return cast(MemoryRecord, asdict(memory) | {"margin": memory.margin})
