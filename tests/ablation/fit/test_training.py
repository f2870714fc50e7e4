"""Training the rows' scales: what a factor does to the bytes, its gradient, what it gains, and a kill on the way."""

import json
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest

import ablation
import engine
from ablation.fit import checkpoints, text, training, tuning
from ablation.fit.drafts import FileInProgress
from ablation.fit.effort import EFFORTS
from ablation.fit.encode_pass import variant_of
from ablation.fit.encoding import encoded, fresh_edit
from ablation.fit.sizes import Structure
from ablation.fit.training import Descent, Teacher, trainable, with_factors
from ablation.fit.trials import Trial
from engine.encoding.rescaling import can_rescale, rescaled
from engine.encoding.tensor import encodable_types
from engine.network import Network
from engine.tensor_types import DECODERS, is_quantised
from surgery.model_file import ModelFile
from surgery.plan.edits import parse_edits
from surgery.plan.requantising import requantisable
from surgery.provenance.replay import replay
from surgery.provenance.verify import verify
from testkit.random_weights import random_blocks
from tests.support.fitting import Counter, fit, tensors_of
from tests.support.sweeps import ablate, corpus_file
from tests.support.tiny import EVERY_VARIANT, TOKENS, tiny_model

TEXT = [np.array(TOKENS[:12]), np.array(TOKENS[12:24])]
OPTIONS = ["--file-size=1G", "--types", "Q4_0", "--ctx", 64, "--positions", 512, "--fit-positions", 1024]
OPTIONS += ["--no-presets"]


@pytest.mark.parametrize("type_name", [name for name in DECODERS if can_rescale(name)])
def test_a_factor_multiplies_its_row_as_gguf_reads_it(type_name):
    kind, rng = gguf.GGMLQuantizationType[type_name], np.random.default_rng(0)
    packed, factors = random_blocks(kind, (2, 3, 512), rng, 1.0), rng.uniform(0.8, 1.2, (2, 3)).astype(np.float32)
    before = gguf.dequantize(packed, kind)

    after = gguf.dequantize(rescaled(packed, type_name, factors), kind)

    np.testing.assert_allclose(after, before * factors[..., None], atol=2e-3 * np.abs(before).max())
    np.testing.assert_array_equal(gguf.dequantize(packed, kind), before)
    np.testing.assert_array_equal(rescaled(packed, type_name, np.ones_like(factors)), packed)
    assert np.isfinite(gguf.dequantize(rescaled(packed, type_name, factors * 1e12), kind)).all()


def test_every_quantised_type_of_a_fit_can_be_trained():
    assert all(can_rescale(name) == is_quantised(name) for name in encodable_types())


class Rounded:
    """A file in memory, with all that Q4_0 can hold in that type."""

    def __init__(self, parent, cuts=()):
        names = [one.name for one in requantisable(parent.anatomy) if one.shape[-1] % 32 == 0]
        kind = gguf.GGMLQuantizationType.Q4_0
        self.structure, self.types = Structure(tuple(parse_edits(cuts))), dict.fromkeys(names, "Q4_0")
        self._edits = {n: fresh_edit(n, "Q4_0", gguf.quantize(parent.source.values(n), kind)) for n in names}

    def edit(self, tensor):
        return self._edits[tensor]

    def put(self, edit):
        self._edits[edit.tensor] = edit


