"""Each stage of a fit on one core and on more, with a block of Llama 3 8B: `python -m benchmarks.fit_cores`.

The speed-up gives the share that is serial by Amdahl's law, and that gives the projection for 16 cores.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numba
import numpy as np

from ablation.fit.calibration import InputTap, tensors_of
from ablation.fit.encoding import encoded
from ablation.fit.sampling import sample_errors
from ablation.sweep.lockstep import SweepJob, run_job
from ablation.walk import Side, Walk
from benchmarks.common import machine
from engine.devices import open_backend
from engine.encoding.encoder import Factors, HessianShape
from engine.encoding.opening import open_encoder
from engine.encoding.tensor import encodable_types
from engine.network import Network, Variant
from engine.options import FASTEST, LLAMA_CPP
from surgery.model_file import ModelFile
from surgery.plan.edits import Requantise
from surgery.support.console import show, show_table
from testkit.synthetic import narrow_llama, wide_llama

CTX, SPAN, TRIES = 512, 8192, 16


def stages(file: ModelFile, positions: int, threads: int) -> dict[str, float]:
    """The seconds of each."""
    seconds = defaultdict[str, float](float)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[stage] += time.perf_counter() - started

    numba.set_num_threads(threads)
    network = Network(file, open_backend("cpu", activations=FASTEST))
    windows = list(np.random.default_rng(0).integers(0, network.anatomy.vocabulary_size, (positions // CTX, CTX)))
    walk, tap, edits = Walk(network, [windows], CTX), InputTap(), list[Requantise]()
    with open_encoder(network.ops) as encoder:
        for step in network.steps:
            with timed("forward pass"):
                walk.take(step, Side(tap))
            factors: dict[str, Factors] = {}
            for seen in tap.inputs(tensors_of(step)):
                with timed("Hessians"):
                    encoder.meter(1, seen.x.shape[1]).add(seen.x, None)
                    (hessians := encoder.hessians(HessianShape(1, seen.x.shape[1], SPAN))).add(seen.x, None)
                with timed("factorising"):
                    factors |= dict.fromkeys(seen.tensors, hessians.factorise())
            with timed("pricing types"):
                sample_errors(network, encoder, dict.fromkeys(factors, encodable_types()), factors, {})
            with timed("rounding"):
                edits += encoded(network, encoder, [(name, "Q4_K") for name in factors], factors, TRIES).values()
    rounding = Network(file, network.ops.with_activations(LLAMA_CPP))
    with timed("proving"):
        list(run_job(rounding, None, SweepJob(windows[:2], [{"file": Variant(edits)}], CTX, CTX)))
    return seconds


@click.command(help=__doc__)
@click.option("--positions", default=2048, show_default=True, help="A fit's batch.")
@click.option(
    "--rounds", default=2, show_default=True, help="A stage's best time counts: the first touches fresh memory."
)
def main(positions: int, rounds: int) -> None:
    cores = numba.get_num_threads()
    if cores < 2:
        raise click.ClickException("this needs two cores or more.")
    with tempfile.TemporaryDirectory() as folder:
        stages(ModelFile.open(narrow_llama(Path(folder, "narrow.gguf"), 1)), CTX, cores)  # compiles the kernels
        file = ModelFile.open(wide_llama(Path(folder, "wide.gguf"), "F16", 1, 4096))  # a 32nd of its vocabulary too
        timed = [[stages(file, positions, threads) for threads in (cores, 1)] for _ in range(rounds)]
    many, one = ({stage: min(run[stage] for run in runs) for stage in runs[0]} for runs in zip(*timed, strict=True))
    lines = []
    for stage, seconds in one.items():
        serial = max(0.0, (cores * many[stage] / seconds - 1) / (cores - 1))
        figures = (seconds, many[stage], seconds / many[stage], 100 * serial, 1 / (serial + (1 - serial) / 16))
        lines.append([stage, *(f"{figure:.2f}" for figure in figures)])
    numba.set_num_threads(cores)
    show(machine())
    show_table(["stage", "s on 1", f"s on {cores}", "speed-up", "serial %", "16, projected"], lines, range(1, 6))


if __name__ == "__main__":
    main()
