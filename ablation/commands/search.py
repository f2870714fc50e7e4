"""`ablate search` and `run_search`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import blocks_option, error_rate_option, recall_option, settings_options, task_option
from ablation.commands.output import announce, metric_cells, outcome, show_by_source, show_measurement
from ablation.search.options import SearchOptions
from surgery.plan.forms import FORMS
from surgery.support.arguments import takes
from surgery.support.console import (
    human_bytes,
    json_option,
    kv_options,
    min_build_option,
    model_option,
    show,
    show_json,
    show_table,
)
from surgery.support.errors import SurgeryError
from surgery.support.sizes import TokenCount

if TYPE_CHECKING:
    from ablation.documents.records import FrontierPoint, ObjectiveRecord, Point, SearchDocument


_FREED = {"kv": "KV freed", "bytes": "bytes freed", "flops": "FLOPs freed"}


@click.command("search")
@model_option
@click.option("-o", "--out", required=True, metavar="FILE", help="The model to write.")
@click.option(
    "--maximize", type=click.Choice(["kv", "bytes", "flops"]), default="kv", show_default=True, help="What to free."
)
@click.option(
    "--saving",
    metavar="AMOUNT",
    help="Free this much, such as 10% or 512M, at the least KLD, whether or not that passes the bar.",
)
@click.option(
    "--repair",
    type=click.Choice(["none", "linear"]),
    default="none",
    show_default=True,
    help="linear may replace a cut attention by a fitted square matrix.",
)
@click.option(
    "--form", type=click.Choice(FORMS), default="declared", show_default=True, help="stock runs in llama.cpp."
)
@min_build_option
@blocks_option("Cut only in these, such as 3,10-12.")
@click.option(
    "--shortlist",
    type=click.IntRange(1, 1000),
    metavar="N",
    default=SearchOptions.shortlist,
    show_default=True,
    help="Sets raced in each round. More is slower and more thorough.",
)
@click.option(
    "--folder", metavar="DIR", help="For search.json and the search's state. [default: <output's stem>-search]"
)
@click.option("--fit-positions", type=TokenCount(1), metavar="N", help="To fit on. [default: --positions]")
@click.option("--held-out-positions", type=TokenCount(1), metavar="N", help="To prove on. [default: --positions]")
@task_option
@recall_option
@error_rate_option
@settings_options()
@kv_options
@json_option
def search_command(as_json: bool, **flags: Any) -> None:
    """Find the most that can be removed under the bar, write it, and score it on held-out text.

    The same command resumes. If no set of cuts passes, no model is written and the exit status is 1.

    \b
    Example:
      ablate search -m model.gguf -o smaller.gguf --repair linear --form stock --corpus my-text.txt
    """
    from ablation.search.run import shortfall

    options = SearchOptions(**flags)
    document, report = _search(options)
    announce(report)
    if as_json:
        show_json(document)
    else:
        _show(document, options.results_folder, Path(options.out))
    if not document["choice"]:
        raise SurgeryError(shortfall(document))


@takes(SearchOptions)
def run_search(options: SearchOptions) -> SearchDocument:
    """Write the best set of cuts to `out`, and return search.json. Its `choice` is None if nothing was written."""
    document, _ = _search(options)
    return document


def _search(options: SearchOptions) -> tuple[SearchDocument, Path]:
    """search.json, and the report."""
    from ablation.report.page import check_report, write_report
    from ablation.search.run import search

    path = options.results_folder / "search.json"
    check_report(path)
    document = search(options)
    held_out = document["held_out"]
    passages = held_out.get("passages", ()) if held_out else ()
    return document, write_report(path, model=options.model, passages=passages)


def _show(document: SearchDocument, folder: Path, out: Path) -> None:
    from ablation.report.templating import with_mixer
    from ablation.sweep.store import rounds_as_llama_cpp
    from surgery.provenance.envelope import sidecar_path

    choice, protocol, objective = document["choice"], document["protocol"], document["objective"]

    def cells(point: FrontierPoint) -> list[str]:
        chosen = point["repair"] == objective["repair"] and choice and choice.items() <= point.items()
        return [
            point["repair"],
            _saving(point, objective),
            *metric_cells(point)[:3],
            f"{outcome(point)}, chosen" if chosen else outcome(point),
            _set_name(point),
        ]

    show(f"The frontier, from {document['sets_measured']:,} sets on {protocol['positions']:,} selection positions:")
    headings = ["repair", _FREED[objective["maximize"]], "KLD", "95% interval", "margin top-1", "bar", "cuts"]
    show_table(headings, map(cells, document["frontier"]), right=range(1, 5))
    legend = "" if objective["repair"] == "none" else "* is repaired. "
    show(
        f"{legend}Savings are net, in the {objective['form']} form. KV is f16, at a context of {protocol['kv_ctx']:,} "
        f"with a {protocol['kv_cache']} cache. The search is in {folder}."
    )
    if rounds_as_llama_cpp(document["runtime"]["kernel_set"]):
        show("Activations are rounded as llama.cpp rounds them, and a set passes only if its intervals clear the bar.")
    if not choice or not document["held_out"]:
        show_by_source("cuts", list(map(_set_name, document["frontier"])), document["frontier"])
        return
    show(
        f"\nWrote {out} without {_set_name(choice)}. It frees {human_bytes(choice['kv_bytes_freed'])} of KV cache "
        f"and {human_bytes(choice['bytes_freed'])} of weights."
    )
    if "state_bytes_freed" in choice:
        kinds = ", ".join(with_mixer(cut, document["model"]) for cut in choice["cuts"])
        show(f"It also frees {human_bytes(choice['state_bytes_freed'])} of recurrent state. The cuts are {kinds}.")
    show_measurement(out.name, document["held_out"])
    if choice["passes"] and not document["held_out"]["passes"]:
        show(
            "It passed on the selection text, but misses the bar on the held-out text, which is the figure to trust. "
            "Search again with more --positions or a lower --max-kld."
        )
    show(f"{document['limits']} The envelope is {sidecar_path(out)}.")


def _set_name(point: Point) -> str:
    repaired = {f"attn:{block}" for block in point["repaired"]}
    return ",".join(f"{cut}*" if cut in repaired else cut for cut in point["cuts"])


def _saving(point: Point, objective: ObjectiveRecord) -> str:
    amount = f"{point['saving'] / 1e6:,.1f} M" if objective["maximize"] == "flops" else human_bytes(point["saving"])
    return f"{amount} ({point['saving'] / objective['total']:.1%})"
