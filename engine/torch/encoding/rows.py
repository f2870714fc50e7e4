"""GPTQ on rows of several experts at once, as `engine.encoding.rows` and its kernel do it for one."""

import torch
from torch import Tensor

from engine.encoding.feedback import PANEL
from engine.encoding.grids import Grid, Rounded
from engine.encoding.rounding import HEADROOM, anchors_of, landings_of
from engine.encoding.workers import runs
from engine.torch.device import constant
from engine.torch.encoding.feedback import DeviceFeedback, nonzero_or, rows_at
from engine.torch.encoding.search import nearest_code, nearest_level, search_for
from engine.torch.replaying import Replayed

_LARGEST_HALF = 65504.0
_NO_STEP = 1e-20  # stands in for a scale of 0, and can be divided by


def round_rows(values: Tensor, grid: Grid, feedback: DeviceFeedback, tries: int) -> tuple[Rounded, Tensor]:
    """float32 [experts, rows, columns] as that grid can hold them, and their errors. Each field has both axes."""
    errors, parts = rows_at(values.mT, feedback.order), []  # the weights, until they are rounded
    for part, earlier, within in feedback.panels():
        targets = errors[:, part]
        if part.start:
            targets = torch.baddbmm(targets, earlier.mT, errors[:, : part.start])
        decoded, *fields = _round_panel([targets, within], grid, tries)
        errors[:, part] -= decoded
        parts.append(fields)
    places = feedback.order.argsort()
    block = PANEL if grid.multiples else grid.group
    stored = (
        rows_at(torch.cat(field, 1), places[:, ::size] // size).mT.contiguous()
        for field, size in zip(zip(*parts, strict=True), (1, grid.group, grid.group, block, block), strict=True)
    )
    return Rounded(*stored), rows_at(errors, places).mT


@Replayed
def _round_panel(targets: Tensor, within: Tensor, grid: Grid, tries: int) -> list[Tensor]:
    """The weights as they will decode, and then the fields of their `Rounded`. Here rows are the last axis."""
    landings, anchors = (constant(x, targets.device) for x in (landings_of(grid, tries), anchors_of(grid)))
    lower = within.tril(-1)
    misses, units, chosen = torch.zeros_like(targets), _units(targets, grid), []
    for group in runs(targets.shape[1], grid.group):
        aims = targets[:, group]
        if group.start:
            aims = torch.baddbmm(aims, lower[:, group, : group.start], misses[:, : group.start], alpha=-1)
        tried = _tries(aims, grid, landings, units)
        if len(anchors) and not group.start:
            tried = torch.cat([tried, _tries(aims[:, :1], grid, anchors, units)], 3)
        search = search_for(targets.device, grid, tried.shape[3])
        best, misses[:, group] = search(aims, within[:, group, group], nonzero_or(tried[0], _NO_STEP), tried[1], grid)
        chosen.append(tried.gather(3, best[None, ..., None].expand(2, -1, -1, 1))[..., 0])
    factors = torch.stack(chosen, 2)  # [scale or offset, experts, groups, rows]
    scales, offsets = factors[:, :, :, None]
    # The search keeps only the misses, from which the levels follow.
    rounded = (targets - misses - lower @ misses).unflatten(1, (-1, grid.group))
    levels = (rounded - offsets) / nonzero_or(scales, _NO_STEP)
    decoded = torch.addcmul(offsets, nearest_level(levels, grid), scales).flatten(1, 2)
    multiples, minimums = _over(factors, units[:, :, None]).round().to(torch.int8)
    d, m = (units[:, :, None].abs() if grid.multiples else factors).half()
    return [decoded, nearest_code(levels, grid).to(torch.uint8).flatten(1, 2), multiples, minimums, d, m]


def _over(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b != 0, a / b, 0)


def _units(targets: Tensor, grid: Grid) -> Tensor:
    """[2, experts, rows]: each block's `d`, and minus its `m`, rounded up to float16."""
    if not grid.multiples:
        return targets.new_zeros((2, *targets[:, 0].shape))
    groups = targets.unflatten(1, (-1, grid.group))
    below, high = -groups.amin(2).clamp(max=0), groups.amax(2)
    if grid.has_offset:
        spans = [(high + below).amax(1) / float(grid.levels[-1]), below.amax(1)]
    else:
        spans = [high.maximum(below).amax(1) / -float(grid.levels[0]), torch.zeros_like(high[:, 0])]
    wanted = (torch.stack(spans).abs() * (HEADROOM / grid.multiples[1])).clamp(max=_LARGEST_HALF)
    halves = wanted.half()
    d, m = (halves.view(torch.int16) + (halves.float() < wanted)).view(torch.float16).float()
    return torch.stack([d, -m])


def _tries(targets: Tensor, grid: Grid, landings: Tensor, units: Tensor) -> Tensor:
    """[2, experts, rows, tries]: the scales and offsets that put a group's extreme weights at the landings."""

    def storable(x: Tensor, unit: Tensor) -> Tensor:
        if grid.multiples:
            return _over(x, unit[..., None]).round_().clamp_(*grid.multiples).mul_(unit[..., None])
        return x.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float()

    low, high, (first, last) = targets.amin(1)[..., None], targets.amax(1)[..., None], landings.T
    if grid.multiples:
        low = low.clamp(max=0)
    if not grid.has_offset:
        scales = storable(torch.where(high + low < 0, low, high) / first, units[0])
        return torch.stack([scales, torch.zeros_like(scales)])
    scales = storable((high - low) / (last - first), units[0])
    return torch.stack([scales, storable((high + low - scales * (last + first)) / 2, units[1])])
