"""What surrounds a fit: the refusals before any work, one process at a time in its folder, and the clean-up."""

from filelock import FileLock, Timeout

from ablation.documents.fit import FitDocument
from ablation.fit.disk import check_disk
from ablation.fit.farm import open_farm
from ablation.fit.inputs import FitInputs
from ablation.fit.method import fit
from ablation.fit.results import Results
from ablation.fit.work import WorkFolder
from ablation.fit.workplace import bench_of, work_folder
from ablation.measuring.envelopes import remove_quotes
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError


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
            f"and proving on {text.held_out.windows.scored_positions:,} more. The same command resumes."
        )
        work.claim()
        with open_farm(bench_of(inputs, work), inputs.study.settings) as farm:
            document = fit(inputs, results, farm, work)
    if not inputs.study.settings.passages:
        for goal in inputs.goals:
            remove_quotes(goal.out)
    if not inputs.options.keep_work:
        work.discard()
    for other in work.others():
        say(f"{other} holds the work of another fit. Delete it, unless that fit is to go on.")
    return document
