"""Times one model's prefill and decode, and watches its memory."""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Annotated, Any

import numpy as np
import psutil
from typing_extensions import TypedDict

import engine
from surgery.provenance.results import Count
from surgery.support.validation import CheckedAs, Spec, one_of


class _BenchRuntime(TypedDict):
    backend: str
    kv_type: str
    activations: str


class Speeds(TypedDict):
    name: str
    runtime: Annotated[dict[str, str], CheckedAs(_BenchRuntime)]
    prompt_tokens: Count
    tokens: Count
    prefill_tokens_per_second: Annotated[float, Spec(gt=0)]
    decode_tokens_per_second: Annotated[float, Spec(gt=0)]
    file_bytes: Count
    memory_bytes: Annotated[Count, Spec("The peak, beyond the mapped file.")]
    kv_bytes: Count


class BenchDocument(TypedDict):
    """What `gguf-engine bench --json` prints."""

    schema_version: Annotated[str, one_of("gguf-surgery.bench.v1")]
    models: list[Speeds]


def private_memory() -> int:
    """This process's resident bytes, less those of mapped files where the system tells them apart."""
    memory = psutil.Process().memory_info()
    return getattr(memory, "private", memory.rss - getattr(memory, "shared", 0))


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Yields a list whose one item is the peak of `private_memory`, sampled every 10 ms."""
    peak, done = [private_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], private_memory())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def measure(
    path: str | None,
    device: dict[str, Any],
    *,
    prompt_tokens: int,
    tokens: int,
    repeats: int,
    kv_type: str,
    activations: str,
    force: bool,
) -> Speeds:
    """A prompt that the model's context cannot hold beside the decoded tokens is shortened."""
    model = engine.load(path, force=force, **device)
    network = model.network
    prompt_tokens = max(1, min(prompt_tokens, network.context_length - tokens - 1))
    ids = np.random.default_rng(0).integers(0, network.anatomy.vocabulary_size, prompt_tokens + 1 + tokens).tolist()

    def once() -> tuple[float, float, int]:
        session = model.session(len(ids), kv_type, activations)
        started = time.perf_counter()
        session.prefill(ids[:prompt_tokens])
        prefill_seconds = time.perf_counter() - started
        session.decode(ids[prompt_tokens])  # records the step
        started = time.perf_counter()
        for token in ids[prompt_tokens + 1 :]:
            session.decode(token)
        return prompt_tokens / prefill_seconds, tokens / (time.perf_counter() - started), session.kv_bytes

    with watching_memory() as peak:  # untimed: it also compiles the kernels and reads the file in
        kv_bytes = once()[2]
    prefill, decode, _ = zip(*(once() for _ in range(repeats)), strict=True)
    return {
        "name": network.file.path.name,
        "runtime": network.ops.describe() | {"kv_type": kv_type, "activations": activations},
        "prompt_tokens": prompt_tokens,
        "tokens": tokens,
        "prefill_tokens_per_second": statistics.median(prefill),
        "decode_tokens_per_second": statistics.median(decode),
        "file_bytes": network.file.size,
        "memory_bytes": peak[0],
        "kv_bytes": kv_bytes,
    }


def measure_apart(path: str | None, device: dict[str, Any], **settings: Any) -> Speeds:
    """`measure` in a process of its own, so that one model's memory is not counted against the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, path, device, **settings).result()
