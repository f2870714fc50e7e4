"""`ablate fit` against llama-quantize at the same bytes, judged by llama.cpp.

python -m benchmarks.fit MODEL FOLDER --quantize PATH/llama-quantize [--unseen TEXT]... [-- FIT'S OPTIONS]

The parent is MODEL as F16, and one fit makes a file of each preset's size. The presets get that fit's importance
matrix. llama.cpp then gives every file's logits on the fit's held-out text, and on each --unseen text, whose kind the
calibration lacks. All work is kept in FOLDER, so a run resumes.
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import click
import numba
import numpy as np
from scipy.special import log_softmax

from ablation.corpus import read_corpus
from ablation.fit.effort import EFFORTS
from ablation.fit.inputs import check_inputs
from ablation.fit.options import FitOptions
from ablation.fit.text import SELECT_POSITIONS
from ablation.sweep.metrics import paired_difference
from ablation.sweep.store import window_key
from ablation.windows import Windows, cut_windows
from benchmarks.common import machine
from benchmarks.fitting import folder_of, watched
from benchmarks.peer import Peer, describe
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.sources.locate import locate
from surgery.support.atomic import whole_or_nothing
from surgery.support.console import say, show, show_table

PRESETS = ("IQ2_M", "Q3_K_M", "IQ4_XS", "Q4_K_M")
# With any fewer positions a fit would calibrate on other text than by default.
SHORT_PROOF = "--positions", SELECT_POSITIONS, "--no-presets"
ByWindow = list[np.ndarray]  # the KLD at each position


def quantized(program: Path, source: Path, target: Path, *options: str | Path) -> Path:
    """The type is the last part of the target's stem."""
    if not target.exists():
        with whole_or_nothing(target) as partial:
            words = [*options, source, partial, target.stem.rpartition("-")[2], str(numba.get_num_threads())]
            subprocess.run([program, *words], check=True, capture_output=True)
    return target


def judged_texts(
    parent: Path, size: str, positions: int, unseen: Sequence[Path], unseen_positions: int
) -> dict[str, Windows]:
    """The held-out text of a fit to that size, and the others by their names."""
    inputs = check_inputs(FitOptions(parent, parent.with_name("unused.gguf"), file_size=size))
    texts, study = {"held-out": inputs.text.held_out.windows.take(positions)}, inputs.study
    for path in unseen:
        texts[path.name] = cut_windows(read_corpus([path]), study.tokenizer, study.ctx, 0).take(unseen_positions)
    return texts


def judge(parent: Path, files: Sequence[Path], windows: Sequence[np.ndarray], kept: Path) -> dict[Path, ByWindow]:
    """Each file's KLD from the parent."""
    kept.mkdir(exist_ok=True)

    def logprobs(peer: Peer, ids: np.ndarray) -> np.ndarray:
        peer.restart(numba.get_num_threads())
        return log_softmax(peer.logits(ids.tolist()), 1)

    def place(file: Path, ids: np.ndarray) -> Path:
        return kept / f"{file.stem}-{file.stat().st_mtime_ns}-{window_key(ids)}.npy"

    for file in (parent, *files):
        if missing := [ids for ids in windows if not place(file, ids).exists()]:
            say(f"Judging {file.name}")
            peer = Peer(file, max(map(len, windows)))
            for ids in missing:
                found = logprobs(peer, ids)
                if file != parent:
                    wanted = np.load(place(parent, ids), mmap_mode="r")
                    found = (np.exp(wanted) * (wanted - found)).sum(1, np.float64)
                with whole_or_nothing(place(file, ids), sync=False) as partial, partial.open("wb") as out:
                    np.save(out, found)
            peer.close()
    return {file: [np.load(place(file, ids)) for ids in windows] for file in files}


def mean(klds: ByWindow) -> float:
    return float(np.concatenate(klds).mean())


