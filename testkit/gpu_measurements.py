"""What `benchmarks.cuda` measures. The tests take a tiny model through each, so that none breaks unseen."""

import statistics
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import engine
from ablation.sweep.lockstep import SweepJob, run_job
from ablation.sweep.sizing import flops
from engine.backend import Matrix
from engine.network import UNCUT, Network, Variant
from testkit import synthetic

_CTX, _WINDOWS, _CUTS, _TILE_ROWS = 512, 4, 4, 2048
_PROMPT, _TOKENS, _PAIRS = 2048, 64, 6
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
    """Tokens a second, and bytes of weights a second."""
    network = model.network
    ids, session = token_ids(network, prompt).tolist(), model.session(prompt + 4 * tokens, "f16")
    session.prefill(ids)
    rate = tokens / seconds(network.ops, lambda: [session.decode(ids[0]) for _ in range(tokens)])
    return rate, rate * bytes_of_a_token(network)


def bytes_of_a_token(network: Network) -> float:
    """Neither a table that is only looked up in counts, nor the experts that are passed over."""
    file, anatomy = network.file, network.anatomy
    looked_up = {"per_layer_token_embd.weight"} | ({"token_embd.weight"} if "output.weight" in file.tensors else set())
    read = [tensor for name, tensor in file.tensors.items() if name not in looked_up]
    return sum(one.nbytes * (anatomy.experts_used / anatomy.experts if len(one.shape) == 3 else 1) for one in read)


def product_bandwidth(ops: Any, type_name: str, width: int = 4096, hidden: int = 14336) -> float:
    """Bytes a second of one token's products, each waiting for the last. Together they are too large for a cache."""
    data = synthetic.random_matrix(type_name, hidden, width)
    shapes = [(width, data), (hidden, data.reshape(width, -1))] * _PAIRS
    matrices, x = [Matrix(type_name, *shape) for shape in shapes], ops.upload(np.ones((1, width), np.float32))
    replay = ops.capture(lambda ops: reduce(ops.matmul, matrices * _PAIRS, x), "float32")
    return _PAIRS * len(matrices) * data.nbytes / seconds(ops, replay, repeats=9)


def prefill_speed(model: engine.Model, prompt: int = _PROMPT) -> tuple[float, float]:
    """Tokens a second, and FLOP/s. Only the last token gets logits."""
    network = model.network
    ids = token_ids(network, prompt).tolist()
    rate = prompt / seconds(network.ops, lambda: model.session(prompt, "f16").prefill(ids), repeats=1)
    return rate, rate * (flops(network, UNCUT, prompt) - network.head.flops * (1 - 1 / prompt))


def sweep_rate(network: Network, ctx: int = _CTX, windows: int = _WINDOWS) -> float:
    """FLOP/s of one job of a sweep, with its logits and their comparison: cuts spread through the model."""
    steps = [step for step in network.steps if step.kind == "mlp"]
    cut = {f"mlp:{step.block}": step for step in steps[:: max(1, len(steps) // _CUTS)]}
    variants = {name: Variant(frozenset(network.anatomy.check(name))) for name in cut}
    work = flops(network, UNCUT, ctx)
    work += sum(flops(network, variants[name], ctx, network.steps.index(step)) for name, step in cut.items())
    ids, last = list(token_ids(network, windows, ctx)), dict([*variants.items()][-1:])
    list(run_job(network, None, SweepJob(ids[:1], [last], ctx, _TILE_ROWS)))  # compiles and uploads
    started = time.perf_counter()
    list(run_job(network, None, SweepJob(ids, [variants], ctx, _TILE_ROWS)))
    return work * windows * ctx / (time.perf_counter() - started)
