"""Sweeps, searches and comparisons keep llama.cpp's rounding of activations."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from scipy.special import log_softmax

import ablation
from ablation.search.options import SearchOptions
from ablation.search.run import search
from ablation.study import Settings, Study
from ablation.study.evaluator import open_evaluator
from engine.cpu import backend
from engine.network import Network, Variant
from engine.options import LLAMA_CPP
from surgery.anatomy.cuts import Cut
from surgery.model_file import ModelFile
from testkit import llama_cpp
from tests.support.sweeps import corpus_file, damped_model, graded_model
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_file(tmp_path_factory.mktemp("corpus") / "text.txt", 12_000)


@pytest.fixture(scope="module")
def study(corpus, tmp_path_factory):
    model = graded_model(tmp_path_factory.mktemp("graded") / "graded.gguf", tensor_type="Q8_0")
    return Study(model, None, Settings(corpus=corpus, ctx=48, device="cpu"))


def swept(study, folder, activations, screen=False, scheduler=None):
    network = Network(study.network.file, study.network.ops.with_activations(activations))
    with open_evaluator(folder, network, None, study.text, replace(study.settings, scheduler=scheduler)) as evaluator:
        sweep = evaluator.sweep({"attn:1": Variant([Cut("attn", 1)])}, study.windows[:2], None, screen=screen)
        sweep.run(evaluator.runner, "Testing")
        return sweep.row("attn:1")["kld"], [runtime.get("activations") for runtime in evaluator.store.runtimes()]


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


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    """An F32 and a Q8_0 of a model with two huge channels that no MLP reads. Rounding to 8 bits drowns the others."""
    folder = tmp_path_factory.mktemp("outliers")
    plain = ModelFile.open(damped_model(folder / "plain.gguf", blocks=4))
    tensors = {name: plain.data(name).view("<f4").reshape(info.shape).copy() for name, info in plain.tensors.items()}
    for name, values in tensors.items():
        if name.endswith("ffn_norm.weight"):
            values[[3, 40]] = 150
        elif name.endswith(("ffn_gate.weight", "ffn_up.weight")):
            values[:, [3, 40]] = 0
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    quantised = {name: (gguf.quantize(x, q8_0), q8_0) if x.ndim == 2 else x for name, x in tensors.items()}
    return [tiny_model(folder / f"{n}.gguf", tensors=t) for n, t in (("F32", tensors), ("Q8_0", quantised))]


def test_a_comparison_passes_a_file_only_if_llama_cpp_would(outliers, corpus, tmp_path):
    reference, file = outliers
    text = {"corpus": corpus, "ctx": 64, "positions": 256, "device": "cpu", "max_kld": 0.002, "min_margin_top1": 0}

    (row,) = ablation.run_compare(file, reference, out=tmp_path, **text).to_dict("records")

    klds = []
    for window in Study(reference, None, Settings(**text)).windows.take(256):
        p, q = (log_softmax(llama_cpp.logits(path, window.ids, build=11549).astype(float), 1) for path in outliers)
        klds += (np.exp(p) * (p - q)).sum(1).tolist()
    assert row["exact_kld"] < 0.002 < row["kld"] == pytest.approx(np.mean(klds), rel=0.1)
    assert not row["passes"]


def test_a_stock_search_chooses_as_llama_cpp_would_measure(outliers, corpus, tmp_path):
    def found(form, bar):
        settings = {
            "corpus": corpus,
            "ctx": 64,
            "positions": 512,
            "device": "cpu",
            "max_kld": bar,
            "min_margin_top1": 0,
        }
        options = {"folder": tmp_path / "search", "blocks": [0], "recall_ctx": 0}
        return search(SearchOptions(outliers[1], tmp_path / f"{form}-{bar}.gguf", form=form, **settings, **options))

    exact, rounded = (found(form, 9)["choice"] for form in ("declared", "stock"))

    assert exact["cuts"] == rounded["cuts"] and exact["kld_high"] < rounded["kld"]
    assert found("stock", exact["kld_high"])["choice"] is None
    assert found("stock", rounded["kld"])["choice"] is None, "its interval does not clear that bar"
    assert found("stock", rounded["kld_high"])["choice"] == rounded


def test_a_stock_search_can_choose_on_one_window(study, corpus, tmp_path):
    settings = {"corpus": corpus, "ctx": 64, "positions": 64, "device": "cpu"}

    found = search(
        SearchOptions(study.network.file.path, tmp_path / "out.gguf", form="stock", recall_ctx=0, **settings)
    )

    assert "attn:1" in found["choice"]["cuts"]
