"""How a fit's time and memory grow with the blocks of a synthetic model: `python -m benchmarks.fit_growth`.

Both fits have the same text and `--memory`, and ask for 4.5 bits a weight. Linux only.
"""

import resource
import tempfile
import time
from pathlib import Path

import click

from benchmarks.common import machine
from benchmarks.memory import peak_memory
from surgery.support.console import human_bytes, show, show_table
from testkit.synthetic import narrow_llama

OPTIONS = ["--fit-positions", "2048", "--positions", "256", "--ctx", "128", "--memory", "128M", "--no-presets"]


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def one_fit(blocks: int) -> tuple[int, float, float, int]:
    """The parent's bytes, the seconds, the processors' seconds and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        size = (parent := narrow_llama(Path(folder, "parent.gguf"), blocks)).stat().st_size
        words: list[str | Path] = ["-m", parent, "-o", Path(folder, "fitted.gguf"), "--file-size", str(size * 9 // 32)]
        started, used = time.perf_counter(), processor_seconds()
        peak = peak_memory("ablation", ["fit", *words, *OPTIONS])
        return size, time.perf_counter() - started, processor_seconds() - used, peak


@click.command(help=__doc__)
@click.option("--blocks", default=6, show_default=True, help="Of the smaller model; the larger has ten times as many.")
def main(blocks: int) -> None:
    one_fit(2)  # compiles the kernels
    small, large = one_fit(blocks), one_fit(10 * blocks)
    lines = [
        [count, human_bytes(size), f"{seconds:.1f}", f"{used:.1f}", human_bytes(peak)]
        for count, (size, seconds, used, peak) in ((blocks, small), (10 * blocks, large))
    ]
    ratios = ["ratio", *(f"{b / a:.2f}" for a, b in zip(small, large, strict=True))]
    show(machine())
    show_table(["blocks", "parent", "seconds", "processor seconds", "peak memory"], [*lines, ratios], right=range(5))


if __name__ == "__main__":
    main()
