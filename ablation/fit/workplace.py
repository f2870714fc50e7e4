"""A fit's work folder, and what its tasks find on this machine."""

import json

from ablation.fit.effort import EFFORTS
from ablation.fit.encoding import METHOD, platform_of
from ablation.fit.farm import Bench
from ablation.fit.inputs import FitInputs
from ablation.fit.resources import SPANS, Needs
from ablation.fit.work import PREFIX, SHARE_OF_PARENT, WorkFolder
from ablation.sweep.store import window_key
from engine.devices import has_gradients
from surgery.support.hashing import hashed_name

_SHARE_FOR_STREAMS = 0.8  # of the work disk; the rest is for what is saved after them


def needs_of(inputs: FitInputs) -> Needs:
    windows = inputs.text.calibration
    follows_child, folds = EFFORTS[inputs.options.effort].follows_child, "folds" in inputs.options.levers
    return Needs(inputs.parent, windows.positions, windows.ctx, follows_child, folds)


def uses_gradients(inputs: FitInputs) -> bool:
    return inputs.options.gradients and has_gradients()


def work_room(parent_bytes: int) -> int:
    return int(_SHARE_FOR_STREAMS * SHARE_OF_PARENT * parent_bytes)


def work_folder(inputs: FitInputs) -> WorkFolder:
    """An earlier run's span is kept, though more or less memory be free now."""
    measured = [value for value, _ in inputs.study.identity().values()]
    texts = [[window_key(window.ids) for window in part] for part in (inputs.text.calibration, inputs.text.select)]
    method = [METHOD, inputs.options.effort, uses_gradients(inputs), platform_of(inputs.parent)]
    identity, room = json.dumps([method, measured, texts]), work_room(inputs.parent.file.size)

    def with_span(span: int) -> WorkFolder:
        return WorkFolder(inputs.folder / (PREFIX + hashed_name(f"{identity}{span}")), span, room)

    longest = needs_of(inputs).span_in(inputs.memory)
    allowed = (with_span(span) for span in SPANS if span <= longest or not inputs.options.memory)
    return next((work for work in allowed if work.path.exists()), with_span(longest))


def bench_of(inputs: FitInputs, work: WorkFolder) -> Bench:
    study, memory = inputs.study, inputs.memory
    threads = needs_of(inputs).threads(work.span, memory)
    return Bench(inputs.parent, study.network, study.reference or study.network, memory, threads, work)
