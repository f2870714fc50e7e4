"""The command that runs a fitted file within its budget, for the fit to print and for a card to show."""

from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.loading import builds, llama_cpp

LEFT_OUT = (
    "The budget counts the file and the cache of one sequence. It leaves out llama.cpp's compute buffers, the program "
    "itself, and the second copy of a tied embedding that a GPU gets."
)


def runs_in(anatomy: Anatomy) -> str:
    """A sentence on a file that llama.cpp or Ollama may run."""
    loads, note = llama_cpp.judge(anatomy)
    if loads == "no":
        return f"Only Ollama runs it, as with its parent; make a model of it by `ollama create`. For llama.cpp, {note}."
    if loads == "untested":
        return f"It has not been tried in llama.cpp: {note}."
    return f"It runs in llama.cpp {note or f'from build {builds.OLDER_BUILD}, the oldest that was tried'}."


def server_command(name: str, anatomy: Anatomy, kv: KvCache) -> list[str]:
    """With --no-repack, since a CPU's repacked weights are a second copy beside the mapped file.

    It is empty for a file that llama-server would refuse.
    """
    if llama_cpp.judge(anatomy).loads == "no":
        return []
    words = ["llama-server", "-m", name, "-c", str(kv.context), "-np", "1", "--no-repack"]
    if kv.type != "f16":
        words += ["-ctk", kv.type, "-ctv", kv.type, "-fa", "on"]
    if kv.cache == "full" and any(block.window for block in anatomy.blocks):
        words.append("--swa-full")
    return words
