"""The `ablate` command."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.options import error_rate_option, settings_options
from ablation.report import commands
from surgery.support.console import FORMS, Commands, json_option, kv_options, model_option, say, show_json
from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    from ablation.study import Settings


@click.group(cls=Commands)
@click.version_option(package_name="gguf-surgery")
def main() -> None:
    """Measure what a GGUF model can lose.

    \b
    Example:
      ablate map -m model.gguf --corpus my-text.txt
    """


main.add_command(commands.report)
main.add_command(commands.card)


def _words(values: tuple[str, ...]) -> list[str]:
    return ",".join(values).lower().replace(",", " ").split()


def _block_numbers(values: tuple[str, ...]) -> set[int] | None:
    from surgery.anatomy.cuts import parse_cuts

    try:
        return {cut.block for word in _words(values) for cut in parse_cuts(f"block:{word}")} if values else None
    except SurgeryError:
        raise SurgeryError(
            f"--blocks takes numbers and rising ranges such as 3,10-12, not {','.join(values)[:60]}."
        ) from None


_task_option = click.option(
    "--task", metavar="FILE", help="Also compare the models on these multiple-choice questions, in JSON Lines."
)
_recall_option = click.option(
    "--recall-ctx",
    type=click.IntRange(0),
    metavar="N",
    help="Tokens in a sequence of the recall probe; 0 leaves it out. [default: four windows, up to 4096]",
)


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
@click.option("--kinds", multiple=True, metavar="LIST", help="Any of attn,mlp,block. [default: all]")
@click.option("--blocks", multiple=True, metavar="LIST", help="Such as 3,10-12. [default: all]")
@click.option("--exhaustive", is_flag=True, help="Measure every row in full, instead of stopping those that fail.")
@error_rate_option
@settings_options
@kv_options
@json_option
def map_command(
    model: str | None,
    settings: "Settings",
    kinds: tuple[str, ...],
    blocks: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Score every attention, MLP and block cut against the parent. The same command resumes.

    \b
    Example:
      ablate map -m model.gguf --corpus my-text.txt --kinds attn
    """
    from ablation.commands.display import show_map
    from ablation.report.runs import map_and_report
    from surgery.anatomy.cuts import KINDS

    folder, document = map_and_report(
        model, settings, kinds=_words(kinds) or KINDS, blocks=_block_numbers(blocks), **options
    )
    if as_json:
        show_json(document)
    else:
        show_map(document, folder, model or document["model"]["name"])


@main.command("score")
@click.option(
    "-m", "--model", required=True, metavar="MODEL", help="The model to measure; its envelope is written beside it."
)
@click.option("--reference", required=True, metavar="MODEL", help="Its parent, or any model with the same vocabulary.")
@_task_option
@_recall_option
@settings_options
@json_option
def score_command(model: str, reference: str, settings: "Settings", as_json: bool, **options: Any) -> None:
    """Compare a model with its parent, on text that the cut was not chosen on, and write its envelope.

    \b
    Example:
      ablate score -m model-attn3-removed.gguf --reference model.gguf --corpus my-text.txt
    """
    from ablation.commands.display import show_envelope
    from ablation.report.page import write_report
    from ablation.scoring import score

    path, document = score(model, reference, settings, **options)
    say(f"The report is {write_report(path)}.")
    if as_json:
        show_json(document)
    else:
        show_envelope(document, path)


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
@click.option("--blocks", multiple=True, metavar="LIST", help="Cut only in these, such as 3,10-12. [default: all]")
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
@click.option("--fit-positions", type=click.IntRange(1), metavar="N", help="To fit on. [default: --positions]")
@click.option("--held-out-positions", type=click.IntRange(1), metavar="N", help="To prove on. [default: --positions]")
@_task_option
@_recall_option
@error_rate_option
@settings_options
@kv_options
@json_option
def search_command(
    model: str | None, out: str, settings: "Settings", blocks: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Find the most that can be removed under the bar, write it, and score it on held-out text.

    The same command resumes. If no set of cuts passes, no model is written and the exit status is 1.

    \b
    Example:
      ablate search -m model.gguf -o smaller.gguf --repair linear --form stock --corpus my-text.txt
    """
    from ablation.commands.display import show_search
    from ablation.report.page import write_report
    from ablation.search.run import search, shortfall
    from ablation.search.space import Objective

    objective = Objective(**{field.name: options.pop(field.name) for field in fields(Objective)})
    folder, document = search(model, out, settings, objective, blocks=_block_numbers(blocks), **options)
    say(f"The report is {write_report(folder / 'search.json', model=model)}.")
    if as_json:
        show_json(document)
    else:
        show_search(document, folder, Path(out))
    if not document["choice"]:
        raise SurgeryError(shortfall(document))
