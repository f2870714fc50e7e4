"""The command that runs a fitted file within its budget, for the fit to print and for a card to show."""

from typing import cast

from ablation.documents.fit import Choice
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import ServerSettings
from surgery.loading import builds, llama_cpp
from surgery.support.console import human_bytes

LEFT_OUT = "That is for one client, with no projector and no draft model."
_PARTS = {"state": "recurrent state", "compute": "compute buffers", "output": "output buffer"}


def memory_in_words(choice: Choice) -> str:
    """Such as `1.2 GiB: weights 1.0 GiB, f16 cache 96.0 MiB, ...`. Release 0.1 counted only the first two."""
    sizes = cast(dict[str, int], choice.get("memory") or {"weights": choice["bytes"], "cache": choice["cache_bytes"]})
    names = _PARTS | {"cache": f"{choice['kv_type']} cache"}
    parts = ", ".join(f"{names.get(part, part)} {human_bytes(size)}" for part, size in sizes.items() if size)
    return f"{human_bytes(sum(sizes.values()))}: {parts}"


def runs_in(anatomy: Anatomy) -> str:
    """A sentence on a file that llama.cpp or Ollama may run."""
    loads, note = llama_cpp.judge(anatomy)
    if loads == "no":
        return f"Only Ollama runs it, as with its parent; make a model of it by `ollama create`. For llama.cpp, {note}."
    if loads == "untested":
        return f"It has not been tried in llama.cpp: {note}."
    return f"It runs in llama.cpp {note or f'from build {builds.OLDER_BUILD}, the oldest that was tried'}."


def server_command(name: str, anatomy: Anatomy, kv: KvCache, choice: Choice) -> list[str]:
    """It is empty for a file that llama-server would refuse.

    Without --no-repack a CPU holds its weights twice, and without --cache-ram the server keeps 8 GiB of old prompts.
    """
    if llama_cpp.judge(anatomy).loads == "no":
        return []
    settings = ServerSettings(kv, **choice.get("server", {}))
    batch = str(settings.micro_batch)
    words = ["llama-server", "-m", name, "-c", str(kv.context), "-np", "1", "-b", batch, "-ub", batch, "-fa", "on"]
    words += ["--no-repack", "--cache-ram", "0", "--ctx-checkpoints", str(settings.checkpoints)]
    if choice["kv_type"] != "f16":
        words += ["-ctk", choice["kv_type"], "-ctv", choice["kv_type"]]
    if kv.cache == "full" and any(block.window for block in anatomy.blocks):
        words.append("--swa-full")
    return words
