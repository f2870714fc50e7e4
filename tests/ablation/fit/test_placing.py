"""Types and a placement within a GPU's memory and the RAM's, on large shapes and from their headers alone."""

import re
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablation.fit.allocation import Allocator
from ablation.fit.footprints import footprint, likely_footprint, parents_footprint
from ablation.fit.inputs import check_reachable, goals_of
from ablation.fit.knapsack import Option, Relaxed
from ablation.fit.menus import bits, menus_of
from ablation.fit.options import FitOptions
from ablation.fit.rooms import most_bytes
from ablation.fit.sizes import Sizes, Structure
from engine.devices import open_backend
from engine.network import Network
from surgery.anatomy.cuts import Cut
from surgery.anatomy.roles import split_name
from surgery.model_file import ModelFile
from surgery.plan.edits import Remove
from surgery.support.errors import SurgeryError
from testkit import published, sparse

GIB = 1 << 30
TYPES = "IQ1_S,IQ2_XS,Q2_K,IQ3_XXS,IQ3_S,Q3_K,Q4_K,Q5_K,Q6_K,Q8_0,F16"


class PricedShape:
    """A model of a published width and twelve blocks, whose KLD is 0.05 at four bits a weight."""

    def __init__(self, path, blueprint):
        blueprint.keys["block_count"], blueprint.vocabulary = 12, 32_000
        self.network = Network(ModelFile.open(sparse.sparse_model(path, blueprint, "F16")), open_backend("cpu"))
        options = self.options()
        self.sizes = Sizes(self.network.file, options.kv, menus_of(self.network, options, {}, {}).by_tensor)
        weights, random = self.sizes.layout(Structure()).weights, np.random.default_rng(0)
        costs = {}
        for name, count in weights.items():
            share = random.uniform(0.5, 1.5) * count / sum(weights.values())
            costs[name] = {kind: 0.05 * share * 4 ** (4 - bits(kind)) for kind in self.sizes.menus[name]}
        self.allocator = Allocator(SimpleNamespace(sizes=self.sizes, costs=costs, kld=float))

    def options(self, **goal):
        return FitOptions("model.gguf", types=TYPES, without="cache", **goal)

    def limit(self, **goal):
        options = self.options(**goal)
        check_reachable(self.sizes, options, self.network)
        return goals_of([Path("out.gguf")], options, self.sizes)[0].limit

    def best(self, structure=None, **goal):
        """Its types and its footprint, which is within the limits."""
        limit, structure = self.limit(**goal), structure or Structure()
        types = self.allocator.best(structure, limit).types
        file = footprint(self.sizes, structure, limit, types)
        assert sum(file["gpu_memory"].values()) <= limit.budget.vram
        assert file["bytes"] <= most_bytes(self.sizes, limit.budget)
        assert sum(file["memory"].values()) <= (limit.budget.ram or np.inf)
        return types, file


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """7.6 billion weights."""
    return PricedShape(tmp_path_factory.mktemp("placing") / "experts.gguf", published.qwen3_30b_a3b())


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """6.8 billion, with a tied embedding."""
    blueprint = published.devstral_small_2()
    blueprint.tied = True
    return PricedShape(tmp_path_factory.mktemp("placing") / "dense.gguf", blueprint)


def placed(file):
    return file["server"]["gpu_layers"], file["server"]["cpu_moe"]


def experts_in_ram(types, file):
    return {kind for name, kind in types.items() if "_exps" in name and split_name(name)[0] < placed(file)[1]}


def test_a_model_that_is_good_on_the_gpu_stays_there_however_much_ram_there_is(experts):
    _, file = experts.best(vram="5G", ram="64G")
    assert placed(file) == (13, 0) and sum(file["gpu_memory"].values()) > 0.99 * 5 * GIB
    assert placed(experts.best(vram="5G", ram="64G", max_kld=0.005)[1])[1] > 0


def test_otherwise_experts_go_to_ram_at_no_more_than_eight_bits_and_only_while_that_pays(experts):
    types, file = experts.best(vram="3.5G", ram="64G")
    assert placed(file)[0] == 13 and 0 < placed(file)[1] < 12
    assert experts_in_ram(types, file) == {"Q8_0"}


def test_both_pools_are_filled_and_ram_gets_types_that_a_cpu_runs_fast(experts):
    types, file = experts.best(vram="2.5G", ram="2G")
    assert sum(file["gpu_memory"].values()) > 0.95 * 2.5 * GIB and sum(file["memory"].values()) > 0.97 * 2 * GIB
    assert file["bits_per_weight"] < 3.5 and any(kind.startswith("IQ") for kind in types.values())
    assert experts_in_ram(types, file) <= {"Q2_K", "Q3_K", "Q4_K"}


