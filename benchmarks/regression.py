"""This tree beside another commit's: `python -m benchmarks.regression --against PATH_OR_COMMIT`.

The two take turns at each job, and the one that goes first changes with each round. Both run on this environment's
libraries, through the commands and documented calls alone, so any release can be the other.
"""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from benchmarks.common import command_seconds, machine, model_file, settle, spread
from benchmarks.rewrite import large_header
from surgery.model_file import ModelFile
from surgery.support.console import say, show, show_table
from testkit.synthetic import gemma4_31b

ROOT = Path(__file__).parents[1]
IN_PROCESS = ("prefill", "decode", "decode-int16")
COMMANDS = {
    "map": "ablation map -m model.gguf --blocks {middle} --positions 512 --ctx 128 --exhaustive --device cpu -o out",
    "rewrite": "surgery remove -m large.gguf --sublayer attn:0 -o out/child.gguf",
    "inspect": "surgery inspect header.gguf",
    "start-up": "engine run -m model.gguf -p Rivers -n 1 --device cpu",
    "help": "ablation --help",
}
JOBS = [*IN_PROCESS, *COMMANDS]
# Reads the name of a job, and answers with its seconds.
WORKER = """
import sys, time, engine
assert engine.__file__.startswith(sys.argv[1]), engine.__file__
model, ids = engine.load("model.gguf", "cpu"), [token % 256 for token in range(512)]
for job in map(str.strip, sys.stdin):
    if job != "prefill":
        session = model.session(65, "f16", "int16" if job == "decode-int16" else "float32")
        session.prefill(ids[:32])
        session.decode(0)
    started = time.perf_counter()
    model.logits(ids) if job == "prefill" else [session.decode(token) for token in ids[:32]]
    print(time.perf_counter() - started, flush=True)
"""


class Contender:
    def __init__(self, worker: subprocess.Popen[str], environment: dict[str, str], scratch: Path) -> None:
        self.worker, self.environment, self.scratch = worker, environment, scratch

    def seconds(self, job: str, middle: int) -> float:
        settle()
        if job in IN_PROCESS:
            assert self.worker.stdout
            print(job, file=self.worker.stdin, flush=True)
            return float(self.worker.stdout.readline() or sys.exit(f"{job} failed."))
        package, *arguments = COMMANDS[job].format(middle=middle).split()
        command = [sys.executable, "-c", f"from {package}.cli import main; main()", *arguments]
        (self.scratch / "out").mkdir()
        try:
            return command_seconds(command, cwd=self.scratch, env=self.environment)
        except subprocess.CalledProcessError as error:
            sys.exit(f"{job} failed in {self.environment['PYTHONPATH']}:\n{error.stderr.decode()}")
        finally:
            shutil.rmtree(self.scratch / "out")


@contextmanager
def contender(tree: Path, scratch: Path) -> Iterator[Contender]:
    """With an empty cache of its own, and no bytecode read from the tree or written to it."""
    environment = os.environ | {
        "PYTHONPATH": str(tree),
        "GGUF_SURGERY_CACHE": tempfile.mkdtemp(dir=scratch),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command, pipe = [sys.executable, "-c", WORKER, str(tree)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=scratch, env=environment) as worker:
        yield Contender(worker, environment, scratch)


def checkout(against: str, scratch: Path) -> Path:
    if Path(against, "surgery").is_dir():
        return Path(against).resolve()
    archive = subprocess.run(["git", "archive", "--end-of-options", against], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise click.BadParameter(f"{against} is neither a checkout of the project nor one of its commits.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(scratch / "other", filter="data")
    return scratch / "other"


@click.command()
@click.option("--against", required=True, metavar="PATH_OR_COMMIT", help="A checkout, or a commit of this repository.")
@click.option("--model", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="[default: SmolLM2 Q4_K_M]")
@click.option("--rounds", type=click.IntRange(1), default=6, show_default=True)
@click.argument("jobs", nargs=-1, type=click.Choice(JOBS))
def main(against: str, model: Path | None, rounds: int, jobs: tuple[str, ...]) -> None:
    jobs, lines = jobs or tuple(JOBS), []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trees = ROOT, checkout(against, scratch)
        file = ModelFile.open(shutil.copy(model or model_file("smollm2", "Q4_K_M"), scratch / "model.gguf"))
        middle = file.get(f"{file.architecture}.block_count") // 2
        if "rewrite" in jobs:
            gemma4_31b(scratch / "large.gguf", blocks=3, vocabulary=32_000)
        if "inspect" in jobs:
            large_header(scratch / "header.gguf")
        ours, theirs = (stack.enter_context(contender(tree, scratch)) for tree in trees)

        for job in jobs:
            say(f"Timing {job}")
            found: dict[Contender, list[float]] = {ours: [], theirs: []}
            for number in range(1 + rounds):
                for side in (ours, theirs) if number % 2 else (theirs, ours):
                    found[side].append(side.seconds(job, middle))
            now, then = found[ours][1:], found[theirs][1:]  # the first round compiles, and fills the caches
            ratios = [a / b for a, b in zip(now, then, strict=True)]
            lines.append([job, *(f"{statistics.median(side):.3f}" for side in (now, then)), spread(ratios)])
    show(f"{machine()}. Median seconds of {rounds} rounds; a ratio over 1 means that this tree is slower.")
    show_table(["job", "this tree", against, "ratio (range)"], lines, range(1, 4))


if __name__ == "__main__":
    main()
