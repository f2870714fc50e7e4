"""Each fitted file's Modelfile for Ollama, in the fit's folder. People edit these, so none is ever replaced."""

import os
from pathlib import Path

from ablation.documents.apps import is_plain, modelfile
from ablation.documents.fit import FittedFile
from ablation.fit.inputs import FitInputs, Goal
from surgery.support.atomic import aside, whole_or_nothing
from surgery.support.console import say


def modelfile_path(inputs: FitInputs, goal: Goal) -> Path | None:
    """None if a Modelfile could not name the files."""
    return inputs.folder / f"{goal.out.stem}.Modelfile" if all(map(is_plain, _sources(inputs, goal))) else None


def set_aside(inputs: FitInputs, goal: Goal, file: FittedFile) -> None:
    """That of an earlier model of the same name, unless it is what this one gets."""
    path = modelfile_path(inputs, goal)
    if path and path.exists() and path.read_bytes() != _text(inputs, goal, file):
        say(f"The earlier Modelfile is kept as {path.rename(aside(path))}.")


def write_modelfile(inputs: FitInputs, goal: Goal, file: FittedFile) -> None:
    path = modelfile_path(inputs, goal)
    if path and "modelfile" in file and not os.path.lexists(path):
        with whole_or_nothing(path, overwrite=False) as partial:
            partial.write_bytes(_text(inputs, goal, file))


def _text(inputs: FitInputs, goal: Goal, file: FittedFile) -> bytes:
    return modelfile(file, inputs.options.kv_ctx, *_sources(inputs, goal)).encode()


def _sources(inputs: FitInputs, goal: Goal) -> list[str]:
    """Ollama reads a path from the Modelfile's own folder, and one without a leading dot may be taken for a name."""
    sources = []
    for path in [goal.out, inputs.mmproj.path] if inputs.mmproj else [goal.out]:
        place = path.parent.resolve() / path.name
        try:
            relative = Path(os.path.relpath(place, inputs.folder.resolve())).as_posix()
            sources.append(relative if relative.startswith("../") else f"./{relative}")
        except ValueError:  # on another of Windows's drives
            sources.append(str(place))
    return sources
