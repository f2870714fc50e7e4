"""What to say of a limit that not even the smallest types can meet: the least that would work."""

from bisect import bisect_left

from ablation.fit.sizes import Sizes, Structure
from surgery.anatomy.budget import Budget
from surgery.support.console import human_bytes

_CONTEXT_STEP = 256


def of_size(sizes: Sizes, smallest: Structure, asked: int) -> str | None:
    """It follows "cannot be fitted". None if it can."""
    least = sizes.least(smallest)
    return _in_one_pool(asked, least) if least > asked else None


def of_budget(sizes: Sizes, smallest: Structure, budget: Budget) -> str | None:
    ways = sizes.leanest(smallest, budget, sizes.kv.context)
    if any(map(budget.holds, ways)):
        return None
    counted = "its cache, buffers and projector" if sizes.projector else "its cache and buffers"
    needs = [(way.gpu.total if way.gpu else 0, way.ram.total) for way in ways]
    rest = _in_two_pools(budget.vram, budget.ram, needs) if budget.vram else _in_one_pool(budget.ram or 0, needs[0][1])
    return f"with {counted} at a context of {sizes.kv.context:,} {rest}"


def longest_context(sizes: Sizes, smallest: Structure, budget: Budget) -> int | None:
    """Of those below the fit's own."""
    contexts = range(_CONTEXT_STEP, sizes.kv.context, _CONTEXT_STEP)

    def is_too_long(context: int) -> bool:
        return not any(map(budget.holds, sizes.leanest(smallest, budget, context)))

    fitting = bisect_left(contexts, True, key=is_too_long)
    return contexts[fitting - 1] if fitting else None


def _in_one_pool(asked: int, least: int) -> str:
    return f"in {human_bytes(asked)} ({asked:,} bytes). The least that can be reached is {_exactly(least)}."


def _in_two_pools(vram: int, ram: int | None, needs: list[tuple[int, int]]) -> str:
    """`needs` are each placement's, on the GPU and in RAM."""
    least = []
    if enough_ram := [on_gpu for on_gpu, in_ram in needs if not ram or in_ram <= ram]:
        least.append(f"--vram {_exactly(min(enough_ram))}")
    if enough_vram := [in_ram for on_gpu, in_ram in needs if on_gpu <= vram]:
        least.append(f"--ram {_exactly(min(enough_vram))}")
    if not least:
        on_gpu, in_ram = min(needs, key=sum)
        least.append(f"--vram {_exactly(on_gpu)} with --ram {_exactly(in_ram)}")
    beside = f" and {human_bytes(ram)} of RAM" if ram else ""
    return f"in {human_bytes(vram)} of GPU memory{beside}. The least that can be reached is {', or '.join(least)}."


def _exactly(size: int) -> str:
    return f"{size} bytes ({human_bytes(size)})"
