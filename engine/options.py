"""The device options that `gguf-engine` and `ablate` share. Nothing heavy is imported here."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def device_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them as one argument, `device`: the keywords of `open_backend` and `engine.load`."""

    @click.option(
        "--device",
        type=click.Choice(["auto", "cpu", "cuda"]),
        default="auto",
        show_default=True,
        help="Where to compute.",
    )
    @wraps(command)
    def with_device(device: str, **others: Any) -> Any:
        return command(device={"device": device}, **others)

    return with_device
