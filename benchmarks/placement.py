"""Our count of each pool of memory, against the buffers that llama.cpp gives a CPU and a second device.

python -m benchmarks.placement FOLDER_OF_PROGRAMS [SMALL_MODEL ...] [--save FILE]

The folder is a build's with -DGGML_RPC=ON. Sparse files of large shapes are planned by llama-fit-params, and each small
model is loaded by llama-server too, under the command that a fit would print. Linux only.
"""

import csv
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from ablation.documents.llama_server import server_command
from ablation.fit.footprints import footprint_of
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import FileBytes, ServerSettings, Usage, usage
from surgery.anatomy.placement import Placement, placements
from surgery.model_file import ModelFile
from surgery.support.console import show, show_table
from testkit.large_shapes import LARGE_SHAPES, large_shape
from testkit.second_device import Buffers, counted, is_under, loaded, offloading, planned, rpc_device

LARGE_SETTINGS = ((4096, 512, "f16"), (32768, 128, "q8_0"), (131072, 512, "f16"))  # context, micro-batch and cache
SMALL_SETTINGS = ((8192, 512, "f16"),)


@dataclass(frozen=True)
class Judge:
    programs: Path
    device: list[str]  # its flags
    like_a_gpu: dict[str, str]

    def buffers(self, path: Path, anatomy: Anatomy, ours: Usage, *, load: bool) -> Buffers:
        """A compute buffer is the larger of those with and without the borrowing of weights."""
        kv, batch, placement = ours.settings.kv, ours.settings.micro_batch, ours.settings.placement
        flags = f"-c {kv.context} -np 1 -b {batch} -ub {batch} -fa on --no-repack -ctk {kv.type} -ctv {kv.type}".split()
        device = self.device if placement else []
        if placement:
            flags += ["-ngl", str(placement.gpu_layers), "--n-cpu-moe", str(placement.cpu_moe)]
        environments = [None, self.like_a_gpu] if placement and not placement.is_whole(anatomy) else [None]
        runs = [planned(self.programs / "llama-fit-params", path, [*device, *flags], env) for env in environments]
        if load and (words := server_command(str(path), anatomy, kv, footprint_of(1, 0.0, ours))):
            runs.append(loaded([self.programs / words[0], *device, *words[1:]]))
        return {pool: {part: max(run[pool][part] for run in runs) for part in runs[0][pool]} for pool in runs[0]}


def some_placements(anatomy: Anatomy) -> list[Placement | None]:
    """One pool; all on the GPU; half of any experts in RAM; half the blocks; and all but the output."""
    every, experts = placements(anatomy), sum(block.has_experts for block in anatomy.trunk)
    chosen = (0, (experts + 1) // 2, experts + len(anatomy.trunk) // 2, -1)
    return [None, *dict.fromkeys(every[index] for index in chosen)]


def compared(judge: Judge, path: Path, *, is_small: bool) -> Iterator[tuple[Usage, Buffers]]:
    file = ModelFile.open(path)
    anatomy = Anatomy.of(file)
    for context, micro_batch, kv_type in SMALL_SETTINGS if is_small else LARGE_SETTINGS:
        for placement in some_placements(anatomy):
            settings = ServerSettings(KvCache(context, "window", kv_type), micro_batch, placement=placement)
            ours = usage(anatomy, settings, FileBytes.of(file))
            yield ours, judge.buffers(path, anatomy, ours, load=is_small and bool(placement))


def line_of(path: Path, cases: list[tuple[Usage, Buffers]]) -> list[object]:
    """Each pool's weights, cache and compute buffer together, as a share of llama.cpp's."""

    def shares(pool: str, has_gpu: bool) -> str:
        alike = ((counted(ours), theirs) for ours, theirs in cases if bool(ours.gpu) == has_gpu)
        found = [sum(ours[pool].values()) / sum(theirs[pool].values()) for ours, theirs in alike]
        return f"{min(found):.1%} to {max(found):.1%}"

    under = sum(is_under(ours, theirs) for ours, theirs in cases)
    return [path.stem, len(cases), under, shares("ram", False), shares("gpu", True), shares("ram", True)]


def row_of(path: Path, settings: ServerSettings, theirs: Buffers) -> dict[str, object]:
    placement = settings.placement or Placement(0)
    row = {"model": path.stem, "context": settings.kv.context, "micro_batch": settings.micro_batch}
    row |= {"kv_type": settings.kv.type, "gpu_layers": placement.gpu_layers, "cpu_moe": placement.cpu_moe}
    return row | {f"{pool}_{part}": f"{size:g}" for pool, parts in theirs.items() for part, size in parts.items()}


@click.command(help=__doc__)
@click.argument("programs", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("models", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--save", type=click.Path(dir_okay=False, path_type=Path), help="For llama.cpp's figures in MiB, as CSV.")
def main(programs: Path, models: tuple[Path, ...], save: Path | None) -> None:
    lines, rows = [], []
    with tempfile.TemporaryDirectory() as name, rpc_device(programs / "ggml-rpc-server") as (_, device):
        folder = Path(name)
        judge = Judge(programs, device, offloading(folder))
        large = [large_shape(folder, shape, mixed=mixed) for shape in LARGE_SHAPES for mixed in (False, True)]
        for path in (*large, *models):
            cases = list(compared(judge, path, is_small=path in models))
            lines.append(line_of(path, cases))
            rows += [row_of(path, ours.settings, theirs) for ours, theirs in cases]
    show("Our count as a share of llama.cpp's. A case is under if any one of its buffers is.")
    show_table(["model", "cases", "under", "one pool", "GPU", "RAM beside it"], lines, range(1, 6))
    if save:
        with save.open("w", newline="") as output:
            writer = csv.DictWriter(output, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
