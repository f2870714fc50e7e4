"""Where a fit's files go, and what each of a ladder's is called."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ablation.documents.fit import FitDocument, GoalRecord
from ablation.fit.options import FitOptions
from surgery.model_file import ModelFile
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, validate


def output_of(options: FitOptions, file: ModelFile) -> Path:
    return Path(options.out or f"{file.stem}-fitted.gguf")


def results_folder(options: FitOptions, out: Path) -> Path:
    return Path(options.folder or out.parent / f"{out.stem}-fit")


def output_paths(options: FitOptions, out: Path) -> list[Path]:
    """For each goal. A ladder's files have their sizes in their names, and keep those names as it grows."""
    goals, earlier = options.goals, _earlier(results_folder(options, out) / "fit.json", out.parent)
    rungs = {name: goal for name, goal in earlier.items() if name.startswith(f"{out.stem}-")}
    if len(goals) == 1 and not _joins_ladder(options, earlier.get(out.name), bool(rungs)):
        return [out]
    names = []
    for goal, ending in zip(goals, _endings(goals), strict=True):
        name = f"{out.stem}-{ending}{out.suffix}"
        if rungs.get(name, goal)["kind"] != goal["kind"]:  # a size and a budget of one number
            name = f"{out.stem}-{ending}-{goal['kind']}{out.suffix}"
        names.append(next((known for known, then in rungs.items() if then == goal), name))
        rungs.setdefault(names[-1], goal)
    return list(map(out.with_name, names))


def _joins_ladder(options: FitOptions, goal_of_out: GoalRecord | None, has_rungs: bool) -> bool:
    """Of a run's one goal. A number that the user gave with `-o` always gets that very name."""
    (goal,) = options.goals
    if goal["kind"] != "file-size" or goal == goal_of_out:
        return False
    if options.out:
        return "name" in goal and has_rungs
    return "name" in goal or has_rungs or goal_of_out is not None


def _endings(goals: Sequence[GoalRecord]) -> list[str]:
    """Numbers get as many digits as tell those of one kind apart."""
    short = [goal.get("name") or human_bytes(goal["bytes"] or 0).replace(".0 ", "").replace(" ", "") for goal in goals]
    if len({(goal["kind"], ending) for goal, ending in zip(goals, short, strict=True)}) == len(goals):
        return short
    return [goal.get("name") or f"{goal['bytes']}B" for goal in goals]


def _earlier(results: Path, folder: Path) -> Mapping[str, GoalRecord]:
    """By name, the goals of the files that earlier runs left in `folder`."""
    try:
        files = validate(read_json(results, "a fit"), FitDocument, results)["files"] if results.is_file() else []
    except SurgeryError:  # the fit itself refuses such results
        return {}
    return {file["output"]["name"]: file["goal"] for file in files if (folder / file["output"]["name"]).exists()}
