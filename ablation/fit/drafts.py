"""A file while its tensors are encoded. It waits in a hidden folder beside its output until it is whole."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ablation.fit.encoding import Types, fresh_edit
from ablation.fit.sizes import Structure
from ablation.fit.work import read_arrays, write_arrays
from surgery.plan import Plan
from surgery.plan.edits import Requantise
from surgery.support import scratch
from surgery.support.atomic import write_json
from surgery.support.hashing import hashed_name
from surgery.support.json_files import read_json
from surgery.writing.draft_file import DraftFile


def folder_of(out: Path) -> Path:
    return out.with_name(f".fit-{hashed_name(out.name)}")


def bytes_drafted(out: Path) -> int:
    """What an earlier run has written of it. The file is sparse where it can be."""
    found = (path.stat() for path in folder_of(out).glob("*.part"))
    return sum(min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size)) for status in found)


def plan_name(structure: Structure, types: Iterable[tuple[str, str]]) -> str:
    return hashed_name(" ".join([structure.kv_type, *map(str, structure.edits), *map("=".join, sorted(types))]))


class FileInProgress:
    """`identity` stands for all that the bytes depend on beside the plan. The draft of anything else is replaced."""

    def __init__(self, folder: Path, planned: Plan, structure: Structure, types: Types, identity: str) -> None:
        self.structure, self.types, self.stages, self._folder = structure, types, 0, folder
        self.name = hashed_name(f"{identity} {plan_name(structure, types.items())} {planned.header.hex()}")
        scratch.claim(folder)
        # Named by the plan, so that another fit to the same output can never write into this one's file.
        path, self._progress = folder / f"{self.name}.part", folder / f"{self.name}.json"
        goes_on = self._progress.exists() and path.exists() and path.stat().st_size == planned.size
        if goes_on:
            self.stages = read_json(self._progress, "a fit's progress, which may be deleted")["stages"]
        for other in [found for kind in ("json", "npz", "part") for found in folder.glob(f"*.{kind}")]:
            if not (goes_on and other.name.startswith(self.name)):
                other.unlink()
        self.draft = DraftFile(planned, path)

    def put(self, edit: Requantise) -> None:
        self.draft.put(edit)

    def edit(self, tensor: str) -> Requantise:
        return fresh_edit(tensor, self.types[tensor], self.draft.packed(tensor, self.types[tensor]))

    def finish_stage(self, stages: int) -> None:
        self.draft.sync()
        write_json(self._progress, {"stages": stages})
        self.stages = stages

    def keep(self, note: str, arrays: Mapping[str, Any]) -> None:
        """For as long as the draft lasts."""
        write_arrays(self._folder / f"{self.name}-{note}.npz", arrays)

    def recall(self, note: str) -> dict[str, np.ndarray]:
        path = self._folder / f"{self.name}-{note}.npz"
        return read_arrays(path, "its folder") if path.exists() else {}

    def rewrite(self, tensors: Sequence[str], anew: Callable[[str], Requantise]) -> None:
        """Exactly once for each, however often it is stopped. New bytes depend on the old, so they are kept first."""
        last = self.recall("rewritten")
        if last:
            tensor = tensors[int(last["number"])]
            self.put(fresh_edit(tensor, self.types[tensor], last["packed"]))
        for number in range(int(last.get("number", -1)) + 1, len(tensors)):
            edit = anew(tensors[number])
            self.draft.sync()
            self.keep("rewritten", {"number": number, "packed": edit.packed})
            self.put(edit)

    def discard(self) -> None:
        scratch.discard(self._folder)
