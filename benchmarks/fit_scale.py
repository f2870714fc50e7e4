"""What a fit of a large model would take, projected from random weights in its true widths and vocabulary.

python -m benchmarks.fit_scale [--device torch] [--whole] [-- more options of ablate fit]

Each shape is fitted at two depths. The difference is one block's cost, which gives the whole model's on the same text.
With less text than the effort's own, that is scaled up by the dry run's ratio between the two. Nothing is downloaded.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from benchmarks.common import machine
from benchmarks.fitting import Watched, Words, foreseen, watched
from surgery.support.console import human_bytes, human_duration, show, show_table
from testkit import published, synthetic
from testkit.blueprint import Blueprint
from testkit.sparse import sparse_model

SHAPES: dict[str, tuple[Callable[[int], Blueprint], int]] = {
    "llama3-8b": (synthetic.llama3_8b_shape, 32),
    "gemma4-31b": (synthetic.gemma4_31b_shape, 60),
    "qwen3-30b-a3b": (published.qwen3_30b_a3b, 48),
}
BITS = 4.5


def goal(parent: Path) -> list[str | Path | int]:
    return ["-m", parent, "--file-size", int(parent.stat().st_size * BITS / 16)]


def fitted(shape: Blueprint, options: Words, scratch: Path | None) -> tuple[Watched, dict[str, Any]]:
    """With what the dry run said of it."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        words = [*goal(synthetic.write(Path(folder, "parent.gguf"), shape, "F16")), *options]
        return watched(words, Path(folder, "fitted.gguf")), foreseen(words)[0]


@click.command(help=__doc__)
@click.argument("more", nargs=-1)
@click.option("--shape", "shapes", multiple=True, type=click.Choice([*SHAPES]), default=[*SHAPES], show_default=True)
@click.option("--depths", nargs=2, type=click.IntRange(1), default=(2, 4), show_default=True, help="Gemma needs 2.")
@click.option("--whole", is_flag=True, help="Make the second depth the model's own, and so project nothing.")
@click.option("--effort", default="quick", show_default=True)
@click.option("--positions", type=int, help="Less text, to calibrate and to prove on.")
@click.option("--device", default="auto", show_default=True)
@click.option("--scratch", type=click.Path(exists=True, path_type=Path), help="A folder on a disk with room.")
def main(
    more: Sequence[str],
    shapes: Sequence[str],
    depths: tuple[int, int],
    whole: bool,
    effort: str,
    positions: int | None,
    device: str,
    scratch: Path | None,
) -> None:
    usual = ["--effort", effort, "--device", device, *more]
    options: Words = [*usual, "--positions", positions, "--ctx", min(positions, 512)] if positions else usual
    runs, projections = [], []
    for name in shapes:
        shape, blocks = SHAPES[name]
        counts, seconds = (depths[0], blocks if whole else depths[1]), []
        for count in counts:
            run, expected = fitted(shape(count), options, scratch)
            seconds.append(run.seconds)
            sizes = map(human_bytes, (run.document["model"]["bytes"], run.work_bytes, run.memory))
            ratios = (f"{expected[key] / getattr(run, key):.2f}" for key in ("seconds", "work_bytes"))
            runs.append([name, count, *sizes, human_duration(run.seconds), *ratios])
        same_text = seconds[0] + (seconds[1] - seconds[0]) / (counts[1] - counts[0]) * (blocks - counts[0])
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            header = goal(sparse_model(Path(folder, "parent.gguf"), shape(blocks), mix="F16"))
            (short, _), (full, waited) = foreseen([*header, *options]), foreseen([*header, *usual])
        times = map(human_duration, (same_text * full["seconds"] / short["seconds"], full["seconds"]))
        work = f"{human_bytes(full['work_bytes'])} ({full['work_bytes'] / full['model_bytes']:.1%})"
        projections.append([name, human_bytes(full["model_bytes"]), work, *times, f"{waited:.1f} s"])
    show(f"Measured on {machine()}, with {' '.join(map(str, options))}")
    headings = ["shape", "blocks", "parent", "work disk", "memory", "time", "dry run's time over it", "and its disk"]
    show_table(headings, runs, range(1, 8))
    show(f"\nProjected for the whole models at --effort {effort}. The work disk is the dry run's.")
    show_table(["shape", "parent", "work disk", "time", "the dry run's", "which took"], projections, range(1, 6))


if __name__ == "__main__":
    main()
