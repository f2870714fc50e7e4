"""The settings and the placements under which a model's weights run within a budget."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from surgery.anatomy.graph import Graph
from surgery.anatomy.kv import MICRO_BATCH, KvCache
from surgery.anatomy.memory import MOST_CHECKPOINTS, FileBytes, MemoryCount, ServerSettings, Usage, checkpoint_bytes
from surgery.anatomy.model import Anatomy
from surgery.anatomy.placement import placements
from surgery.anatomy.projector import Projector

_MICRO_BATCHES = (MICRO_BATCH, 256, 128, 64)  # a smaller one reads prompts much more slowly, and saves little
_BUFFER_SHARE, _CHECKPOINT_SHARE = 0.03, 0.02  # of a budget, past which the bytes are better spent on weights


@dataclass(frozen=True)
class Budget:
    """Bytes. At least one is given."""

    ram: int | None  # None: as much as is needed beside the GPU
    vram: int | None = None  # None: there is one pool, whatever kind of memory `ram` is

    def holds(self, usage: Usage) -> bool:
        pools = ((usage.ram, self.ram), (usage.gpu, self.vram))
        return all(memory.total <= limit for memory, limit in pools if memory and limit)


def ways_to_run(
    anatomy: Anatomy, kv: KvCache, budget: Budget, weights: FileBytes, projector: Projector | None = None
) -> list[Usage]:
    """One for each placement that fits, the fastest first, with the most generous settings that let it. Empty if none.

    Those that split the weights all have the same settings, since a block more on the GPU is not worth a smaller batch.
    """
    counts = [MemoryCount(anatomy, settings) for settings in _settings_to_try(anatomy, kv, budget, projector)]
    whole, *splits = placements(anatomy) if budget.vram else [None]
    ways: list[Usage] = []
    for group in ([whole], splits):
        by_settings = ([count.usage(weights, placement) for placement in group] for count in counts)
        fitting = (list(filter(budget.holds, usages)) for usages in by_settings)
        ways += next(filter(None, fitting), [])
    return ways


def leanest_ways(
    anatomy: Anatomy, kv: KvCache, weights: FileBytes, projector: Projector | None = None, *, on_gpu: bool = False
) -> list[Usage]:
    """The least that each placement takes. A budget that holds none of these has no way to run the weights."""
    count = MemoryCount(anatomy, _leanest(kv, projector))
    return [count.usage(weights, placement) for placement in (placements(anatomy) if on_gpu else [None])]


def _leanest(kv: KvCache, projector: Projector | None) -> ServerSettings:
    return ServerSettings(kv, _micro_batches(projector)[-1], 0, projector)


def _micro_batches(projector: Projector | None) -> tuple[int, ...]:
    return _MICRO_BATCHES[:1] if projector and projector.needs_whole_batch else _MICRO_BATCHES


def _settings_to_try(
    anatomy: Anatomy, kv: KvCache, budget: Budget, projector: Projector | None
) -> Iterator[ServerSettings]:
    """Those that take only a small share of the budget, and then the leanest. Checkpoints are kept in RAM."""
    for_buffers = _BUFFER_SHARE * (budget.vram or budget.ram or 0)
    for_checkpoints = _CHECKPOINT_SHARE * (budget.ram or budget.vram or 0)
    checkpoints = min(MOST_CHECKPOINTS, int(for_checkpoints / max(1, checkpoint_bytes(anatomy, kv))))
    leanest = _leanest(kv, projector)
    for micro_batch in _micro_batches(projector):
        if micro_batch == leanest.micro_batch or Graph(anatomy, kv, micro_batch).least_reserved <= for_buffers:
            yield replace(leanest, micro_batch=micro_batch, checkpoints=checkpoints)
    yield leanest
