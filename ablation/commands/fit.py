"""`ablate fit` and `run_fit`. A new option is a flag here and a field of `FitOptions`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import settings_options
from ablation.commands.output import announce, metric_cells, show_by_source
from ablation.fit.options import FitOptions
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
from surgery.support.sizes import ByteSize, TokenCount

if TYPE_CHECKING:
    from ablation.documents.fit import FitDocument, FittedFile, Preset
    from surgery.provenance.results import Metrics


@click.command("fit")
@model_option
@click.option(
    "-o",
    "--out",
    required=True,
    metavar="FILE",
    help="The model to write. With several sizes, each is added to its name.",
)
@click.option(
    "--file-size",
    multiple=True,
    type=ByteSize(bare=True, decimal=True),
    help="The most that the file may take: bytes, 4.5GB as the Hub counts, or 4.5GiB. Repeat it for a ladder.",
)
@click.option(
    "--budget",
    multiple=True,
    type=ByteSize(bare=True),
    help="The most memory for the file and its cache at --kv-ctx together, such as 12G.",
)
@click.option("--types", multiple=True, metavar="LIST", help="Use only these, such as Q4_0,Q8_0. [default: all]")
@click.option(
    "--with",
    "with_",
    multiple=True,
    metavar="LIST",
    help="Also weigh any of experts,cuts,repairs. They may lose what your corpus does not reach.",
)
@click.option("--without", multiple=True, metavar="LIST", help="Levers to leave alone, such as types or cache.")
@click.option(
    "--recall-ctx",
    type=TokenCount(0),
    metavar="N",
    help="The length at which a smaller cache or a cut attention is tried. [default: --kv-ctx, up to 16384]",
)
@click.option("--held-out-by", metavar="NAME", help="This person's word that the parent was not made with this text.")
@click.option("--reference", metavar="MODEL", help="Measure against this original, if the model is already quantised.")
@click.option("--folder", metavar="DIR", help="For fit.json and the fit's state. [default: <output's stem>-fit]")
@click.option(
    "--fit-positions",
    type=TokenCount(1),
    metavar="N",
    help="To calibrate on. [default: --positions, or up to 32768]",
)
@click.option(
    "--no-presets", "presets", flag_value=False, default=True, help="Do not measure llama-quantize's presets beside it."
)
@click.option("--keep-work", is_flag=True, help="Keep the calibration and encoded tensors, for more sizes later.")
@click.option(
    "--corpus",
    multiple=True,
    metavar="PATH",
    help="Text, JSON Lines or Parquet files, or folders. [default: a mix of prose, code, chat, languages and maths]",
)
@click.option("--positions", type=TokenCount(1), metavar="N", help="To prove on. [default: up to 20480]")
@settings_options(without=["scheduler", "corpus", "positions"])
@kv_options
@json_option
def fit_command(as_json: bool, **flags: Any) -> None:
    """Write the stock file with the least KLD in a size, or else the smallest under the bar. The same command resumes.

    It chooses a type for each tensor, and in a --budget weighs that against a smaller cache.

    \b
    Example:
      ablate fit -m model.gguf -o fitted.gguf --budget 12G --corpus my-text.txt
    """
    options = FitOptions(**flags)
    document = _fit(options)
    if as_json:
        show_json(document)
    else:
        _show(document, options.results_folder, Path(options.out).parent)


@takes(FitOptions)
def run_fit(options: FitOptions) -> FitDocument:
    """Write the best file for each `file_size` or `budget`, or resume, and return fit.json."""
    return _fit(options)


def _fit(options: FitOptions) -> FitDocument:
    from ablation.fit import run
    from ablation.fit.inputs import check_inputs
    from ablation.report.page import check_report, write_report

    inputs = check_inputs(options)
    check_report(inputs.folder / "fit.json")
    document = run.run_fit(inputs)
    announce(write_report(inputs.folder / "fit.json", model=options.model))
    return document


def _show(document: FitDocument, folder: Path, beside: Path) -> None:
    """`beside` is the folder of the models."""
    from ablation.report.fit import Ladder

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
    from ablation.report.fit import shares

    name = file["output"]["name"]
    types = ", ".join(f"{kind} {share:.1%}" for kind, share in shares(file["tensors"]).items())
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
