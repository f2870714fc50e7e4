"""report.html: one file that needs no network."""

import base64
import hashlib
import os
from importlib import resources
from pathlib import Path

from jinja2 import UndefinedError
from markupsafe import Markup

from ablation.report import fit
from ablation.report.comparison import Standings
from ablation.report.stored import Results, best_count, best_cut, read_results, suggestion
from ablation.report.templating import environment, local
from surgery.provenance.evidence import UNCUT_ROW
from surgery.sources.locate import pinned_name
from surgery.support.atomic import whole_or_nothing
from surgery.support.errors import SurgeryError

_TEMPLATES = environment(str, html=True)


def write_report(target: str | Path, output: str | Path | None = None, *, model: str | Path | None = None) -> Path:
    """Draw the results stored at `target`. `model` is how the user named the parent, for the commands shown."""
    results = read_results(target)
    path = _default_path(results) if output is None else Path(output).expanduser()
    if output is not None and path.suffix.lower() not in (".html", ".htm"):
        raise SurgeryError(f"a report is a web page, and would replace {path}. Give a name that ends in .html.")
    try:
        page = _render(results, model)
    except (UndefinedError, TypeError, IndexError) as error:  # in what the schema leaves open, such as `held_out`
        raise SurgeryError(f"{results.path} is damaged: {error}. Restore it, or run its command again.") from error
    with whole_or_nothing(path, sync=False) as partial:
        partial.write_bytes(page.encode())
    return path


def _default_path(results: Results) -> Path:
    """A folder may hold several scored models, so each one's report carries its name."""
    scored = results.path.name.removesuffix(".json").removesuffix(".envelope")
    return results.path.with_name(f"{scored}.report.html" if results.kind == "envelope" else "report.html")


def _render(results: Results, model: str | Path | None) -> str:
    from ablation.report import (  # matplotlib, which a sweep should neither wait for nor hold in memory
        charts,
        grid,
        heat,
    )

    script = resources.files("ablation.report").joinpath("templates", "sort.js").read_text("utf-8")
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
        values |= {"ladder": fit.Ladder(results.fit), "view": fit, "folder": results.path.absolute().parent.name}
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
