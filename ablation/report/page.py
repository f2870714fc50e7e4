"""report.html: one file that needs no network."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from jinja2 import UndefinedError
from markupsafe import Markup

from ablation.report import fit
from ablation.report.behaviour import behaviour_table
from ablation.report.comparison import Standings
from ablation.report.stored import StoredResults, best_count, best_cut, read_results, suggestion
from ablation.report.templating import environment, local
from surgery.provenance.evidence import UNCUT_ROW
from surgery.provenance.results import Passage
from surgery.sources.locate import pinned_name
from surgery.support.atomic import check_results, whole_or_nothing
from surgery.support.errors import SurgeryError

_TEMPLATES = environment(str, html=True)
# How a page of each kind has begun in every release, which is how an earlier report is known to be ours.
_HEAD = (
    r"""<!doctype html>\s<html lang="en">\s<head>\s(<meta [^>]*>\s)*<meta http-equiv="Content-Security-Policy" """
    r"""content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-[^']*'">\s<title>"""
)
_HEAD_BYTES = 1024
_TITLES = {
    "compare": "Comparison against ",
    "envelope": "Score of ",
    "experts": "Experts of ",
    "fit": "Fit of ",
    "map": "Map of ",
    "search": "Search of ",
}


def check_report(results: Path) -> None:
    """Refuse, before the work, a page that `write_report` would. `results` is the JSON file that a command writes."""
    kind = "envelope" if results.name.endswith(".envelope.json") else results.stem
    page = _default_path(results, kind)
    check_results(page)
    _check_replaceable(page, kind)


def write_report(
    target: str | Path,
    output: str | Path | None = None,
    *,
    model: str | Path | None = None,
    passages: Sequence[Passage] = (),
) -> Path:
    """Draw the results stored at `target`. `model` is how the user named the parent, for the commands shown.

    `passages` are those of the latest measurement, which an envelope and a search.json do not keep.
    """
    results = read_results(target)
    if passages and results.envelope:
        results.envelope["measurements"][0]["passages"] = list(passages)
    if passages and results.search and (held_out := results.search["held_out"]):
        held_out["passages"] = list(passages)
    path = _default_path(results.path, results.kind) if output is None else Path(output).expanduser()
    if output is not None and path.suffix.lower() not in (".html", ".htm"):
        raise SurgeryError(f"a report is a web page, and would replace {path}. Give a name that ends in .html.")
    _check_replaceable(path, results.kind)
    try:
        page = _render(results, model)
    except (UndefinedError, TypeError, IndexError) as error:  # in what the schema leaves open, such as `held_out`
        raise SurgeryError(f"{results.path} is damaged: {error}. Restore it, or run its command again.") from error
    with whole_or_nothing(path, sync=False) as partial:
        partial.write_bytes(page.encode())
    return path


def _check_replaceable(page: Path, kind: str) -> None:
    if not os.path.lexists(page) or page.is_dir():  # a folder has a refusal of its own
        return
    head = ""
    if page.is_file():
        with page.open(encoding="utf-8", errors="replace") as file:
            head = file.read(_HEAD_BYTES)
    if not re.match(_HEAD + _TITLES[kind], head):
        command = "score" if kind == "envelope" else kind
        raise SurgeryError(
            f"{page} is not a report of `ablate {command}`, so it will not be replaced. Move it away, or choose "
            "another output."
        )


def _default_path(results: Path, kind: str) -> Path:
    """A folder may hold several scored models, so each one's report carries its name."""
    scored = results.name.removesuffix(".json").removesuffix(".envelope")
    return results.with_name(f"{scored}.report.html" if kind == "envelope" else "report.html")


def _render(results: StoredResults, model: str | Path | None) -> str:
    from ablation.report import (  # matplotlib, which a sweep should neither wait for nor hold in memory
        charts,
        grid,
        heat,
    )

    script = resources.files("ablation.report").joinpath("templates", "page.js").read_text("utf-8")
    values: dict[str, object] = {
        results.kind: results.document,
        "charts": charts,
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    if of_parent := results.map or results.search or results.experts:
        values["model"] = _publishable(pinned_name(str(model)) if model else local(of_parent["model"]["name"]))
        values["evidence"] = f"{_publishable(results.path.parent)}/{results.path.name}"
    if results.experts:
        values |= {"best": best_count(results.experts), "grid": grid}
    if results.compare:
        values |= {"standings": Standings(results.compare), "folder": results.path.absolute().parent.name}
    if results.fit:
        ladder = fit.Ladder(results.fit)
        values |= {"ladder": ladder, "behaviour": behaviour_table(ladder), "view": fit}
        values["folder"] = results.path.absolute().parent.name
    if document := results.map:
        cuts = {row["cut"]: row for row in document["rows"]}
        values |= {
            "uncut": cuts.pop(UNCUT_ROW, None),
            "cuts": cuts,
            "total": len({*cuts, *document["unmeasured"]} - {UNCUT_ROW}),
            "best": best_cut(document),
            "next": suggestion(document),
            "heat": heat,
        }
    return _TEMPLATES.get_template(f"{results.kind}.html").render(values)


def _publishable(path: str | Path) -> str:
    """An absolute path tells of the author's machine, so only its last part is shown."""
    return Path(path).name if Path(path).is_absolute() else str(path).replace(os.sep, "/")
