"""`ablate experts` and `ablate imatrix`. Nothing heavy is imported here."""

from typing import Any

import click

from ablation.commands.options import settings_options, without
from ablation.settings import RANKINGS, Settings
from surgery.support.console import json_option, model_option, show_json
from surgery.support.errors import SurgeryError
from surgery.support.sizes import TokenCount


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
    default=RANKINGS[0],
    show_default=True,
    help="The error that barring them makes, REAP's saliency, or how often they are used.",
)
@click.option("--fit-positions", type=TokenCount(1), metavar="N", help="To rank on. [default: --positions]")
@without("passages")
@settings_options
@json_option
def experts_command(model: str | None, settings: Settings, as_json: bool, **options: Any) -> None:
    """Rank each block's experts, and measure on other text what keeping fewer costs. The same command resumes.

    \b
    Example:
      ablate experts -m moe.gguf --corpus my-text.txt
    """
    from ablation.commands.expert_jobs import experts_and_report, show_experts

    folder, document = experts_and_report(model, settings, **options)
    if as_json:
        show_json(document)
    else:
        show_experts(document, folder, model or document["model"]["name"])


@click.command("imatrix")
@model_option
@click.option("-o", "--out", default="imatrix.gguf", show_default=True, metavar="FILE", help="The file to write.")
@click.option("--process-output", is_flag=True, help="Cover the output matrix too, as in llama-imatrix.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it is an imatrix.")
@without("max_kld", "min_margin_top1", "passages", "scheduler")
@settings_options
@json_option
def imatrix_command(model: str | None, out: str, settings: Settings, as_json: bool, **options: Any) -> None:
    """Write an importance matrix for llama-quantize. The same command resumes.

    \b
    Example:
      ablate imatrix -m model.gguf -o imatrix.gguf --corpus my-text.txt
    """
    from ablation.commands.expert_jobs import show_imatrix
    from ablation.measuring.imatrix import make_imatrix

    document = make_imatrix(model, out, settings, **options)
    if as_json:
        show_json(document)
    else:
        show_imatrix(document, model, out)
