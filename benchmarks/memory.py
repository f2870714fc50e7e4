"""Working memory on files with the shapes of large models: `python -m benchmarks.memory`.

Each command runs under an operating-system limit on its private memory, which mapped weights do not count against,
and its peak is sampled from outside. Linux only.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

from surgery.support.console import human_bytes, show
from testkit.synthetic import apertus_8b, gemma4_31b


def peak_memory(module: str, arguments: list[str | Path], limit: int | None = None) -> int:
    """The command's most resident bytes, less those of mapped files."""

    def apply_limit() -> None:
        if limit:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    command = [sys.executable, "-c", f"from {module}.cli import main; main()", *arguments, "--device", "cpu"]
    process, peak = psutil.Popen(command, preexec_fn=apply_limit, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"{module} {arguments[0]} ended with status {process.returncode}")
    return peak


def report(what: str, model: Path, limit: int, peak: int) -> None:
    size = model.stat().st_size
    show(
        f"{what}: {human_bytes(peak)} beyond a file of {human_bytes(size)} ({peak / size:.2f}x), under a limit of "
        f"{human_bytes(limit)}"
    )


def generate(folder: Path) -> None:
    model, limit = apertus_8b(folder / "apertus.gguf"), 1_500_000_000
    peak = peak_memory("engine", ["run", "-m", model, "-p", "~" * 512, "-n", "8"], limit)  # one token a character
    report("Apertus-8B Q4_K_S, a prompt of 512 tokens and 8 more", model, limit, peak)


def small_map(folder: Path) -> None:
    model, limit = gemma4_31b(folder / "gemma.gguf", blocks=6), 1_200_000_000
    options = ["--memory", "256M", "--ctx", "64", "--positions", "128"]
    peak = peak_memory("ablation", ["map", "-m", model, "--out", folder / "map", *options], limit)
    report("A map of 6 blocks of Gemma 4 31B, --memory 256M", model, limit, peak)


PARTS = {"run": generate, "map": small_map}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: tuple[str, ...]) -> None:
    for part in parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](Path(folder))


if __name__ == "__main__":
    main()
