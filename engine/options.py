"""The device options that `gguf-engine` and `ablate` share. Nothing heavy is imported here."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from surgery.support.sizes import ByteSize

DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("float32", "tf32", "bfloat16")
LLAMA_CPP = "llama.cpp"  # a matrix's input is rounded as llama.cpp's CPU rounds it for that type of weights
ACTIVATIONS = ("float32", "int16", LLAMA_CPP)
FASTEST = "int16"  # of those that add a KLD under 1e-4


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
