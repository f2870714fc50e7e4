"""`surgery remove` beside a copy and a SHA-256 pass, and `surgery inspect`: `python -m benchmarks.rewrite`.

Every contender is a process of its own, timed from start to exit, on a file that is in the page cache.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from surgery.support.console import human_bytes
from testkit import sparse
from testkit.synthetic import gemma4_31b

SURGERY = [sys.executable, "-c", "from surgery.cli import main; main()"]
# The same OpenSSL code that we hash with; `sha256sum` is often built without it and several times slower.
SHA256 = [sys.executable, "-c", "import hashlib, sys; hashlib.file_digest(open(sys.argv[1], 'rb'), 'sha256')"]
# A child's peak memory starts from that of the process that forked it, so each is started from a small one.
MEASURE = (
    "import resource, subprocess, sys, time; start = time.perf_counter(); "
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@click.command()
@click.option("--model", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="[default: a made-up one]")
@click.option("--blocks", default=10, show_default=True, help="Gemma 4 31B blocks in the made-up model, 0.27 GB each.")
@click.option("--repeats", default=3, show_default=True, help="Rounds; each figure is their median.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="Where to write. [default: temporary]")
def main(model: Path | None, blocks: int, repeats: int, folder: str | None) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        time_rewrite(model or gemma4_31b(scratch / "parent.gguf", blocks), scratch, repeats)
        time_inspect(scratch, repeats)


def time_rewrite(parent: Path, scratch: Path, repeats: int) -> None:
    output = scratch / "output.gguf"
    commands: dict[str, list[str | Path]] = {
        "cp": ["cp", parent, output],
        "one SHA-256 pass": [*SHA256, parent],
        "remove": [*SURGERY, "remove", "-m", parent, "--sublayer", "attn:0", "-o", output],
        "remove, parent's hash known": [*SURGERY, "remove", "-m", parent, "--sublayer", "attn:0", "-o", output],
    }
    runs: dict[str, list[tuple[float, int]]] = {label: [] for label in commands}
    measure([*SHA256, parent], scratch)  # fills the page cache
    for repeat in range(repeats):
        for label, command in commands.items():
            os.sync()
            # A new cache each round, so that the first `remove` hashes both files and the second only the child.
            runs[label].append(measure(command, scratch / f"cache{repeat}"))
            output.unlink(missing_ok=True)
    seconds = {label: statistics.median(elapsed for elapsed, _ in results) for label, results in runs.items()}
    peer = max(seconds["cp"], seconds["one SHA-256 pass"])
    click.echo(f"{parent.name}: {human_bytes(parent.stat().st_size)}, {os.cpu_count()} cores")
    click.echo(f"{'':30}{'seconds':>9}{'x slower peer':>15}{'peak MB':>9}")
    for label, results in runs.items():
        peak = max(memory for _, memory in results)
        click.echo(f"{label:30}{seconds[label]:9.2f}{seconds[label] / peer:15.2f}{peak / 1e6:9.0f}")


def large_header(path: Path) -> Path:
    """A sparse Gemma 4 31B, with as many tokens and merges as the real one."""
    vocabulary = {
        "tokenizer.ggml.tokens": [f"token{number}" for number in range(262_144)],
        "tokenizer.ggml.scores": [0.0] * 262_144,
        "tokenizer.ggml.token_type": [1] * 262_144,
        "tokenizer.ggml.merges": [f"to ken{number}" for number in range(514_906)],
    }
    return sparse.gemma4_31b(path, keys=vocabulary)


def time_inspect(scratch: Path, repeats: int) -> None:
    model = large_header(scratch / "31b.gguf")
    runs = [measure([*SURGERY, "inspect", model], scratch) for _ in range(repeats)]
    seconds, peak = statistics.median(elapsed for elapsed, _ in runs), max(memory for _, memory in runs)
    click.echo(f"\ninspect, 60 blocks and 262,144 tokens: {seconds:.2f} s, {peak / 1e6:.0f} MB")


def measure(command: list[str | Path], cache: Path) -> tuple[float, int]:
    """A command's seconds and its peak resident bytes."""
    environment = os.environ | {"GGUF_SURGERY_CACHE": str(cache)}
    seconds, peak = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *command], env=environment).split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    main()
