import numpy as np
import pytest
from scipy.linalg import lstsq

import engine
from ablation import repair
from ablation.repair import RIDGES, Regression, fit_repairs
from ablation.study import Settings, Study
from engine.generation.model import Model
from engine.network import Variant
from surgery.anatomy.cuts import Cut
from surgery.model_file import ModelFile
from surgery.plan.edits import Replace, pack_repair
from surgery.provenance.removal import remove
from surgery.provenance.verify import verify
from surgery.support.errors import SurgeryError
from tests.support.sweeps import corpus_file
from tests.support.tiny import TOKENS


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_file(tmp_path_factory.mktemp("corpus") / "text.txt", 12_000)


def fitted(model, corpus, blocks, folder, positions=1536):
    study = Study(model, None, Settings(corpus=corpus, ctx=64, device="cpu"))
    return study.network, fit_repairs(study.network, study.windows.take(positions), 64, blocks, folder)


def logits(network, cut=None, packed=None):
    cuts = [] if cut is None else [Cut("attn", cut)]
    return Model(network, Variant([Replace(*cuts, packed)] if packed is not None else cuts)).logits(TOKENS)


@pytest.mark.parametrize("noise", [0.01, 1, 10])
def test_the_solution_is_the_weighted_ridge_fit_that_validates_best(noise):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(120, 16)) * np.geomspace(0.01, 100, 16)
    targets = inputs @ (random.normal(size=(16, 16)) / inputs.std(0)).T + noise * random.normal(size=(120, 16))
    weights, regression = random.uniform(0.1, 3, 120), Regression(16)
    for half, rows in ((0, slice(25)), (0, slice(25, 60)), (1, slice(60, None))):
        regression.add(half, inputs[rows], targets[rows], weights[rows])
    x, y = inputs * np.sqrt(weights)[:, None], targets * np.sqrt(weights)[:, None]

    def direct(rows, ridge):
        penalty = np.diag(np.sqrt(ridge) * np.linalg.norm(x, axis=0))
        return lstsq(np.vstack([x[rows], penalty]), np.vstack([y[rows], 0 * penalty]))[0]

    best = min(RIDGES, key=lambda ridge: np.square(x[60:] @ direct(slice(60), ridge) - y[60:]).sum())
    np.testing.assert_allclose(regression.solve(), direct(slice(None), best).T, rtol=1e-4, atol=1e-7)
    assert (best > 0.05) == (noise == 10)


def test_a_dead_channel_and_less_text_than_width_still_give_a_finite_fit():
    inputs, regression = np.random.default_rng(0).normal(size=(3, 8)), Regression(8)
    inputs[:, 2] = 0
    regression.add(1, inputs, inputs, np.ones(3))

    np.testing.assert_allclose(inputs @ regression.solve().T, inputs, atol=1e-3)


def test_an_attention_that_is_linear_is_recovered(tiny, corpus, tmp_path):
    network, repairs = fitted(tiny("deci"), corpus, [2], tmp_path)
    original = network.file.data("blk.2.attn_output.weight").view(np.float32).reshape(64, 64)

    assert np.linalg.norm(repairs[2].values() - original) < 0.01 * np.linalg.norm(original)


@pytest.mark.parametrize("variant", ["llama", "llama-biases", "granite", "gemma3", "gemma4", "gemma4-e", "gpt2"])
def test_a_repair_helps_and_the_written_file_computes_what_was_scored(tiny, corpus, tmp_path, variant):
    model = tiny(variant)
    network, repairs = fitted(model, corpus, [1], tmp_path)
    study = Study(model, None, Settings(corpus=corpus, ctx=64, device="cpu"))
    cut, packed = frozenset([Cut("attn", 1)]), repairs[1].packed
    with study.evaluator(tmp_path) as evaluator:
        variants = {"bare": Variant(cut), "repaired": Variant([repairs[1]])}
        sweep = evaluator.sweep(variants, study.windows[-8:], None)
        sweep.run(evaluator.runner, "Scoring")
        assert sweep.row("repaired")["kld"] < 0.95 * sweep.row("bare")["kld"]

    child = remove(model, "attn:1", tmp_path / "child.gguf", repairs={1: repairs[1].values()}).path

    np.testing.assert_array_equal(engine.load(child, "cpu").logits(TOKENS), logits(network, 1, packed))
    np.testing.assert_array_equal(pack_repair(1, repairs[1].values(), len(packed)), packed)
    assert verify(ModelFile.open(child), ModelFile.open(model)).ok


def test_a_stopped_fit_keeps_its_finished_blocks_and_ends_the_same(tiny, corpus, tmp_path, monkeypatch):
    whole = fitted(tiny(), corpus, range(4), tmp_path / "whole")[1]
    fitted(tiny(), corpus, [0, 2], tmp_path / "resumed")
    regress, blocks = repair._regress, []
    monkeypatch.setattr(repair, "_regress", lambda *given: blocks.append(given[1].block) or regress(*given))

    resumed = fitted(tiny(), corpus, range(4), tmp_path / "resumed")[1]

    assert blocks == [1, 3]
    assert [resumed[block].digest for block in range(4)] == [whole[block].digest for block in range(4)]
    assert len({whole[block].digest for block in range(4)}) == 4


@pytest.mark.parametrize("keep", [0, 50, 1000])
def test_a_damaged_fit_is_named(tiny, corpus, tmp_path, keep):
    fitted(tiny(), corpus, [0], tmp_path, 128)
    (path,) = tmp_path.rglob("0.npy")
    path.write_bytes(path.read_bytes()[:keep])

    with pytest.raises(SurgeryError, match=r"0\.npy is damaged"):
        fitted(tiny(), corpus, [0], tmp_path, 128)


def test_a_model_that_overflows_is_refused(tiny, corpus, tmp_path):
    broken = tiny(tensors={"blk.0.ffn_norm.weight": np.full(64, np.nan, np.float32)})

    with pytest.raises(SurgeryError, match="not finite by block 1"):
        fitted(broken, corpus, [1], tmp_path, 128)
