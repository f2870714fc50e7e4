"""The reference's final hidden states, kept on disk so that it runs once however often files are added."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ablation.sweep.lockstep import SweepJob
from ablation.sweep.runner import Finished, Runner
from ablation.sweep.sizing import Sizer
from ablation.sweep.store import Identity, rounds_as_llama_cpp, window_key
from engine.architectures.sublayer import NO_TAP, Tap
from engine.network import UNCUT, Network, guard_files
from surgery.support.atomic import whole_or_nothing
from surgery.support.console import human_bytes, progress, say
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name

FOLDER_NAME = "reference-states"


class ReferenceStates:
    """A file for each window, of float32 [positions, width]. One that is lost or damaged is computed again."""

    def __init__(self, network: Network, ctx: int, folder: Path, identity: Identity) -> None:
        self.network, self._ctx, self._folder = network, ctx, folder / FOLDER_NAME
        values = {name: value for name, (value, _) in identity.items()}
        self._prefix = hashed_name(json.dumps(values, sort_keys=True), 12)

    def fill(self, windows: Sequence[np.ndarray], sizer: Sizer, tap: Tap = NO_TAP) -> None:
        """Compute those that are missing, before any other file is read, so that each is read from the disk once.

        A tap is shown all of them.
        """
        if not (missing := [ids for ids in windows if tap is not NO_TAP or not self._path(ids).exists()]):
            return
        self._folder.mkdir(exist_ok=True)
        positions = sum(map(len, missing))
        needed, free = 4 * positions * self.network.anatomy.width, shutil.disk_usage(self._folder).free
        if needed > free:
            raise SurgeryError(
                f"the reference's hidden states need {human_bytes(needed)} in {self._folder}, and the disk has "
                f"{human_bytes(free)}. Free some space, lower --positions or choose another --out."
            )
        how = "as llama.cpp rounds" if rounds_as_llama_cpp(self.network.ops.describe()) else "exactly"
        say(f"Running the reference {how}. Its hidden states take {human_bytes(needed)} in {self._folder}.")
        with progress("Running the reference", positions) as advance:
            while missing:
                batch = missing[: sizer.shape(1)[0]]
                try:
                    self._compute(batch, tap)
                except MemoryError:
                    sizer = sizer.halved()
                    continue
                del missing[: len(batch)]
                advance(sum(map(len, batch)))

    def of(self, windows: Sequence[np.ndarray]) -> np.ndarray:
        """The windows' states, one after another."""
        return np.concatenate([self._read(ids) for ids in windows])

    def _read(self, ids: np.ndarray) -> np.ndarray:
        try:
            with self._path(ids).open("rb") as file:
                return np.load(file)["x"]  # an archive, for its checksum
        except (OSError, EOFError, ValueError, KeyError, BadZipFile):
            say(f"{self._path(ids)} is lost or damaged, so the reference runs on that window again.")
            return self._compute([ids])

    def _compute(self, windows: Sequence[np.ndarray], tap: Tap = NO_TAP) -> np.ndarray:
        network = self.network
        with guard_files(network):
            x = network.forward(network.batch(windows, self._ctx), UNCUT, {}, tap=tap).x
            network.head.show_input(network.ops, x, tap)
            states = network.ops.download(x)
        if not np.isfinite(states).all():
            raise SurgeryError(
                f"{network.file.path.name} gives logits that are not finite, so nothing can be measured against it."
            )
        self._folder.mkdir(exist_ok=True)
        for ids, state in zip(windows, np.split(states, np.cumsum(list(map(len, windows)))[:-1]), strict=True):
            with whole_or_nothing(self._path(ids), sync=False) as partial, partial.open("wb") as file:
                np.savez(file, x=state)
        return states

    def _path(self, ids: np.ndarray) -> Path:
        return self._folder / f"{self._prefix}-{window_key(ids)}.npz"


@dataclass(frozen=True)
class WithStates:
    """A runner that need not run the reference."""

    runner: Runner
    states: ReferenceStates

    def capacity(self, ids: np.ndarray, ctx: int) -> tuple[str, int, float, int]:
        return self.runner.capacity(ids, ctx)

    def run(self, jobs: Sequence[SweepJob]) -> Iterator[Finished]:
        return self.runner.run([replace(job, reference_state=self.states.of(job.windows)) for job in jobs])
