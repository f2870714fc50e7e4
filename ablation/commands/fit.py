"""`ablate fit` and `run_fit`. A new option is a flag here and a field of `FitOptions`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import credit_options, settings_options
from ablation.commands.output import announce, metric_cells, show_by_source
from ablation.fit.options import FitOptions, size_or_auto
from ablation.fit.preset_names import size_or_name
from surgery.support.arguments import Rule, byte_size, listed, takes
from surgery.support.console import (
    Timeline,
    human_bytes,
    json_option,
    kv_options,
    model_option,
    say,
    show,
    show_command,
    show_json,
    show_table,
)
from surgery.support.errors import SurgeryError
from surgery.support.sizes import ByteSize, TokenCount

if TYPE_CHECKING:
    from ablation.documents.fit import FitDocument, FittedFile
    from ablation.documents.forecast import Forecast
    from ablation.fit.forecast import Foreseen
    from ablation.fit.inputs import FitInputs
    from ablation.report.fit import Rung
    from surgery.provenance.results import Metrics


class _SizeList(ByteSize):
    """Sizes with commas between them. They are only checked here, so that a slip counts as a mistyped option."""

    def __init__(self, each: Rule) -> None:
        self._rule = listed(each)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            self._rule("a size", value)
        except SurgeryError as error:
            self.fail(str(error), param, ctx)
        return value


@click.command("fit")
@model_option
@click.option(
    "-o",
    "--out",
    metavar="FILE",
    help="The model to write. With several sizes, each is added to its name. [default: ./<stem>-fitted.gguf]",
)
@click.option(
    "--file-size",
    multiple=True,
    type=_SizeList(size_or_name),
    help="The most that the file may take: 4.5GB as the Hub counts, 4.5GiB, 4.5bpw, or a preset's such as Q4_K_M. "
    "List or repeat it for a ladder.",
)
@click.option("--ladder", is_flag=True, help="The usual presets' sizes, from about two bits a weight to eight.")
@click.option(
    "--budget",
    multiple=True,
    type=_SizeList(size_or_auto),
    help="The most memory that llama-server may take with it at --kv-ctx, such as 12G; or auto, for this machine's.",
)
@click.option(
    "--vram",
    multiple=True,
    type=_SizeList(byte_size()),
    help="The same for a GPU with memory of its own. What it cannot hold goes to RAM, experts first.",
)
@click.option(
    "--ram", type=ByteSize(bare=True), help="The most RAM beside --vram. [default: enough for about five bits a weight]"
)
@click.option("--mmproj", metavar="FILE", help="A projector for images or sound, to count and to put in the command.")
@click.option(
    "--effort",
    type=click.Choice(["quick", "normal", "best"]),
    default="normal",
    show_default=True,
    help="More time gives a closer file.",
)
@click.option("--types", multiple=True, metavar="LIST", help="Use only these, such as Q4_0,Q8_0. [default: all]")
@click.option(
    "--with",
    "with_",
    multiple=True,
    metavar="LIST",
    help="Also use any of experts,cuts,repairs, which may lose what your corpus does not reach, or folds, which "
    "break LoRA adapters.",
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
@click.option(
    "--proof-corpus",
    metavar="FILE",
    help="Prove on this plain text, such as WikiText-2, and score it as llama-perplexity does.",
)
@click.option("--rival", multiple=True, metavar="MODEL", help="Someone else's file, to measure beside the fit's.")
@click.option(
    "--behaviour", is_flag=True, help="Also test long recall, and how far each greedy reply stays the parent's."
)
@click.option("--task", metavar="FILE", help="The same, and multiple-choice questions from this JSON Lines file.")
@credit_options
@click.option("--folder", metavar="DIR", help="For fit.json and the fit's state. [default: <output's stem>-fit]")
@click.option(
    "--fit-positions",
    type=TokenCount(1),
    metavar="N",
    help="To calibrate on. [default: --positions, or as --effort says]",
)
@click.option(
    "--no-presets", "presets", flag_value=False, default=True, help="Do not measure llama-quantize's presets beside it."
)
@click.option(
    "--no-gradients", "gradients", flag_value=False, default=True, help="Do without gradients, though PyTorch is there."
)
@click.option("--keep-work", is_flag=True, help="Keep the prices and the gradients, for more sizes later.")
@click.option(
    "--corpus",
    multiple=True,
    metavar="PATH",
    help="Text, JSON Lines or Parquet files, or folders. [default: a mix of prose, code, chat, languages and maths]",
)
@click.option("--positions", type=TokenCount(1), metavar="N", help="To prove on. [default: as --effort says]")
@settings_options(without=["corpus", "positions"])
@partial(kv_options, cache=FitOptions.kv_cache)
@click.option(
    "-v", "--verbose", is_flag=True, help="Also show the verdict, the types, the levers and each kind of text."
)
@click.option("--dry-run", is_flag=True, help="Only say what it would make and take, from the header alone.")
@json_option
def fit_command(as_json: bool, dry_run: bool, verbose: bool, **flags: Any) -> None:
    """Write the stock file with the least KLD in a size, or else the smallest under the bar. The same command resumes.

    It chooses a type for each tensor, and in a --budget or --vram weighs that against a smaller cache.

    \b
    Example:
      ablate fit -m model.gguf --budget 12G --corpus my-text.txt
      ablate fit -m model.gguf --ladder --effort quick --corpus my-text.txt
    """
    from ablation.fit.forecast import foresee, in_words

    foreseen = foresee(FitOptions(**flags))
    if not (dry_run or foreseen.needs_no_fit):
        document, inputs = _fit(foreseen)
        if as_json:
            show_json(document)
        else:
            _show(document, inputs, verbose)
    elif as_json:
        show_json(foreseen.document)
    else:
        for line in in_words(foreseen):
            show(line)


@takes(FitOptions)
def run_fit(options: FitOptions) -> FitDocument:
    """Write the best file for each `file_size`, `budget` or `vram`, or resume, and return fit.json."""
    from ablation.fit.forecast import foresee

    return _fit(foresee(options))[0]


@takes(FitOptions)
def forecast_fit(options: FitOptions) -> Forecast:
    """What `run_fit` would make and take, from the model's header alone."""
    from ablation.fit.forecast import foresee

    return foresee(options).document


