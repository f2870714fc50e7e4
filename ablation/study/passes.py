"""For a job that watches one pass over its text: batches that fit in memory, and what to say of the routing."""

from collections.abc import Mapping, Sequence

from ablation.sweep.sizing import Sizer, default_memory
from ablation.walk import FASTEST_ROWS
from engine.network import Network
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

_MOST_NAMED = 12


def windows_per_batch(network: Network, ctx: int, memory: int | None, *, row_bytes: int = 0, fixed: int = 0) -> int:
    """The watcher needs `row_bytes` for each position of a batch and `fixed` in all, beside what the pass needs."""
    memory, backend = memory or default_memory(network), network.ops.name
    window = Sizer(network, None, ctx, memory, 1.0, backend, 1).bytes_needed(ctx, 0, 0) + ctx * row_bytes
    if fixed + window > memory:
        raise SurgeryError(
            f"one window of {ctx:,} tokens needs {human_bytes(fixed + window)} of working memory, and there is "
            f"{human_bytes(memory)}. Raise --memory or lower --ctx."
        )
    rows = FASTEST_ROWS[backend] * (2 if network.anatomy.experts else 1)  # each expert sees only some of the rows
    return max(1, min(rows // ctx, (memory - fixed) // window))


def unreached_experts(counts: Mapping[int, Sequence[float]]) -> list[str]:
    """Those that no token used, as `--sublayer` spells them. `counts` is by block, then by expert."""
    return [f"expert:{block}.{e}" for block, uses in counts.items() for e, count in enumerate(uses) if not count]


def unreached_warning(names: Sequence[str], consequence: str) -> list[str]:
    if not names:
        return []
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED:,} more"
    return [
        f"the text never reached {len(names):,} of the experts ({listed}), so {consequence}. Give more varied text "
        "with --corpus, or raise --positions."
    ]
