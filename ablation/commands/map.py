"""`ablate map`, `run_map` and `read_map`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import blocks_option, error_rate_option, settings_options
from ablation.commands.output import metric_cells, outcome, reporting, show_by_source, with_attrs
from ablation.measuring.options import MapOptions
from surgery.support.arguments import takes
from surgery.support.console import (
    human_bytes,
    json_option,
    kv_options,
    model_option,
    show,
    show_command,
    show_json,
    show_table,
)
from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    import pandas as pd

    from ablation.documents.records import MapDocument
    from surgery.provenance.results import Row


@click.command("map")
@model_option
@click.option(
    "-o", "--out", metavar="DIR", help="The folder for the map and the sweep's state. [default: ./<stem>-map]"
)
@click.option(
    "--reference",
    metavar="MODEL",
    help="Score against this parent, such as a BF16 file, and add the uncut model as a row.",
)
@click.option(
    "--kinds", multiple=True, metavar="LIST", default=MapOptions.kinds, help="Any of attn,mlp,block. [default: all]"
)
@blocks_option("Such as 3,10-12.")
@click.option("--exhaustive", is_flag=True, help="Measure every row in full, instead of stopping those that fail.")
@error_rate_option
@settings_options()
@kv_options
@json_option
def map_command(as_json: bool, **flags: Any) -> None:
    """Score every attention, MLP and block cut against the parent. The same command resumes.

    \b
    Example:
      ablate map -m model.gguf --corpus my-text.txt --kinds attn
    """
    options = MapOptions(**flags)
    folder, document = _map(options)
    if as_json:
        show_json(document)
    else:
        _show(document, folder, options.model)


@takes(MapOptions)
def run_map(options: MapOptions) -> pd.DataFrame:
    """Measure every single cut, or resume, and return what `read_map` would."""
    folder, _ = _map(options)
    return read_map(folder / "map.json")


def read_map(path: str | Path) -> pd.DataFrame:
    """A stored map's rows, best first, from its folder or its map.json.

    `attrs` holds the rest of the document, and the `path` of the file, which `surgery.remove` takes as evidence.
    """
    from ablation.measuring.mapping import as_frame
    from ablation.report.stored import read_results

    results = read_results(path)
    if not results.map:
        raise SurgeryError(f"{results.path} is not a map. Give the folder that `ablate map` wrote.")
    return with_attrs(as_frame(results.map), results.map, results.path)


def _map(options: MapOptions) -> tuple[Path, MapDocument]:
    from ablation.measuring.mapping import Mapper

    mapper = Mapper(options)
    with reporting(mapper.folder / "map.json", options.model):
        return mapper.folder, mapper.run()


def _show(document: MapDocument, folder: Path, model: str | Path | None) -> None:
    """`model` is how the user named it, for the command to run next."""
    from ablation.report.stored import suggestion
    from ablation.report.templating import with_mixer
    from surgery.provenance.evidence import UNCUT_ROW
    from surgery.sources.locate import pinned_name

    rows, bar, protocol = document["rows"], document["bar"], document["protocol"]
    headings = ["cut", "KLD", "95% interval", "margin top-1", "top-1", "top-8", "positions", "frees", "KV freed", "bar"]
    lines = list(map(_cells, rows))
    if "mixers" in document["model"]:
        headings[-1:-1] = ["state freed"]
        for line, row in zip(lines, rows, strict=True):
            line[0] = with_mixer(row["cut"], document["model"])
            line[-1:-1] = [human_bytes(row.get("state_bytes_freed", 0))]
    show_table(headings, lines, right=range(1, len(headings) - 1))
    show_by_source("cut", [row["cut"] for row in rows], rows)
    passing = [row["cut"] for row in rows if row["passes"] and row["cut"] != UNCUT_ROW]
    cuts = sum(row["cut"] != UNCUT_ROW for row in rows)
    show(
        f"\n{len(passing)} of {cuts} cuts pass the bar: KLD <= {bar['max_kld']:g}, margin top-1 >= "
        f"{bar['min_margin_top1']:.1%}."
    )
    show(f"KV is f16, at a context of {protocol['kv_ctx']:,} with a {protocol['kv_cache']} cache. {document['limits']}")
    for row in (row for row in rows if "reason" in row):
        show(f"{row['cut']} cannot be written: {row['reason']}")
    show(f"The map is in {folder}.")
    step = suggestion(document)
    if step["cut"]:
        name = pinned_name(str(model)) if model else document["model"]["name"]
        words = ["surgery", "remove", "-m", name, "--sublayer", step["cut"], "--form", step["form"]]
        show(step["note"])
        show_command([*words, "--evidence", folder / "map.json"], "Next: ")


def _cells(row: Row) -> list[str]:
    sizes = human_bytes(row["bytes_freed"]), human_bytes(row["kv_bytes_freed"])
    return [row["cut"], *metric_cells(row), f"{row['positions']:,}", *sizes, outcome(row)]
