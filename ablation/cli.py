"""The `ablate` command."""

import click

from ablation.commands.compare import compare_command
from ablation.commands.experts import experts_command
from ablation.commands.fit import fit_command
from ablation.commands.imatrix import imatrix_command
from ablation.commands.map import map_command
from ablation.commands.publish import publish_command
from ablation.commands.report import card_command, report_command
from ablation.commands.score import score_command
from ablation.commands.search import search_command
from surgery.support.console import Commands


@click.group(cls=Commands)
@click.version_option(package_name="gguf-surgery")
def main() -> None:
    """Measure what a GGUF model can lose.

    \b
    Example:
      ablate map -m model.gguf --corpus my-text.txt
    """


main.add_command(fit_command)
main.add_command(publish_command)
main.add_command(map_command)
main.add_command(score_command)
main.add_command(compare_command)
main.add_command(search_command)
main.add_command(experts_command)
main.add_command(imatrix_command)
main.add_command(report_command)
main.add_command(card_command)
