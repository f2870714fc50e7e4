"""Which files have their scales trained, whether that is kept, and how it goes on after a kill."""

import math
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from ablation.documents.encoding import TrainingRecord
from ablation.fit import checkpoints
from ablation.fit.drafts import FileInProgress
from ablation.fit.inputs import FitInputs
from ablation.fit.resources import training_rows
from ablation.fit.text import CHECKED_POSITIONS
from ablation.fit.training import Descent, Teacher, rate_for, with_factors
from ablation.fit.work import WorkFolder
from ablation.sweep.store import window_key
from surgery.support.console import say

LEAST_KLD = 0.15  # below it the gain is within the noise
_ARRAYS = ("logs", "squares")


def tune(inputs: FitInputs, files: Sequence[FileInProgress], work: WorkFolder) -> list[TrainingRecord | None]:
    """For each file. None if its scales stay as they were encoded."""
    parent, text = inputs.parent, inputs.text.training
    rows = work.once("training.json", lambda: training_rows(parent, text.positions, text.ctx, inputs.memory))
    if not rows:
        say("There is too little memory to train scales, which brings a small file closer. Raise --memory for that.")
        return [None] * len(files)
    select = inputs.text.select.take(min(CHECKED_POSITIONS, inputs.text.select.positions))
    teacher, judge = (Teacher(parent, [window.ids for window in part], text.ctx, rows) for part in (text, select))

    def tuned(file: FileInProgress) -> TrainingRecord | None:
        saved = file.recall("training")
        before = float(saved["before"]) if saved else judge.kld(file, {})
        if not LEAST_KLD <= before < math.inf:
            return None
        descent = _restored(saved) if saved else Descent.start(parent, file, rate_for(before))
        after = float(saved["after"]) if "after" in saved else _train(file, descent, before, teacher, judge)
        if not after < before:
            return None
        file.rewrite(list(descent.logs), partial(with_factors, file, logs=descent.logs))
        say(f"Training the scales took a KLD of {before:.3f} on selection text to {after:.3f}.")
        return TrainingRecord(windows=[window_key(window.ids) for window in text], rows=rows, rate=descent.rate)

    return [tuned(file) for file in files]


def _train(file: FileInProgress, descent: Descent, before: float, teacher: Teacher, judge: Teacher) -> float:
    """The KLD afterwards."""
    if not descent.logs:
        return before
    kept = time.monotonic()
    for _ in teacher.teach(file, descent):
        if time.monotonic() - kept >= checkpoints.SECONDS_BETWEEN_SAVES:
            file.keep("training", _stored(descent, _ARRAYS) | {"before": before})
            kept = time.monotonic()
    after = judge.kld(file, descent.logs)
    file.keep("training", _stored(descent, ["logs"]) | {"before": before, "after": after})
    return after


def _stored(descent: Descent, kinds: Sequence[str]) -> dict[str, np.ndarray | float]:
    arrays = {f"{kind}/{name}": values for kind in kinds for name, values in getattr(descent, kind).items()}
    return arrays | {"rate": descent.rate, "taken": descent.taken}


def _restored(saved: dict[str, np.ndarray]) -> Descent:
    logs, squares = (
        {key.partition("/")[2]: values for key, values in saved.items() if key.startswith(f"{kind}/")}
        for kind in _ARRAYS
    )
    return Descent(float(saved["rate"]), logs, squares, int(saved["taken"]))
