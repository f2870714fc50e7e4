"""Our count of a GPU's memory and of the RAM beside it, against llama.cpp's own figures.

`python -m benchmarks.placement` made those, with a build that has a second device; docs/performance.md says how.
"""

import csv
import re
from itertools import groupby
from pathlib import Path

import pytest

from surgery.anatomy import Anatomy
from surgery.anatomy import projector as projectors
from surgery.anatomy.budget import Budget, leanest_ways, ways_to_run
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import FileBytes, ServerSettings, usage
from surgery.anatomy.placement import Placement, placements
from surgery.anatomy.projector import Projector
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from testkit.large_shapes import LARGE_SHAPES, large_shape
from testkit.projectors import PROJECTORS, sparse_projector
from testkit.second_device import ROUNDING, counted, is_under
from testkit.serving import llama_serving

GIB = 1 << 30
with Path(__file__).with_name("llama_cpp_buffers.csv").open() as figures:
    LOGGED = {model: list(rows) for model, rows in groupby(csv.DictReader(figures), lambda row: row["model"])}


def opened(path):
    file = ModelFile.open(path)
    return Anatomy.of(file), FileBytes.of(file)


@pytest.mark.parametrize("model", LOGGED)
def test_each_pool_is_counted_as_llama_cpp_fills_it(model, tiny, tmp_path):
    shape = model.removesuffix("-mixed")
    is_large = shape in LARGE_SHAPES
    anatomy, weights = opened(large_shape(tmp_path, shape, mixed=shape != model) if is_large else tiny(model))
    for row in LOGGED[model]:
        placement = Placement(int(row["gpu_layers"]), int(row["cpu_moe"])) if int(row["gpu_layers"]) else None
        kv = KvCache(int(row["context"]), "window", row["kv_type"])
        ours = usage(anatomy, ServerSettings(kv, int(row["micro_batch"]), placement=placement), weights)
        theirs = {pool: {part: float(row[f"{pool}_{part}"]) for part in parts} for pool, parts in counted(ours).items()}
        assert not is_under(ours, theirs), row
        slack = 1.1 if is_large or not placement else 0.1  # those figures are cut down to whole MiB
        for pool, parts in counted(ours).items():
            assert parts["weights"] - theirs[pool]["weights"] <= slack, (pool, row)
            assert parts["cache"] - theirs[pool]["cache"] <= slack, (pool, row)
            assert kv.type != "f16" or parts["cache"] + ROUNDING >= theirs[pool]["cache"], (pool, row)
        if is_large and placement and placement.gpu_layers > len(anatomy.blocks):
            assert sum(counted(ours)["gpu"].values()) <= 1.15 * sum(theirs["gpu"].values()), row


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return opened(large_shape(tmp_path_factory.mktemp("large"), "qwen3-30b-a3b"))


def test_every_expert_leaves_the_gpu_before_a_block_does(experts):
    every = placements(experts[0])
    assert every[:49] == [Placement(49, count) for count in range(49)]
    assert every[49:] == [Placement(layers, 48) for layers in range(48, 0, -1)]


def test_a_finished_file_gets_the_fastest_placement_that_fits(experts):
    anatomy, weights = experts

    def fastest(budget, context=4096):
        ways = ways_to_run(anatomy, KvCache(context, "window"), budget, weights)
        return ways[0].settings.placement if ways else None

    assert fastest(Budget(None, 24 * GIB)) == Placement(49, 0)
    split = fastest(Budget(32 * GIB, 12 * GIB))
    assert 0 < split.cpu_moe < fastest(Budget(32 * GIB, 12 * GIB), 32768).cpu_moe
    one_fewer = ServerSettings(KvCache(4096, "window"), placement=Placement(49, split.cpu_moe - 1))
    assert usage(anatomy, one_fewer, weights).gpu.total > 12 * GIB
    assert fastest(Budget(4 * GIB, 12 * GIB)) is None


def test_the_least_of_each_placement_is_enough_for_it(experts):
    anatomy, weights = experts
    for least in leanest_ways(anatomy, KvCache(8192), weights, on_gpu=True)[::16]:
        budget = Budget(least.ram.total, least.gpu.total)
        assert ways_to_run(anatomy, KvCache(8192), budget, weights)


@pytest.mark.parametrize("kind", PROJECTORS)
def test_a_projector_takes_no_more_than_is_counted(kind, tiny, tmp_path, monkeypatch):
    if kind in ("gemma4v", "pixtral"):  # llama.cpp reserves for 256 tokens at first, and so logs only that
        monkeypatch.setitem(projectors._ANY_SIZE, kind, projectors._ANY_SIZE[kind]._replace(tokens=256))
    path = sparse_projector(tmp_path / "mmproj.gguf", kind, 64)
    ours = Projector.of(ModelFile.open(path))
    flags = ["-c", 512, "-fa", "on", "-t", 1, "-v", "--mmproj", path, "--image-max-tokens", ours.image_tokens or -1]

    with llama_serving([llama_cpp.program("llama-server"), "-m", tiny(), *flags]) as server:
        theirs = float(re.findall(r"meta: +CPU compute buffer size = +([\d.]+) MiB", server.log)[0])

    assert theirs <= ours.buffers / 2**20 <= 2 * theirs


def test_gemmas_images_keep_the_whole_batch_however_tight_the_budget(experts, tmp_path):
    (anatomy, weights), kv = experts, KvCache(4096)
    for kind, micro_batch in (("gemma4v", 512), ("pixtral", 64)):
        projector = Projector.of(ModelFile.open(sparse_projector(tmp_path / f"{kind}.gguf", kind, 2048)))
        (least,) = leanest_ways(anatomy, kv, weights, projector)
        assert least.settings.micro_batch == micro_batch and least.ram.projector > projector.weights
    assert Projector.of(ModelFile.open(tmp_path / "gemma4v.gguf")).image_tokens <= 512


def test_a_model_is_no_projector(tiny):
    with pytest.raises(SurgeryError, match="is not a projector"):
        Projector.of(ModelFile.open(tiny()))
