"""A file while its tensors are encoded. It waits in a hidden folder beside its output until it is whole."""

from collections.abc import Iterable
from pathlib import Path

from ablation.fit.encoding import Types, fresh_edit
from ablation.fit.sizes import Structure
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
        for other in {*folder.glob("*.json"), *folder.glob("*.part")} - {path, self._progress}:
            other.unlink()
        if self._progress.exists() and path.exists() and path.stat().st_size == planned.size:
            self.stages = read_json(self._progress, "a fit's progress, which may be deleted")["stages"]
        else:
            self._progress.unlink(missing_ok=True)
        self.draft = DraftFile(planned, path)

    def put(self, edit: Requantise) -> None:
        self.draft.put(edit)

    def edit(self, tensor: str) -> Requantise:
        return fresh_edit(tensor, self.types[tensor], self.draft.packed(tensor, self.types[tensor]))

    def finish_stage(self, stages: int) -> None:
        self.draft.sync()
        write_json(self._progress, {"stages": stages})
        self.stages = stages

    def discard(self) -> None:
        scratch.discard(self._folder)
