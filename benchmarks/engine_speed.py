"""The CPU engine beside llama.cpp built for this machine: `python -m benchmarks.engine_speed`.

The two take turns on the same files and threads. A ratio is our speed over llama.cpp's within one round.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import click
import numba
import numpy as np
from scipy.special import log_softmax

import engine
from ablation.corpus import read_corpus
from ablation.sweep.sizing import flops
from benchmarks import peer
from benchmarks.common import FITTED, blas_flops, machine, memory_bandwidth, model_file, seconds, spread
from engine.generation.bench import watching_memory
from engine.generation.session import append, decode_step
from engine.network import UNCUT
from engine.options import FAST_PATHS, FASTEST
from surgery.support.console import human_bytes, say, show, show_table
from testkit.gpu_measurements import bytes_of_a_token
from testkit.synthetic import PURE

FILES = [f"{family}-{kind}" for family in ("smollm2", "wide") for kind in ("Q4_0", "Q4_K_M", "Q8_0", "F16")]
FILES += ["granite-Q4_K_M", "granite-Q8_0"]
RARER_FILES = [f"wide-{kind}" for kind in PURE] + [f"{family}-{FITTED}" for family in ("granite", "smollm2_1.7b")]
ACTIVATIONS, DECODING = ("float32", FASTEST), ("float32", *FAST_PATHS)
PREFILL, LONG_PREFILL, PROMPT, DECODED = 512, 4096, 32, 32


class Contest:
    """Each method is the seconds of one contender at one job."""

    def __init__(self, path: Path, context: int = PREFILL) -> None:
        self.name, self.model, self.peer = path.stem, engine.load(path, "cpu"), peer.Peer(path, context)
        self.ids = self.model.tokenize("\n\n".join(map(str, read_corpus([]).documents)))[:context]
        for activations in ACTIVATIONS:
            self.prefill(PROMPT, activations)
        self.peer_prefill(PROMPT)

    def close(self) -> None:
        self.peer.close()

    def prefill(self, length: int, activations: str = "float32") -> float:
        """With the logits of every position, as the peer computes them."""
        session = self.model.session(length, "f16", activations)
        return seconds(lambda: session.logits_of(*append({session: self.ids[:length]})))

    def peer_prefill(self, length: int) -> float:
        self.peer.restart(numba.get_num_threads())
        return seconds(lambda: self.peer.feed(self.ids[:length]))

    def decode(self, activations: str, prompt: int = PROMPT) -> float:
        session = self.model.session(len(self.ids), "f16", activations)
        session.prefill(self.ids[:prompt])
        return self._per_token(session.decode)

    def decode_together(self, count: int) -> float:
        """A step of that many sequences, each with a text of its own."""
        sessions = [self.model.session(PREFILL, "f16", FASTEST) for _ in range(count)]
        for number, session in enumerate(sessions):
            session.prefill(self.ids[number:][:PROMPT])
        step, positions = decode_step(sessions), iter(range(PROMPT, PREFILL))
        return self._per_token(lambda _: step(self.ids[(at := next(positions)) :][:count], [at] * count))

    def peer_decode(self, prompt: int = PROMPT) -> float:
        self.peer_prefill(prompt)
        return self._per_token(lambda token: self.peer.feed([token]))

    def _per_token(self, step: Callable[[int], object]) -> float:
        step(self.ids[PROMPT])
        return seconds(lambda: [step(token) for token in self.ids[PROMPT + 1 :][:DECODED]]) / DECODED


def alternate(rounds: int, *contenders: Callable[[], float]) -> np.ndarray:
    """Seconds, [contender, round]."""
    return np.array([[contender() for contender in contenders] for _ in range(rounds)]).T


def prefill(rounds: int, files: Sequence[str]) -> None:
    lines, ratios = [], []
    for name in files:
        say(name)
        with closing(Contest(model_file(*name.split("-")))) as c:
            network = c.model.network
            shape = PREFILL, network.anatomy.width, network.anatomy.blocks[0].mlp_width
            jobs = [*(partial(c.prefill, PREFILL, kind) for kind in ACTIVATIONS), partial(c.peer_prefill, PREFILL)]
            alternate(1, *jobs)  # compiles, and reads the file
            ours, fast, theirs, blas = alternate(rounds, *jobs, partial(blas_flops, *shape))
            rate = PREFILL * flops(network, UNCUT, PREFILL) / ours
            ratios.append(np.median([theirs / ours, theirs / fast], axis=1))
            speeds = (f"{PREFILL / np.median(side):.0f}" for side in (ours, fast, theirs))
            lines.append([c.name, *speeds, spread(theirs / ours), spread(theirs / fast), spread(rate / blas)])
    show(f"\nPrefill of {PREFILL} tokens with logits at every position, tokens/s")
    headings = ["file", *ACTIVATIONS, "llama.cpp", "float32 ratio", "int16 ratio", "float32 share of BLAS"]
    show_table(headings, lines, range(1, 7))
    means = (f"{statistics.geometric_mean(column):.2f}" for column in np.transpose(ratios))
    show(f"Geometric means of the ratios: {' and '.join(means)}")


def decode(rounds: int, files: Sequence[str]) -> None:
    """On a shared host the memory's speed drifts too, so it is measured in every round."""
    lines = []
    for name in files:
        say(name)
        with closing(Contest(model_file(*name.split("-")))) as c:
            ours = (partial(c.decode, kind) for kind in DECODING)
            *sides, theirs, bandwidth = alternate(rounds, *ours, c.peer_decode, memory_bandwidth)
            speeds = (f"{1 / np.median(side):.1f}" for side in (*sides, theirs))
            shares = (f"{np.median(bytes_of_a_token(c.model.network) / side / bandwidth):.2f}" for side in sides[1:])
            ratios = (spread(theirs / side) for side in sides)
            lines.append([c.name, *speeds, *ratios, *shares, spread(bandwidth / 1e9)])
    show("\nDecode, tokens/s")
    headings = ["file", *DECODING, "llama.cpp", *(f"{kind} ratio" for kind in DECODING)]
    show_table([*headings, *(f"{kind} share of bandwidth" for kind in FAST_PATHS), "GB/s"], lines, range(1, 11))