def _fit(foreseen: Foreseen) -> tuple[FitDocument, FitInputs]:
    from ablation.fit import run
    from ablation.fit.forecast import in_words
    from ablation.fit.inputs import check_inputs
    from ablation.report.page import check_report, write_report

    if not all(goal.out.exists() for goal in foreseen.goals):
        for line in in_words(foreseen):
            say(line)
    with Timeline(foreseen.document["seconds_by_stage"]):
        inputs = check_inputs(foreseen.options)
        check_report(inputs.folder / "fit.json")
        document = run.run_fit(inputs)
    announce(write_report(inputs.folder / "fit.json", model=inputs.options.model))
    return document, inputs


def _show(document: FitDocument, inputs: FitInputs, verbose: bool) -> None:
    from ablation.report.behaviour import behaviour_table
    from ablation.report.fit import Ladder

    ladder = Ladder(document)
    for rung in ladder.rungs:
        show(f"{rung.name} takes {human_bytes(rung.file['bytes'])}. {_closeness(rung)}".rstrip())
    for sentence in ladder.defeats():
        show(sentence)
    lines = [line for line in ladder.lines if line.metrics]
    names = [line.label if line.rung else line.title for line in lines]
    rows = [line.metrics for line in lines if line.metrics]
    headings = ["file", "size", "KLD", "95% interval", "margin top-1", "top-1", "top-8", "bar"]
    table = [
        [name, human_bytes(line.bytes), *metric_cells(row), _against_the_bar(row)]
        for name, line, row in zip(names, lines, rows, strict=True)
    ]
    show()
    show_table(headings, table, right=range(1, 7))
    if behaviour := behaviour_table(ladder):
        show()
        show_table(behaviour.headings, behaviour.rows, right=range(1, len(behaviour.headings)))
    if verbose:
        show_by_source("file", names, rows)
    show(
        f"\nKLD is the distance from {ladder.reference['name']} on {document['protocol']['held_out_positions']:,} "
        f"{ladder.positions} of {ladder.text_name}, with activations rounded as llama.cpp rounds them. "
        f"{document['limits']} The results are in {inputs.folder}."
    )
    show_command(["ablate", "publish", inputs.folder, "-o", "upload"], "To make a folder for the Hub: ")
    for file in document["files"]:
        if verbose:
            _show_details(file)
        _show_apps(file, inputs, in_full=verbose or file["goal"]["kind"] in ("budget", "vram"))
        _show_how_to_run(file, inputs)


def _against_the_bar(row: Metrics) -> str:
    return "may overflow" if row.get("overflows") else "met" if row["passes"] else "not met"


def _closeness(rung: Rung) -> str:
    if rung.headline:
        return f"It is {rung.headline}."
    return f"It has a {rung.against_peer}." if rung.against_peer else ""


def _show_details(file: FittedFile) -> None:
    from ablation.report.fit import shares

    types = ", ".join(f"{kind} {share:.1%}" for kind, share in shares(file["tensors"]).items())
    show(f"\n{file['output']['name']}: {file['bytes']:,} bytes, {file['bits_per_weight']:.2f} bits a weight ({types}).")
    for lever in file["levers"]:
        show(f"  {lever['lever']}: {lever['state']}. {lever['note']}")
    if measured := file["held_out"]:
        if (exact := measured.get("exact")) and exact["kld"] is not None:
            show(f"In exact arithmetic its KLD is {exact['kld']:.4f}.")
        reasons = "; ".join(measured["not_certified_because"])
        show(f"Its verdict is {measured['verdict']}{f', because {reasons}' if reasons else ''}.")


def _show_apps(file: FittedFile, inputs: FitInputs, *, in_full: bool) -> None:
    from ablation.documents import apps

    show()
    if "modelfile" in file:
        show_command(apps.ollama_command(file, inputs.folder / file["modelfile"]), "For Ollama: ")
    if in_full:
        show(apps.ollama_in_words(file))
        show(f"{apps.lm_studio_in_words(file, inputs.options.kv_ctx)} {apps.NOT_RUN}")


def _show_how_to_run(file: FittedFile, inputs: FitInputs) -> None:
    from ablation.documents.llama_server import memory_in_words, with_paths

    name, context = file["output"]["name"], inputs.options.kv_ctx
    show(f"\nAt a context of {context:,}, {name} runs in {memory_in_words(file)}. {file['left_out']} {file['runs_in']}")
    if file["command"]:
        projector = inputs.mmproj.path if inputs.mmproj else None
        show_command(with_paths(file["command"], inputs.goals[0].out.parent / name, projector))
