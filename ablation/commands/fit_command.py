"""`ablate fit`. Nothing heavy is imported here."""

from pathlib import Path
from typing import Any

import click

from ablation.commands.options import settings_options, without
from ablation.settings import Settings
from surgery.support.console import json_option, kv_options, model_option, show_json
from surgery.support.sizes import ByteSize, TokenCount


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
@without("scheduler", "corpus", "positions")
@settings_options
@kv_options
@json_option
def fit_command(model: str | None, out: str, settings: Settings, as_json: bool, **options: Any) -> None:
    """Write the stock file with the least KLD in a size, or else the smallest under the bar. The same command resumes.

    It chooses a type for each tensor, and in a --budget weighs that against a smaller cache.

    \b
    Example:
      ablate fit -m model.gguf -o fitted.gguf --budget 12G --corpus my-text.txt
    """
    from ablation.commands.fitting import fit_and_report, show_fit

    folder, document = fit_and_report(model, out, settings, **options)
    if as_json:
        show_json(document)
    else:
        show_fit(document, folder, Path(out).expanduser().parent)
