"""Where a sweep's jobs are computed."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from ablation.sweep.lockstep import Outcome, SweepJob, run_job
from ablation.sweep.sizing import default_memory, measure_speed
from engine.network import Network

Finished = tuple[int, list[Outcome], dict[str, str]]  # the job's index, some of its outcomes, and the back end used


class Runner(Protocol):
    def capacity(self, ids: np.ndarray, ctx: int) -> tuple[str, int, float, int]:
        """The back end's name; one worker's free bytes, and its FLOP/s on this window; and the number of workers."""

    def run(self, jobs: Sequence[SweepJob]) -> Iterator[Finished]:
        """Every group of every job, in any order."""


class LocalRunner:
    def __init__(self, network: Network, reference: Network | None = None) -> None:
        self.network, self.reference = network, reference

    def check_unchanged(self) -> None:
        for network in filter(None, (self.network, self.reference)):
            network.file.check_unchanged()

    def capacity(self, ids: np.ndarray, ctx: int) -> tuple[str, int, float, int]:
        return self.network.ops.name, default_memory(self.network), measure_speed(self.network, ids, ctx), 1

    def run(self, jobs: Sequence[SweepJob]) -> Iterator[Finished]:
        for index, job in enumerate(jobs):
            for outcomes in run_job(self.network, self.reference, job):
                yield index, outcomes, self.network.ops.describe()
