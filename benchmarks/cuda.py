"""On a GPU: the parity tests, then Gemma 4's shapes against the GPU's own bandwidth and cuBLAS's own rate.

    python -m benchmarks.cuda [--folder DIR] [--precision float32] [--blocks N]

The synthetic files take 31 GB in DIR, and are kept for the next run. The exit status is 1 if a target is missed.
"""

import gc
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import engine
from engine.devices import open_backend
from engine.options import PRECISIONS, ByteSize
from surgery.support.cache import cache_dir
from surgery.support.console import show, show_table
from surgery.support.errors import SurgeryError
from testkit import synthetic
from testkit.gpu_measurements import bandwidth, cublas_rate, decode_speed, logit_error, sweep_rate

LOGIT_TOLERANCE, BANDWIDTH_SHARE, CUBLAS_SHARE = 1e-3, 0.6, 0.7
_ROOT = Path(__file__).parents[1]
_TESTS = ("tests/engine/test_operations.py", "tests/engine/cuda/parity.py")


def synthetic_files(folder: Path, blocks: int | None) -> dict[str, Path]:
    size = {"blocks": blocks} if blocks else {}
    writers: dict[str, Callable[[Path], Path]] = {
        "E4B Q4_0": lambda path: synthetic.gemma4_e4b(path, "Q4_0", **size),
        "E4B Q8_0": lambda path: synthetic.gemma4_e4b(path, "Q8_0", **size),
        "31B Q4_0": lambda path: synthetic.gemma4_31b(path, **size),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"gemma4-{name.replace(' ', '-')}-{blocks or 'all'}-blocks.gguf" for name in writers}
    return {name: path if path.exists() else writers[name](path) for name, path in paths.items()}


def measure(name: str, path: Path, device: dict[str, Any], peak_bytes: float, peak_flops: float) -> list[list[str]]:
    """Rows of the table: what, its figure, its target and whether that is met."""
    error, model = logit_error(path, device), engine.load(path, **device)
    (tokens, read), rate = decode_speed(model), sweep_rate(model.network)
    read_share, rate_share = read / peak_bytes, rate / peak_flops
    rows = [
        ("logits against the CPU", f"{error:.1e}", f"{LOGIT_TOLERANCE:.0e}", error <= LOGIT_TOLERANCE),
        (
            "decode",
            f"{tokens:.1f} tok/s, {read_share:.0%} of the bandwidth",
            f"{BANDWIDTH_SHARE:.0%}" * ("31B" in name),
            read_share >= BANDWIDTH_SHARE,
        ),
        (
            "sweep",
            f"{rate / 1e12:.1f} TFLOP/s, {rate_share:.0%} of cuBLAS",
            f"{CUBLAS_SHARE:.0%}",
            rate_share >= CUBLAS_SHARE,
        ),
    ]
    return [[name, what, figure, target, target and ("met" if met else "MISSED")] for what, figure, target, met in rows]


@click.command(help=__doc__)
@click.option("--folder", type=click.Path(path_type=Path), default=cache_dir() / "synthetic", help="For the files.")
@click.option("--precision", type=click.Choice(PRECISIONS), default="float32", help="Of the sweep and of cuBLAS.")
@click.option("--device-memory", type=ByteSize(), help="Below a file's size, it measures streaming.")
@click.option("--blocks", type=click.IntRange(1), help="Shorten the models, for a quick run.")
@click.option("--skip-tests", is_flag=True, help="Only measure.")
def main(folder: Path, precision: str, device_memory: int | None, blocks: int | None, skip_tests: bool) -> None:
    device: dict[str, Any] = {"device": "cuda", "device_memory": device_memory, "precision": precision}
    try:
        ops = open_backend(**device)
    except SurgeryError as error:
        raise click.ClickException(str(error)) from error
    show(", ".join(ops.describe().values()))
    if not skip_tests and subprocess.run([sys.executable, "-m", "pytest", *_TESTS], cwd=_ROOT).returncode:
        raise click.ClickException("the parity tests failed, so nothing was measured.")
    peaks, rows = (bandwidth(ops), cublas_rate(ops)), []
    show(f"memory bandwidth {peaks[0] / 1e9:.0f} GB/s; cuBLAS in {precision} {peaks[1] / 1e12:.1f} TFLOP/s")
    for name, path in synthetic_files(folder, blocks).items():
        rows += measure(name, path, device, *peaks)
        gc.collect()  # so that this model's weights leave the device
    show_table(["model", "what", "measured", "target", ""], rows)
    sys.exit(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    main()
