"""The device options that `gguf-engine` and `ablate` share. Nothing heavy is imported here."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from surgery.support.errors import SurgeryError

DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("float32", "tf32", "bfloat16")
LLAMA_CPP = "llama.cpp"  # a matrix's input is rounded as llama.cpp's CPU rounds it for that type of weights
ACTIVATIONS = ("float32", "int16", LLAMA_CPP)
FASTEST = "int16"  # of those that add a KLD under 1e-4


def parse_size(typed: str, bare: bool = False) -> int:
    """Bytes, typed as `8G`, `512MiB` or `1.5 GB`, or if `bare` with no unit. Units are binary, as memory is sold."""
    text = typed.strip().lower()
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) *(?:([kmgt])(?:i?b)?|b)", text + "b" * (bare and text.isdecimal()))
    if not match or not (size := int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))):
        raise SurgeryError(f"{typed[:60]!r} is not a size. Give a number above 0 and a unit, such as 8G or 512MiB.")
    return size


class ByteSize(click.ParamType):
    name = "size"

    def __init__(self, bare: bool = False) -> None:
        self._bare = bare

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return value if isinstance(value, int) else parse_size(value, self._bare)
        except SurgeryError as error:
            self.fail(str(error), param, ctx)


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
