"""`ablate compare` and `run_compare`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import settings_options
from ablation.commands.output import reporting, show_by_source, with_attrs
from ablation.comparing.options import CompareOptions
from surgery.support.arguments import takes
from surgery.support.console import human_bytes, json_option, kv_options, show, show_command, show_json, show_table

if TYPE_CHECKING:
    import pandas as pd

    from ablation.documents.records import CompareDocument
    from ablation.report.comparison import Standing


_MOST_TIES = 12


@click.command("compare")
@click.argument("models", nargs=-1, metavar="MODEL...")
@click.option("--reference", required=True, metavar="MODEL", help="What to measure against, such as the BF16 file.")
@click.option("-o", "--out", metavar="DIR", help="The folder for the results. [default: ./<reference's stem>-compare]")
@click.option(
    "--kv-type",
    multiple=True,
    metavar="LIST",
    help="Measure each file with each of these KV caches: any of f16,q8_0,q4_0. [default: f16]",
)
@click.option("--skip-unusable", is_flag=True, help="Leave out a file that cannot be measured, instead of stopping.")
@settings_options()
@kv_options
@json_option
def compare_command(as_json: bool, **flags: Any) -> None:
    """Weigh size against KLD for any number of files, on the same text. The same command resumes.

    A MODEL may also be a folder or an hf: repository, for every GGUF in it. Files that were measured before are not
    run again, and nor is the reference.

    \b
    Example:
      ablate compare . --reference model.gguf --corpus my-text.txt
    """
    folder, document = _compare(CompareOptions(**flags))
    if as_json:
        show_json(document)
    else:
        _show(document, folder)


@takes(CompareOptions)
def run_compare(options: CompareOptions) -> pd.DataFrame:
    """Measure files, folders or repositories against one reference, or resume. Returns the rows, the largest first.

    `attrs` holds the rest of compare.json, such as the paired `differences`, and its `path`.
    """
    from ablation.comparing.run import as_frame

    folder, document = _compare(options)
    return with_attrs(as_frame(document), document, folder / "compare.json")


def _compare(options: CompareOptions) -> tuple[Path, CompareDocument]:
    from ablation.comparing.run import Comparer

    comparer = Comparer(options)
    with reporting(comparer.folder / "compare.json"):
        return comparer.folder, comparer.run()


def _show(document: CompareDocument, folder: Path) -> None:
    from ablation.report.comparison import Standings

    standings, protocol, bar = Standings(document), document["protocol"], document["bar"]
    sizes = ["weights", "cache", "total"] if standings.counts_cache else ["size"]
    reference, corpus = document["reference"]["name"], document["corpus"]["name"]
    show(f"Against {reference}, on {protocol['positions']:,} positions of {corpus}:")
    figures = ["KLD", "95% interval", "margin top-1", "exact KLD"]
    show_table(
        ["#", "", "file", *sizes, *figures, "bar", "KLD against its rival (paired 95%)"],
        (_cells(line, standings.counts_cache) for line in standings.lines),
        right=[0, *range(3, 7 + len(sizes))],
    )
    for line in (line for line in standings.lines if line.notes):
        show(f"#{line.number}: {'; '.join(line.notes)}")
    show_by_source("#", [line.number for line in standings.lines], document["rows"])
    show(
        "\n* is on the frontier: nothing is both as small and closer. Its rival is the next larger row there; any "
        "other's is the closest row that is no larger."
    )
    show("All figures but the exact KLD have activations rounded as llama.cpp rounds them. A pass holds both ways.")
    if standings.counts_cache:
        show(f"KV is f16 unless named, at a context of {protocol['kv_ctx']:,} with a {protocol['kv_cache']} cache.")
    if not standings.has_intervals:
        show("One window cannot tell whether two rows differ. Raise --positions, or give more text.")
    elif ties := [f"#{first} and #{second}" for first, second in standings.ties]:
        more = f"; and {len(ties) - _MOST_TIES} more pairs" if len(ties) > _MOST_TIES else ""
        show(f"This text cannot tell apart {'; '.join(ties[:_MOST_TIES])}{more}.")
    best = standings.smallest_passing
    show(
        f"The bar is KLD <= {bar['max_kld']:g} and margin top-1 >= {bar['min_margin_top1']:.1%}. "
        + (f"The smallest that passes is #{best.number}, {best.row['label']}." if best else "Nothing passes.")
    )
    show(f"{document['limits']} The comparison is in {folder}.")
    show_command(["ablate", "card", folder], "Next: ")


def _cells(line: Standing, counts_cache: bool) -> list[object]:
    from ablation.report.templating import nats

    row, figures = line.row, ["-"] * 4
    sizes = [row["bytes"], line.cache, row["size"]] if counts_cache else [row["size"]]
    if row["kld"] is not None:
        figures = [nats(row["kld"]), f"{nats(row['kld_low'])} - {nats(row['kld_high'])}", f"{row['margin_top1']:.1%}"]
        figures.append(nats(line.exact_kld))
    return [
        *(line.number, "*" if row["on_frontier"] else "", row["label"], *map(human_bytes, sizes), *figures),
        *("pass" if row["passes"] else "fail", line.against_rival),
    ]
