"""Observes a text and ranks every block's experts. Observations go to disk, so memory is flat and a run resumes."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ablation.documents.records import BlockWorth
from ablation.experts import choosing, observing
from ablation.study.passes import windows_per_batch
from ablation.sweep.store import window_key
from engine.network import NUMERICS_VERSION, Network
from surgery.support.atomic import write_json
from surgery.support.console import human_bytes, progress
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name
from surgery.support.json_files import read_json

_METHOD = "1"  # part of a saved result's name; a change to the mathematics or to an observation needs a new one


class ExpertRanker:
    """Making one checks the memory, and writes nothing. `weights` has a value for each window."""

    def __init__(
        self, network: Network, windows: Sequence[np.ndarray], weights: Sequence[float], ctx: int, memory: int | None
    ) -> None:
        self._network, self._windows, self._weights, self._ctx = network, windows, weights, ctx
        self._starts = np.cumsum([0, *map(len, windows)]).tolist()
        self._blocks = [step.block for step in observing.routed_steps(network)]
        self._type = observing.observation_type(anatomy := network.anatomy)
        ranking = choosing.CHUNK_BYTES + self._starts[-1] * choosing.token_bytes(anatomy.experts_used)
        self._batch = windows_per_batch(network, ctx, memory, row_bytes=observing.row_bytes(anatomy), fixed=ranking)

    def run(self, folder: Path) -> list[BlockWorth]:
        """The result is kept in `folder`, which no other process may be using."""
        network = self._network
        parts = [_METHOD, network.file.sha256(show_progress=True), network.ops.describe()["precision"]]
        parts += [str(NUMERICS_VERSION), str(self._ctx), *map(window_key, self._windows), *map(str, self._weights)]
        key = hashed_name(" ".join(parts))
        result, scratch = folder / "rankings" / f"{key}.worth", folder / "observations" / key
        if not result.exists():
            worth = self._rank(self._observe(scratch))
            result.parent.mkdir(exist_ok=True)
            write_json(result, worth)
        shutil.rmtree(scratch, ignore_errors=True)
        if scratch.parent.exists() and not any(scratch.parent.iterdir()):
            scratch.parent.rmdir()
        return read_json(result, "the rankings of `ablate experts`, which makes them again once it is deleted")

    def _observe(self, scratch: Path) -> list[Path]:
        """A file for each block, to which every batch is added. The shortest says how far an earlier run came."""
        scratch.mkdir(parents=True, exist_ok=True)
        paths, size = [scratch / f"{block}.observed" for block in self._blocks], self._type.itemsize
        held = min(path.stat().st_size if path.exists() else 0 for path in paths) // size
        done = int(np.searchsorted(self._starts, held, "right")) - 1
        left = self._starts[-1] - self._starts[done]
        if (needed := left * size * len(paths)) > (free := shutil.disk_usage(scratch).free):
            raise SurgeryError(
                f"ranking needs {human_bytes(needed)} of disk for a while, and {scratch.parents[1]} has "
                f"{human_bytes(free)}. Lower --fit-positions, or choose an output on another disk."
            )
        with progress("Observing experts", left * len(paths)) as advance:
            for first in range(done, len(self._windows), self._batch):
                steps = observing.observe(self._network, self._windows[first : first + self._batch], self._ctx)
                for path in paths:
                    observed = next(steps)
                    with path.open("ab") as file:
                        file.truncate(self._starts[first] * size)  # a stopped run may have left part of this batch
                        file.write(observed.tobytes())
                        file.flush()
                        os.fsync(file.fileno())
                    advance(len(observed))
        return paths

    def _rank(self, paths: list[Path]) -> list[BlockWorth]:
        weights, worth = np.repeat(self._weights, np.diff(self._starts)), []
        with progress("Ranking experts", len(paths)) as advance:
            for block, path in zip(self._blocks, paths, strict=True):
                observed = np.asarray(np.memmap(path, self._type, "r"))
                worth.append(choosing.worth(block, observed, weights, self._network.constants.experts))
                advance(1)
        return worth
