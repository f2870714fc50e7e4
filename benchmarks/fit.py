"""`ablate fit` against llama-quantize at the same bytes, judged by llama.cpp.

python -m benchmarks.fit MODEL FOLDER --quantize PATH/llama-quantize --unseen wikitext-2.txt

The parent is MODEL as F16. Each preset gets an importance matrix of the fit's own calibration windows. llama.cpp then
gives every file's logits on the fit's held-out windows, and on each --unseen text, whose kind the calibration lacks.
All work is kept in FOLDER, so a run resumes.
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import click
import numba
import numpy as np
from scipy.special import log_softmax

from ablation.corpus import read_corpus
from ablation.fit.effort import EFFORTS
from ablation.fit.farm import Farm
from ablation.fit.inputs import FitInputs, check_inputs
from ablation.fit.options import FitOptions
from ablation.fit.run import run_fit
from ablation.fit.workplace import bench_of, work_folder
from ablation.fit.writing import calibration_of
from ablation.sweep.metrics import paired_difference
from ablation.sweep.store import window_key
from ablation.windows import cut_windows
from benchmarks.common import machine
from benchmarks.peer import Peer, describe
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.model_file.imatrix import Importance, write_imatrix
from surgery.sources.locate import locate
from surgery.support.atomic import whole_or_nothing
from surgery.support.console import show, show_table

PRESETS = ("Q3_K_M", "IQ4_XS", "Q4_K_M")


def quantized(program: Path, source: Path, target: Path, *options: str | Path) -> Path:
    """The type is the last part of the target's stem."""
    if not target.exists():
        with whole_or_nothing(target) as partial:
            words = [*options, source, partial, target.stem.rpartition("-")[2], str(numba.get_num_threads())]
            subprocess.run([program, *words], check=True, capture_output=True)
    return target


def imatrix_of(inputs: FitInputs, path: Path) -> Path:
    if not path.exists():
        work, text = work_folder(inputs), inputs.text.calibration
        work.claim()
        totals = calibration_of(inputs, Farm(bench_of(inputs, work)), work).totals
        tensors = {name: Importance(one.squares, one.counts) for name, one in totals.items() if name.startswith("blk.")}
        write_imatrix(path, tensors, [inputs.study.corpus.name], len(text), text.ctx)
    return path


def judge(parent: Path, files: Sequence[Path], windows: Sequence[np.ndarray], kept: Path) -> dict[Path, np.ndarray]:
    """Each file's KLD from the parent, summed over each window."""
    kept.mkdir(exist_ok=True)

    def logprobs(peer: Peer, ids: np.ndarray) -> np.ndarray:
        peer.restart(numba.get_num_threads())
        return log_softmax(peer.logits(ids.tolist()), 1)

    def place(file: Path, ids: np.ndarray) -> Path:
        return kept / f"{file.stem}-{file.stat().st_mtime_ns}-{window_key(ids)}.npy"

    for file in (parent, *files):
        if missing := [ids for ids in windows if not place(file, ids).exists()]:
            peer = Peer(file, max(map(len, windows)))
            for ids in missing:
                found = logprobs(peer, ids)
                if file != parent:
                    wanted = np.load(place(parent, ids))
                    found = (np.exp(wanted) * (wanted - found)).sum(dtype=np.float64)
                with whole_or_nothing(place(file, ids), sync=False) as partial, partial.open("wb") as out:
                    np.save(out, found)
            peer.close()
    return {file: np.array([np.load(place(file, ids)) for ids in windows]) for file in files}


def lower_by(ours: np.ndarray, theirs: np.ndarray, sizes: np.ndarray) -> str:
    """With its paired 95% interval, from the KLD's sums over windows of those sizes."""
    gain, low, high = (100 * (gap or 0) * sizes.sum() / theirs.sum() for gap in paired_difference(theirs - ours, sizes))
    return f"{gain:.0f}% ({low:.0f} to {high:.0f})"


@click.command(help=__doc__)
@click.argument("model")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--quantize", required=True, type=click.Path(exists=True, path_type=Path), help="llama-quantize.")
@click.option("--unseen", multiple=True, type=click.Path(exists=True, path_type=Path), help="Text of another kind.")
@click.option("--preset", "presets", multiple=True, default=PRESETS, show_default=True, help="A size to fit.")
@click.option("--positions", default=4096, show_default=True, help="Of each text that is judged.")
@click.option("--fit-positions", type=int, help="[default: the effort's own]")
@click.option("--effort", type=click.Choice([*EFFORTS]), default="normal", show_default=True)
def main(
    model: str,
    folder: Path,
    quantize: Path,
    unseen: Sequence[Path],
    presets: Sequence[str],
    positions: int,
    fit_positions: int | None,
    effort: Literal["quick", "normal", "best"],
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    parent = quantized(quantize, locate(model), folder / "parent-F16.gguf")
    experts = Anatomy.of(ModelFile.open(parent)).experts

    def inputs_for(out: Path, *sizes: int) -> FitInputs:
        options = FitOptions(
            parent,
            out,
            file_size=sizes,
            folder=folder / "fit",
            positions=positions,
            fit_positions=fit_positions or EFFORTS[effort].calibration_for(experts),
            effort=effort,
            presets=False,
            keep_work=True,
            device="cpu",
        )
        return check_inputs(options)

    inputs = inputs_for(folder / "fitted.gguf")
    imatrix, study = imatrix_of(inputs, folder / "imatrix.gguf"), inputs.study
    texts = {"held-out": inputs.text.held_out.windows}
    for path in unseen:
        texts[path.name] = cut_windows(read_corpus([path]), study.tokenizer, study.ctx, 0).take(positions)
    lines, gains, accounts = [], [], []
    for name in presets:
        preset = quantized(quantize, parent, folder / f"preset-{name}.gguf", "--imatrix", imatrix)
        ours = folder / f"fitted-{name}.gguf"
        files = run_fit(inputs_for(ours, preset.stat().st_size))["files"]
        proof = next(file["held_out"] for file in files if file["output"]["name"] == ours.name)
        for text, windows in texts.items():
            sizes = np.array([len(window.ids) for window in windows])
            klds = judge(parent, [preset, ours], [window.ids for window in windows], folder / "judged")
            theirs, mine = (klds[file].sum() / sizes.sum() for file in (preset, ours))
            cells = [*(f"{file.stat().st_size:,}" for file in (preset, ours)), f"{theirs:.4f}", f"{mine:.4f}"]
            lines.append([name, text, *cells, lower_by(klds[ours], klds[preset], sizes)])
            if text == "held-out" and proof:
                own = proof["kld"] or 0
                gains.append(100 * (1 - mine / theirs))
                accounts.append([name, f"{mine:.4f}", f"{own:.4f}", f"{own / mine - 1:+.1%}"])
    show(f"{locate(model).name} on {machine()}, judged by {describe()} on {positions:,} positions of each text")
    show_table(["preset", "text", "its bytes", "ours", "its KLD", "ours", "lower by (95%)"], lines, right=range(2, 7))
    show(f"On the held-out text, ours is {np.mean(gains):.0f}% lower on average. The fit's own account of it:")
    show_table(["size of", "llama.cpp's KLD", "the fit's", "the fit's is off by"], accounts, right=range(1, 4))


if __name__ == "__main__":
    main()
