"""The disk that a fit needs while it runs."""

import shutil
from collections.abc import Sequence

from ablation.fit.calibration import disk_needed
from ablation.fit.inputs import FitInputs, Goal
from ablation.fit.sizes import Structure
from ablation.fit.work import WorkFolder
from surgery.provenance.removal import check_output
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

_PROBE_BITS = 4.5
_ENCODED_PER_FILE = 1.6  # the file's own tensors, and those of the plans that it races


def check_disk(inputs: FitInputs, work: WorkFolder, unwritten: Sequence[Goal]) -> None:
    folder, most = inputs.folder, inputs.sizes.most(Structure())

    def size(goal: Goal) -> int:
        return min(goal.limit or most // 2, most)

    files, outputs = [size(goal) for goal in inputs.goals], sum(map(size, unwritten))
    probes = sum(inputs.sizes.layout(Structure()).weights.values()) * _PROBE_BITS / 8
    needed = disk_needed(inputs.parent, work.span) + probes + _ENCODED_PER_FILE * sum(files)
    if inputs.options.presets:
        needed += max(files)
    needed -= sum(file.stat().st_size for file in work.path.rglob("*.npy"))
    home = next(place for place in (folder, *folder.resolve().parents) if place.exists())
    if home.stat().st_dev == inputs.goals[0].out.resolve().parent.stat().st_dev:
        needed += outputs
    if needed > (free := shutil.disk_usage(home).free):
        raise SurgeryError(
            f"there is not enough free space for this fit: it needs up to {human_bytes(needed)} while it runs, and "
            f"the disk of {folder} has {human_bytes(free)}. Free some space, or put --folder on another disk."
        )
    if unwritten:
        check_output(inputs.parent.file, unwritten[0].out, outputs)
