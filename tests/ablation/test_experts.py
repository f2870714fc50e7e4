import json

import numpy as np
import pytest

import ablation
import engine
import surgery
from ablation.experts import choosing, observing
from ablation.experts import worth as worth_module
from ablation.experts.parts import divide
from ablation.measuring.ladder import default_counts
from ablation.settings import Settings
from ablation.study import Study
from ablation.study.models import open_networks
from ablation.sweep.store import Store
from engine.architectures.sublayer import Tap
from engine.network import UNCUT, Network, Variant
from engine.reference.backend import ReferenceBackend
from surgery.plan.edits import Slice
from surgery.support.errors import SurgeryError
from tests.support.commands import run
from tests.support.sweeps import ablate, corpus_file
from tests.support.tiny import TOKENS

OPTIONS = ("--corpus", "text.txt", "--ctx", 64, "--device", "cpu")
KEYWORDS = {"corpus": "text.txt", "ctx": 64, "device": "cpu"}


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return corpus_file(tmp_path / "text.txt", 2500)


@pytest.fixture
def model(tiny):
    return tiny("granitemoe")


def network_of(path):
    return open_networks([path], Settings(device="cpu"))[0]


def experts(model, *options):
    result = ablate("experts", "-m", model, "-o", "out", *OPTIONS, *options, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def first_block(network):
    """Its worth, and the error that barring some of them really makes."""
    step, stream = observing.routed_steps(network)[0], network.start(network.batch([TOKENS], 64))
    for earlier in network.steps[: network.steps.index(step)]:
        stream = network.advance(stream, earlier, UNCUT)
    after = network.advance(stream, step, UNCUT).x
    energy = np.minimum(np.square(stream.x).sum(1), np.square(after).sum(1))

    def error(*gone):
        barred = network.advance(stream, step, Variant([Slice(step.block, tuple(sorted(gone)))])).x
        return (np.square(barred - after).sum(1) / energy).mean()

    observed = next(observing.observe(network, [TOKENS], 64))
    return choosing.worth(step.block, observed, np.ones(len(TOKENS)), network.constants.experts), error


def wider(tiny, variant, count, used, blocks=2):
    """With more experts than the usual four."""
    random, tensors = np.random.default_rng(0), {}
    for name, tensor in network_of(tiny(variant, blocks=blocks)).file.tensors.items():
        if "_exps" in name or name.endswith("ffn_gate_inp.weight"):
            tensors[name] = random.normal(0, tensor.shape[-1] ** -0.5, (count, *tensor.shape[1:]))
    return tiny(variant, blocks=blocks, keys={"expert_count": count, "expert_used_count": used}, tensors=tensors)


@pytest.mark.parametrize("variant", ["llama-experts", "qwen3moe", "granitemoe-shared"])
def test_an_experts_error_is_what_barring_it_does_to_the_stream(tiny, variant):
    worth, error = first_block(network_of(tiny(variant)))

    np.testing.assert_allclose(worth["error"], list(map(error, range(4))), rtol=0.005)


@pytest.mark.parametrize(
    ("variant", "keys", "rtol"),
    [
        ("gpt-oss", {}, 0.005),
        ("glm4moe", {}, 0.005),
        ("glm4moe", {"expert_weights_norm": False}, 0.005),
        ("deepseek2-lite", {}, 0.1),  # a token that does not use the expert feels its loss a little too
    ],
)
def test_it_is_so_under_other_gatings(tiny, variant, keys, rtol):
    worth, error = first_block(network_of(tiny(variant, blocks=2, keys=keys)))
    errors = np.array(list(map(error, range(8))))

    np.testing.assert_allclose(worth["error"], errors, rtol=rtol, atol=rtol * errors.max() / 4)


def test_groups_are_ranked_measured_and_written(tiny):
    parent = tiny("deepseek2", blocks=2)

    rows = experts(parent, "--positions", 256)["rows"]
    child = surgery.remove(parent, (), "child.gguf", keep_experts=6, evidence="out/experts.json")

    assert [row["kept"] for row in rows] == [9, 6]
    assert [expert // 4 for expert in child.plan.slices[0].experts] == [0, 0, 1, 1, 2, 2]


def test_it_is_nearly_so_through_gemma_4s_scales_and_norms(tiny):
    worth, error = first_block(network_of(wider(tiny, "gemma4-moe", 32, 8, blocks=3)))

    np.testing.assert_allclose(worth["error"], list(map(error, range(32))), rtol=0.15)


@pytest.mark.parametrize("used", [1, 3])
def test_each_next_expert_to_go_really_adds_the_least_error(tiny, used):
    worth, error = first_block(network_of(wider(tiny, "granitemoe", 12, used)))
    gone = []
    for _ in range(observing.SPARE_EXPERTS):  # so far the candidates hold every expert that can step in
        gone.append(min(set(range(12)) - set(gone), key=lambda expert: error(*gone, expert)))

    assert worth["orders"]["error"][::-1][: len(gone)] == gone
    assert sorted(worth["orders"]["error"]) == list(range(12))


@pytest.mark.parametrize("variant", ["granitemoe", "gemma4-moe"])
def test_shares_and_saliency_are_those_of_the_plain_pass_on_any_back_end(tiny, variant):
    network, expected = network_of(tiny(variant)), []

    class Reap(Tap):
        def experts(self, outputs, routing):
            scores = routing.weights * np.linalg.norm(outputs, axis=1)[routing.slots]
            chosen = [routing.experts[routing.slots] == expert for expert in range(4)]
            expected.append([(mine.sum() / len(TOKENS), scores[mine].sum() / max(1, mine.sum())) for mine in chosen])

    network.forward(network.batch([TOKENS], 64), UNCUT, {}, tap=Reap())
    for each in (network, Network(network.file, ReferenceBackend())):
        found = [choosing.worth(0, seen, np.ones(len(TOKENS))) for seen in observing.observe(each, [TOKENS], 64)]
        np.testing.assert_allclose([np.c_[block["share"], block["saliency"]] for block in found], expected, rtol=1e-4)


@pytest.mark.parametrize("variant", ["granitemoe", "gemma4-moe"])
def test_the_printed_command_writes_the_measured_model_and_a_score_finds_unseen_text(tiny, tmp_path, variant):
    parent = tiny(variant)
    printed = ablate("experts", "-m", parent, "-o", "out", *OPTIONS, "--max-kld", 9, "--min-margin-top1", 0).stdout
    run(*printed.partition("Next: ")[2].split(), "-o", "child.gguf")
    document = json.loads((tmp_path / "out/experts.json").read_text())
    (record,) = json.loads((tmp_path / "SURGERY.json").read_text())["surgeries"]
    parts = divide(Study(parent, None, Settings(**KEYWORDS)).windows, None, None)
    score = ablation.run_score("child.gguf", parent, recall_ctx=0, **KEYWORDS)

    def logprobs(path):
        logits = np.concatenate([engine.load(path, "cpu").logits(window.ids) for window in parts.measured])
        return logits - np.logaddexp.reduce(logits.astype(float), 1, keepdims=True)

    p, q, row = logprobs(parent), logprobs("child.gguf"), document["rows"][-1]
    assert [row["kept"] for row in document["rows"]] == [3, 2]
    assert row["kld"] == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=1e-5)
    assert (record["bytes_freed"], record["evidence"]["rows"][0]["kld"]) == (row["bytes_freed"], row["kld"])
    assert not set(parts.fit) & set(parts.measured)
    assert score["held_out"]
    assert 0 < score["positions"] <= document["corpus"]["tokens"] - parts.fit.positions - parts.measured.positions


def test_both_stages_resume_to_the_same_result_and_leave_no_observations(model, tmp_path, monkeypatch):
    whole = experts(model)
    (tmp_path / "out").rename(tmp_path / "whole")
    observe, save, batches = observing.observe, Store.save, []

    def stopping(*arguments):
        batches.append(1)
        for block, observed in enumerate(observe(*arguments)):
            if (len(batches), block) == (3, 2):
                raise KeyboardInterrupt
            yield observed

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(worth_module, "windows_per_batch", lambda *_, **__: 2)
    monkeypatch.setattr(observing, "observe", stopping)
    assert ablate("experts", "-m", model, "-o", "out", *OPTIONS).exit_code == 130
    with monkeypatch.context() as patch:
        patch.setattr(Store, "save", save_and_stop)
        assert ablate("experts", "-m", model, "-o", "out", *OPTIONS).exit_code == 130
    assert "unfinished" in (tmp_path / "out/report.html").read_text()

    assert experts(model) == whole
    assert len(batches) == 1 + -(-whole["protocol"]["fit_positions"] // 128), "only the stopped batch is done again"
    assert not (tmp_path / "out/observations").exists()
    count = len(batches)
    by_use = ablation.run_experts(model, out="out", keep=2, rank_by="frequency", **KEYWORDS)
    assert (len(batches), list(by_use["kept"])) == (count, [2])
    for block in by_use.attrs["rankings"]:
        assert np.all(np.diff(np.take(block["share"], block["ranking"])) <= 0)
    assert surgery.remove(model, [], "child.gguf", keep_experts=2, evidence=by_use.attrs["path"]).path.exists()


def test_a_small_path_has_an_equal_say_and_its_own_kld(model, tmp_path):
    corpus_file(tmp_path / "text.txt", 8000)
    (tmp_path / "digits.txt").write_text(" ".join(map(str, range(1000, 1140))))
    windows = Study(model, None, Settings(**KEYWORDS | {"corpus": ["text.txt", "digits.txt"]})).windows
    parts = divide(windows, None, None)
    weights = [weight * len(window.ids) for weight, window in zip(parts.weights, parts.fit, strict=True)]
    document = experts(model, "--corpus", "digits.txt", "--keep", 3)

    assert [window.source for window in divide(windows, 250, None).fit][:4] == [0, 1, 0, 1]
    assert np.bincount([window.source for window in parts.fit], weights) == pytest.approx([1, 1])
    assert [part["name"] for part in document["rows"][0]["by_source"]] == ["text.txt", "digits.txt"]
    assert "KLD on each path" in (tmp_path / "out/report.html").read_text()


def test_an_expert_that_no_token_uses_is_named_and_goes_first(tiny, tmp_path):
    router = np.random.default_rng(0).normal(size=(4, 64))
    router[1:] = router[1]  # a tie goes to the lower expert, so the last is never among the best two
    model = tiny("granitemoe", tensors={"blk.2.ffn_gate_inp.weight": router})
    document = experts(model, "--positions", 256)
    page = (report := tmp_path / "out/report.html").read_text()
    report.unlink()
    run("ablate", "report", "out")

    assert document["unreached"] == ["expert:2.3"]
    assert "never reached 1 of the experts (expert:2.3)" in document["warnings"][-1]
    assert document["rankings"][2]["ranking"][-1] == 3
    assert 'class="never" title="expert:2.3, rank 4' in page
    assert report.read_text() == page


def test_python_callers_get_the_same_checks(model):
    for function, options, message in (
        (ablation.run_experts, {"keep": [2.5]}, "whole number"),
        (ablation.run_experts, {"rank_by": "size"}, "one of error, reap, frequency"),
        (ablation.run_experts, {"kept": 2}, "Did you mean keep"),
        (ablation.run_imatrix, {"overwrite": "no"}, "True or False"),
    ):
        with pytest.raises(SurgeryError, match=message):
            function(model, **options, **KEYWORDS)


def test_the_default_ladder_goes_down_to_half(tiny):
    assert default_counts(network_of(wider(tiny, "qwen3moe", 32, 8, blocks=1)).anatomy) == [30, 28, 24, 20, 16]


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("llama", (), "has no experts"),
        ("llama", ("--keep", 2), "has no experts"),
        ("granitemoe", ("--keep", "3,4"), "Keep from 2 to 3"),
        ("granitemoe", ("--keep", 1), "Keep from 2 to 3"),
        ("granitemoe", ("--keep", "50%"), "numbers of experts"),
        ("granitemoe", ("--positions", 2000), "Give more text"),
        ("granitemoe", ("--fit-positions", 2000), "--fit-positions"),
        ("granitemoe", ("--memory", "1M"), "Raise --memory"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny, tmp_path, variant, options, message):
    result = ablate("experts", "-m", tiny(variant), *OPTIONS, *options)

    assert (result.exit_code, message in result.stderr) == (1, True), result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_a_text_of_one_window_and_a_model_that_overflows_are_refused(tiny, model, text):
    broken = tiny("granitemoe", tensors={"blk.1.attn_v.weight": np.full((32, 64), np.nan)})
    assert "not finite by block 1" in ablate("experts", "-m", broken, *OPTIONS).stderr
    text.write_text("Hello.")
    assert "too few for 2 separate windows" in ablate("experts", "-m", model, *OPTIONS).stderr
