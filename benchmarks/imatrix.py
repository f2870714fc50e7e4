"""`ablate imatrix` beside llama.cpp's: python -m benchmarks.imatrix MODEL --peer PATH/llama-imatrix --text FILE

Agreement needs float weights, and F32 is best: llama.cpp rounds the activations that meet any other type, which sends
some tokens to other experts. Speed is that of the whole command, with llama.cpp's defaults and no perplexity.
"""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import click
import numba
import numpy as np

from ablation.settings import Settings
from ablation.study.models import open_networks
from benchmarks.common import command_seconds, machine, spread
from engine.network import Network
from surgery.support.console import show, show_table
from testkit.imatrix import differences, on_peer_windows, peer_command, read_imatrix

CTX = 512
_ABLATE = [sys.executable, "-c", "from ablation.cli import main; main()"]


def agreement(network: Network, peer: Path, text: Path, out: Path, windows: int) -> None:
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", str(numba.get_num_threads())]
    command = peer_command(peer, network.file.path, text, out, CTX, windows)
    subprocess.run([*command, *exact], check=True, capture_output=True)
    ours, theirs = on_peer_windows(network, text, CTX, windows), read_imatrix(out)
    if ours.keys() != theirs.keys():
        raise click.ClickException(f"only one side has {sorted(ours.keys() ^ theirs.keys())[:5]}")
    apart, lines = differences(ours, theirs), []
    for kind in sorted({name.split(".", 2)[2] for name in apart if name.endswith(".in_sum2")}):
        names = [name for name in apart if name.endswith(f".{kind}")]
        values = np.concatenate([apart[name].ravel() for name in names])
        whole = max(np.average(apart[name], weights=theirs[name]) for name in names)
        figures = (whole, np.median(values), values.max(), np.mean(values <= 0.01))
        lines.append([kind.partition(".")[0], *(f"{figure:.4%}" for figure in figures)])
    show(f"Differences from llama-imatrix on {windows} windows of {CTX}:")
    show_table(["matrix", "worst tensor", "median value", "worst value", "values within 1%"], lines, right=range(1, 5))
    moved = sum(abs(ours[name].ravel() - theirs[name].ravel()).sum() for name in theirs if "down_exps.weight.c" in name)
    if network.anatomy.experts:
        show(f"The experts' counts differ by {moved:,.0f} in all.")


def speed(model: Path, peer: Path, text: Path, out: Path, windows: int, rounds: int) -> None:
    def ours(count: int) -> float:
        options = ["-m", model, "-o", out, "--corpus", text, "--ctx", CTX, "--positions", (count - 1) * CTX + 1]
        return command_seconds([*_ABLATE, "imatrix", *map(str, options), "--device", "cpu", "--overwrite"])

    def theirs() -> float:
        threads = ["-t", str(numba.get_num_threads())]
        return command_seconds(peer_command(peer, model, text, out, CTX, windows) + threads)

    ours(1)  # compiles the kernels, hashes the model and brings it into the page cache
    times = [(ours(windows), theirs()) for _ in range(rounds)]
    show(f"Seconds for {windows} windows: ours {spread([a for a, _ in times])}, theirs {spread([b for _, b in times])}")
    show(f"Our speed over theirs: {spread([b / a for a, b in times])}")


@click.command(help=__doc__)
@click.argument("model")
@click.option("--peer", required=True, type=click.Path(exists=True, path_type=Path), help="Or its folder.")
@click.option("--text", type=click.Path(exists=True, path_type=Path), help="[default: the Python reference's topics]")
@click.option("--agree", default=4, show_default=True, help="Windows to compare on; 0 leaves that out.")
@click.option("--windows", default=32, show_default=True, help="Windows to time.")
@click.option("--rounds", default=1, show_default=True, help="Of timing; 0 leaves that out.")
def main(model: str, peer: Path, text: Path | None, agree: int, windows: int, rounds: int) -> None:
    (network,) = open_networks([model], Settings(device="cpu"))
    peer = peer / "llama-imatrix" if peer.is_dir() else peer
    show(f"{network.file.path.name} on {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        source = text or Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py")
        sample, out = Path(folder, "text.txt"), Path(folder, "imatrix.gguf")
        sample.write_text(source.read_text("utf-8")[: 8 * CTX * max(windows, agree)], "utf-8")
        if agree:
            agreement(network, peer, sample, out, agree)
        if rounds:
            speed(network.file.path, peer, sample, out, windows, rounds)


if __name__ == "__main__":
    main()
