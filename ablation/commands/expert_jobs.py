"""The ladder of experts with its report, and how it and an imatrix look at the terminal."""

from pathlib import Path
from typing import Any

from ablation.commands.display import metric_cells, outcome, show_by_source
from ablation.commands.jobs import announce
from ablation.documents.records import ExpertsDocument, ImatrixDocument
from ablation.measuring.ladder import Ladder, LadderOptions
from ablation.report.page import check_report, write_report
from ablation.report.stored import best_count
from ablation.settings import Settings
from surgery.sources.locate import locate
from surgery.support.console import human_bytes, show, show_command, show_table


def experts_and_report(model: str | Path | None, settings: Settings, **options: Any) -> tuple[Path, ExpertsDocument]:
    """One that is interrupted while it measures leaves a report too."""
    ladder = Ladder(model, settings, LadderOptions(**options))
    check_report(ladder.folder / "experts.json")
    try:
        return ladder.folder, ladder.run()
    finally:
        if ladder.has_written:
            announce(write_report(ladder.folder / "experts.json", model=model))


def show_experts(document: ExpertsDocument, folder: Path, model: str) -> None:
    """`model` is how the user named it, for the command to run next."""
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


def show_imatrix(document: ImatrixDocument, model: str | None, out: str) -> None:
    protocol = document["protocol"]
    show(
        f"Wrote {out}: {document['tensors']:,} matrices, over {protocol['positions']:,} positions of "
        f"{document['corpus']['name']} in {protocol['windows']:,} windows."
    )
    files = Path(out).expanduser(), locate(model)
    show_command(["llama-quantize", "--imatrix", *files, "quantised.gguf", "Q4_K_M"], "Next: ")