def lower_by(ours: ByWindow, theirs: ByWindow) -> str:
    """With its paired 95% interval."""
    gaps, sizes = np.array([(other - own).sum() for own, other in zip(ours, theirs, strict=True)]), [*map(len, ours)]
    gain, low, high = (100 * (gap or 0) / mean(theirs) for gap in paired_difference(gaps, np.array(sizes)))
    return f"{gain:.0f}% ({low:.0f} to {high:.0f})"


@click.command(help=__doc__)
@click.argument("model")
@click.argument("folder", type=click.Path(resolve_path=True, path_type=Path))
@click.argument("options", nargs=-1)
@click.option("--quantize", required=True, type=click.Path(exists=True, path_type=Path), help="llama-quantize.")
@click.option("--unseen", multiple=True, type=click.Path(exists=True, path_type=Path), help="Text of another kind.")
@click.option("--preset", "presets", multiple=True, default=PRESETS, show_default=True, help="A size to fit.")
@click.option("--positions", default=16_384, show_default=True, help="That are judged of the held-out text.")
@click.option("--unseen-positions", default=4096, show_default=True, help="And of each other text.")
@click.option("--effort", type=click.Choice([*EFFORTS]), default="normal", show_default=True)
@click.option("--name", default="fitted", show_default=True, help="Of this fit, so that several can share FOLDER.")
def main(
    model: str,
    folder: Path,
    options: Sequence[str],
    quantize: Path,
    unseen: Sequence[Path],
    presets: Sequence[str],
    positions: int,
    unseen_positions: int,
    effort: str,
    name: str,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    parent, out = quantized(quantize, locate(model), folder / "parent-F16.gguf"), folder / f"{name}.gguf"
    calibration = EFFORTS[effort].calibration_for(Anatomy.of(ModelFile.open(parent)).experts)
    amounts = "--fit-positions", calibration, *SHORT_PROOF
    fit = watched(
        ["-m", parent, "--file-size", ",".join(presets), "--effort", effort, *amounts, *options], out
    ).document
    files, imatrix = {file["goal"]["name"]: file for file in fit["files"]}, folder_of(out) / fit["imatrix"]["name"]
    pairs = {
        preset: (
            quantized(quantize, parent, folder / f"preset-{preset}.gguf", "--imatrix", imatrix),
            folder / files[preset]["output"]["name"],
        )
        for preset in presets
    }
    texts = judged_texts(parent, presets[-1], positions, unseen, unseen_positions)

    show(f"{locate(model).name} at --effort {effort} on {machine()}, judged by {describe()}")
    sizes = ([preset, *(f"{file.stat().st_size:,}" for file in pair)] for preset, pair in pairs.items())
    show_table(["preset", "its bytes", "ours"], sizes, right=(1, 2))
    for text, windows in texts.items():
        judged, ids = [file for pair in pairs.values() for file in pair], [window.ids for window in windows]
        klds, lines = judge(parent, judged, ids, folder / "judged"), []
        for preset, (theirs, ours) in pairs.items():
            tails = (f"{np.quantile(np.concatenate(klds[file]), 0.999):.2f}" for file in (theirs, ours))
            means = (f"{mean(klds[file]):.4f}" for file in (theirs, ours))
            lines.append([preset, *means, lower_by(klds[ours], klds[theirs]), *tails])
        gain = np.mean([1 - mean(klds[ours]) / mean(klds[theirs]) for theirs, ours in pairs.values()])
        show(f"\nOn {windows.positions:,} positions of {text}, ours is {gain:.0%} lower on average")
        headings = ["preset", "its KLD", "ours", "lower by (95%)", "its 99.9th percentile", "ours"]
        show_table(headings, lines, right=range(1, 6))

    proved = [window.ids for window in texts["held-out"].take(min(positions, SELECT_POSITIONS))]
    klds = judge(parent, [ours for _, ours in pairs.values()], proved, folder / "judged")
    errors = (f"{(files[preset]['held_out']['kld'] / mean(klds[pair[1]]) - 1):+.0%}" for preset, pair in pairs.items())
    show(f"\nThe fit's own proofs are off llama.cpp's KLD of their positions by {', '.join(errors)}")


if __name__ == "__main__":
    main()
