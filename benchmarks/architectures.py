"""Newer architectures beside llama.cpp built for this machine: `python -m benchmarks.architectures`.

Each file has the real shapes of a few blocks, and random weights. A ratio is our speed over llama.cpp's in one round.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, cast

import click
import numba
import numpy as np

import engine
from benchmarks import peer
from benchmarks.common import machine, spread
from benchmarks.engine_speed import ACTIVATIONS, PREFILL, Contest, alternate
from benchmarks.memory import peak_memory
from engine.backend import Backend
from engine.options import FASTEST
from surgery.support.cache import cache_dir
from surgery.support.console import human_bytes, say, show, show_table
from testkit.synthetic import gpt_oss_20b, qwen35_9b

MODELS: dict[str, Callable[[Path], Path]] = {"qwen35-9b": qwen35_9b, "gpt-oss-20b": gpt_oss_20b}
MEMORY = 256 << 20
_MAP = ["--ctx", "256", "--positions", "256", "--kinds", "attn"]


def model_file(name: str) -> Path:
    """Made once, in the cache."""
    path = cache_dir() / "benchmarks" / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path if path.exists() else MODELS[name](path)


def speed(path: Path, rounds: int) -> None:
    with closing(Contest(path)) as contest:
        jobs: dict[str, tuple[int, Callable[[str], float], Callable[[], float]]] = {
            f"prefill of {PREFILL}": (
                PREFILL,
                partial(contest.prefill, PREFILL),
                partial(contest.peer_prefill, PREFILL),
            ),
            "decode": (1, contest.decode, contest.peer_decode),
        }
        lines = []
        for job, (tokens, ours, theirs) in jobs.items():
            times = alternate(rounds, *(partial(ours, activations) for activations in ACTIVATIONS), theirs)
            speeds = (f"{tokens / np.median(side):.1f}" for side in times)
            lines.append([job, *speeds, *(spread(times[-1] / side) for side in times[:-1])])
    headings = ["tokens/s", *ACTIVATIONS, "llama.cpp", *(f"{activations} ratio" for activations in ACTIVATIONS)]
    show_table(headings, lines, range(1, len(headings)))


class _Timed:
    """A back end that adds up the processor time of each operation."""

    def __init__(self, ops: Backend) -> None:
        self._ops, self.spent = ops, Counter[str]()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.process_time_ns()
            result = getattr(self._ops, name)(*arguments)
            self.spent[name] += time.process_time_ns() - started
            return result

        return timed


def profile(path: Path, rounds: int) -> None:
    """On one thread, so that no time is spent waiting."""
    model, threads = engine.load(path, "cpu"), numba.get_num_threads()
    network = model.network
    ops, batch = _Timed(network.ops.with_activations(FASTEST)), network.batch([np.arange(PREFILL)], PREFILL)
    numba.set_num_threads(1)
    for _ in range(2):  # the first compiles, and reads the weights
        ops.spent.clear()
        network.forward(batch, model.variant, {}, cast(Backend, ops))
    numba.set_num_threads(threads)
    shares = (f"{name} {spent / ops.spent.total():.1%}" for name, spent in ops.spent.most_common(6))
    show(f"Processor time in the blocks, in a prefill with {FASTEST}: {', '.join(shares)}")


def memory(path: Path, rounds: int) -> None:
    """A map of next to nothing shows what Python, the kernels and the text take, which `--memory` leaves out."""
    with tempfile.TemporaryDirectory() as folder:
        command: list[str | Path] = ["map", "-m", path, "--memory", f"{MEMORY >> 20}MiB"]
        least = ["--ctx", "8", "--positions", "8", "--kinds", "attn", "--blocks", "0"]
        peak_memory("ablation", [*command, *least, "--out", Path(folder, "compiling")])
        idle = peak_memory("ablation", [*command, *least, "--out", Path(folder, "least")])
        peak = peak_memory("ablation", [*command, *_MAP, "--out", Path(folder, "map")])
    show(
        f"A map with --memory {human_bytes(MEMORY)} peaks at {human_bytes(peak)}, which is {human_bytes(peak - idle)} "
        f"more than a map of 8 positions: {(peak - idle) / MEMORY:.2f} of the allowance"
    )


PARTS = {"speed": speed, "profile": profile, "memory": memory}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--model", "models", multiple=True, type=click.Choice(list(MODELS)), help="By default, each.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def main(parts: tuple[str, ...], models: tuple[str, ...], rounds: int) -> None:
    show(f"{machine()}; {peer.describe()}")
    for name in models or MODELS:
        say(name)
        path = model_file(name)
        show(f"\n{name}, {human_bytes(path.stat().st_size)}")
        for part in parts or PARTS:
            PARTS[part](path, rounds)


if __name__ == "__main__":
    main()
