"""A comparison from start to finish, and at the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ablation.commands.display import show_by_source
from ablation.commands.jobs import announce
from ablation.comparing.run import CompareOptions, Comparer
from ablation.documents.records import CompareDocument
from ablation.report.comparison import Standing, Standings
from ablation.report.page import check_report, write_report
from ablation.report.templating import nats
from ablation.settings import Settings
from surgery.support.arguments import check_keywords
from surgery.support.console import human_bytes, show, show_command, show_table

_MOST_TIES = 12


def compare_and_report(
    models: str | Path | Sequence[str | Path], reference: str | Path, settings: Settings, **options: Any
) -> tuple[Path, CompareDocument]:
    """The folder and its compare.json. One that is interrupted leaves a report too."""
    check_keywords(options, [*CompareOptions.__annotations__, *Settings.__annotations__])
    listed = [models] if isinstance(models, str | Path) else models
    comparer = Comparer(settings, CompareOptions(listed, reference, **options))
    path = comparer.folder / "compare.json"
    check_report(path)
    try:
        document = comparer.run()
    except KeyboardInterrupt:
        if path.exists():
            announce(write_report(path))
        raise
    announce(write_report(path))
    return comparer.folder, document


def show_comparison(document: CompareDocument, folder: Path) -> None:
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
    row, figures = line.row, ["-"] * 4
    sizes = [row["bytes"], line.cache, row["size"]] if counts_cache else [row["size"]]
    if row["kld"] is not None:
        figures = [nats(row["kld"]), f"{nats(row['kld_low'])} - {nats(row['kld_high'])}", f"{row['margin_top1']:.1%}"]
        figures.append(nats(line.exact_kld))
    return [
        *(line.number, "*" * row["on_frontier"], row["label"], *map(human_bytes, sizes), *figures),
        *("pass" if row["passes"] else "fail", line.against_rival),
    ]
