"""A quick `ablate fit --ladder` against its rungs fitted one by one.

python -m benchmarks.ladder MODEL FOLDER [--alone Q2_K,Q4_K_M,Q8_0] [--own-presets] [-- more options of ablate fit]

The ladder stays in FOLDER/ladder, ready for `ablate publish`. A rung alone does the same work for its file: it measures
its preset only if the ladder did. Each time is kept, so a run goes on with the fits that are left.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import ablation
from ablation.documents.fit import FitDocument
from benchmarks.common import command_seconds, machine
from surgery.sources.locate import open_model
from surgery.support import scratch
from surgery.support.atomic import write_json
from surgery.support.console import human_bytes, human_duration, say, show, show_table

ABLATE = (sys.executable, "-c", "from ablation.cli import main; main()")
TARGET = 1 / 3


def timed_fit(model: str, folder: Path, options: Sequence[str]) -> tuple[float, FitDocument]:
    """From nothing, since a fit that resumed would seem faster."""
    scratch.discard(folder)
    scratch.claim(folder)
    say(f"Timing ablate fit {' '.join(options)}")
    seconds = command_seconds([*ABLATE, "fit", "-m", model, "-o", folder / "fitted.gguf", "--effort=quick", *options])
    return seconds, json.loads((folder / "fitted-fit" / "fit.json").read_bytes())


@click.command(help=__doc__)
@click.argument("model")
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("options", nargs=-1)
@click.option("--alone", metavar="LIST", help="Time only these rungs alone, and estimate the others. [default: all]")
@click.option("--own-presets", is_flag=True, help="Let each rung alone measure its preset, as the plain command does.")
def main(model: str, folder: Path, options: tuple[str, ...], alone: str | None, own_presets: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    kept = folder / "seconds.json"
    times: dict[str, Any] = json.loads(kept.read_bytes()) if kept.exists() else {"of": [model, *options]}
    if times["of"] != [model, *options]:
        raise click.UsageError(f"{kept} has the times of {' '.join(times['of'])}. Give another FOLDER.")
    open_model(model).sha256(show_progress=True)  # so that no fit pays for the download or the hash
    if "ladder" not in times:
        times["ladder"] = timed_fit(model, folder / "ladder", ["--ladder", *options])[0]
        write_json(kept, times)
    ladder: FitDocument = json.loads((folder / "ladder" / "fitted-fit" / "fit.json").read_bytes())
    rungs = {file["goal"]["name"]: file for file in ladder["files"] if "name" in file["goal"]}
    presets = set(rungs) if own_presets else {preset["name"] for preset in ladder["presets"]}
    keys = {name: f"{name} with its preset" if name in presets else name for name in rungs}
    if unknown := set(wanted := alone.upper().split(",") if alone else list(rungs)) - rungs.keys():
        raise click.UsageError(f"{min(unknown)} is no rung. They are {', '.join(rungs)}.")
    for name in (name for name in wanted if keys[name] not in times):
        own = ["--file-size", name, *options] + ([] if name in presets else ["--no-presets"])
        seconds, document = timed_fit(model, folder / "alone", own)
        times[keys[name]] = [seconds, document["files"][0]["output"]["sha256"] == rungs[name]["output"]["sha256"]]
        write_json(kept, times)
        scratch.discard(folder / "alone")

    timed = {name: times[key] for name, key in keys.items() if key in times}
    alones = {name: seconds for name, (seconds, _) in timed.items()}
    if estimated := [name for name in rungs if name not in timed]:
        gradients = "--no-gradients" not in options
        foreseen = {
            name: ablation.forecast_fit(
                model, folder / "x.gguf", file_size=name, effort="quick", presets=name in presets, gradients=gradients
            )["seconds"]
            for name in rungs
        }
        scale = sum(alones.values()) / sum(foreseen[name] for name in timed)
        alones |= {name: scale * foreseen[name] for name in estimated}

    def row(name: str) -> list[str]:
        how = "estimated" if name in estimated else "the same file" if timed[name][1] else "another file"
        return [
            name,
            human_bytes(rungs[name]["bytes"]),
            "yes" if name in presets else "no",
            human_duration(alones[name]),
            how,
        ]

    show(f"{ladder['model']['name']} at --effort quick, on {machine()}")
    show_table(["rung", "size", "with its preset", "alone", ""], map(row, rungs), right=(1, 3))
    share = times["ladder"] / sum(alones.values())
    show(
        f"The ladder of {len(rungs)} took {human_duration(times['ladder'])}, which is {share:.2f} of "
        f"{human_duration(sum(alones.values()))} for its rungs one by one. The target is at most {TARGET:.2f}."
    )
    if estimated:
        show(
            f"Only {len(timed)} of the {len(rungs)} were timed alone. The others are the times that --dry-run gives, "
            "scaled so that it is right for those."
        )


if __name__ == "__main__":
    main()