def test_with_no_ram_stated_the_file_gets_about_five_bits(experts):
    for vram in ("2G", "3.5G"):
        _, file = experts.best(vram=vram)
        assert 4.4 < file["bits_per_weight"] < 5.4 and placed(file)[0] == 13 and placed(file)[1] > 0


def test_dense_tensors_leave_the_gpu_only_after_every_expert(experts):
    layers, cpu_moe = placed(experts.best(vram="800M", ram="16G")[1])
    assert layers < 13 and cpu_moe == 12


def test_a_dense_model_stays_whole_down_to_two_bits(dense):
    _, whole = dense.best(vram="3G", ram="64G")
    assert placed(whole) == (13, 0) and 2 <= whole["bits_per_weight"] < 2.8
    _, split = dense.best(vram="2.3G")
    assert placed(split)[0] < 13 and split["bits_per_weight"] > 4.4


def test_a_tied_embedding_is_held_to_both_limits(dense):
    types, file = dense.best(vram="16G", ram="850M")
    assert bits(types["token_embd.weight"]) < 8 and file["gpu_memory"]["weights"] > 0.99 * file["bytes"]
    assert dense.best(vram="16G")[0]["token_embd.weight"] == "F16"


def test_a_placement_counts_the_blocks_that_a_cut_leaves(dense):
    assert placed(dense.best(Structure((Remove(Cut("block", 3)),)), vram="8G")[1]) == (12, 0)


@pytest.mark.parametrize("given", [{"vram": "600M"}, {"vram": "1.5G", "ram": "1G"}, {"vram": "100M", "ram": "100M"}])
def test_a_refusal_names_the_least_that_works(experts, given):
    with pytest.raises(SurgeryError, match="cannot be fitted") as refusal:
        experts.limit(**given)
    for way in str(refusal.value).split(", or ")[:-1]:
        least = {pool: int(size) for pool, size in re.findall(r"--(v?ram) (\d+) bytes", way)}
        experts.best(**given | least)
        for pool, size in least.items():
            with pytest.raises(SurgeryError, match="cannot be fitted"):
                experts.limit(**given | least | {pool: size - 1})


@pytest.mark.parametrize("goal", [{"vram": "3.5G", "ram": "8G"}, {"budget": "4G"}, {"file_size": "4G"}])
def test_the_header_alone_foresees_the_file(experts, goal):
    limit = experts.limit(**goal)
    likely = likely_footprint(experts.sizes, experts.options(**goal), limit)
    real = footprint(experts.sizes, Structure(), limit, experts.allocator.best(Structure(), limit).types)
    assert likely["bytes"] == pytest.approx(real["bytes"], rel=0.1) and likely.keys() == real.keys()
    assert parents_footprint(experts.sizes, limit) is None


def test_a_parent_fits_already_only_as_a_fit_would_place_it(experts, dense):
    def as_it_is(case, **goal):
        return parents_footprint(case.sizes, case.limit(**goal))

    assert as_it_is(experts, file_size="20G")["bytes"] == experts.network.file.size
    assert as_it_is(experts, budget="20G")["bits_per_weight"] == 16
    assert placed(as_it_is(experts, vram="20G")) == (13, 0) and placed(as_it_is(experts, vram="8G", ram="32G"))[1] > 0
    assert as_it_is(experts, vram="8G") is None and as_it_is(dense, vram="8G", ram="32G") is None


_MENUS = st.lists(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0, 10)), min_size=1, max_size=4), min_size=1, max_size=4
)


@given(_MENUS, st.integers(0, 100))
def test_the_relaxed_cost_is_a_lower_bound_within_one_items_range(lists, spare):
    menus = {str(item): [Option(*pair, "") for pair in pairs] for item, pairs in enumerate(lists)}
    room = spare + sum(min(options).size for options in menus.values())
    fitting = (choice for choice in product(*menus.values()) if sum(option.size for option in choice) <= room)
    best = min(sum(option.cost for option in choice) for choice in fitting)
    widest = max(min(options).cost - min(option.cost for option in options) for options in menus.values())

    relaxed = Relaxed(menus | {"left out": [Option(5, 7.0, ""), Option(6, 0.0, "")]}).cost(menus, room)

    assert best - widest - 1e-9 <= relaxed <= best + 1e-9
