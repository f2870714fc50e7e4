"""The estimate by which a fit chooses, against the KLD that is then measured."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import spearmanr

from ablation.fit.allocation import Allocator
from ablation.fit.effort import EFFORTS
from ablation.fit.farm import Farm
from ablation.fit.inputs import check_inputs
from ablation.fit.options import FitOptions
from ablation.fit.pricing import price
from ablation.fit.sizes import Structure
from ablation.fit.text import sample_of
from ablation.fit.trials import Entrant, RoughTrial
from ablation.fit.weighing import weigh
from ablation.fit.workplace import bench_of, work_folder
from tests.support.fitting import scaled, size_at

TYPES = ["Q4_0", "Q5_0", "Q8_0"]


@pytest.fixture(scope="module", params=product(["llama", "granitemoe"], ["probes", "gradients"]), ids="-".join)
def priced(request, tmp_path_factory, corpus):
    """Its sublayers matter unequally, as a real model's do."""
    if request.param[1] == "gradients":
        pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("estimate")
    factors = {"blk.0.attn_output.weight": 0.2, "blk.1.attn_output.weight": 2, "blk.2.attn_output.weight": 0.5}
    parent = scaled(folder / "parent.gguf", request.param[0], factors, blocks=3)
    text = {"corpus": corpus, "positions": 1024, "fit_positions": 1024, "ctx": 64}
    text["gradients"] = request.param[1] == "gradients"
    options = FitOptions(parent, folder / "out.gguf", file_size=size_at(parent, 6), types=TYPES, **text)
    inputs = check_inputs(options)
    work = work_folder(inputs)
    work.claim()
    farm = Farm(bench_of(inputs, work))
    return inputs, farm, price(inputs, weigh(inputs, work), {}, farm, work)


def cost(priced, types):
    return sum(priced[2].costs[name][kind] for name, kind in types.items())


def measured(priced, plans):
    inputs, farm, _ = priced
    entrants, sample = [Entrant(Structure(), types) for types in plans], sample_of(inputs.text, EFFORTS["normal"])
    trial = RoughTrial("test", entrants, sample, inputs.text.held_out.windows, 64, inputs.study.bar)
    return np.array([tried["row"]["kld"] for tried in trial(farm.here)])


def test_it_predicts_the_held_out_kld_of_plans_that_it_never_measured(priced, request):
    prices, random = priced[2], np.random.default_rng(0)
    shares = [(coarse, (1 - coarse) * middle, (1 - coarse) * (1 - middle)) for coarse, middle in random.random((16, 2))]
    plans = [{name: str(random.choice(TYPES, p=share)) for name in prices.sizes.menus} for share in shares]

    predicted, found = np.array([prices.kld(cost(priced, types)) for types in plans]), measured(priced, plans)

    assert found.max() > 3 * found.min(), "the plans are too alike to tell anything"
    assert spearmanr(predicted, found).statistic > 0.9
    factors = np.maximum(predicted / found, found / predicted)
    # Among four experts, a few tipped routes can double a plan's KLD, and no sum of costs foresees which will tip.
    # Probes are scaled to a measured KLD, and gradients are not.
    usual, routed = (1.15, 2.5) if "probes" in request.node.name else (1.25, 3)
    assert np.median(factors) < usual and factors.max() < (routed if priced[0].parent.anatomy.experts else 1.5)


def test_its_choice_beats_chance_choices_of_no_more_bytes(priced):
    inputs, _, prices = priced
    layout, limit, random = prices.sizes.layout(Structure()), inputs.goals[0].limit, np.random.default_rng(1)
    drawn = ({name: str(random.choice(TYPES)) for name in prices.sizes.menus} for _ in range(2000))
    rivals = [types for types in drawn if 0.98 * limit < layout.file_bytes(types) <= limit][:6]

    ours, *theirs = measured(priced, [Allocator(prices).best(Structure(), limit).types, *rivals])

    assert len(theirs) == 6 and ours < min(theirs)


def test_no_change_to_any_six_tensors_has_a_lower_estimate(priced):
    inputs, _, prices = priced
    layout, limit = prices.sizes.layout(Structure()), inputs.goals[0].limit
    best = dict(Allocator(prices).best(Structure(), limit).types)
    costs = {(name, kind): cost(priced, {name: kind}) for name in best for kind in TYPES}

    for names in (np.random.default_rng(seed).permutation(list(best))[:6].tolist() for seed in range(4)):
        others = (best | dict(zip(names, kinds, strict=True)) for kinds in product(TYPES, repeat=6))
        least = min(sum(map(costs.get, types.items())) for types in others if layout.file_bytes(types) <= limit)
        assert sum(map(costs.get, best.items())) == pytest.approx(least, rel=1e-9)
