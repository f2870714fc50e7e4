"""The disk that a fit needs while it runs."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ablation.fit.drafts import bytes_drafted
from ablation.fit.inputs import FitInputs, Goal
from ablation.fit.sizes import Structure
from ablation.fit.work import SHARE_OF_PARENT, WorkFolder
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError


def check_disk(inputs: FitInputs, work: WorkFolder, unwritten: Sequence[Goal]) -> None:
    most = inputs.sizes.most(Structure())
    wanted = [(inputs.folder, int(SHARE_OF_PARENT * inputs.parent.file.size) - work.bytes_used())]
    wanted += [
        (goal.out.parent, min(goal.most_bytes or most // 2, most) - bytes_drafted(goal.out)) for goal in unwritten
    ]
    if (inputs.options.behaviour or inputs.task) and inputs.options.presets:  # one at a time is then a file
        wanted.append((inputs.folder, min(max(goal.most_bytes or most // 2 for goal in inputs.goals), most)))
    needed, homes = Counter[int](), dict[int, Path]()
    for folder, size in wanted:
        home = next(place for place in (folder, *folder.resolve().parents) if place.exists())
        homes.setdefault(home.stat().st_dev, home)
        needed[home.stat().st_dev] += max(size, 0)
    for disk, home in homes.items():
        if needed[disk] > (free := shutil.disk_usage(home).free):
            raise SurgeryError(
                f"there is not enough free space for this fit: it needs up to {human_bytes(needed[disk])} on the disk "
                f"of {home.resolve()}, which has {human_bytes(free)}. Free some space, or put -o on another disk."
            )
