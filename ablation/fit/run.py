"""What surrounds a fit: the refusals before any work, one process at a time in its folder, and the clean-up."""

import json

from filelock import FileLock, Timeout

from ablation.documents.fit import FitDocument
from ablation.fit.calibration import SPANS, longest_span
from ablation.fit.disk import check_disk
from ablation.fit.encodings import METHOD, platform_of
from ablation.fit.inputs import FitInputs
from ablation.fit.method import fit
from ablation.fit.results import Results
from ablation.fit.work import PREFIX, WorkFolder
from ablation.measuring.envelopes import remove_quotes
from ablation.sweep.store import window_key
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name


def run_fit(inputs: FitInputs) -> FitDocument:
    """Do what is left of it, and return fit.json."""
    results, work = Results(inputs), work_folder(inputs)
    if not results.is_finished:
        check_disk(inputs, work, results.unwritten)
    inputs.folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(inputs.folder / ".ablate-fit.lock", timeout=0):
            document = _finish(inputs, work)
    except Timeout:
        raise SurgeryError(
            f"another fit is running in {inputs.folder}. Wait for it to end, or give another --folder."
        ) from None
    warn(warning for warning in document["warnings"] if warning not in results.earlier_warnings)
    return document


def _finish(inputs: FitInputs, work: WorkFolder) -> FitDocument:
    results, text = Results(inputs), inputs.text  # read again, now that no other fit can add to them
    if results.is_finished:
        say(f"This fit is finished already, as {results.path} records.")
        document = results.document
    else:
        say(
            f"Calibrating on {text.calibration.positions:,} positions, choosing on {text.select.positions:,} others, "
            f"and proving on {text.held_out.windows.positions:,} more. The same command resumes."
        )
        work.claim()
        document = fit(inputs, work, results)
    if not inputs.study.settings.passages:
        for goal in inputs.goals:
            remove_quotes(goal.out)
    if not inputs.options.keep_work:
        work.discard()
    for other in work.others():
        say(f"{other} holds the work of another fit. Delete it, unless that fit is to go on.")
    return document


def work_folder(inputs: FitInputs) -> WorkFolder:
    """An earlier run's span is kept, though more or less memory be free now."""
    windows = inputs.text.calibration
    measured = [value for value, _ in inputs.study.identity().values()]
    identity = json.dumps([METHOD, measured, platform_of(inputs.parent), [window_key(w.ids) for w in windows]])

    def with_span(span: int) -> WorkFolder:
        return WorkFolder(inputs.folder / (PREFIX + hashed_name(f"{identity}{span}")), span)

    longest = longest_span(inputs.parent, windows.positions, windows.ctx, inputs.memory)
    allowed = (with_span(span) for span in SPANS if span <= longest or not inputs.study.settings.memory)
    return next((work for work in allowed if work.path.exists()), with_span(longest))
