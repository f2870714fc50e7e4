"""`ablate report` and `ablate card`, which run no model."""

import click

from surgery.support.console import show


@click.command("report")
@click.argument("results")
@click.option("-o", "--output", metavar="FILE", help="[default: report.html or MODEL.report.html, beside the results]")
def report_command(results: str, output: str | None) -> None:
    """Draw a report again from stored results, without running a model.

    RESULTS is the folder that another `ablate` command wrote, finished or not; or a scored model; or the JSON file of
    any of them.

    \b
    Example:
      ablate report model-map
    """
    from ablation.report.page import write_report

    show(f"The report is {write_report(results, output)}.")


@click.command("card")
@click.argument("model")
@click.option("-o", "--output", metavar="FILE", help="[default: README.md beside the input]")
@click.option("--license", "licence", metavar="ID", help="The parent's licence, such as apache-2.0.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
def card_command(model: str, output: str | None, licence: str | None, overwrite: bool) -> None:
    """Write a Hugging Face model card from a model's SURGERY.json and envelope.

    MODEL may also be the folder of a comparison or a fit, whose card has a table of every file.

    \b
    Example:
      ablate card model-attn3-removed.gguf --license apache-2.0
    """
    from ablation.report.card import write_card

    show(f"The card is {write_card(model, output, licence=licence, overwrite=overwrite)}.")
