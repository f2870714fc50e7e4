"""The options that the `ablate` commands share. Nothing heavy is imported here."""

from collections.abc import Callable, Sequence
from functools import wraps
from inspect import signature
from typing import Any, TypeVar

import click

from ablation.settings import Settings
from engine.options import device_options
from surgery.support.errors import SurgeryError
from surgery.support.sizes import ByteSize, TokenCount

_Record = TypeVar("_Record")

error_rate_option = click.option(
    "--error-rate",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.05,
    show_default=True,
    help="The most that a passing row risks being stopped early. At 0, a row stops only when it cannot pass.",
)

_SETTINGS = (
    click.option(
        "--corpus",
        multiple=True,
        metavar="PATH",
        help="Text, JSON Lines or Parquet files, or folders. [default: the starter corpus]",
    ),
    click.option("--text-field", metavar="NAME", help="The field that holds the text, in JSON Lines, Parquet or CSV."),
    click.option(
        "--parse-special", is_flag=True, help="Read chat markers in the corpus, such as <|im_end|>, as tokens."
    ),
    click.option(
        "--positions",
        type=TokenCount(1),
        metavar="N",
        help="Rounded up to whole windows. [default: all, up to 45056]",
    ),
    click.option("--ctx", type=TokenCount(2), metavar="N", help="Tokens in a window. [default: 512]"),
    click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Orders the windows. [default: 0]"),
    click.option("--max-kld", type=float, default=0.05, show_default=True, help="The bar's mean KLD, in nats."),
    click.option("--min-margin-top1", type=float, default=0.97, show_default=True, help="The bar's margin top-1."),
    click.option(
        "--passages",
        type=click.IntRange(0, 100),
        default=5,
        show_default=True,
        metavar="N",
        help="Places to quote where the models differ most; 0 keeps the corpus out of all results.",
    ),
    click.option("--allow-zeros", is_flag=True, help="Measure a model that looks like an unfinished download."),
    click.option("--memory", type=ByteSize(), help="Working memory, such as 2G. [default: from what is free]"),
    click.option("--scheduler", metavar="ADDRESS", help="Spread the work over the Dask cluster at this address."),
)


def settings_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them as one argument, `settings`."""

    @wraps(command)
    def with_settings(device: dict[str, Any], **arguments: Any) -> Any:
        arguments |= {"device": device.pop("device"), "device_options": device}
        settings = take(Settings, arguments)
        return command(settings=settings, **arguments)

    decorated = device_options(with_settings)
    for option in reversed(_SETTINGS):
        decorated = option(decorated)
    return decorated


def without(*names: str) -> Callable[..., Any]:
    """Above `settings_options`, this takes away those that mean nothing to a command. They keep their defaults."""

    def decorate(command: Any) -> Any:
        command.__click_params__ = [option for option in command.__click_params__ if option.name not in names]
        return command

    return decorate


def take(kind: type[_Record], options: dict[str, Any]) -> _Record:
    """Move the keywords that are fields of the dataclass `kind` out of `options`."""
    return kind(**{name: options.pop(name) for name in signature(kind).parameters if name in options})


def _words(values: tuple[str, ...]) -> list[str]:
    return ",".join(values).lower().replace(",", " ").split()


def _kinds(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> Sequence[str]:
    from surgery.anatomy.cuts import KINDS

    return _words(values) or KINDS


def _block_numbers(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> set[int] | None:
    from surgery.anatomy.cuts import parse_cuts

    try:
        return {cut.block for word in _words(values) for cut in parse_cuts(f"block:{word}")} if values else None
    except SurgeryError:
        raise SurgeryError(
            f"--blocks takes numbers and rising ranges such as 3,10-12, not {','.join(values)[:60]}."
        ) from None


kinds_option = click.option(
    "--kinds", multiple=True, metavar="LIST", callback=_kinds, help="Any of attn,mlp,block. [default: all]"
)


def blocks_option(meaning: str) -> Callable[..., Any]:
    return click.option(
        "--blocks", multiple=True, metavar="LIST", callback=_block_numbers, help=f"{meaning} [default: all]"
    )


task_option = click.option(
    "--task", metavar="FILE", help="Also compare the models on these multiple-choice questions, in JSON Lines."
)
recall_option = click.option(
    "--recall-ctx",
    type=TokenCount(0),
    metavar="N",
    help="Tokens in a sequence of the recall probe; 0 leaves it out. [default: four windows, up to 4096]",
)
