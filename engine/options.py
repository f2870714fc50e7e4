"""The device options that `gguf-engine` and `ablate` share. Nothing heavy is imported here."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from surgery.support.errors import SurgeryError
from surgery.support.sizes import ByteSize

DEVICES = "auto, cpu, cuda, torch, torch:cpu, torch:mps, torch:cuda or torch:cuda:N"
PRECISIONS = ("float32", "tf32", "bfloat16")
LLAMA_CPP = "llama.cpp"  # a matrix's input is rounded as llama.cpp's CPU rounds it for that type of weights
FAST_PATHS = ("int16", "int8")  # they differ only in generating
ACTIVATIONS = ("float32", *FAST_PATHS, LLAMA_CPP)
FASTEST = "int16"  # of those that add a KLD under 1e-4. PyTorch has bfloat16 in its place.


def device_name(name: str, value: Any) -> str:
    """A rule, as in `surgery.support.arguments`."""
    if not isinstance(value, str) or not re.fullmatch(r"auto|cpu|cuda|torch(:cpu|:mps|:cuda(:[0-9]{1,3})?)?", value):
        raise SurgeryError(f"{name} must be {DEVICES}, not {value!r:.60}.")
    return value


def device_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them as one argument, `device`: the keywords of `open_backend` and `engine.load`."""

    @click.option("--device", metavar="NAME", default="auto", show_default=True, help=f"Where to compute: {DEVICES}.")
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
        help="With cuda, tf32 and bfloat16 round the inputs of a batch's matrix products, to use the tensor cores.",
    )
    @wraps(command)
    def with_device(device: str, device_memory: int | None, precision: str, **others: Any) -> Any:
        chosen = {"device": device_name("--device", device), "device_memory": device_memory, "precision": precision}
        return command(device=chosen, **others)

    return with_device
