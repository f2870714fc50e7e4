"""Spreads a sweep's jobs, or a fit's tasks, over a Dask cluster. Each worker has its own copy of the models."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ablation.settings import Settings
from ablation.sweep.lockstep import Outcome, SweepJob
from ablation.sweep.runner import Finished, LocalRunner
from engine.devices import open_backend
from engine.network import NUMERICS_VERSION, Network
from surgery.model_file import ModelFile
from surgery.sources.locate import open_model
from surgery.support.console import say
from surgery.support.errors import SurgeryError

MODELS_VARIABLE = "GGUF_SURGERY_MODELS"
_CONNECT_SECONDS = 10
_one_job_at_a_time = threading.Lock()  # a job uses all of a worker's cores and its share of memory


@dataclass(frozen=True)
class _Assignment:
    """What a worker must have open."""

    version: str
    models: tuple[tuple[str, str], ...]  # the path here and the SHA-256, of the model and then of any reference
    device: tuple[tuple[str, Any], ...]
    workers: tuple[str, ...] = ()  # their addresses; those of one machine take its GPUs in turn


@contextmanager
def connect(settings: Settings, networks: Sequence[Network], prefer_torch: bool = False) -> Iterator["ClusterRunner"]:
    try:
        import distributed
    except ImportError:
        raise SurgeryError('--scheduler needs Dask. Install the cluster extra: pip install ".[cluster]"') from None
    try:
        client = distributed.Client(settings.scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SurgeryError(
            f"cannot reach a Dask scheduler at {settings.scheduler}. Start one with `dask scheduler`."
        ) from error
    if not client.nthreads():
        # Dask counts mapped weights as memory in use, and would pause or kill a worker for them.
        say("Waiting for a worker: start one with `dask worker ADDRESS --nthreads 1 --memory-limit 0`.")
        client.wait_for_workers(1)
    activations = networks[0].ops.describe().get("activations", "float32")
    assignment = _Assignment(
        _release(),
        tuple((str(network.file.location.absolute()), network.file.sha256()) for network in networks),
        (
            ("device", settings.device),
            ("activations", activations),
            *settings.device_options.items(),
            ("prefer_torch", prefer_torch),
        ),
        tuple(sorted(client.nthreads())),
    )
    with client:
        try:
            yield ClusterRunner(client, assignment)
        except (
            distributed.KilledWorker,
            distributed.client.FutureCancelledError,
            distributed.comm.CommClosedError,
        ) as error:
            raise SurgeryError(
                f"the cluster could not go on ({type(error).__name__}). What was finished is saved, and the same "
                "command resumes; if workers ran out of memory, lower --memory."
            ) from error


class ClusterRunner:
    def __init__(self, client: Any, assignment: _Assignment) -> None:
        self._client, self._assignment = client, assignment

    def count_workers(self) -> int:
        return max(1, len(self._client.nthreads()))

    def all_have(self, path: Path) -> bool:
        return all(self._client.run(lambda wanted: _own_path(wanted).exists(), path.absolute()).values())

    def map(self, function: Callable[[LocalRunner, Any], Any], tasks: Iterable[Any]) -> list[Any]:
        """The function is given a worker's own models. The scheduler gives a lost worker's tasks to another."""
        from distributed import as_completed

        pending = {
            self._client.submit(_call, self._assignment, function, t, pure=False): i for i, t in enumerate(tasks)
        }
        # Each is fetched at once, or it would be lost with its worker too.
        found = {pending[future]: future.result() for future in as_completed(list(pending), loop=self._client.loop)}
        return [found[index] for index in sorted(found)]

    def capacity(self, ids: np.ndarray, ctx: int) -> tuple[str, int, float, int]:
        """That of the weakest worker, so that any job can go anywhere. Every worker checks its copy of the model."""
        asked = [
            self._client.submit(
                _capacity, self._assignment, ids, ctx, workers=[worker], allow_other_workers=True, pure=False
            )
            for worker in self._client.nthreads()
        ]
        backends, memories, speeds, _ = zip(*(future.result() for future in asked), strict=True)
        return min(backends), min(memories), min(speeds), len(asked)

    def run(self, jobs: Sequence[SweepJob]) -> Iterator[Finished]:
        """The scheduler gives a lost worker's pieces to another."""
        from distributed import as_completed

        shares = -(-len(self._client.nthreads()) // sum(len(job.groups) for job in jobs)) or 1
        pending = {
            self._client.submit(_compute, self._assignment, replace(job, groups=[dict(rows)]), pure=False): index
            for index, job in enumerate(jobs)
            for group in job.groups
            for share in range(shares)  # with too few groups to go round, their rows are dealt out
            if (rows := list(group.items())[share::shares])
        }
        for future in as_completed(list(pending), loop=self._client.loop):
            outcomes, runtime = future.result()
            yield pending.pop(future), outcomes, runtime


def _release() -> str:
    return f"{metadata.version('gguf-surgery')} (numerics {NUMERICS_VERSION})"


def _capacity(assignment: _Assignment, ids: np.ndarray, ctx: int) -> tuple[str, int, float, int]:
    with _one_job_at_a_time:
        try:
            _open(assignment).check_unchanged()
        except SurgeryError:  # a worker outlives a run, and the model may have been put back since
            _open.cache_clear()
        return _open(assignment).capacity(ids, ctx)


def _compute(assignment: _Assignment, job: SweepJob) -> tuple[list[Outcome], dict[str, str]]:
    with _one_job_at_a_time:
        ((_, outcomes, runtime),) = _open(assignment).run([job])
    return outcomes, runtime


def _call(assignment: _Assignment, function: Callable[[LocalRunner, Any], Any], task: Any) -> Any:
    with _one_job_at_a_time:
        return function(_open(assignment), task)


@lru_cache(maxsize=1)
def _open(assignment: _Assignment) -> LocalRunner:
    if (version := _release()) != assignment.version:
        raise SurgeryError(
            f"a worker has gguf-surgery {version}, and this machine {assignment.version}. Install the same on all."
        )
    ops = open_backend(**dict(assignment.device), rank=_rank(assignment.workers))
    network, *reference = (Network(_own_copy(Path(path), sha256), ops) for path, sha256 in assignment.models)
    return LocalRunner(network, *reference)


def _rank(workers: Sequence[str]) -> int:
    from distributed import get_worker

    if len(workers) < 2:
        return 0
    own = get_worker().address
    return sum(other < own and other.rpartition(":")[0] == own.rpartition(":")[0] for other in workers)


def _own_path(path: Path) -> Path:
    return Path(folder, path.name) if (folder := os.environ.get(MODELS_VARIABLE)) else path


def _own_copy(path: Path, sha256: str) -> ModelFile:
    path = _own_path(path)
    advice = f"Copy the model there, or set {MODELS_VARIABLE} on that worker to the folder that holds it."
    if not path.exists():
        raise SurgeryError(f"a worker has no {path}. {advice}")
    file = open_model(path).known_as([sha256])
    if file.sha256() != sha256:
        raise SurgeryError(
            f"a worker's {path} is another model: its SHA-256 is {file.sha256()[:12]}, not {sha256[:12]}. {advice}"
        )
    return file
