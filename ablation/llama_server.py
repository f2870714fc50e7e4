"""The command that runs a fitted file within its budget, for the fit to print and for a card to show."""

from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache

LEFT_OUT = (
    "The budget counts the file and the cache of one sequence. It leaves out llama.cpp's compute buffers, the program "
    "itself, and the second copy of a tied embedding that a GPU gets."
)


def server_command(name: str, anatomy: Anatomy, kv: KvCache) -> list[str]:
    """With --no-repack, since a CPU's repacked weights are a second copy beside the mapped file."""
    words = ["llama-server", "-m", name, "-c", str(kv.context), "-np", "1", "--no-repack"]
    if kv.type != "f16":
        words += ["-ctk", kv.type, "-ctv", kv.type, "-fa", "on"]
    return words + ["--swa-full"] * (kv.cache == "full" and any(block.window for block in anatomy.blocks))
