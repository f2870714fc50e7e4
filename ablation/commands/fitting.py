"""A fit with its report, and how it looks at the terminal."""

from pathlib import Path
from typing import Any

from ablation.commands.display import metric_cells, show_by_source
from ablation.commands.jobs import announce
from ablation.documents.fit import FitDocument, FittedFile, Preset
from ablation.fit.inputs import check_inputs
from ablation.fit.options import FitOptions
from ablation.fit.run import run_fit
from ablation.report.fit import Ladder, shares
from ablation.report.page import check_report, write_report
from ablation.settings import Settings
from surgery.provenance.results import Metrics
from surgery.support.console import human_bytes, show, show_command, show_table


def fit_and_report(
    model: str | Path | None, out: str | Path, settings: Settings, **options: Any
) -> tuple[Path, FitDocument]:
    inputs = check_inputs(model, out, settings, FitOptions(**options))
    check_report(inputs.folder / "fit.json")
    document = run_fit(inputs)
    announce(write_report(inputs.folder / "fit.json", model=model))
    return inputs.folder, document


def show_fit(document: FitDocument, folder: Path, beside: Path) -> None:
    """`beside` is the folder of the models."""
    rows: list[tuple[int, str, Metrics, str]] = [
        (file["bytes"], file["output"]["name"], measured, measured["verdict"])
        for file in document["files"]
        if (measured := file["held_out"])
    ]
    rows += [(preset["bytes"], f"{preset['name']} preset", preset, _outcome(preset)) for preset in document["presets"]]
    rows.sort(key=lambda row: row[0])
    headings = ["file", "size", "KLD", "95% interval", "margin top-1", "top-1", "top-8", "verdict"]
    lines = [[name, human_bytes(size), *metric_cells(row), verdict] for size, name, row, verdict in rows]
    show_table(headings, lines, right=range(1, 7))
    show_by_source("file", [name for _, name, _, _ in rows], [row for _, _, row, _ in rows])
    protocol, reference = document["protocol"], document["reference"] or document["model"]
    show(
        f"\nMeasured against {reference['name']} on {protocol['held_out_positions']:,} {Ladder(document).positions}, "
        f"with activations rounded as llama.cpp rounds them. {document['limits']} The results are in {folder}."
    )
    for file in document["files"]:
        _show_file(file, document, beside)


def _outcome(preset: Preset) -> str:
    return "may overflow" if preset.get("overflows") else ""


def _show_file(file: FittedFile, document: FitDocument, beside: Path) -> None:
    name, types = (
        file["output"]["name"],
        ", ".join(f"{kind} {share:.1%}" for kind, share in shares(file["tensors"]).items()),
    )
    show(f"\n{name}: {file['bytes']:,} bytes, {file['bits_per_weight']:.2f} bits a weight ({types}).")
    if (measured := file["held_out"]) and (exact := measured.get("exact")) and exact["kld"] is not None:
        show(f"In exact arithmetic its KLD is {exact['kld']:.4f}.")
    if measured and measured["not_certified_because"]:
        show(f"Not certified, because {'; '.join(measured['not_certified_because'])}.")
    for lever in file["levers"]:
        show(f"  {lever['lever']}: {lever['state']}. {lever['note']}")
    show(file["runs_in"])
    show(
        f"With its {file['kv_type']} cache at a context of {document['protocol']['kv_ctx']:,} it takes "
        f"{human_bytes(file['bytes'] + file['cache_bytes'])}. {file['left_out']}"
    )
    if words := file["command"]:
        place = words.index("-m") + 1
        show_command([*words[:place], beside / name, *words[place + 1 :]])
