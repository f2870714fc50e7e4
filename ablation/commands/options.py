"""The options that the `ablate` commands share. Nothing heavy is imported here."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from engine.options import ByteSize, device_options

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
    click.option("--text-field", metavar="NAME", help="The field that holds the text, in JSON Lines or Parquet."),
    click.option(
        "--positions",
        type=click.IntRange(1),
        metavar="N",
        help="Rounded up to whole windows. [default: all, up to 45056]",
    ),
    click.option("--ctx", type=click.IntRange(2), metavar="N", help="Tokens in a window. [default: 512]"),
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
    click.option("--memory", type=ByteSize(), help="Working memory, such as 2G. [default: from what is free]"),
    click.option("--scheduler", metavar="ADDRESS", help="Spread the work over the Dask cluster at this address."),
)


def settings_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them as one argument, `settings`."""

    @wraps(command)
    def with_settings(device: dict[str, Any], **arguments: Any) -> Any:
        from ablation.study import Settings

        chosen = {field.name: arguments.pop(field.name) for field in fields(Settings) if field.name in arguments}
        return command(settings=Settings(device=device.pop("device"), device_options=device, **chosen), **arguments)

    decorated = device_options(with_settings)
    for option in reversed(_SETTINGS):
        decorated = option(decorated)
    return decorated
