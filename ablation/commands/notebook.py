"""The `ablate` commands as functions. Each writes the same files, and takes the command's options as keywords."""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from ablation.mapping import as_frame
from ablation.report.page import write_report
from ablation.report.runs import map_and_report
from ablation.report.stored import read_results
from ablation.scoring import score
from ablation.search.run import search
from ablation.search.space import Objective
from ablation.study import Settings
from surgery.anatomy.cuts import KINDS
from surgery.support.errors import SurgeryError

_Options = TypeVar("_Options", Settings, Objective)


def run_map(model: str | Path, *, kinds: str | Collection[str] = KINDS, **options: Any) -> pd.DataFrame:
    """Measure every single cut, or resume, and return what `read_map` would."""
    settings = _take(Settings, options)
    kinds = kinds.replace(",", " ").split() if isinstance(kinds, str) else kinds
    return read_map(map_and_report(model, settings, kinds=kinds, **options)[0] / "map.json")


def read_map(path: str | Path) -> pd.DataFrame:
    """A stored map's rows, best first, from its folder or its map.json.

    `attrs` holds the rest of the document, and the `path` of the file, which `surgery.remove` takes as evidence.
    """
    results = read_results(path)
    if results.kind != "map":
        raise SurgeryError(f"{results.path} is not a map. Give the folder that `ablate map` wrote.")
    frame = as_frame(results.document)
    frame.attrs = {key: value for key, value in results.document.items() if key != "rows"} | {"path": str(results.path)}
    return frame


def run_score(model: str | Path, reference: str | Path, **options: Any) -> dict[str, Any]:
    """Compare a model with its parent, write its envelope, and return the new entry of its `measurements`."""
    settings = _take(Settings, options)
    path, envelope = score(model, reference, settings, **options)
    write_report(path)
    return envelope["measurements"][0]


def run_search(model: str | Path, out: str | Path, **options: Any) -> dict[str, Any]:
    """Write the best set of cuts to `out`, and return search.json. Its `choice` is None if nothing was written."""
    settings, objective = _take(Settings, options), _take(Objective, options)
    folder, document = search(model, out, settings, objective, **options)
    write_report(folder / "search.json", model=model)
    return document


def _take(kind: type[_Options], options: dict[str, Any]) -> _Options:
    """Move the keywords that are fields of `kind` out of `options`."""
    return kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})
