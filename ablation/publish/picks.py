"""Which file to take for each amount of memory, by the count that `--budget` and `--vram` use."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ablation.documents.fit import Footprint
from ablation.documents.llama_server import from_the_hub, server_command
from ablation.fit.footprints import footprint_of
from ablation.publish.release import Release, ReleasedFile
from surgery.anatomy.budget import Budget, ways_to_run
from surgery.anatomy.memory import FileBytes, ServerSettings, Usage, usage

GIGABYTES = (8, 12, 16, 24, 32)  # binary, as memory is sold


@dataclass(frozen=True)
class Pick:
    file: ReleasedFile
    footprint: Footprint
    takes: int  # of the one pool, or of the GPU
    command: list[str]  # empty if llama-server cannot run it


@dataclass(frozen=True)
class Advice:
    gigabytes: int
    in_one_pool: Pick | None
    on_a_gpu: Pick | None


def advise(release: Release) -> list[Advice]:
    return [
        Advice(size, _closest(release, Budget(size << 30)), _closest(release, Budget(None, size << 30)))
        for size in GIGABYTES
    ]


def unbounded(release: Release, file: ReleasedFile) -> Pick:
    """Under the usual settings, whatever memory they take."""
    settings = ServerSettings(replace(release.kv, type=file.proved.entry["kv_type"]), projector=release.projector)
    return _pick(release, file, usage(file.anatomy, settings, FileBytes.of(file.proved.file)))


def _closest(release: Release, budget: Budget) -> Pick | None:
    def kld(pair: tuple[ReleasedFile, Usage]) -> float:
        measured = pair[0].proved.entry["held_out"]
        return (measured and measured["kld"]) or 0.0

    best = min(_fitting(release, budget), key=kld, default=None)
    return _pick(release, *best) if best else None


def _fitting(release: Release, budget: Budget) -> Iterator[tuple[ReleasedFile, Usage]]:
    """On a GPU, only whole. Each has the cache that it was measured with, and none may overflow."""
    for file in release.files:
        entry = file.proved.entry
        kv, weights = replace(release.kv, type=entry["kv_type"]), FileBytes.of(file.proved.file)
        ways = ways_to_run(file.anatomy, kv, budget, weights, release.projector)
        placement = ways[0].settings.placement if ways else None
        is_sound = not (entry["held_out"] and entry["held_out"].get("overflows"))
        if ways and is_sound and (not placement or placement.is_whole(file.anatomy)):
            yield file, ways[0]


def _pick(release: Release, file: ReleasedFile, used: Usage) -> Pick:
    entry = file.proved.entry
    footprint = footprint_of(entry["bytes"], entry["bits_per_weight"], used)
    command = server_command(file.names[0], file.anatomy, release.kv, footprint)
    if release.repo:
        command = from_the_hub(command, f"{release.repo}:{file.label}")
    return Pick(file, footprint, (used.gpu or used.ram).total, command)
