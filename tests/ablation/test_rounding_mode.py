"""Sweeps, searches and comparisons keep llama.cpp's rounding of activations."""

from dataclasses import replace

import pytest

from ablation.study import Settings, Study
from ablation.study.bench import open_bench
from engine.cpu import backend
from engine.network import Network, Variant
from engine.options import LLAMA_CPP
from surgery.anatomy.cuts import Cut
from tests.support.sweeps import corpus_file, graded_model


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_file(tmp_path_factory.mktemp("corpus") / "text.txt", 12_000)


@pytest.fixture(scope="module")
def study(corpus, tmp_path_factory):
    model = graded_model(tmp_path_factory.mktemp("graded") / "graded.gguf", tensor_type="Q8_0")
    return Study(model, None, Settings(corpus=corpus, ctx=48, device="cpu"))


def swept(study, folder, activations, screen=False, scheduler=None):
    network = Network(study.network.file, study.network.ops.with_activations(activations))
    with open_bench(folder, network, None, study.text, replace(study.settings, scheduler=scheduler)) as bench:
        sweep = bench.sweep({"attn:1": Variant([Cut("attn", 1)])}, study.windows[:2], None, screen=screen)
        sweep.run(bench.runner, "Testing")
        return sweep.row("attn:1")["kld"], [runtime.get("activations") for runtime in bench.store.runtimes()]


def test_one_store_keeps_rounded_and_exact_results_apart(study, tmp_path):
    exact, rounded = (swept(study, tmp_path / "both", mode) for mode in ("float32", LLAMA_CPP))

    assert rounded == swept(study, tmp_path / "alone", LLAMA_CPP) == (rounded[0], [LLAMA_CPP])
    assert exact == swept(study, tmp_path / "both", "float32") == (exact[0], [None])
    assert rounded[0] > exact[0]


def test_screening_and_workers_keep_the_rounding(study, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(backend, "INTEGERS_ARE_FASTER", True)
    expected = swept(study, tmp_path / "plain", LLAMA_CPP)

    assert swept(study, tmp_path / "screened", LLAMA_CPP, screen=True) == expected
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": 0, "dashboard_address": None}
    with distributed.LocalCluster(processes=False, protocol="tcp", host="127.0.0.1", **options) as cluster:
        assert swept(study, tmp_path / "cluster", LLAMA_CPP, scheduler=cluster.scheduler_address) == expected
