"""The peak memory of stock llama-server under the command that a fit printed, against that fit's budget or count.

python -m benchmarks.budget FIT_FOLDER --llama-server PATH

The server loads the file, reads a prompt that fills the context, and has twenty different conversations. Linux only.
A fit for a GPU needs --rpc-server: llama.cpp's RPC server then stands in for the GPU, and has a line of its own.
"""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import click
import numba
import numpy as np

from ablation.documents.fit import FittedFile
from ablation.documents.llama_server import with_paths
from ablation.fit.text import KINDS
from ablation.report.stored import read_results
from benchmarks.common import machine
from surgery.support.console import show, show_table
from testkit.second_device import rpc_device
from testkit.serving import Server, llama_serving

CONVERSATIONS, REPLY_TOKENS = 20, 8
TEXTS = Path(__file__).parents[1] / "ablation" / "fit_corpus" / KINDS[0]
# llama.cpp maps the whole file, and the GPU's part would count as resident until the system wanted those pages back.
UNMAPPED = {"LLAMA_ARG_MMAP": "0", "LLAMA_ARG_LOAD_MODE": "none"}  # for older and for newer builds


def peak_bytes(process: subprocess.Popen) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0])


def answer(server: Server, path: str, body: dict[str, object]) -> dict:
    status, reply = server.ask(path, body)
    if status != 200:
        raise click.ClickException(f"llama-server answered {status}: {reply}")
    return reply


def peaks(server: Server, context: int, processes: list[subprocess.Popen]) -> list[list[int]]:
    """Each one's after loading, after the long prompt and after the conversations."""
    texts, found = [path.read_text("utf-8") for path in sorted(TEXTS.iterdir())], [list(map(peak_bytes, processes))]
    ids = np.resize(answer(server, "/tokenize", {"content": "\n".join(texts)})["tokens"], context - REPLY_TOKENS - 1)
    answer(server, "/completion", {"prompt": ids.tolist(), "n_predict": REPLY_TOKENS})
    found.append(list(map(peak_bytes, processes)))
    for text in texts[:CONVERSATIONS]:
        messages = [{"role": "user", "content": text[: min(300, context // 2)]}]
        answer(server, "/v1/chat/completions", {"messages": messages, "max_tokens": REPLY_TOKENS})
    return np.transpose([*found, list(map(peak_bytes, processes))]).tolist()


def allowed_by(file: FittedFile) -> dict[str, int]:
    """By pool: its limit, or else our count. No GPU's driver runs here, so what was kept for one is taken off."""
    goal = file["goal"]
    if "gpu_memory" in file:
        pools = {"RAM": (goal.get("ram"), file["memory"]), "GPU": (goal["bytes"], file["gpu_memory"])}
    else:
        pools = {"all": (goal["bytes"] if goal["kind"] == "budget" else None, file["memory"])}
    return {
        name: (limit or sum(dict[str, int](parts).values())) - parts.get("driver", 0)  # type: ignore[arg-type]
        for name, (limit, parts) in pools.items()
    }


def measured(file: FittedFile, context: int, command: list[object], rpc_server: Path | None) -> list[list[int]]:
    """The peaks of llama-server, and then of any second device."""
    threads = numba.get_num_threads()
    with ExitStack() as stack:
        devices, flags, env = [], list[str](), None
        if "gpu_memory" in file:
            if not rpc_server:
                raise click.ClickException(f"{file['output']['name']} was fitted for a GPU. Give --rpc-server.")
            device, flags = stack.enter_context(rpc_device(rpc_server, threads))
            devices, env = [device], os.environ | UNMAPPED
        server = stack.enter_context(llama_serving([command[0], *flags, *command[1:], "-t", threads], env))
        server.patience = None  # a long prompt may take an hour
        return peaks(server, context, [server.process, *devices])


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--llama-server", default="llama-server", show_default=True)
@click.option("--rpc-server", type=click.Path(exists=True, path_type=Path), help="ggml-rpc-server, of the same build.")
def main(folders: tuple[Path, ...], llama_server: str, rpc_server: Path | None) -> None:
    lines = []
    for folder in folders:
        if not (fit := read_results(folder).fit):
            raise click.ClickException(f"{folder} holds no fit.")
        for file in fit["files"]:
            name, context = file["output"]["name"], fit["protocol"]["kv_ctx"]
            projector = folder.parent / file["server"]["projector"]["name"] if "projector" in file["server"] else None
            command = [llama_server, *with_paths(file["command"], folder.parent / name, projector)[1:]]
            pools = zip(allowed_by(file).items(), measured(file, context, [*command], rpc_server), strict=True)
            for (pool, allowed), found in pools:
                sizes = (f"{size / 2**20:,.1f}" for size in (allowed, *found))
                lines.append([name, pool, context, *sizes, f"{found[-1] / allowed:.1%}"])
    show(f"Peak resident MiB on {machine()}")
    headings = ["file", "pool", "context", "allowed", "loaded", "long prompt", "conversations", "share"]
    show_table(headings, lines, range(2, 8))


if __name__ == "__main__":
    main()
