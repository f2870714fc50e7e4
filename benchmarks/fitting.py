"""Runs `ablate fit` as a user does, and watches its time, memory and disk from outside. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import psutil

ROOT = Path(__file__).parents[1]
Words = Sequence[str | Path | int]


@dataclass(frozen=True)
class Watched:
    document: dict[str, Any]
    seconds: float
    processor_seconds: float
    memory: int  # the most resident bytes, less those of mapped files
    work_bytes: int  # the most in the fit's folder


def folder_of(out: Path) -> Path:
    return out.with_name(f"{out.stem}-fit")


def _command(words: Words) -> list[str]:
    return [sys.executable, "-c", "from ablation.cli import main; main()", "fit", *map(str, words), "--json"]


def foreseen(words: Words) -> tuple[dict[str, Any], float]:
    """A dry run's answer, and its seconds."""
    started = time.perf_counter()
    done = subprocess.run([*_command(words), "--dry-run"], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr.strip())
    return json.loads(done.stdout), time.perf_counter() - started


def watched(words: Words, out: Path, tree: Path = ROOT, environment: Mapping[str, str] | None = None) -> Watched:
    """With the product in `tree`."""
    folder, variables = folder_of(out), {**os.environ, **(environment or {}), "PYTHONPATH": str(tree)}
    with tempfile.TemporaryFile() as printed:
        started, memory, work_bytes, used = time.perf_counter(), 0, 0, 0.0
        process = psutil.Popen(_command([*words, "-o", out]), cwd=tree, env=variables, stdout=printed)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):  # it may end, or delete a file, while it is looked at
                resident, used = process.memory_info(), sum(process.cpu_times()[:2])
                memory = max(memory, resident.rss - resident.shared)
                work_bytes = max(work_bytes, sum(file.stat().st_size for file in folder.rglob("*")))
            time.sleep(0.2)
        if process.returncode:
            raise click.ClickException(f"the fit of {out.name} ended with status {process.returncode}.")
        printed.seek(0)
        return Watched(json.load(printed), time.perf_counter() - started, used, memory, work_bytes)
