"""What a quantised KV cache costs, in KLD beside llama.cpp's and in decoding speed: `python -m benchmarks.kv_cache`."""

import click
import numpy as np

import engine
from ablation.corpus import read_corpus
from ablation.sweep.lockstep import SweepJob, run_job
from benchmarks.common import SMOLLM2, machine, seconds, spread
from engine.generation.model import Model
from engine.network import Variant
from surgery.support.console import human_bytes, say, show, show_table
from testkit import llama_cpp

QUANTISED = ("q8_0", "q4_0")
WINDOW, DECODED = 512, 32
TARGET = 0.15


def our_klds(model: Model, ids: np.ndarray) -> list[float]:
    """By the pass that `ablate score` takes."""
    job = SweepJob([ids], [{kv_type: Variant(kv_type=kv_type) for kv_type in QUANTISED}], WINDOW, tile_rows=128)
    (outcomes,) = run_job(model.network, None, job)
    return [float(outcome.kld.mean(dtype=np.float64)) for outcome in outcomes]


def llama_cpp_klds(model: Model, ids: np.ndarray) -> list[float]:
    exact, *rounded = (llama_cpp.logits(model.network.file.path, ids, WINDOW, kind) for kind in ("f32", *QUANTISED))
    return [model.network.ops.compare(exact, logits, ids).kld.mean() for logits in rounded]


def fidelity(model: Model, windows: np.ndarray) -> None:
    found = []
    for ids in windows:
        found.append((our_klds(model, ids), llama_cpp_klds(model, ids)))
        say(f"window {len(found)} of {len(windows)}")
    ours, theirs = np.moveaxis(np.array(found), 0, -1)  # each [type, window]
    ratios = ours.mean(1) / theirs.mean(1)
    show(f"Mean KLD against each runtime's own f32 cache, on {len(windows)} windows of {WINDOW} of the starter corpus")
    rows = [
        [kv_type, f"{a.mean():.3g}", f"{b.mean():.3g}", f"{ratio:.3f}", spread((a / b).tolist())]
        for kv_type, a, b, ratio in zip(QUANTISED, ours, theirs, ratios, strict=True)
    ]
    show_table(["cache", "ours", "llama.cpp", "ratio", "by window (range)"], rows, right=(1, 2, 3, 4))
    if not (abs(ratios - 1) <= TARGET).all():
        raise click.ClickException(f"a ratio is more than {TARGET:.0%} from 1.")


def speed(model: Model, prompt: list[int], rounds: int) -> None:
    sessions = {kv_type: model.session(len(prompt) + 1 + rounds * DECODED, kv_type) for kv_type in ("f16", *QUANTISED)}
    for session in sessions.values():
        session.prefill(prompt)
        session.decode(0)  # records the step

    def rate(kv_type: str) -> float:
        return DECODED / seconds(lambda: [sessions[kv_type].decode(token) for token in prompt[:DECODED]])

    rates = np.array([[rate(kv_type) for kv_type in sessions] for _ in range(rounds)]).T
    show(f"Decoding after {len(prompt):,} tokens: {machine()}")
    rows = [
        [kv_type, human_bytes(session.kv_bytes), f"{np.median(found):.1f}", spread((found / rates[0]).tolist())]
        for (kv_type, session), found in zip(sessions.items(), rates, strict=True)
    ]
    show_table(["cache", "size", "tokens/s", "over f16 (range)"], rows, right=(1, 2, 3))


@click.command()
@click.option("-m", "--model", "name", default=SMOLLM2, help="A file of floats: llama.cpp rounds less with those.")
@click.option("--windows", type=click.IntRange(1), default=4, show_default=True, help="For the part `kld`.")
@click.option("--context", type=click.IntRange(DECODED), default=4096, show_default=True, help="For the part `speed`.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="For the part `speed`.")
@click.argument("parts", nargs=-1, type=click.Choice(["kld", "speed"]))
def main(name: str, windows: int, context: int, rounds: int, parts: tuple[str, ...]) -> None:
    model = engine.load(name, "cpu")
    ids = np.array(model.tokenize("\n\n".join(map(str, read_corpus([]).documents))), np.int32)
    show(model.network.file.path.name)
    if not parts or "kld" in parts:
        starts = np.linspace(0, len(ids) - WINDOW, windows).astype(int)
        fidelity(model, ids[starts[:, None] + np.arange(WINDOW)])
    if not parts or "speed" in parts:
        speed(model, ids[:context].tolist(), rounds)


if __name__ == "__main__":
    main()
