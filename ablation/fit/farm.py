"""Where a fit's tasks run: on this machine, or on the workers of a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from ablation.fit.work import WorkFolder
from ablation.settings import Settings
from ablation.sweep.cluster import ClusterRunner, connect
from ablation.sweep.runner import LocalRunner
from ablation.sweep.sizing import default_memory
from engine.backend import Matrix
from engine.encoding.encoder import Encoder, Encoding
from engine.encoding.hessians import HostFactors
from engine.encoding.host import HostEncoder
from engine.encoding.opening import open_encoder
from engine.encoding.tensor import TILE_ROWS, encode
from engine.encoding.waves import within
from engine.encoding.workers import Each, runs, workers
from engine.network import Network
from engine.options import FASTEST

Result = TypeVar("Result")


@dataclass(frozen=True)
class Bench:
    """What a task finds on the machine that runs it."""

    parent: Network  # on the fast path
    rounding: Network  # the same, rounding as llama.cpp does
    reference: Network  # what files are measured against, rounding likewise
    memory: int
    threads: int | None = None
    work: WorkFolder | None = None  # a worker keeps none

    def encoder(self) -> AbstractContextManager[Encoder]:
        return open_encoder(self.parent.ops, self.threads)


@dataclass(frozen=True)
class Farm:
    """A task's result does not depend on where it runs, among machines of one platform."""

    here: Bench
    cluster: ClusterRunner | None = None
    worker_memory: int | None = None

    @property
    def workers(self) -> int:
        return self.cluster.count_workers() if self.cluster else 1

    def run(self, tasks: Sequence[Callable[[Bench], Result]]) -> Iterator[Result]:
        """In order. Here, each runs only when its result is asked for."""
        if not self.cluster:
            return (task(self.here) for task in tasks)
        return iter(self.cluster.map(partial(_on_worker, memory=self.worker_memory), tasks))

    @contextmanager
    def encoder(self) -> Iterator[Encoder]:
        """One on a GPU is faster than sending matrices away."""
        with self.here.encoder() as encoder, workers(self.here.threads) as each:
            is_spread = self.cluster and isinstance(encoder, HostEncoder)
            yield _SpreadEncoder(self, each) if is_spread else encoder


@contextmanager
def open_farm(here: Bench, settings: Settings) -> Iterator[Farm]:
    if not settings.scheduler:
        yield Farm(here)
        return
    networks = [here.rounding] if here.reference is here.rounding else [here.rounding, here.reference]
    with connect(settings, networks, prefer_torch=True) as cluster:
        yield Farm(here, cluster, settings.memory)


def _on_worker(runner: LocalRunner, task: Callable[[Bench], Result], memory: int | None) -> Result:
    rounding = runner.network
    parent = Network(rounding.source, rounding.ops.with_activations(FASTEST))
    return task(Bench(parent, rounding, runner.reference or rounding, memory or default_memory(parent)))


class _SpreadEncoder(HostEncoder):
    """Hessians are summed here, and each worker rounds a share of every matrix: some experts, or some tiles."""

    def __init__(self, farm: Farm, each: Each) -> None:
        super().__init__(farm.here.parent.ops, each)
        self._farm = farm

    def encode(self, encodings: Sequence[Encoding], tries: int) -> list[np.ndarray]:
        count = self._farm.workers
        shares = [list(_shares(encoding, count)) for encoding in encodings]
        found = self._farm.run([partial(_encode_share, share, tries) for parts in shares for share in parts])
        return [np.concatenate([next(found) for _ in parts]) for parts in shares]


def _shares(encoding: Encoding, count: int) -> Iterator[Encoding]:
    matrix, factors = encoding.matrix, encoding.factors
    is_stacked = matrix.data.ndim == 3
    unit = 1 if is_stacked else TILE_ROWS
    for part in runs(len(matrix.data), -(-len(matrix.data) // (unit * count)) * unit):
        own: HostFactors | None = factors
        if factors and is_stacked:
            own = factors[part] if len(factors) > 1 else factors
        elif factors:
            own = [[span if span.pull is None else replace(span, pull=span.pull[part]) for span in factors[0]]]
        waves = within(encoding.waves, part) if encoding.waves and not is_stacked else encoding.waves
        rows = Matrix(matrix.type_name, matrix.columns, np.array(matrix.data[part]))
        yield Encoding(rows, encoding.type_name, own, waves)


def _encode_share(share: Encoding, tries: int, bench: Bench) -> np.ndarray:
    with workers() as each:
        return encode([share], tries, each)[0]
