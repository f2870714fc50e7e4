"""A fit with its report, and how it looks at the terminal."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from ablation.commands.display import metric_cells, show_by_source
from ablation.commands.jobs import announce
from ablation.fit.job import Job
from ablation.fit.options import FitOptions
from ablation.fit.run import fit
from ablation.fit_records import FitDocument, FittedFile
from ablation.report.page import write_report
from ablation.settings import Settings
from surgery.provenance.results import Metrics
from surgery.support.console import human_bytes, show, show_table


def fit_and_report(
    model: str | Path | None, out: str | Path, settings: Settings, **options: Any
) -> tuple[Path, FitDocument]:
    job = Job(model, out, settings, FitOptions(**options))
    document = fit(job)
    announce(write_report(job.folder / "fit.json", model=model))
    return job.folder, document


def show_fit(document: FitDocument, folder: Path, beside: Path) -> None:
    """`beside` is the folder of the models."""
    rows: list[tuple[int, str, Metrics, str]] = [
        (file["bytes"], file["output"]["name"], measured, measured["verdict"])
        for file in document["files"]
        if (measured := file["held_out"])
    ]
    rows += [(preset["bytes"], f"{preset['name']} preset", preset, "") for preset in document["presets"]]
    rows.sort(key=lambda row: row[0])
    headings = ["file", "size", "KLD", "95% interval", "margin top-1", "top-1", "top-8", "verdict"]
    lines = [[name, human_bytes(size), *metric_cells(row), verdict] for size, name, row, verdict in rows]
    show_table(headings, lines, right=range(1, 7))
    show_by_source("file", [name for _, name, _, _ in rows], [row for _, _, row, _ in rows])
    protocol, reference = document["protocol"], document["reference"] or document["model"]
    show(
        f"\nMeasured against {reference['name']} on {protocol['held_out_positions']:,} held-out positions. "
        f"{document['limits']} The results are in {folder}."
    )
    for file in document["files"]:
        _show_file(file, document, beside)


def _show_file(file: FittedFile, document: FitDocument, beside: Path) -> None:
    shares, name = Counter[str](), file["output"]["name"]
    for tensor in file["tensors"]:
        shares[tensor["type"]] += tensor["bytes"]
    types = ", ".join(f"{kind} {size / shares.total():.1%}" for kind, size in shares.most_common())
    show(f"\n{name}: {file['bytes']:,} bytes, {file['bits_per_weight']:.2f} bits a weight ({types}).")
    for lever in file["levers"]:
        show(f"  {lever['lever']}: {lever['state']}. {lever['note']}")
    show(
        f"With its {file['kv_type']} cache at a context of {document['protocol']['kv_ctx']:,} it takes "
        f"{human_bytes(file['bytes'] + file['cache_bytes'])}. {file['left_out']}"
    )
    show(shlex.join(str(beside / name) if word == name else word for word in file["command"]))
