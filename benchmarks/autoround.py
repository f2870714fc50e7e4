"""`ablate fit` against Intel's AutoRound, with the same calibration text and no more bytes, judged by llama.cpp.

python -m benchmarks.autoround REPOSITORY FOLDER --quantize PATH/llama-quantize [--preset Q4_0] [--unseen TEXT]...

It needs `pip install auto-round sentencepiece`. AutoRound tunes with its extended algorithm, on the very token ids that
the fit calibrates on. llama-quantize's file of that preset is judged too. All work is kept in FOLDER, so a run goes on
after its last finished file.
"""

import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np
import torch
from auto_round import AutoRound
from huggingface_hub import snapshot_download

from ablation.fit.effort import EFFORTS
from ablation.fit.inputs import check_inputs
from ablation.fit.options import FitOptions
from benchmarks.common import machine
from benchmarks.fit import SHORT_PROOF, judge, judged_texts, lower_by, mean, quantized
from benchmarks.fitting import folder_of, watched
from benchmarks.peer import describe
from surgery.sources.locate import locate
from surgery.support.console import human_duration, say, show, show_table


def tune(repository: str, windows: Sequence[np.ndarray], preset: str, iterations: int, out: Path) -> None:
    length = max(map(len, windows))
    ids = torch.from_numpy(np.concatenate(windows).astype(np.int64)).split(length)
    folder = snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])
    tuner = AutoRound(
        folder,
        scheme=f"gguf:{preset.lower()}",
        iters=iterations,
        enable_alg_ext=True,
        dataset=[one[None] for one in ids if len(one) == length],
        nsamples=len(ids),
        seqlen=length,
        device_map="cpu",
        enable_torch_compile=False,
    )
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        tuner.quantize_and_save(scratch, format=f"gguf:{preset.lower()}")
        next(Path(scratch).rglob("*.gguf")).rename(out)


@click.command(help=__doc__)
@click.argument("repository")
@click.argument("folder", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--quantize", required=True, type=click.Path(exists=True, path_type=Path), help="llama-quantize.")
@click.option("--unseen", multiple=True, type=click.Path(exists=True, path_type=Path), help="Text of another kind.")
@click.option("--preset", default="Q4_0", show_default=True, help="AutoRound's scheme.")
@click.option("--iterations", default=200, show_default=True, help="AutoRound's, for each block.")
@click.option("--fit-positions", default=EFFORTS["normal"].calibration, show_default=True, help="For all three.")
@click.option("--positions", default=16_384, show_default=True, help="That are judged of the held-out text.")
@click.option("--unseen-positions", default=4096, show_default=True, help="And of each other text.")
def main(
    repository: str,
    folder: Path,
    quantize: Path,
    unseen: Sequence[Path],
    preset: str,
    iterations: int,
    fit_positions: int,
    positions: int,
    unseen_positions: int,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    parent = quantized(quantize, locate(f"hf:{repository}"), folder / "parent-F16.gguf")
    theirs, ours = folder / f"autoround-{preset}.gguf", folder / "fitted.gguf"
    if not theirs.exists():
        text = check_inputs(FitOptions(parent, ours, file_size=preset, fit_positions=fit_positions)).text
        started = time.process_time()
        tune(repository, [window.ids for window in text.calibration], preset, iterations, theirs)
        say(f"AutoRound took {human_duration(time.process_time() - started)} of processor time.")
    size = theirs.stat().st_size
    fit = watched(["-m", parent, "--file-size", size, "--fit-positions", fit_positions, *SHORT_PROOF], ours)
    imatrix = "--imatrix", folder_of(ours) / fit.document["imatrix"]["name"]
    files = [quantized(quantize, parent, folder / f"preset-{preset}.gguf", *imatrix), theirs, ours]

    show(f"{repository} on {machine()}, beside AutoRound {version('auto-round')}, judged by {describe()}")
    for name, windows in judged_texts(parent, preset, positions, unseen, unseen_positions).items():
        klds = judge(parent, files, [window.ids for window in windows], folder / "judged")
        lines = [[file.stem, f"{file.stat().st_size:,}", f"{mean(kld):.4f}"] for file, kld in klds.items()]
        gains = ("" if file == ours else lower_by(klds[ours], kld) for file, kld in klds.items())
        show(f"\nOn {windows.positions:,} positions of {name}")
        rows = ([*line, gain] for line, gain in zip(lines, gains, strict=True))
        show_table(["file", "bytes", "KLD", "ours is lower by (95%)"], rows, range(1, 4))


if __name__ == "__main__":
    main()
