"""Our ranking of experts beside REAP's and routing frequency's: python -m benchmarks.experts MODEL --prose FILE

Each is made on one part of a text and measured on another, as in `ablate experts`. Code is the standard library's.
"""

import sysconfig
import tempfile
from pathlib import Path

import click
import numpy as np
from scipy import stats

from ablation.experts.parts import divide
from ablation.experts.worth import ExpertRanker
from ablation.measuring.options import RANKINGS
from ablation.settings import Settings
from ablation.study import Study
from benchmarks.common import machine
from engine.network import Variant
from surgery.plan.experts import keeping
from surgery.support.console import show, show_table


def compare(study: Study, kept: int, fit_positions: int, positions: int) -> dict[str, np.ndarray]:
    """For each ranking, the mean KLD of each window."""
    parts, anatomy = divide(study.windows, fit_positions, positions), study.network.anatomy
    with tempfile.TemporaryDirectory() as folder, study.evaluator(Path(folder)) as evaluator:
        ranker = ExpertRanker(study.network, [window.ids for window in parts.fit], parts.weights, study.ctx, None)
        worth = ranker.run(Path(folder))
        orders = {name: {block["block"]: block["orders"][name] for block in worth} for name in RANKINGS}
        variants = {name: Variant(keeping(anatomy, order, kept)) for name, order in orders.items()}
        sweep = evaluator.sweep(variants, parts.measured, None)
        sweep.run(evaluator.runner, "Measuring")
        return {name: np.array([kld.mean() for kld in sweep.kld_by_position(name)]) for name in RANKINGS}


@click.command(help=__doc__)
@click.argument("model")
@click.option("--prose", required=True, type=click.Path(exists=True), help="Such as WikiText-2.")
@click.option("--keep", default=24, show_default=True)
@click.option("--ctx", default=256, show_default=True)
@click.option("--fit-positions", default=8192, show_default=True)
@click.option("--positions", default=4096, show_default=True)
@click.option("--seed", default=1, show_default=True)
def main(model: str, prose: str, keep: int, ctx: int, fit_positions: int, positions: int, seed: int) -> None:
    lines = []
    with tempfile.TemporaryDirectory() as code:  # one path, as a user would give a folder of sources
        for source in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"):
            Path(code, source.name).write_bytes(source.read_bytes())
        for kind, corpus in (("prose", prose), ("code", code)):
            study = Study(model, None, Settings(corpus=corpus, ctx=ctx, seed=seed, device="cpu"))
            klds = compare(study, keep, fit_positions, positions)
            ours = klds[RANKINGS[0]]
            for name, theirs in klds.items():
                paired = ["", ""]
                if theirs is not ours:
                    low, high = stats.ttest_rel(theirs, ours).confidence_interval()
                    paired = [f"{low:+.4f} to {high:+.4f}", f"{ours.mean() / theirs.mean():.2f}"]
                lines.append([kind, name, f"{theirs.mean():.4f}", *paired])
    show(f"{study.network.file.path.name}, {keep} of {study.network.anatomy.experts} experts, on {machine()}")
    show(f"Ranked on {fit_positions:,} positions and measured on {positions:,} others, in windows of {ctx}.")
    show_table(["text", "ranking", "KLD", "less ours, 95%, paired by window", "ours over it"], lines, right=range(2, 5))


if __name__ == "__main__":
    main()
