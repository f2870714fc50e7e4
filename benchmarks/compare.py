"""What comparing five files costs, in single passes: `python -m benchmarks.compare`.

A single pass takes one file from the same windows to their logits, and does nothing else; the figure is the mean of the
five. The comparison is all of `run_compare` into an empty folder: the tokenizer, hashing every file anew, the
reference, the metrics and the report. It makes seventeen passes: six exact, six as llama.cpp rounds, and five
without logits to look for overflow.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import click

import ablation
from ablation.study import Settings, Study
from ablation.windows import Windows
from benchmarks.common import machine, model_file, spread
from engine.devices import open_backend
from engine.network import UNCUT, Network
from surgery.model_file import ModelFile
from surgery.support import hashing
from surgery.support.console import show

TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
_BATCH_ROWS, _TILE_ROWS = 1024, 512  # a sweep's, on a CPU


def single_pass(path: Path, windows: Windows) -> None:
    network, step = Network(ModelFile.open(path), open_backend("cpu")), max(1, _BATCH_ROWS // windows.ctx)
    for first in range(0, len(windows), step):
        batch = network.batch([window.ids for window in windows[first : first + step]], windows.ctx)
        x = network.forward(batch, UNCUT, {}).x
        for row in range(0, len(x), _TILE_ROWS):
            network.head(network.ops, x[row : row + _TILE_ROWS])


@click.command()
@click.option("--family", type=click.Choice(["smollm2", "granite"]), default="smollm2", show_default=True)
@click.option("--positions", default=8192, show_default=True, help="Of the starter corpus.")
@click.option("--repeats", default=3, show_default=True)
@click.option("--cpu-time", is_flag=True, help="Count processor time, for a busy machine. Use one thread.")
def main(family: str, positions: int, repeats: int, cpu_time: bool) -> None:
    reference, files = model_file(family, "F16"), [model_file(family, name) for name in TYPES]
    windows = Study(reference, None, Settings(device="cpu")).windows.take(positions)
    clock = time.process_time if cpu_time else time.perf_counter

    def timed(work: Callable[[], object]) -> float:
        started = clock()
        work()
        return clock() - started

    def compare(paths: list[Path], folder: str, count: int = positions) -> None:
        ablation.run_compare(paths, reference, out=folder, positions=count, device="cpu")

    with tempfile.TemporaryDirectory() as folder:
        compare(files, folder, 1)  # compiles the kernels, and reads the files into the page cache
    ratios = []
    for _ in range(repeats):
        before = [timed(partial(single_pass, path, windows)) for path in files[:3]]
        with tempfile.TemporaryDirectory() as folder, patch.object(hashing, "_note", _notes_in(folder, hashing._note)):
            whole = timed(partial(compare, files, folder))
        one = statistics.mean(before + [timed(partial(single_pass, path, windows)) for path in files[3:]])
        show(f"a single pass: {one:.1f} s; five files compared: {whole:.1f} s")
        ratios.append(whole / one)
    show(f"{machine()}; {family}, {windows.positions:,} positions: {spread(ratios)} single passes")


def _notes_in(folder: str, usual: Callable[..., Path]) -> Callable[..., Path]:
    """So that no hash is remembered from an earlier run."""
    return lambda files: Path(folder, usual(files).name)


if __name__ == "__main__":
    main()
