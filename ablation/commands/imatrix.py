"""`ablate imatrix` and `run_imatrix`."""

from __future__ import annotations

import os
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import settings_options
from ablation.measuring.options import ImatrixOptions
from surgery.support.arguments import takes
from surgery.support.console import json_option, model_option, show, show_command, show_json

if TYPE_CHECKING:
    from ablation.documents.records import ImatrixDocument


@click.command("imatrix")
@model_option
@click.option("-o", "--out", default=ImatrixOptions.out, show_default=True, metavar="FILE", help="The file to write.")
@click.option("--process-output", is_flag=True, help="Cover the output matrix too, as in llama-imatrix.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it is an imatrix.")
@settings_options(without=["max_kld", "min_margin_top1", "passages", "scheduler"])
@json_option
def imatrix_command(as_json: bool, **flags: Any) -> None:
    """Write an importance matrix for llama-quantize. The same command resumes.

    \b
    Example:
      ablate imatrix -m model.gguf -o imatrix.gguf --corpus my-text.txt
    """
    from ablation.measuring.imatrix import make_imatrix

    options = ImatrixOptions(**flags)
    document = make_imatrix(options)
    if as_json:
        show_json(document)
    else:
        _show(document, options)


@takes(ImatrixOptions)
def run_imatrix(options: ImatrixOptions) -> ImatrixDocument:
    """Write an importance matrix for `llama-quantize`, or resume, and return its summary."""
    from ablation.measuring.imatrix import make_imatrix

    return make_imatrix(options)


def _show(document: ImatrixDocument, options: ImatrixOptions) -> None:
    from surgery.sources.locate import locate

    protocol = document["protocol"]
    show(
        f"Wrote {options.out}: {document['tensors']:,} matrices, over {protocol['positions']:,} positions of "
        f"{document['corpus']['name']} in {protocol['windows']:,} windows."
    )
    files = Path(options.out), locate(options.model), _free_name()
    show_command(["llama-quantize", "--imatrix", *files, "Q4_K_M"], "Next: ")


def _free_name() -> str:
    """llama-quantize replaces its output without asking."""
    names = chain(["quantised.gguf"], (f"quantised-{number}.gguf" for number in count(2)))
    return next(name for name in names if not os.path.lexists(name))
