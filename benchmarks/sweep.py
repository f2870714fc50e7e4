"""`ablate map` beside the least that a loop over llama.cpp can cost: `python -m benchmarks.sweep CORPUS`.

That loop makes one pass over the tokens for the parent and one for each cut. Our run is paused now and then for a
native build to take one window, which is scaled up; writing models and logits files is left out, in its favour.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import cycle
from pathlib import Path
from typing import Any

import click
import numba
import numpy as np
import psutil

from ablation.settings import DEFAULT_ERROR_RATE
from ablation.study import Settings, Study
from ablation.sweep.metrics import Tally
from ablation.sweep.racing import Race, looks
from ablation.sweep.store import open_store, window_key
from benchmarks import peer
from benchmarks.common import machine, model_file, seconds, spread
from benchmarks.memory import peak_memory
from surgery.support.console import human_bytes, show

SECONDS_A_TURN = 10  # of ours, between the peer's windows
ORDERS = 2000


class Contest:
    def __init__(self, corpus: Path, folder: Path, type_name: str, positions: int, exhaustive_positions: int) -> None:
        self.positions, self.exhaustive_positions = positions, exhaustive_positions
        self.model, self.corpus, self.folder = model_file("smollm2", type_name), corpus, folder
        self.study = Study(self.model, None, Settings(corpus=corpus, device="cpu"))
        self.map("warm-up", 1, "--blocks", "29")  # compiles the kernels

    def arguments(self, name: str, positions: int, *options: str) -> list[str | Path]:
        return [
            "map",
            "-m",
            self.model,
            "--corpus",
            self.corpus,
            "--positions",
            str(positions),
            "--out",
            self.folder / name,
            *options,
        ]

    def command(self, name: str, positions: int, *options: str) -> list[str | Path]:
        program = sys.executable, "-c", "from ablation.cli import main; main()"
        return [*program, *self.arguments(name, positions, *options), "--device", "cpu"]

    def document(self, name: str) -> dict[str, Any]:
        return json.loads((self.folder / name / "map.json").read_bytes())

    def map(self, name: str, positions: int, *options: str) -> dict[str, Any]:
        subprocess.run(self.command(name, positions, *options), check=True, capture_output=True)
        return self.document(name)

    def in_turns(self, command: list[str | Path]) -> tuple[float, list[float]]:
        """The whole command's seconds, and those of each of the peer's windows. A shared host's speed drifts."""
        windows = cycle(self.study.windows.take(self.positions))
        with closing(peer.Peer(self.model, self.study.ctx)) as other:

            def one_window() -> float:
                ids = next(windows).ids.tolist()
                other.restart(numba.get_num_threads())
                return seconds(lambda: other.feed(ids))

            one_window()
            ours, theirs = 0.0, []
            with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                while True:
                    ours += seconds(lambda: psutil.wait_procs([process], SECONDS_A_TURN))
                    if not process.is_running():
                        break
                    process.suspend()
                    try:
                        theirs.append(one_window())
                    finally:
                        process.resume()
            if process.returncode:
                raise click.ClickException("`ablate map` failed.")
            return ours, [*theirs, one_window()]

    def race_the_loop(self, name: str, positions: int, *options: str) -> None:
        ours, timed = self.in_turns(self.command(name, positions, *options))
        document = self.document(name)
        passes = 1 + len(document["rows"])
        theirs = statistics.median(timed) * passes * document["protocol"]["positions"] / self.study.ctx
        show(
            f"{name}, {positions:,} positions: {ours:.0f} s; {passes} passes of llama.cpp, scaled: {theirs:.0f} s; "
            f"{theirs / ours:.2f}x"
        )
        show(f"  seconds for each of llama.cpp's {len(timed)} windows: {spread(timed)}")
        show(f"  passing rows: {' '.join(passing(document))}")
        for kind, screened in (("exact", False), ("screened", True)):
            seen = [row["positions"] for row in document["rows"] if row.get("screened", False) == screened]
            show(f"  {len(seen)} {kind} rows saw {sum(seen):,} positions")


