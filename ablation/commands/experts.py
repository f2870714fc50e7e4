"""`ablate experts` and `run_experts`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import settings_options
from ablation.commands.output import announce, metric_cells, outcome, show_by_source, with_attrs
from ablation.measuring.options import RANKINGS, ExpertsOptions
from surgery.support.arguments import takes
from surgery.support.console import human_bytes, json_option, model_option, show, show_command, show_json, show_table
from surgery.support.errors import SurgeryError
from surgery.support.sizes import TokenCount

if TYPE_CHECKING:
    import pandas as pd

    from ablation.documents.records import ExpertsDocument


def _counts(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[int] | None:
    words = ",".join(values).replace(",", " ").split()
    if values and not (words and all(word.isdecimal() and len(word) < 10 for word in words)):
        raise SurgeryError(f"--keep takes numbers of experts such as 96,64, not {','.join(values)[:60]!r}.")
    return list(map(int, words)) or None


@click.command("experts")
@model_option
@click.option("-o", "--out", metavar="DIR", help="The folder for the results and state. [default: ./<stem>-experts]")
@click.option(
    "--keep",
    multiple=True,
    metavar="LIST",
    callback=_counts,
    help="Counts of experts a block to measure, such as 96,64. [default: five, from 15/16 to half]",
)
@click.option(
    "--rank-by",
    type=click.Choice(RANKINGS),
    default=ExpertsOptions.rank_by,
    show_default=True,
    help="The error that barring them makes, REAP's saliency, or how often they are used.",
)
@click.option("--fit-positions", type=TokenCount(1), metavar="N", help="To rank on. [default: --positions]")
@settings_options(without=["passages"])
@json_option
def experts_command(as_json: bool, **flags: Any) -> None:
    """Rank each block's experts, and measure on other text what keeping fewer costs. The same command resumes.

    \b
    Example:
      ablate experts -m moe.gguf --corpus my-text.txt
    """
    options = ExpertsOptions(**flags)
    folder, document = _experts(options)
    if as_json:
        show_json(document)
    else:
        _show(document, folder, str(options.model or document["model"]["name"]))


@takes(ExpertsOptions)
def run_experts(options: ExpertsOptions) -> pd.DataFrame:
    """Rank the experts and measure each count, or resume. Returns a line for each count, the largest first.

    `attrs` holds the rest of experts.json, and its `path`, which `surgery.remove` takes as evidence.
    """
    import pandas as pd

    from ablation.measuring.mapping import flattened

    folder, document = _experts(options)
    return with_attrs(pd.DataFrame(map(flattened, document["rows"])), document, folder / "experts.json")


def _experts(options: ExpertsOptions) -> tuple[Path, ExpertsDocument]:
    """One that is interrupted while it measures leaves a report too."""
    from ablation.measuring.ladder import ExpertLadder
    from ablation.report.page import check_report, write_report

    ladder = ExpertLadder(options)
    check_report(ladder.folder / "experts.json")
    try:
        return ladder.folder, ladder.run()
    finally:
        if ladder.has_written:
            announce(write_report(ladder.folder / "experts.json", model=options.model))


def _show(document: ExpertsDocument, folder: Path, model: str) -> None:
    """`model` is how the user named it, for the command to run next."""
    from ablation.report.stored import best_count

    rows, bar, size = document["rows"], document["bar"], document["model"]["bytes"]
    headings = ["kept", "KLD", "95% interval", "margin top-1", "top-1", "top-8", "size", "frees", "bar"]
    lines = [
        [row["kept"], *metric_cells(row), human_bytes(size - freed), f"{freed / size:.1%}", outcome(row)]
        for row in rows
        for freed in [row["bytes_freed"]]
    ]
    show_table(headings, lines, right=range(8))
    show_by_source("kept", [row["kept"] for row in rows], rows)
    show(
        f"\nOf {document['experts']} experts a block, ranked by {document['rank_by']} and measured on "
        f"{document['protocol']['positions']:,} other positions. The bar is KLD <= {bar['max_kld']:g}, margin top-1 >= "
        f"{bar['min_margin_top1']:.1%}."
    )
    show(f"{document['limits']} The results are in {folder}.")
    if best := best_count(document):
        if not best["passes"]:
            show("No count passes the bar. A smaller tensor type may free as much for less: `ablate compare` tells.")
        words = ["surgery", "remove", "-m", model, "--keep-experts", str(best["kept"])]
        lead = "Next: " if best["passes"] else "To write the nearest miss: "
        show_command([*words, "--evidence", folder / "experts.json"], lead)
