"""The `ablate` command."""

from pathlib import Path
from typing import Any

import click

from ablation.commands.expert_commands import experts_command, imatrix_command
from ablation.commands.fit_command import fit_command
from ablation.commands.options import (
    blocks_option,
    error_rate_option,
    kinds_option,
    recall_option,
    settings_options,
    task_option,
)
from ablation.settings import Settings
from surgery.plan.forms import FORMS
from surgery.support.console import (
    Commands,
    json_option,
    kv_options,
    min_build_option,
    model_option,
    show,
    show_json,
)
from surgery.support.errors import SurgeryError
from surgery.support.sizes import TokenCount


@click.group(cls=Commands)
@click.version_option(package_name="gguf-surgery")
def main() -> None:
    """Measure what a GGUF model can lose.

    \b
    Example:
      ablate map -m model.gguf --corpus my-text.txt
    """


main.add_command(fit_command)
main.add_command(experts_command)
main.add_command(imatrix_command)


@main.command("map")
@model_option
@click.option(
    "-o", "--out", metavar="DIR", help="The folder for the map and the sweep's state. [default: ./<stem>-map]"
)
@click.option(
    "--reference",
    metavar="MODEL",
    help="Score against this parent, such as a BF16 file, and add the uncut model as a row.",
)
@kinds_option
@blocks_option("Such as 3,10-12.")
@click.option("--exhaustive", is_flag=True, help="Measure every row in full, instead of stopping those that fail.")
@error_rate_option
@settings_options
@kv_options
@json_option
def map_command(model: str | None, settings: Settings, as_json: bool, **options: Any) -> None:
    """Score every attention, MLP and block cut against the parent. The same command resumes.

    \b
    Example:
      ablate map -m model.gguf --corpus my-text.txt --kinds attn
    """
    from ablation.commands.display import show_map
    from ablation.commands.jobs import map_and_report
    from surgery.sources.locate import pinned_name

    folder, document = map_and_report(model, settings, **options)
    if as_json:
        show_json(document)
    else:
        show_map(document, folder, pinned_name(model) if model else document["model"]["name"])


@main.command("score")
@click.option(
    "-m", "--model", required=True, metavar="MODEL", help="The model to measure; its envelope is written beside it."
)
@click.option("--reference", required=True, metavar="MODEL", help="Its parent, or any model with the same vocabulary.")
@click.option(
    "--kv-type",
    metavar="TYPE",
    default="f16",
    show_default=True,
    help="The model's KV cache: f16, q8_0 or q4_0. The reference's is never rounded.",
)
@click.option(
    "--held-out-by",
    metavar="NAME",
    help="Record this person's word that the text is held out, for a file whose history does not say.",
)
@task_option
@recall_option
@settings_options
@json_option
def score_command(model: str, reference: str, settings: Settings, as_json: bool, **options: Any) -> None:
    """Compare a model with its parent, on text that the cut was not chosen on, and write its envelope.

    \b
    Example:
      ablate score -m model-attn3-removed.gguf --reference model.gguf --corpus my-text.txt
    """
    from ablation.commands.display import show_envelope
    from ablation.commands.jobs import announce, score_and_report

    path, document, page = score_and_report(model, reference, settings, **options)
    announce(page)
    if as_json:
        show_json(document)
    else:
        show_envelope(document, path)


@main.command("compare")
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
@settings_options
@kv_options
@json_option
def compare_command(models: tuple[str, ...], reference: str, settings: Settings, as_json: bool, **options: Any) -> None:
    """Weigh size against KLD for any number of files, on the same text. The same command resumes.

    A MODEL may also be a folder or an hf: repository, for every GGUF in it. Files that were measured before are not
    run again, and nor is the reference.

    \b
    Example:
      ablate compare . --reference model.gguf --corpus my-text.txt
    """
    from ablation.commands.comparison import compare_and_report, show_comparison

    folder, document = compare_and_report(models, reference, settings, **options)
    if as_json:
        show_json(document)
    else:
        show_comparison(document, folder)


@main.command("search")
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
    default=6,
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
@settings_options
@kv_options
@json_option
def search_command(model: str | None, out: str, settings: Settings, as_json: bool, **options: Any) -> None:
    """Find the most that can be removed under the bar, write it, and score it on held-out text.

    The same command resumes. If no set of cuts passes, no model is written and the exit status is 1.

    \b
    Example:
      ablate search -m model.gguf -o smaller.gguf --repair linear --form stock --corpus my-text.txt
    """
    from ablation.commands.display import show_search
    from ablation.commands.jobs import announce, search_and_report
    from ablation.search.run import shortfall

    folder, document, page = search_and_report(model, out, settings, **options)
    announce(page)
    if as_json:
        show_json(document)
    else:
        show_search(document, folder, Path(out))
    if not document["choice"]:
        raise SurgeryError(shortfall(document))


@main.command()
@click.argument("results")
@click.option("-o", "--output", metavar="FILE", help="[default: report.html or MODEL.report.html, beside the results]")
def report(results: str, output: str | None) -> None:
    """Draw a report again from stored results, without running a model.

    RESULTS is the folder that another `ablate` command wrote, finished or not; or a scored model; or the JSON file of
    any of them.

    \b
    Example:
      ablate report model-map
    """
    from ablation.report.page import write_report

    show(f"The report is {write_report(results, output)}.")


@main.command()
@click.argument("model")
@click.option("-o", "--output", metavar="FILE", help="[default: README.md beside the input]")
@click.option("--license", "licence", metavar="ID", help="The parent's licence, such as apache-2.0.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
def card(model: str, output: str | None, licence: str | None, overwrite: bool) -> None:
    """Write a Hugging Face model card from a model's SURGERY.json and envelope.

    MODEL may also be the folder of a comparison or a fit, whose card has a table of every file.

    \b
    Example:
      ablate card model-attn3-removed.gguf --license apache-2.0
    """
    from ablation.report.card import write_card

    show(f"The card is {write_card(model, output, licence=licence, overwrite=overwrite)}.")
