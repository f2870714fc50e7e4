"""The inputs from which df4a597 wrote its files, and how its flags were recorded."""

import hashlib
import zipfile
from pathlib import Path

import click
import numpy as np

TEXT = "--corpus text.txt --ctx 32 --device cpu"
MAP = f"ablate map -m parent.gguf {TEXT} --exhaustive"
SEARCH = f"ablate search -m parent.gguf {TEXT} --repair linear --form stock --blocks 1-3 --min-margin-top1 0.5"
WIDTH = 64  # of the parents in the table of hashes


def filler(seed, size):
    """Bytes that are the same everywhere, and finite as floats of any width."""
    return (np.frombuffer(hashlib.shake_128(seed.encode()).digest(size), np.uint8) & 0xBF).tobytes()


def write_parent(headers, name, size, folder):
    """A stored header, and made-up weights up to `size` bytes."""
    with zipfile.ZipFile(headers) as archive:
        header = archive.read(name)
    path = Path(folder, f"{name}.gguf")
    path.write_bytes(header + filler(name, size - len(header)))
    return path


def removal_options(case):
    """The cuts and keywords of a case such as `stock attn:1,mlp:2 1`, whose last word is a block to repair."""
    form, cuts, *repaired = case.split()
    matrix = np.frombuffer(filler(case, WIDTH * WIDTH), np.int8).reshape(WIDTH, WIDTH) / 1024
    return cuts, {"form": form, "repairs": {int(block): matrix for block in repaired}}


def random_sample():
    """NumPy may change its streams, and with them the parts that a search splits its text into."""
    random = np.random.default_rng([0, 3])
    return [*random.permutation(20).tolist(), *random.uniform(1, 2, 3).tolist()]


def flags(command):
    """By each spelling of an option, or by the place of an argument, how it is used."""

    def usage(parameter):
        known = parameter.to_info_dict()
        return {
            "required": parameter.required,
            "values": 0 if known.get("is_flag") else parameter.nargs,
            "repeatable": parameter.multiple,
            "default": known["default"] if isinstance(known["default"], str | int | float) else None,
            "choices": list(getattr(parameter.type, "choices", ())),
        }

    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    options = [p for p in command.params if isinstance(p, click.Option)]
    return {f"argument {place}": usage(p) for place, p in enumerate(arguments)} | {
        spelling: usage(p) for p in options for spelling in (*p.opts, *p.secondary_opts)
    }