def passing(document: dict[str, Any]) -> list[str]:
    return sorted(row["cut"] for row in document["rows"] if row["passes"])


def exhaustive(contest: Contest) -> None:
    contest.race_the_loop("exhaustive", contest.exhaustive_positions, "--exhaustive")


def default(contest: Contest) -> None:
    contest.race_the_loop("default", contest.positions)


def proof(contest: Contest) -> None:
    """Go on until every other row has spent the whole allowance of the bar: then it fails in an exhaustive run too."""
    show(
        "rows that pass when none is stopped by chance: "
        f"{' '.join(passing(contest.map('default', contest.positions, '--error-rate', '0')))}"
    )


def error_rate(contest: Contest) -> None:
    """Race real rows in random orders, each scaled to sit exactly on the bar, where a wrong stop is likeliest."""
    windows, bar, random = contest.study.windows.take(contest.positions), contest.study.bar, np.random.default_rng(0)
    race = Race(bar, len(windows), windows.positions, DEFAULT_ERROR_RATE)
    document = contest.map("default", contest.positions)
    with open_store(contest.folder / "default", {}) as store:
        stored = ([store.tally(row["cut"], window_key(window.ids)) for window in windows] for row in document["rows"])
        rows = [[tally.sums for tally in tallies if tally] for tallies in stored if all(tallies)]
    stopped, tails = [], []
    for sums in rows:
        sizes, klds, agreed = (
            np.array([window[name] for window in sums]) for name in ("positions", "kld", "margin_top1")
        )
        klds *= bar.max_kld * sizes.sum() / klds.sum()
        misses = (sizes - agreed) * (1 - bar.min_margin_top1) * sizes.sum() / (sizes - agreed).sum()
        tallies = [
            Tally({"positions": n, "kld": k, "margin_top1": n - m}, None)
            for n, k, m in zip(sizes, klds, misses, strict=True)
        ]
        orders = ([tallies[i] for i in random.permutation(len(tallies))] for _ in range(ORDERS))
        stopped.append(sum(any(race.has_failed(order[:look]) for look in looks(len(order))) for order in orders))
        tails.append(klds.max() / np.median(klds))
    show(
        f"{len(rows)} rows measured in full, whose worst windows are up to {max(tails):.1f}x their medians; "
        f"{ORDERS:,} orders each"
    )
    show(
        f"  wrongly stopped: {sum(stopped) / ORDERS / len(rows):.2%} in all, {max(stopped) / ORDERS:.2%} for the "
        f"worst row; the bound is {DEFAULT_ERROR_RATE:.0%}"
    )


def growth(contest: Contest) -> None:
    found = []
    for positions in (1024, 10240):
        arguments = contest.arguments(f"growth-{positions}", positions, "--exhaustive", "--blocks", "25")
        started, peak = time.perf_counter(), peak_memory("ablation", arguments)
        found.append((time.perf_counter() - started, peak))
    (short, less), (long, more) = found
    show(
        f"three rows at 1,024 and 10,240 positions: {short:.1f} s and {long:.1f} s ({long / short:.1f}x); "
        f"{human_bytes(less)} and {human_bytes(more)}"
    )


PARTS = {"exhaustive": exhaustive, "default": default, "growth": growth, "proof": proof, "error-rate": error_rate}


@click.command()
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--folder",
    type=click.Path(path_type=Path),
    help="Keep the sweeps here, for the untimed parts to resume. [default: temporary]",
)
@click.option("--type", "type_name", default="Q4_K_M", show_default=True, help="Of SmolLM2.")
@click.option("--positions", default=32768, show_default=True, help="Of the default map.")
@click.option("--exhaustive-positions", default=4096, show_default=True)
def main(corpus: Path, parts: tuple[str, ...], folder: Path | None, type_name: str, **sizes: int) -> None:
    show(f"{machine()}; {peer.describe()}")
    with tempfile.TemporaryDirectory() as temporary:
        contest = Contest(corpus, folder or Path(temporary), type_name, **sizes)
        for part in parts or PARTS:
            PARTS[part](contest)


if __name__ == "__main__":
    main()
