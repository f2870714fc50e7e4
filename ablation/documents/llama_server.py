"""The command that runs a fitted file within its budget, for the fit to print and for a card to show."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import cast

from ablation.documents.fit import Footprint, ServerRecord
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import MICRO_BATCH, KvCache
from surgery.anatomy.memory import MOST_CHECKPOINTS
from surgery.loading import builds, llama_cpp
from surgery.support.console import as_file, human_bytes

_PARTS = {"state": "recurrent state", "compute": "compute buffers", "output": "output buffer", "driver": "GPU driver"}


def server_of(file: Footprint) -> ServerRecord:
    """Release 0.1 recorded none."""
    return file.get("server", ServerRecord(micro_batch=MICRO_BATCH, checkpoints=MOST_CHECKPOINTS))


def memory_in_words(file: Footprint) -> str:
    """Such as `1.2 GiB: weights 1.0 GiB, f16 cache 96.0 MiB, ...`. Release 0.1 counted only the first two."""
    names = _PARTS | {"cache": f"{file['kv_type']} cache"}

    def pool(record: Mapping[str, object]) -> tuple[str, str]:
        sizes = cast(Mapping[str, int], record)
        parts = (f"{names.get(part, part)} {human_bytes(size)}" for part, size in sizes.items() if size)
        return human_bytes(sum(sizes.values())), ", ".join(parts)

    total, parts = pool(file.get("memory") or {"weights": file["bytes"], "cache": file["cache_bytes"]})
    if "gpu_memory" not in file:
        return f"{total}: {parts}"
    gpu_total, gpu_parts = pool(file["gpu_memory"])
    return f"{gpu_total} of GPU memory ({gpu_parts}) and {total} of RAM ({parts})"


def left_out(file: Footprint) -> str:
    """A sentence on what that does not count."""
    server = server_of(file)
    unused = "no draft model" if "projector" in server else "no projector and no draft model"
    return f"That is for one client{' and one GPU' if 'gpu_layers' in server else ''}, with {unused}."


def runs_in(anatomy: Anatomy) -> str:
    """A sentence on a file that llama.cpp or Ollama may run."""
    loads, note = llama_cpp.judge(anatomy)
    if loads == "no":
        return f"Only Ollama runs it, as with its parent; make a model of it by `ollama create`. For llama.cpp, {note}."
    if loads == "untested":
        return f"It has not been tried in llama.cpp: {note}."
    return f"It runs in llama.cpp {note or f'from build {builds.OLDER_BUILD}, the oldest that was tried'}."


def server_command(name: str, anatomy: Anatomy, kv: KvCache, file: Footprint) -> list[str]:
    """It is empty for a file that llama-server would refuse. A projector is looked for in the same folder.

    Without --no-repack a CPU holds its weights twice, and without --cache-ram the server keeps 8 GiB of old prompts.
    """
    if llama_cpp.judge(anatomy).loads == "no":
        return []
    server = server_of(file)
    batch = str(server["micro_batch"])
    words = ["llama-server", "-m", name, "-c", str(kv.context), "-np", "1", "-b", batch, "-ub", batch, "-fa", "on"]
    words += ["--no-repack", "--cache-ram", "0", "--ctx-checkpoints", str(server["checkpoints"])]
    if file["kv_type"] != "f16":
        words += ["-ctk", file["kv_type"], "-ctv", file["kv_type"]]
    if kv.cache == "full" and any(block.window for block in anatomy.blocks):
        words.append("--swa-full")
    if "gpu_layers" in server:
        words += ["--fit", "off", "-ngl", str(server["gpu_layers"])]
    if server.get("cpu_moe"):
        words += ["--n-cpu-moe", str(server["cpu_moe"])]
    if "projector" in server:
        words += ["--mmproj", as_file(server["projector"]["name"])]
        if tokens := server["projector"]["image_tokens"]:
            words += ["--image-max-tokens", str(tokens)]
    return words


def from_the_hub(command: list[str], model: str) -> list[str]:
    """The same command for owner/repo:LABEL, with which llama-server downloads the file and any projector."""
    words = []
    for flag, word in zip(["", *command], command, strict=False):
        if "--mmproj" not in (flag, word):
            words.append("-hf" if word == "-m" else model if flag == "-m" else word)
    return words


def with_paths(command: list[str], model: PurePath, projector: PurePath | None) -> list[str | PurePath]:
    """The same command, to be run from any folder."""
    paths = {"-m": model, "--mmproj": projector}
    return [paths.get(flag) or word for flag, word in zip(["", *command], command, strict=False)]
