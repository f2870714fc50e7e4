"""The windows that every file of a comparison is scored on."""

import os
from collections.abc import Iterable
from pathlib import Path

from ablation.comparing.files import ComparedFile
from ablation.study.ownership import not_ours
from ablation.sweep import store
from ablation.windows import Windows
from surgery.support.atomic import whole_or_nothing

FILE_NAME = "left-out.fingerprints"


def check_left_out(folder: Path) -> None:
    """Ours is only ever written beside a store."""
    if os.path.lexists(folder / FILE_NAME) and not (folder / store.FILE_NAME).exists():
        raise not_ours(folder / FILE_NAME)


def common_text(
    windows: Windows, positions: int | None, files: Iterable[ComparedFile], folder: Path, is_settled: bool
) -> Windows:
    """Without the text that any file's cuts were chosen on, so long as half of the sample is left.

    Once results are stored the choice `is_settled`, since other text would mean running every file again.
    """
    path = folder / FILE_NAME
    if is_settled:
        left_out = path.read_text("ascii", "replace").split() if path.exists() else []
    else:
        left_out, least = [], windows.take(positions).positions / 2
        for fingerprints in sorted({file.exposure.fingerprints for file in files} - {()}):
            if windows.without(*left_out, *fingerprints).positions >= least:
                left_out += fingerprints
        with whole_or_nothing(path) as partial:
            partial.write_text("".join(f"{fingerprint}\n" for fingerprint in left_out), "ascii")
    unseen = windows.without(*left_out)
    return unseen.take(positions and min(positions, unseen.positions))
