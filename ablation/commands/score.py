"""`ablate score` and `run_score`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import recall_option, settings_options, task_option
from ablation.commands.output import announce, show_measurement
from ablation.measuring.options import ScoreOptions
from surgery.support.arguments import takes
from surgery.support.console import json_option, show, show_json

if TYPE_CHECKING:
    from surgery.provenance.envelope import EnvelopeDocument
    from surgery.provenance.results import Measurement


@click.command("score")
@click.option(
    "-m", "--model", required=True, metavar="MODEL", help="The model to measure; its envelope is written beside it."
)
@click.option("--reference", required=True, metavar="MODEL", help="Its parent, or any model with the same vocabulary.")
@click.option(
    "--kv-type",
    metavar="TYPE",
    default=ScoreOptions.kv_type,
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
@settings_options()
@json_option
def score_command(as_json: bool, **flags: Any) -> None:
    """Compare a model with its parent, on text that the cut was not chosen on, and write its envelope.

    \b
    Example:
      ablate score -m model-attn3-removed.gguf --reference model.gguf --corpus my-text.txt
    """
    path, envelope, report = _score(ScoreOptions(**flags))
    announce(report)
    if as_json:
        show_json(envelope)
    else:
        show_measurement(envelope["artifact"]["path"], envelope["measurements"][0])
        show(f"{envelope['limits']} The envelope is {path}.")


@takes(ScoreOptions)
def run_score(options: ScoreOptions) -> Measurement:
    """Compare a model with its parent, write its envelope, and return the new entry of its `measurements`."""
    _, envelope, _ = _score(options)
    return envelope["measurements"][0]


def _score(options: ScoreOptions) -> tuple[Path, EnvelopeDocument, Path]:
    """What `score` returns, and the report."""
    from ablation.measuring.scoring import score
    from ablation.report.page import check_report, write_report
    from surgery.provenance.envelope import sidecar_path
    from surgery.sources.locate import locate

    if not str(options.model).startswith("hf:"):  # nothing is downloaded before the rest of the input is checked
        check_report(sidecar_path(locate(options.model)))
    path, envelope = score(options)
    return path, envelope, write_report(path, passages=envelope["measurements"][0].get("passages", ()))