@pytest.fixture
def exact(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("engine.torch.backend.HAS_BFLOAT16", False)


def random_logs(parent, file, size):
    rng, zeros = np.random.default_rng(0), Descent.start(parent, file, 0).logs
    return {name: rng.normal(0, size, logs.shape).astype(np.float32) for name, logs in zeros.items()}


@pytest.mark.parametrize("variant", [variant for variant in EVERY_VARIANT if variant != "gemma3-62"])
def test_in_every_family_the_file_is_the_model_that_was_trained(tiny, exact, variant):
    parent = engine.load(tiny(variant), "cpu").network
    file, teacher = Rounded(parent), Teacher(parent, TEXT, 12, 24)
    # Factors of two leave float16 exact. Any rounding could tip a route.
    logs = {name: np.rint(values) * np.float32(np.log(2)) for name, values in random_logs(parent, file, 0.5).items()}
    plain, trained = teacher.kld(file, {}), teacher.kld(file, logs)

    for name in logs:
        file.put(with_factors(file, name, logs))

    assert teacher.kld(file, {}) == pytest.approx(trained, rel=1e-3) and trained > 1.2 * plain


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("variant", ["phi3", "gemma4-e", "gpt2", "gpt-oss", "deepseek2", "qwen3next"])
def test_the_gradient_predicts_the_change(tiny, exact, variant, on_gpu):
    from engine.torch.distilling import Student
    from tests.support.torch_devices import like_a_gpu

    parent = engine.load(tiny(variant), "torch:cpu").network
    network, file = Network(parent.source, like_a_gpu(budget=1 << 19)) if on_gpu else parent, Rounded(parent)
    student, logs = Student(network, partial(variant_of, file), 12), random_logs(parent, file, 0.1)
    (state,) = Teacher(parent, TEXT, 12, 24)._states

    gradients = student.gradients(TEXT, state, logs)

    size = 0.002 / sum(np.square(one).sum() for one in gradients.values())
    up, down = ({name: logs[name] + sign * size * gradients[name] for name in logs} for sign in (1, -1))
    assert student.total_kld(TEXT, state, up) - student.total_kld(TEXT, state, down) == pytest.approx(0.004, rel=0.03)


def test_the_head_and_what_is_cut_or_on_a_grid_are_not_trained(tiny, tmp_path):
    shape = tensors_of(tiny())["blk.0.ffn_down.weight"].shape
    grid = (np.random.default_rng(0).integers(-5, 6, shape) / 64).astype(np.float32)
    path = tiny_model(tmp_path / "m.gguf", blocks=2, tensors={"blk.0.ffn_down.weight": grid})
    parent = engine.load(path, "cpu").network

    names = trainable(parent, Rounded(parent, ["attn:0", "block:1"]))

    assert sorted(names) == ["blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"]


def test_a_gradient_that_is_not_finite_moves_nothing():
    descent = Descent(0.1, {"a": np.zeros((1, 2), np.float32)})

    descent.take({"a": np.float32([[np.nan, 1]])}, 2)
    descent.take({"a": np.float32([[-1, 0]])}, 2)

    assert descent.logs["a"][0, 0] > 0 == descent.logs["a"][0, 1]


@pytest.mark.parametrize(
    ("effort", "spare", "amounts"),
    [
        ("normal", 51_000, (32_768, 16_384)),
        ("normal", 40_000, (32_768, 0)),
        ("normal", 20_000, (20_000, 0)),
        ("best", 51_000, (34_000, 17_000)),
        ("best", 500_000, (131_072, 65_536)),
        ("quick", 500_000, (16_384, 0)),
    ],
)
def test_how_the_spare_text_is_shared(effort, spare, amounts):
    assert text.amounts_of(EFFORTS[effort], None, None, 0, spare) == amounts


@pytest.fixture
def trains(monkeypatch, tmp_path):
    """A fit of a tiny model whose `down` is encoded too large, as training can mend."""
    pytest.importorskip("torch")
    monkeypatch.setattr(text, "_LEAST_TRAINED", 1)
    monkeypatch.setattr(tuning, "LEAST_KLD", 1e-4)
    monkeypatch.setattr("ablation.fit.resources._STEP_ROWS", 64)
    monkeypatch.setattr(training, "_RATE", 0.1)
    monkeypatch.setattr("ablation.fit.encode_pass.encoded", skewed)
    return tiny_model(tmp_path / "parent.gguf", blocks=2), corpus_file(tmp_path / "corpus.txt", 10_000)


def skewed(*arguments):
    def skew(edit):
        factors = np.full(edit.packed.shape[:-1], 1.3 if "ffn_down" in edit.tensor else 1, np.float32)
        return replace(edit, packed=rescaled(edit.packed, edit.type_name, factors))

    return {pair: skew(edit) for pair, edit in encoded(*arguments).items()}


def encodings(folder):
    records = json.loads((folder / "SURGERY.json").read_bytes())["surgeries"]
    return {record["child"]["name"]: record["recipe"]["encoding"] for record in records}


def test_a_trained_file_is_closer_and_is_recorded_and_replays(trains, tmp_path, monkeypatch):
    parent, corpus = trains

    (ours,) = fit(parent, tmp_path / "a.gguf", corpus, *OPTIONS)["files"]
    monkeypatch.setattr(tuning, "LEAST_KLD", 10)
    (plain,) = fit(parent, tmp_path / "b.gguf", corpus, *OPTIONS)["files"]

    assert ours["held_out"]["kld"] < 0.8 * plain["held_out"]["kld"]
    a, b = encodings(tmp_path).values()
    assert len(a["training"]["windows"]) == 8 and not {*a["training"]["windows"]} & {*a["windows"]}
    assert "training" not in b and verify(ModelFile.open(tmp_path / "a.gguf"), ModelFile.open(parent)).ok
    again = replay(tmp_path / "SURGERY.json", parent, tmp_path / "again.gguf", child="a.gguf", corpus=[corpus])
    assert again.sha256 == ours["output"]["sha256"]
    assert fit(parent, tmp_path / "a.gguf", corpus, *OPTIONS)["files"] == [ours]


def test_a_later_score_leaves_out_the_text_that_was_trained_on(trains, tmp_path):
    parent, corpus = trains
    fit(parent, tmp_path / "a.gguf", corpus, *OPTIONS)
    fit(parent, tmp_path / "b.gguf", corpus, *OPTIONS, "--no-gradients")

    trained, plain = (
        ablation.run_score(tmp_path / f"{name}.gguf", parent, corpus=corpus, ctx=64, recall_ctx=0) for name in "ab"
    )

    assert trained["positions"] <= plain["positions"] - 512


def test_training_that_does_harm_is_dropped(trains, tmp_path, monkeypatch):
    parent, corpus = trains
    monkeypatch.setattr(training, "_RATE", -0.1)

    (harmed,) = fit(parent, tmp_path / "a.gguf", corpus, *OPTIONS)["files"]
    monkeypatch.setattr(tuning, "LEAST_KLD", 10)
    (plain,) = fit(parent, tmp_path / "b.gguf", corpus, *OPTIONS)["files"]

    assert harmed["output"]["sha256"] == plain["output"]["sha256"] and "training" not in encodings(tmp_path)["a.gguf"]


def test_wherever_it_is_stopped_each_factor_is_applied_once(trains, tmp_path, monkeypatch):
    parent, corpus = trains
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 1e-9)
    steps, puts = Counter(monkeypatch, Descent, "take"), Counter(monkeypatch, FileInProgress, "put")
    notes, tried = Counter(monkeypatch, FileInProgress, "keep"), Counter(monkeypatch, Trial, "take")
    (whole,) = fit(parent, tmp_path / "whole.gguf", corpus, *OPTIONS)["files"]
    needed = {counter: counter.calls for counter in (steps, puts, notes, tried)}

    # In training; before new bytes are put; after they are, and before the next are kept; and once all are in place.
    for counter, early in ((steps, 4), (puts, 8), (notes, 3), (tried, 1)):
        counter.stop_at = 2 * needed[counter] - early
        assert ablate("fit", "-m", parent, "-o", tmp_path / "m.gguf", "--corpus", corpus, *OPTIONS).exit_code == 130
    (resumed,) = fit(parent, tmp_path / "m.gguf", corpus, *OPTIONS)["files"]

    assert resumed["output"]["sha256"] == whole["output"]["sha256"] and steps.calls == 2 * needed[steps] + 1
    assert "training" in encodings(tmp_path)["m.gguf"]
