"""The sizes that only a header can settle, and the presets that the files of those sizes are measured beside."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ablation.documents.fit import GoalRecord
from ablation.fit.effort import EFFORTS
from ablation.fit.options import FitOptions
from ablation.fit.preset_names import PRESETS, USUAL, NamedSize
from ablation.fit.sizes import Sizes, Structure
from surgery.support.errors import SurgeryError

_LEAST_STEP = 1.05  # between the sizes of two rungs
_SAME_SIZE = 1.01


def with_sizes(options: FitOptions, sizes: Sizes, presets: Mapping[str, int]) -> FitOptions:
    """With the bytes of each size that has a name, and with the rungs of `--ladder`. `presets` are their sizes."""
    layout = sizes.layout(Structure())

    def settle(size: int | NamedSize) -> int | NamedSize:
        if isinstance(size, int):
            return size
        if size.bits is None:
            return NamedSize(size.name, presets[size.name])
        return NamedSize(size.name, layout.fixed + math.ceil(size.bits * sum(layout.weights.values()) / 8))

    asked = [settle(size) for size in options.sizes if isinstance(size, int) or not size.is_of_ladder]
    if options.ladder:
        rungs = [NamedSize(name, presets[name], is_of_ladder=True) for name in _ladder(sizes, presets)]
        if not rungs:
            raise SurgeryError(
                f"--ladder has no rung for {sizes.file.path.name}: no usual size is both smaller than it and within "
                "reach of the types that are allowed. Allow more types, or give --file-size."
            )
        asked += [rung for rung in rungs if NamedSize(rung.name, rung.bytes) not in asked]
    return replace(options, file_size=asked)


def _ladder(sizes: Sizes, presets: Mapping[str, int]) -> list[str]:
    """Without those that are out of reach, or would be nearly the parent or nearly another rung."""
    least = sizes.least(Structure())
    most = min(sizes.most(Structure()) * _LEAST_STEP, sizes.file.size / _LEAST_STEP)
    kept: list[str] = []
    for name in USUAL:
        size = presets[name]
        if least <= size <= most and all(ratio(size, presets[other]) >= _LEAST_STEP for other in kept):
            kept.append(name)
    return kept


def ratio(first: int, second: int) -> float:
    """Of the larger to the smaller."""
    return max(first, second) / min(first, second)


def compared_presets(
    options: FitOptions,
    presets: Mapping[str, int],
    parent_bytes: int,
    files: Iterable[tuple[GoalRecord, int]],
    *,
    is_alone: bool,
) -> dict[str, int]:
    """Of `presets`: each file's own, or else the usual one nearest to its bytes. A file alone gets one on each side.

    A brief proof has only the nearer side. ggml encodes the IQ types far more slowly than the others, so in a ladder it
    has only those that were named.
    """
    named = {size.name for size in options.sizes if isinstance(size, NamedSize) and not size.is_of_ladder}
    usable = {name: size for name, size in presets.items() if size < parent_bytes}
    is_brief = EFFORTS[options.effort].proves_briefly
    if options.ladder and is_brief:
        usable = {name: size for name, size in usable.items() if name in named or not PRESETS[name].startswith("IQ")}
    by_size = {usable[name]: name for name in reversed(USUAL) if name in usable}
    chosen = set[str]()
    for goal, size in files:
        if goal.get("name") in usable:
            chosen.add(goal["name"])
            continue
        below, above = [n for n in sorted(by_size) if n <= size], [n for n in sorted(by_size) if n >= size]
        sides = sorted({*below[-1:], *above[:1]}, key=lambda other: ratio(other, size))
        if is_brief or not is_alone or (sides and ratio(sides[0], size) <= _SAME_SIZE):
            sides = sides[:1]
        chosen.update(by_size[side] for side in sides)
    return {name: usable[name] for name in sorted(chosen, key=lambda name: (usable[name], name))}
