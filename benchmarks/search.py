"""The search beside two simpler ways to choose attentions: `python -m benchmarks.search MODEL CORPUS -o OUT`.

It runs `ablate search --repair linear --form stock`, or takes up the finished search in OUT's folder. Then it scores
each way's set of each size on the held-out text, with and without repair, and has llama.cpp run the written file.
"""

import json
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from scipy.special import log_softmax

from ablation.repair import fit_repairs
from ablation.search.options import SearchOptions
from ablation.search.run import search, split_for_search
from ablation.search.trials import Trials
from ablation.study import Study
from engine.network import UNCUT
from surgery.anatomy.cuts import Cut, parse_cuts
from surgery.plan.edits import Remove, Replace
from surgery.support.console import human_bytes, show, show_table
from testkit import llama_cpp

_GLANCE = 1024  # positions, after which the baseline of single rows drops those that are far from its best


@click.command()
@click.argument("model")
@click.argument("corpus")
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="The searched model.")
@click.option("--ctx", type=int, help="As for `ablate search`, like the next three.")
@click.option("--positions", type=int)
@click.option("--fit-positions", type=int)
@click.option("--held-out-positions", type=int)
@click.option("--rank-positions", type=int, help="Of the selection text, for the baselines' ranks. [default: all]")
@click.option("--compare-positions", type=int, help="Of the held-out text, to compare the sets on. [default: all]")
@click.option("--llama-positions", type=int, help="Of the held-out text, for llama.cpp. [default: all]")
def main(model, corpus, out, ctx, positions, rank_positions, compare_positions, llama_positions, **sizes):
    options = SearchOptions(
        model, out, corpus=corpus, ctx=ctx, positions=positions, form="stock", repair="linear", **sizes
    )
    folder = options.results_folder
    if not out.exists():
        search(options)
    found, study = json.loads((folder / "search.json").read_text()), Study(model, None, options)
    parts = split_for_search(study, **sizes)[0]
    if (
        parts.select.fingerprint() + parts.calibration.fingerprint() != found["corpus"]["fingerprint"]
        or not found["choice"]
    ):
        raise click.ClickException(f"{folder} holds a search on other text, or one that wrote no model.")
    blocks = [step.block for step in study.network.steps if step.kind == "attn"]

    with study.evaluator(folder) as evaluator:
        repairs = fit_repairs(study.network, parts.calibration, study.ctx, blocks, folder)
        windows = parts.select.take(rank_positions or parts.select.positions)
        sets = chosen_sets(found, Trials(evaluator, windows, repairs, 0), most_alike(study, windows))
        windows = parts.held_out.windows.take(compare_positions or parts.held_out.windows.positions)
        proof = Trials(evaluator, windows, repairs, 0)
        proof.measure(list({cuts for ways in sets.values() for cuts in ways.values()}), len(windows), "Comparing")
        show(f"KLD on {windows.positions:,} held-out positions. The lead is the search's, in standard errors.")
        lines = [line(proof, repair, size, way, ways) for (repair, size), ways in sets.items() for way in ways]
        show_table(["repair", "cuts", "chosen by", "KLD", "margin top-1", "lead", "blocks"], lines, right=(3, 4, 5))

        windows = parts.held_out.windows.take(llama_positions or parts.held_out.windows.positions)
        ours, choice = Trials(evaluator, windows, repairs, 0), as_set(found["choice"])
        ours.measure([choice], len(windows), "Scoring")
    parent = study.network.file.path
    theirs = np.concatenate([llama_cpp_kld(parent, out, window.ids, study.ctx) for window in windows]).mean()
    show(f"KLD of {out.name} on {windows.positions:,} positions: {ours.kld(choice):.5f}; by llama.cpp {theirs:.5f}")
    before, after = (llama_cpp.kv_bytes(path, found["protocol"]["kv_ctx"]) for path in (parent, out))
    show(
        f"llama.cpp's KV cache: {human_bytes(before)} before and {human_bytes(after)} after, {before - after:,} B "
        f"less; the search counted {found['choice']['kv_bytes_freed']:,} B"
    )


def _edit(cut, repaired):
    return Replace(cut) if repaired else Remove(cut)


def as_set(point):
    return tuple(_edit(cut, cut.block in point["repaired"]) for cut in parse_cuts(point["cuts"]))


def chosen_sets(found, selection, alike):
    """By repair and size, each way's set. All choose on the selection text, and the baselines repair every cut."""
    sets = {}
    for repair in ("none", "linear"):
        ours = {len(point["cuts"]): as_set(point) for point in found["frontier"] if point["repair"] == repair}
        singles = [(_edit(Cut("attn", block), repair == "linear"),) for block in alike]
        selection.measure(singles, 1, "Mapping")
        for places, positions in ((2 * max(ours), _GLANCE), (max(ours) + 2, selection.windows.positions)):
            singles = sorted(singles, key=selection.kld)[:places]
            selection.measure(singles, selection.windows_for(positions), "Mapping")
        best = [move for (move,) in sorted(singles, key=selection.kld)]
        for size, cuts in ours.items():
            sets[repair, size] = {
                "search": cuts,
                "best single rows": tuple(sorted(best[:size])),
                "cosine": tuple(_edit(Cut("attn", block), repair == "linear") for block in sorted(alike[:size])),
            }
    return sets


def most_alike(study, windows):
    """Blocks, by falling mean cosine similarity between the stream before and after their attention."""
    network, sums = study.network, defaultdict[int, float](float)
    for window in windows:
        stream = network.start(network.batch([window.ids], study.ctx))
        for step in network.steps:
            before, stream = stream, network.advance(stream, step, UNCUT)
            if step.kind == "attn":
                x, y = (network.ops.download(side.x).astype(np.float64) for side in (before, stream))
                cosines = (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
                sums[step.block] += cosines.sum()
    return sorted(sums, key=sums.__getitem__, reverse=True)


def line(proof, repair, size, way, ways):
    cuts, row = ways[way], proof.known[ways[way]].row
    ours, theirs = ([tally.sums["kld"] for tally in proof.known[side].tallies] for side in (ways["search"], cuts))
    gains = np.subtract(theirs, ours)
    lead = f"{np.mean(gains) / (np.std(gains, ddof=1) / len(gains) ** 0.5):+.1f}" if cuts != ways["search"] else ""
    blocks = " ".join(f"{move.cut.block}{'*' * move.repaired}" for move in cuts)
    return [repair, size, way, f"{row['kld']:.4f}", f"{row['margin_top1']:.2%}", lead, blocks]


def llama_cpp_kld(parent, child, ids, ctx):
    p, q = (log_softmax(llama_cpp.logits(path, ids, ctx).astype(np.float64), 1) for path in (parent, child))
    return (np.exp(p) * (p - q)).sum(1)


if __name__ == "__main__":
    main()
