"""On a GPU: the parity tests, then large models' shapes against the GPU's own bandwidth and cuBLAS's own rate.

    python -m benchmarks.cuda [--folder DIR] [--precision float32] [--blocks N]

The synthetic files take 49 GB in DIR, and are kept for the next run. Where PyTorch has the GPU, its back end is
measured too. The exit status is 1 if a target is missed.
"""

import gc
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

import engine
from engine.devices import open_backend
from engine.options import PRECISIONS, ByteSize
from engine.tensor_types import DECODERS
from surgery.support.cache import cache_dir
from surgery.support.console import show, show_table
from surgery.support.errors import SurgeryError
from testkit import synthetic
from testkit.gpu_measurements import (
    bandwidth,
    cublas_rate,
    decode_speed,
    logit_error,
    prefill_speed,
    product_bandwidth,
    sweep_rate,
)

LOGIT_TOLERANCE, BANDWIDTH_SHARE, CUBLAS_SHARE = 1e-3, 0.6, 0.7
_ROOT = Path(__file__).parents[1]
_TESTS = ("tests/engine/test_operations.py", "tests/engine/cuda/parity.py")
_TORCH_TOKENS = 1  # it takes a second for each
_WRITERS: dict[str, Callable[..., Path]] = {
    "gemma4-31B-Q4_0": synthetic.gemma4_31b,
    "gemma4-E4B-Q4_0": synthetic.gemma4_e4b,
    "gemma4-E4B-Q8_0": lambda path, **size: synthetic.gemma4_e4b(path, "Q8_0", **size),
    "qwen3-30B-A3B-Q4_K_M": synthetic.qwen3_30b_a3b,
}


class Speeds(NamedTuple):
    """Each is in words, and as a share of the GPU's peak."""

    decode: tuple[str, float]
    prefill: tuple[str, float]
    sweep: tuple[str, float]


def synthetic_file(name: str, folder: Path, blocks: int | None) -> Path:
    path = folder / f"{name}-{blocks or 'all'}-blocks.gguf"
    folder.mkdir(parents=True, exist_ok=True)
    return path if path.exists() else _WRITERS[name](path, **{"blocks": blocks} if blocks else {})


def speeds_of(model: engine.Model, peak_bytes: float, peak_flops: float, **decoding: int) -> Speeds:
    (generated, read), (taken, rate) = decode_speed(model, **decoding), prefill_speed(model)
    swept = sweep_rate(model.network)
    return Speeds(
        (f"{generated:.1f} tok/s", read / peak_bytes),
        (f"{taken:.0f} tok/s", rate / peak_flops),
        (f"{swept / 1e12:.1f} TFLOP/s", swept / peak_flops),
    )


def measure(path: Path, device: dict[str, Any], peaks: tuple[float, float], has_torch: bool) -> bool:
    """Shows a table, and returns whether every target is met. Decoding has one only where the weights bound it."""
    error = logit_error(path, device)
    gc.collect()  # so that the last model's weights leave the device
    ours, theirs = speeds_of(engine.load(path, **device), *peaks), ["", "", ""]
    if has_torch:
        gc.collect()
        on_torch = engine.load(path, "torch:cuda", device_memory=device["device_memory"])
        theirs = [f"{words}, {share:.1%}" for words, share in speeds_of(on_torch, *peaks, tokens=_TORCH_TOKENS)]
    rows = [["logits against the CPU", f"{error:.1e}", "", f"{LOGIT_TOLERANCE:.0e}", _verdict(error, LOGIT_TOLERANCE)]]
    targets = BANDWIDTH_SHARE if "31B" in path.name else 0, CUBLAS_SHARE, CUBLAS_SHARE
    for what, (words, share), other, target in zip(Speeds._fields, ours, theirs, targets, strict=True):
        judged = [f"{target:.0%}", _verdict(target, share)] if target else ["", ""]
        rows.append([what, f"{words}, {share:.1%}", other, *judged])
    show_table([path.stem, "cuda", "torch", "target", ""], rows)
    return all(row[-1] != "MISSED" for row in rows)


def _verdict(lesser: float, greater: float) -> str:
    return "met" if lesser <= greater else "MISSED"


def _torch_has_the_gpu() -> bool:
    try:
        return bool(open_backend("torch:cuda"))
    except SurgeryError as error:
        show(f"PyTorch is left out: {error}")
        return False


@click.command(help=__doc__)
@click.option("--folder", type=click.Path(path_type=Path), default=cache_dir() / "synthetic", help="For the files.")
@click.option("--model", "names", type=click.Choice([*_WRITERS]), multiple=True, default=[*_WRITERS], help="Only this.")
@click.option("--precision", type=click.Choice(PRECISIONS), default="float32", help="Of batches and of cuBLAS.")
@click.option("--device-memory", type=ByteSize(), help="Below a file's size, it measures streaming.")
@click.option("--blocks", type=click.IntRange(1), help="Shorten the models, for a quick run.")
@click.option("--skip-tests", is_flag=True, help="Only measure.")
def main(
    folder: Path, names: list[str], precision: str, device_memory: int | None, blocks: int | None, skip_tests: bool
) -> None:
    device: dict[str, Any] = {"device": "cuda", "device_memory": device_memory, "precision": precision}
    try:
        ops = open_backend(**device)
    except SurgeryError as error:
        raise click.ClickException(str(error)) from error
    show(", ".join(ops.describe().values()))
    if not skip_tests and subprocess.run([sys.executable, "-m", "pytest", *_TESTS], cwd=_ROOT).returncode:
        raise click.ClickException("the parity tests failed, so nothing was measured.")
    has_torch, peaks = precision == "float32" and _torch_has_the_gpu(), (bandwidth(ops), cublas_rate(ops))
    show(f"Shares are of the memory bandwidth, {peaks[0] / 1e9:.0f} GB/s, or of cuBLAS, {peaks[1] / 1e12:.1f} TFLOP/s.")
    shares = (f"{name} {product_bandwidth(ops, name) / peaks[0]:.0%}" for name in DECODERS)
    show(f"A token's products alone: {', '.join(shares)}")
    met = [measure(synthetic_file(name, folder, blocks), device, peaks, has_torch) for name in names]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