def several_rows(rounds: int, files: Sequence[str]) -> None:
    lines, counts = [], (1, 2, 4, 8)
    for name in files:
        with closing(Contest(model_file(*name.split("-")))) as c:
            one, *more = alternate(rounds, *(partial(c.decode_together, count) for count in counts))
            lines.append([c.name, *(spread(side / one) for side in more)])
    show("\nThe time of an int16 step of several sequences, over that of one")
    show_table(["file", *map(str, counts[1:])], lines, range(1, len(counts)))


def long_prefill(rounds: int) -> None:
    lines = []
    with closing(Contest(model_file("smollm2", "Q8_0"), LONG_PREFILL)) as c:
        for length in (PREFILL, LONG_PREFILL // 2, LONG_PREFILL):
            with watching_memory() as peak:
                before = peak[0]
                c.prefill(length)
            ours, theirs = alternate(rounds, partial(c.prefill, length), partial(c.peer_prefill, length))
            speeds = (f"{length / np.median(side):.0f}" for side in (ours, theirs))
            lines.append([length, *speeds, spread(theirs / ours), human_bytes(peak[0] - before)])
    show("\nLonger prefill, smollm2-Q8_0")
    show_table(["tokens", "tokens/s", "llama.cpp", "ratio", "memory added, logits included"], lines, range(5))


def long_decode(rounds: int) -> None:
    prompt = LONG_PREFILL - 2 * DECODED
    with closing(Contest(model_file("smollm2", "Q8_0"), LONG_PREFILL)) as c:
        ours, theirs = alternate(rounds, partial(c.decode, FASTEST, prompt), partial(c.peer_decode, prompt))
    speeds = (f"{1 / np.median(side):.0f}" for side in (ours, theirs))
    show(f"\nint16 decode after {prompt:,} tokens, smollm2-Q8_0")
    show_table(["tokens/s", "llama.cpp", "ratio"], [[*speeds, spread(theirs / ours)]], range(3))


def scaling(rounds: int) -> None:
    threads, lines = numba.get_num_threads(), []

    def speed_up(work: Callable[[], float]) -> float:
        numba.set_num_threads(1)
        alone = work()
        numba.set_num_threads(threads)
        return alone / work()

    for family, kind in (("smollm2", "Q8_0"), ("wide", "Q4_0")):
        with closing(Contest(model_file(family, kind))) as c:
            jobs = (
                partial(c.prefill, PREFILL),
                partial(c.peer_prefill, PREFILL),
                partial(c.decode, "int16"),
                c.peer_decode,
            )
            lines.append([c.name, *map(spread, alternate(rounds, *(partial(speed_up, job) for job in jobs)))])
    show(f"\nSpeed-up of {threads} threads over one")
    show_table(["file", "prefill", "llama.cpp", "int16 decode", "llama.cpp"], lines, range(1, 5))


def rounding(rounds: int) -> None:
    """With experts a few tokens change their route and carry most of the mean, so it takes a window a round."""
    text, lines = "\n\n".join(map(str, read_corpus([]).documents)), []
    for name in ("smollm2-Q4_0", "smollm2-Q4_K_M", "smollm2-Q8_0", "smollm2-F16", "granite-Q4_K_M"):
        model, found = engine.load(model_file(*name.split("-")), "cpu"), []
        for ids in np.reshape(model.tokenize(text)[: rounds * PREFILL], (rounds, PREFILL)).tolist():
            exact, batched = (
                log_softmax(model.logits(ids).astype(np.float64), axis=1),
                model.session(PREFILL, "f32", FASTEST),
            )
            sides = [batched.logits_of(*append({batched: ids}))]
            for session in (model.session(PREFILL, "f32", activations) for activations in DECODING):
                sides.append(np.array([session.decode(token).copy() for token in ids]))
            gaps = (exact - log_softmax(logits.astype(np.float64), axis=1) for logits in sides)
            found.append([(np.exp(exact) * gap).sum(1).mean() for gap in gaps])
        lines.append([name, *(f"{kld:.1e}" for kld in np.mean(found, axis=0))])
    show(f"\nMean KLD from exact prefill, over {rounds * PREFILL:,} tokens of the starter corpus")
    show_table(["file", "int16 prefill", *(f"{kind} decode" for kind in DECODING)], lines, range(1, 5))


def start_up(rounds: int) -> None:
    command = [sys.executable, "-c", "from engine.cli import main; main()", "run", "-p", "The river", "-n", "2"]
    command += ["--device", "cpu", "-m", str(model_file("smollm2", "Q4_K_M"))]

    def until_token_and_exit(environment: dict[str, str]) -> tuple[float, float]:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
            assert process.stdout
            process.stdout.read(1)
            first_token = time.perf_counter() - started
            process.stdout.read()
        if process.returncode:
            raise click.ClickException("`gguf-engine run` failed.")
        return first_token, time.perf_counter() - started

    with tempfile.TemporaryDirectory() as empty_cache:
        (_, first), *later = (
            until_token_and_exit(os.environ | {"NUMBA_CACHE_DIR": empty_cache}) for _ in range(1 + rounds)
        )
    to_token, to_exit = map(spread, zip(*later, strict=True))
    show(f"\n`gguf-engine run -n 2`, smollm2-Q4_K_M: the first run ever takes {first:.1f} s, compiling included")
    show(f"Later runs print a token after {to_token} s, and exit after {to_exit} s")


PARTS: dict[str, Callable[..., None]] = {
    "prefill": prefill,
    "decode": decode,
    "rows": several_rows,
    "long": long_prefill,
    "long-decode": long_decode,
    "scaling": scaling,
    "rounding": rounding,
    "start": start_up,
}


@click.command()
@click.option("--rounds", default=3, show_default=True)
@click.option(
    "--file",
    "files",
    multiple=True,
    type=click.Choice(FILES + RARER_FILES),
    help="For `prefill`, `decode` and `rows`. [default: the first ten]",
)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(rounds: int, files: tuple[str, ...], parts: tuple[str, ...]) -> None:
    show(f"{machine()}; {peer.describe()}")
    chosen = PARTS | {part: partial(PARTS[part], files=files or FILES) for part in ("prefill", "decode", "rows")}
    for part in parts or PARTS:
        chosen[part](rounds)


if __name__ == "__main__":
    main()
