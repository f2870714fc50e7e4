"""The flags that several commands have."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import click

from ablation.settings import DEFAULT_ERROR_RATE, Settings
from engine.options import device_options
from surgery.support.errors import SurgeryError
from surgery.support.sizes import ByteSize, TokenCount

_Command = Callable[..., Any]

error_rate_option = click.option(
    "--error-rate",
    type=click.FloatRange(0, 1, max_open=True),
    default=DEFAULT_ERROR_RATE,
    show_default=True,
    help="The most that a passing row risks being stopped early. At 0, a row stops only when it cannot pass.",
)

_SETTINGS = {
    "corpus": click.option(
        "--corpus",
        multiple=True,
        metavar="PATH",
        help="Text, JSON Lines or Parquet files, or folders. [default: the starter corpus]",
    ),
    "text_field": click.option(
        "--text-field", metavar="NAME", help="The field that holds the text, in JSON Lines, Parquet or CSV."
    ),
    "parse_special": click.option(
        "--parse-special", is_flag=True, help="Read chat markers in the corpus, such as <|im_end|>, as tokens."
    ),
    "positions": click.option(
        "--positions",
        type=TokenCount(1),
        metavar="N",
        help="Rounded up to whole windows. [default: all, up to 45056]",
    ),
    "ctx": click.option("--ctx", type=TokenCount(2), metavar="N", help="Tokens in a window. [default: 512]"),
    "seed": click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="Orders the windows. [default: 0]"
    ),
    "max_kld": click.option(
        "--max-kld", type=float, default=Settings.max_kld, show_default=True, help="The bar's mean KLD, in nats."
    ),
    "min_margin_top1": click.option(
        "--min-margin-top1",
        type=float,
        default=Settings.min_margin_top1,
        show_default=True,
        help="The bar's margin top-1.",
    ),
    "passages": click.option(
        "--passages",
        type=click.IntRange(0, 100),
        default=Settings.passages,
        show_default=True,
        metavar="N",
        help="Places to quote where the models differ most; 0 keeps the corpus out of all results.",
    ),
    "allow_zeros": click.option(
        "--allow-zeros", is_flag=True, help="Measure a model that looks like an unfinished download."
    ),
    "memory": click.option(
        "--memory", type=ByteSize(), help="Working memory, such as 2G. [default: from what is free]"
    ),
    "scheduler": click.option(
        "--scheduler", metavar="ADDRESS", help="Spread the work over the Dask cluster at this address."
    ),
}


def settings_options(without: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Add the flags of `Settings`, but for those that mean nothing to a command, which keep their defaults."""

    def decorate(command: _Command) -> _Command:
        @device_options
        @wraps(command)
        def with_device(device: dict[str, Any], **flags: Any) -> Any:
            return command(device=device.pop("device"), device_options=device, **flags)

        for name, option in reversed(_SETTINGS.items()):
            if name not in without:
                option(with_device)
        return with_device

    return decorate


def _block_numbers(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> set[int] | None:
    from surgery.anatomy.cuts import parse_cuts

    words = ",".join(values).replace(",", " ").split()
    try:
        return {cut.block for word in words for cut in parse_cuts(f"block:{word}")} if values else None
    except SurgeryError:
        raise SurgeryError(
            f"--blocks takes numbers and rising ranges such as 3,10-12, not {','.join(values)[:60]}."
        ) from None


def blocks_option(meaning: str) -> Callable[..., Any]:
    return click.option(
        "--blocks", multiple=True, metavar="LIST", callback=_block_numbers, help=f"{meaning} [default: all]"
    )


def credit_options(command: _Command) -> _Command:
    """The flags of `Credits`."""
    for flag, metavar, meaning in (
        ("--quantized-by", "NAME", "Who to name as the files' maker."),
        ("--base-model", "OWNER/NAME", "The original's repository on the Hub. [default: where the parent came from]"),
        ("--license", "ID", "The original's licence, such as apache-2.0. [default: as the parent's header has it]"),
    ):
        click.option(flag, metavar=metavar, help=meaning)(command)
    return command


task_option = click.option(
    "--task", metavar="FILE", help="Also compare the models on these multiple-choice questions, in JSON Lines."
)
recall_option = click.option(
    "--recall-ctx",
    type=TokenCount(0),
    metavar="N",
    help="Tokens in a sequence of the recall probe; 0 leaves it out. [default: four windows, up to 4096]",
)
