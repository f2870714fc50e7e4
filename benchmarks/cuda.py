"""On a GPU: the parity tests, then Gemma 4's shapes against the GPU's own bandwidth and cuBLAS's own rate.

    python -m benchmarks.cuda [--folder DIR] [--precision float32] [--blocks N]

The synthetic files take 31 GB in DIR, and are kept for the next run. The exit status is 1 if a target is missed.
"""

import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import ml_dtypes
import numpy as np

import engine
from ablation.sweep.lockstep import UNCUT, Job, run_job
from ablation.sweep.sizing import flops
from engine.devices import open_backend
from engine.network import Network, Variant
from engine.options import PRECISIONS, ByteSize
from surgery.support.cache import cache_dir
from surgery.support.console import show, show_table
from surgery.support.errors import SurgeryError
from testkit import synthetic

LOGIT_TOLERANCE, BANDWIDTH_SHARE, CUBLAS_SHARE = 1e-3, 0.6, 0.7
_ROOT = Path(__file__).parents[1]
_CTX, _WINDOWS, _CUTS, _TOKENS = 512, 8, 4, 64
_PEER_SIZE = 8192  # a square product at which cuBLAS reaches its best rate


def seconds(ops: Any, work: Callable[[], Any], repeats: int = 3) -> float:
    """The median, after a run that compiles and uploads. A download waits for all that was queued."""
    token, times = ops.empty((1,)), []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        ops.download(token)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def bandwidth(ops: Any) -> float:
    """Bytes read and written a second by the driver's own copy."""
    from cuda.bindings import driver

    source, target = (ops.empty((min(1 << 30, ops.memory_limit() // 2),), np.uint8) for _ in range(2))
    ops.download(source[:1])

    def copy() -> None:
        for _ in range(20):
            (status,) = driver.cuMemcpyDtoD(target.address, source.address, source.nbytes)
            assert status == driver.CUresult.CUDA_SUCCESS, status
        driver.cuCtxSynchronize()

    return 20 * 2 * source.nbytes / seconds(ops, copy)


def cublas_rate(ops: Any, size: int = _PEER_SIZE) -> float:
    """On random values, since a GPU multiplies zeros at a higher clock."""
    dtype = ml_dtypes.bfloat16 if ops.precision == "bfloat16" else np.float32
    a, out = ops.upload(np.random.default_rng(0).standard_normal((size, size)).astype(dtype)), ops.empty((size, size))
    return 10 * 2 * size**3 / seconds(ops, lambda: [ops.device.multiply(a, a, out, ops.precision) for _ in range(10)])


def token_ids(network: Network, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, network.anatomy.vocabulary_size, shape, np.int32)


def logit_error(path: Path, device: dict[str, Any]) -> float:
    """The largest, over a batch and over a token decoded after it, in float32."""
    gpu = engine.load(path, **device | {"precision": "float32"})
    ids = token_ids(gpu.network, 17).tolist()
    expected, session = engine.load(path, "cpu").logits(ids), gpu.session(len(ids))
    session.prefill(ids[:-1])
    return float(np.abs(np.vstack([gpu.logits(ids[:-1]), session.decode(ids[-1])]) - expected).max())


def decode_speed(model: engine.Model, prompt: int = _CTX, tokens: int = _TOKENS) -> tuple[float, float]:
    """Tokens a second, and bytes of weights a second. A table that is only looked up in does not count."""
    network = model.network
    ids, session = token_ids(network, prompt).tolist(), model.session(prompt + 4 * tokens, "f16")
    session.prefill(ids)
    rate = tokens / seconds(network.ops, lambda: [session.decode(ids[0]) for _ in range(tokens)])
    looked_up = {"per_layer_token_embd.weight"} | (
        {"token_embd.weight"} if "output.weight" in network.file.tensors else set()
    )
    return rate, rate * sum(network.file.data(name).nbytes for name in network.file.tensors if name not in looked_up)


def sweep_rate(network: Network, ctx: int = _CTX, windows: int = _WINDOWS) -> float:
    """FLOP/s of one job of a sweep, with its logits and their comparison: cuts spread through the model."""
    steps = [step for step in network.steps if step.kind == "mlp"]
    cut = {f"mlp:{step.block}": step for step in steps[:: max(1, len(steps) // _CUTS)]}
    variants = {name: Variant(frozenset(network.anatomy.check(name))) for name in cut}
    work = flops(network, UNCUT, ctx)
    work += sum(flops(network, variants[name], ctx, network.steps.index(step)) for name, step in cut.items())
    job = Job(list(token_ids(network, windows, ctx)), [variants], ctx, tile_rows=2048)
    return work * windows * ctx / seconds(network.ops, lambda: list(run_job(network, None, job)), repeats=1)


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
    if (
        not skip_tests
        and subprocess.run([sys.executable, "-m", "pytest", "tests/engine/cuda/parity.py"], cwd=_ROOT).returncode
    ):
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
