"""`ablate publish` and `run_publish`. A new option is a flag here and a field of `PublishOptions`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ablation.commands.flags import credit_options
from ablation.publish.options import PublishOptions
from surgery.support.arguments import takes
from surgery.support.console import show, show_command, show_table
from surgery.support.sizes import ByteSize, TokenCount

if TYPE_CHECKING:
    from ablation.publish.run import Publication


@click.command("publish")
@click.argument("results")
@click.option("-o", "--out", metavar="DIR", required=True, help="A new folder, or one that this command wrote.")
@click.option("--repo", metavar="OWNER/NAME", help="Where it will be uploaded, for the card's commands.")
@credit_options
@click.option("--mmproj", metavar="FILE", help="A projector for images or sound, to publish and to count.")
@click.option("--proof-text", metavar="FILE", help="The fit's --proof-corpus, to publish for readers to measure on.")
@click.option(
    "--split-size",
    type=ByteSize(bare=True, decimal=True),
    help="Write any larger file as shards of at most this size, such as 48GB.",
)
@click.option(
    "--kv-ctx",
    type=TokenCount(1, 1 << 32),
    metavar="N",
    help="The context for which the card says which file to take. [default: the fit's]",
)
@click.option("--without", multiple=True, metavar="LIST", help="Labels to leave out, such as IQ2_XXS.")
def publish_command(**flags: Any) -> None:
    """Make a fit's files, their proofs and a card into a folder that can be uploaded as it is. It uploads nothing.

    RESULTS is the folder that `ablate fit` wrote. Run it again when the ladder has grown.

    \b
    Example:
      ablate publish model-fitted-fit -o upload --repo me/model-GGUF --license apache-2.0
    """
    published = run_publish(**flags)
    rows = [[label, names[0], len(names) if names[1:] else ""] for label, names in published.files.items()]
    show_table(["label", "file", "shards" if any(row[2] for row in rows) else ""], rows)
    show(f"\n{published.folder} is ready. Read its README.md, and then upload it:")
    show_command(published.command)


@takes(PublishOptions)
def run_publish(options: PublishOptions) -> Publication:
    """Write the folder `out` from the `results` of a fit, or bring it up to date."""
    from ablation.publish.run import publish

    return publish(options)
