"""The peak memory of stock llama-server under the command that a fit printed, against that fit's budget or count.

python -m benchmarks.budget FIT_FOLDER --llama-server PATH

The server loads the file, reads a prompt that fills the context, and has twenty different conversations. Linux only.
"""

import re
from pathlib import Path

import click
import numba
import numpy as np

from ablation.fit.text import KINDS
from ablation.report.stored import read_results
from benchmarks.common import machine
from surgery.support.console import show, show_table
from testkit.serving import Server, llama_serving

CONVERSATIONS, REPLY_TOKENS = 20, 8
TEXTS = Path(__file__).parents[1] / "ablation" / "fit_corpus" / KINDS[0]


def peak_bytes(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0])


def answer(server: Server, path: str, body: dict[str, object]) -> dict:
    status, reply = server.ask(path, body)
    if status != 200:
        raise click.ClickException(f"llama-server answered {status}: {reply}")
    return reply


def peaks(server: Server, context: int) -> list[int]:
    """After loading, after the long prompt and after the conversations."""
    texts, found = [path.read_text("utf-8") for path in sorted(TEXTS.iterdir())], [peak_bytes(server)]
    ids = np.resize(answer(server, "/tokenize", {"content": "\n".join(texts)})["tokens"], context - REPLY_TOKENS - 1)
    answer(server, "/completion", {"prompt": ids.tolist(), "n_predict": REPLY_TOKENS})
    found.append(peak_bytes(server))
    for text in texts[:CONVERSATIONS]:
        messages = [{"role": "user", "content": text[:300]}]
        answer(server, "/v1/chat/completions", {"messages": messages, "max_tokens": REPLY_TOKENS})
    return [*found, peak_bytes(server)]


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--llama-server", default="llama-server", show_default=True)
def main(folders: tuple[Path, ...], llama_server: str) -> None:
    lines = []
    for folder in folders:
        if not (fit := read_results(folder).fit):
            raise click.ClickException(f"{folder} holds no fit.")
        for file in fit["files"]:
            name, context = file["output"]["name"], fit["protocol"]["kv_ctx"]
            allowed = sum(dict[str, int](file["memory"]).values())  # type: ignore[arg-type]
            if file["goal"]["kind"] == "budget":
                allowed = file["goal"]["bytes"] or allowed
            words = [llama_server, "-m", folder.parent / name, *file["command"][3:], "-t", numba.get_num_threads()]
            with llama_serving(words) as server:
                found = peaks(server, context)
            lines.append(
                [name, context, *(f"{n / 2**20:,.1f}" for n in (allowed, *found)), f"{found[-1] / allowed:.1%}"]
            )
    show(f"Peak resident MiB on {machine()}")
    show_table(["file", "context", "allowed", "loaded", "long prompt", "conversations", "share"], lines, range(1, 7))


if __name__ == "__main__":
    main()
