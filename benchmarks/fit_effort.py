"""The time, disk and closeness of each `--effort` on a real model, beside its dry run and another release's fit.

python -m benchmarks.fit_effort MODEL FOLDER --file-size SIZE [--effort quick] [--against 886d562] [-- FIT'S OPTIONS]

llama.cpp then judges each file against MODEL, on the same held-out windows. With --quantize it also judges the presets
that the last fit was measured beside, made with that fit's imatrix. FOLDER keeps all the work, so a run goes on after
its last finished fit.
"""

import json
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from benchmarks.common import machine
from benchmarks.fit import judge, judged_texts, lower_by, mean, quantized
from benchmarks.fitting import ROOT, Watched, Words, folder_of, foreseen, watched
from benchmarks.peer import describe
from benchmarks.regression import checkout
from surgery.sources.locate import locate
from surgery.support.console import human_bytes, human_duration, show, show_table


def watched_once(words: Words, out: Path, tree: Path = ROOT) -> Watched:
    kept = out.with_suffix(".watched.json")
    if not kept.exists():
        if folder_of(out).exists():
            raise click.ClickException(f"a fit that resumes would seem faster. Delete {folder_of(out)}.")
        kept.write_text(json.dumps(asdict(watched(words, out, tree))))
    return Watched(**json.loads(kept.read_text()))


def costs(run: Watched, expected: dict[str, float] | None = None) -> list[str]:
    times = map(human_duration, (run.seconds, run.processor_seconds))
    work = f"{human_bytes(run.work_bytes)} ({run.work_bytes / run.document['model']['bytes']:.0%})"
    errors = [f"{expected[key] / getattr(run, key) - 1:+.0%}" if expected else "" for key in ("seconds", "work_bytes")]
    return [*times, human_bytes(run.memory), work, *errors]


@click.command(help=__doc__)
@click.argument("model")
@click.argument("folder", type=click.Path(resolve_path=True, path_type=Path))
@click.argument("options", nargs=-1)
@click.option("--file-size", required=True)
@click.option("--effort", "efforts", multiple=True, default=["quick", "normal"], show_default=True)
@click.option("--against", metavar="PATH_OR_COMMIT", help="Also run its fit.")
@click.option("--its-options", default="", help="For that fit alone.")
@click.option("--quantize", type=click.Path(exists=True, path_type=Path), help="llama-quantize.")
@click.option("--positions", default=4096, show_default=True, help="That llama.cpp judges.")
def main(
    model: str,
    folder: Path,
    options: Sequence[str],
    file_size: str,
    efforts: Sequence[str],
    against: str | None,
    its_options: str,
    quantize: Path | None,
    positions: int,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = str(Path(model).resolve()) if Path(model).exists() else model  # each fit runs in its own checkout
    goal, lines = ["-m", model, "--file-size", file_size, *options], dict[Path, list[str]]()
    if against:
        with tempfile.TemporaryDirectory() as scratch:
            out, tree = folder / "other.gguf", checkout(against, Path(scratch))
            lines[out] = costs(watched_once([*goal, *shlex.split(its_options)], out, tree))
    for effort in efforts:
        out, words = folder / f"{effort}.gguf", [*goal, "--effort", effort]
        run = watched_once(words, out)
        lines[out] = costs(run, foreseen(words)[0])
    show_table(
        ["fit", "time", "processor", "memory", "work disk", "dry run's time", "and disk"],
        ([file.stem, *cells] for file, cells in lines.items()),
        range(1, 7),
    )

    parent, files = locate(model), list(lines)
    if quantize:
        imatrix = "--imatrix", folder_of(out) / run.document["imatrix"]["name"]
        names = [preset["name"] for preset in run.document["presets"]]
        files[:0] = [quantized(quantize, parent, folder / f"preset-{name}.gguf", *imatrix) for name in names]
    windows = [window.ids for window in judged_texts(parent, file_size, positions, (), 0)["held-out"]]
    klds = judge(parent, files, windows, folder / "judged")
    show(f"\n{parent.name} on {machine()}, judged by {describe()} on {positions:,} positions")
    rows = [[file.stem, f"{file.stat().st_size:,}", f"{mean(kld):.4f}"] for file, kld in klds.items()]
    gains = ("" if file == out else lower_by(klds[out], kld) for file, kld in klds.items())
    headings = ["file", "bytes", "KLD", f"{out.stem}'s is lower by (95%)"]
    show_table(headings, ([*row, gain] for row, gain in zip(rows, gains, strict=True)), range(1, 4))


if __name__ == "__main__":
    main()
