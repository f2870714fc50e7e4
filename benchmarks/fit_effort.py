"""The time, disk and closeness of each `--effort` on a real model, beside its dry run and another release's fit.

python -m benchmarks.fit_effort MODEL FOLDER --file-size BYTES [--effort quick] [--against 886d562]

Each file is then scored by this checkout on the same held-out windows, as llama.cpp rounds.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from ablation.fit.inputs import check_inputs
from ablation.fit.options import FitOptions
from ablation.study.race import scores
from benchmarks.common import machine
from benchmarks.fitting import foreseen, watched
from benchmarks.regression import checkout
from engine.network import UNCUT
from surgery.support.console import human_bytes, human_duration, show, show_table


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
@click.argument("folder", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--file-size", required=True)
@click.option("--effort", "efforts", multiple=True, default=["quick", "normal"], show_default=True)
@click.option("--no-gradients", is_flag=True)
@click.option("--against", metavar="PATH_OR_COMMIT", help="Also run its default fit.")
@click.option("--positions", default=4096, show_default=True, help="Of the common score.")
def main(
    model: Path,
    folder: Path,
    file_size: str,
    efforts: Sequence[str],
    no_gradients: bool,
    against: str | None,
    positions: int,
) -> None:
    folder.mkdir(parents=True)
    goal, lines = ["-m", str(model), "--file-size", file_size], []
    text = FitOptions(model, folder / "unused.gguf", file_size=file_size, positions=positions)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [*efforts, *(["other"] if against else [])]:
            out, errors = folder / f"{name}.gguf", ["", ""]
            if against and name == "other":
                run = watched(goal, out, checkout(against, Path(scratch)))
            else:
                words = [*goal, "--effort", name, *(["--no-gradients"] if no_gradients else [])]
                expected, run = foreseen(words)[0], watched(words, out)
                ratios = expected["seconds"] / run.seconds, expected["work_bytes"] / run.work_bytes
                errors = [f"{ratio - 1:+.0%}" for ratio in ratios]
            inputs = check_inputs(text)
            with inputs.study.of_child(out).evaluator(Path(scratch, f"score-{name}")) as evaluator:
                kld = scores(evaluator, {name: UNCUT}, inputs.text.held_out.windows, f"Scoring {name}")[name].kld
            work = f"{human_bytes(run.work_bytes)} ({run.work_bytes / model.stat().st_size:.0%})"
            times = map(human_duration, (run.seconds, run.processor_seconds))
            lines.append([name, f"{kld:.4f}", *times, human_bytes(run.memory), work, *errors])
    show(f"{model.name} in {file_size} on {machine()}")
    headings = ["fit", "KLD", "time", "processor", "memory", "work disk", "dry run's time", "and disk"]
    show_table(headings, lines, range(1, 8))


if __name__ == "__main__":
    main()
