"""The device options that `gguf-engine` and `ablate` share. Nothing heavy is imported here."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("float32", "tf32", "bfloat16")
ACTIVATIONS = ("float32", "int16")
FASTEST = "int16"  # of those that add a KLD under 1e-4


class ByteSize(click.ParamType):
    """A number of bytes, typed as `8G`, `512MiB` or `1.5 GB`. Every unit is binary, as memory is sold."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if isinstance(value, int):
            return value
        match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) *(?:([kmgt])(?:i?b)?|b)", value.strip().lower())
        size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
        if not size:
            self.fail(f"{value!r} is not a size. Give a number above 0 and a unit, such as 8G or 512MiB.", param, ctx)
        return size


def device_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them as one argument, `device`: the keywords of `open_backend` and `engine.load`."""

    @click.option("--device", type=click.Choice(DEVICES), default="auto", show_default=True, help="Where to compute.")
    @click.option(
        "--device-memory",
        type=ByteSize(),
        help="The most GPU memory to use, such as 8G. [default: nearly all that is free]",
    )
    @click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="float32",
        show_default=True,
        help="On a GPU, tf32 and bfloat16 round the inputs of a batch's matrix products, to use the tensor cores.",
    )
    @wraps(command)
    def with_device(device: str, device_memory: int | None, precision: str, **others: Any) -> Any:
        return command(device={"device": device, "device_memory": device_memory, "precision": precision}, **others)

    return with_device
