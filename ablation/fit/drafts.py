"""A file while its tensors are encoded. It waits in a hidden folder beside its output until it is whole."""

from collections.abc import Iterable
from pathlib import Path

from ablation.fit.encoding import Types, changed, fresh_edit
from ablation.fit.sizes import Structure
from engine.network import Network
from surgery.plan import Plan
from surgery.plan.edits import Requantise
from surgery.support import scratch
from surgery.support.atomic import write_json
from surgery.support.hashing import hashed_name
from surgery.support.json_files import read_json
from surgery.writing.draft_file import DraftFile

_FILE, _PROGRESS = "unfinished", "progress.json"


def folder_of(out: Path) -> Path:
    return out.with_name(f".fit-{hashed_name(out.name)}")


def bytes_drafted(out: Path) -> int:
    """What an earlier run has written of it. The file is sparse where it can be."""
    if not (path := folder_of(out) / _FILE).exists():
        return 0
    status = path.stat()
    return min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))


def plan_name(structure: Structure, types: Iterable[tuple[str, str]]) -> str:
    return hashed_name(" ".join([structure.kv_type, *map(str, structure.edits), *map("=".join, sorted(types))]))


class FileInProgress:
    """`identity` stands for all that the bytes depend on beside the plan. The draft of anything else is replaced."""

    def __init__(
        self, parent: Network, folder: Path, planned: Plan, structure: Structure, types: Types, identity: str
    ) -> None:
        self.structure, self.stages, self._folder = structure, 0, folder
        self.types: Types = changed(parent, types)
        self.name = hashed_name(f"{identity} {plan_name(structure, types.items())} {planned.header.hex()}")
        scratch.claim(folder)
        progress, path = folder / _PROGRESS, folder / _FILE
        stored = read_json(progress, "a fit's progress, which may be deleted") if progress.exists() else {}
        if stored.get("plan") == self.name and path.exists() and path.stat().st_size == planned.size:
            self.stages = stored["stages"]
        else:
            progress.unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        self.draft = DraftFile(planned, path)

    def put(self, edit: Requantise) -> None:
        self.draft.put(edit)

    def edit(self, tensor: str) -> Requantise:
        return fresh_edit(tensor, self.types[tensor], self.draft.packed(tensor, self.types[tensor]))

    def finish_stage(self, stages: int) -> None:
        self.draft.sync()
        write_json(self._folder / _PROGRESS, {"plan": self.name, "stages": stages})
        self.stages = stages

    def discard(self) -> None:
        scratch.discard(self._folder)
