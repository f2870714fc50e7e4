"""The `ablate` commands as functions. Each writes the same files, and takes the command's options as keywords."""

from collections.abc import Callable, Collection, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd

from ablation.commands.comparison import compare_and_report
from ablation.commands.expert_jobs import experts_and_report
from ablation.commands.fitting import fit_and_report
from ablation.commands.jobs import map_and_report, score_and_report, search_and_report
from ablation.commands.options import take
from ablation.comparing import run as comparing
from ablation.documents.fit import FitDocument
from ablation.documents.records import ImatrixDocument, SearchDocument
from ablation.fit.options import FitOptions
from ablation.measuring.imatrix import make_imatrix
from ablation.measuring.ladder import LadderOptions
from ablation.measuring.mapping import as_frame, flattened, make_map
from ablation.measuring.scoring import score
from ablation.report.stored import read_results
from ablation.search.run import search
from ablation.search.space import Objective
from ablation.settings import Settings
from surgery.anatomy.cuts import KINDS
from surgery.provenance.results import Measurement
from surgery.support.arguments import check_keywords
from surgery.support.errors import SurgeryError


def run_map(model: str | Path, *, kinds: str | Collection[str] = KINDS, **options: Any) -> pd.DataFrame:
    """Measure every single cut, or resume, and return what `read_map` would."""
    _check_keywords(options, make_map)
    settings = take(Settings, options)
    kinds = kinds.lower().replace(",", " ").split() if isinstance(kinds, str) else kinds
    return read_map(map_and_report(model, settings, kinds=kinds, **options)[0] / "map.json")


def _check_keywords(options: dict[str, Any], *takers: Callable[..., Any]) -> None:
    names = [name for taker in (*takers, Settings) for name in signature(taker).parameters]
    check_keywords(options, [name for name in names if name not in ("model", "settings", "objective")])


def read_map(path: str | Path) -> pd.DataFrame:
    """A stored map's rows, best first, from its folder or its map.json.

    `attrs` holds the rest of the document, and the `path` of the file, which `surgery.remove` takes as evidence.
    """
    results = read_results(path)
    if not (document := results.map):
        raise SurgeryError(f"{results.path} is not a map. Give the folder that `ablate map` wrote.")
    frame = as_frame(document)
    frame.attrs = {key: value for key, value in document.items() if key != "rows"} | {"path": str(results.path)}
    return frame


def run_score(model: str | Path, reference: str | Path, **options: Any) -> Measurement:
    """Compare a model with its parent, write its envelope, and return the new entry of its `measurements`."""
    _check_keywords(options, score)
    settings = take(Settings, options)
    return score_and_report(model, reference, settings, **options)[1]["measurements"][0]


def run_fit(model: str | Path, out: str | Path, **options: Any) -> FitDocument:
    """Write the best file for each `file_size` or `budget`, or resume, and return fit.json."""
    _check_keywords(options, FitOptions)
    settings = take(Settings, options)
    return fit_and_report(model, out, settings, **options)[1]


def run_compare(models: str | Path | Sequence[str | Path], reference: str | Path, **options: Any) -> pd.DataFrame:
    """Measure files, folders or repositories against one reference, or resume. Returns the rows, the largest first.

    `attrs` holds the rest of compare.json, such as the paired `differences`, and its `path`.
    """
    settings = take(Settings, options)
    folder, document = compare_and_report(models, reference, settings, **options)
    frame = comparing.as_frame(document)
    frame.attrs = {key: value for key, value in document.items() if key != "rows"}
    frame.attrs["path"] = str(folder / "compare.json")
    return frame


def run_search(model: str | Path, out: str | Path, **options: Any) -> SearchDocument:
    """Write the best set of cuts to `out`, and return search.json. Its `choice` is None if nothing was written."""
    _check_keywords(options, search, Objective)
    settings = take(Settings, options)
    return search_and_report(model, out, settings, **options)[1]


def run_experts(model: str | Path, **options: Any) -> pd.DataFrame:
    """Rank the experts and measure each count, or resume. Returns a line for each count, the largest first.

    `attrs` holds the rest of experts.json, and its `path`, which `surgery.remove` takes as evidence.
    """
    _check_keywords(options, LadderOptions)
    settings = take(Settings, options)
    folder, document = experts_and_report(model, settings, **options)
    frame = pd.DataFrame(map(flattened, document["rows"]))
    frame.attrs = {key: value for key, value in document.items() if key != "rows"}
    frame.attrs["path"] = str(folder / "experts.json")
    return frame


def run_imatrix(model: str | Path, out: str | Path = "imatrix.gguf", **options: Any) -> ImatrixDocument:
    """Write an importance matrix for `llama-quantize`, or resume, and return its summary."""
    _check_keywords(options, make_imatrix)
    settings = take(Settings, options)
    return make_imatrix(model, out, settings, **options)
