import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import log_softmax

import engine
from ablation.cli import main
from ablation.measuring import verdict
from ablation.measuring.mapping import Mapper
from ablation.measuring.options import MapOptions, ScoreOptions
from ablation.measuring.scoring import score
from ablation.study import Settings, Study
from surgery.provenance import find_record
from surgery.provenance.envelope import read_envelope, sidecar_path
from surgery.provenance.removal import remove
from surgery.support.errors import SurgeryError
from tests.support.sweeps import corpus_file, damped_model
from tests.support.tiny import WINDOW


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_file(tmp_path_factory.mktemp("corpus") / "text.txt", 4000)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return damped_model(tmp_path_factory.mktemp("graded") / "parent.gguf", blocks=3)


def settings(corpus, **changes):
    usual = {"corpus": corpus, "ctx": 64, "positions": 512, "device": "cpu", "max_kld": 5, "min_margin_top1": 0}
    return usual | changes


def mapped_child(parent, corpus, folder, cut="attn:1", form="declared", **changes):
    """A child whose record says which text its cut was chosen on."""
    kind, block = cut.split(":")
    options = MapOptions(
        parent, out=folder / f"map-{block}", kinds=[kind], blocks=[int(block)], **settings(corpus, **changes)
    )
    Mapper(options).run()
    return remove(parent, cut, folder / f"child-{block}.gguf", form=form, evidence=folder / f"map-{block}").path


def scored(child, parent, corpus, **changes):
    _, envelope = score(ScoreOptions(child, parent, recall_ctx=0, **settings(corpus, **changes)))
    return envelope["measurements"][0]


@pytest.fixture
def child(parent, corpus, tmp_path):
    return mapped_child(parent, corpus, tmp_path)


@pytest.fixture
def few_positions_certify(monkeypatch):
    monkeypatch.setattr(verdict, "CERTIFYING_POSITIONS", 512)


def test_every_figure_is_that_of_the_logits_on_the_text_that_the_map_did_not_see(child, parent, corpus):
    measured = scored(child, parent, corpus)
    windows = Study(parent, None, Settings(**settings(corpus))).windows[8:16]
    ids = np.array([window.ids for window in windows])
    p, q = (
        log_softmax([model.logits(row).astype(float) for row in ids], 2)
        for model in (engine.load(parent, "cpu"), engine.load(child, "cpu"))
    )
    kld = (np.exp(p) * (p - q)).sum(2)
    expected = {"kld": kld.mean(), "kld_median": np.median(kld), "kld_p99": np.quantile(kld, 0.99)}
    for prefix, logprobs in (("parent_", p[:, :-1]), ("", q[:, :-1])):
        expected[f"{prefix}perplexity"] = np.exp(-np.take_along_axis(logprobs, ids[:, 1:, None], 2).mean())
        expected[f"{prefix}accuracy"] = (logprobs.argmax(2) == ids[:, 1:]).mean()

    assert measured["held_out"]
    assert {name: measured[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert [measured["kld_max"], measured["passages"][0]["kld"]] == pytest.approx([kld.max()] * 2, rel=1e-4)
    assert sum(part["positions"] for part in measured["kld_by_position"]) == 512
    for part in measured["kld_by_position"]:
        assert part["kld"] == pytest.approx(kld[:, part["first"] : part["last"] + 1].mean(), rel=1e-4)


def test_the_text_of_every_earlier_surgery_is_left_out(child, parent, corpus, tmp_path):
    grandchild = mapped_child(child, corpus, tmp_path, "attn:2", seed=1)
    used = {
        w.span
        for seed in (0, 1)
        for w in Study(parent, None, Settings(**settings(corpus, seed=seed))).windows.take(512)
    }
    unused = [window for window in Study(parent, None, Settings(**settings(corpus))).windows if window.span not in used]

    measured = scored(grandchild, parent, corpus, positions=None)

    assert measured["held_out"]
    assert 0.9 <= measured["positions"] / sum(len(window.ids) for window in unused) <= 1  # it errs on the safe side


def test_it_is_certified_only_on_enough_held_out_positions(child, parent, corpus, monkeypatch):
    assert scored(child, parent, corpus)["not_certified_because"] == ["it was scored on fewer than 20,000 positions"]
    assert read_envelope(child).verdict == "experimental"
    monkeypatch.setattr(verdict, "CERTIFYING_POSITIONS", 512)
    assert scored(child, parent, corpus)["verdict"] == read_envelope(child).verdict == "certified"


@pytest.mark.usefixtures("few_positions_certify")
@pytest.mark.parametrize(("positions", "reason"), [(0, "no record says"), (None, "all of the corpus was used")])
def test_text_that_may_have_been_seen_is_scored_but_never_certifies(parent, corpus, tmp_path, positions, reason):
    if positions == 0:
        child = remove(parent, "attn:1", tmp_path / "child.gguf").path
    else:
        child = mapped_child(parent, corpus, tmp_path, positions=None)

    measured = scored(child, parent, corpus)

    assert (measured["held_out"], measured["passes"], measured["verdict"]) == (False, True, "experimental")
    assert reason in measured["not_certified_because"][0]


@pytest.mark.usefixtures("few_positions_certify")
def test_the_intervals_must_clear_the_bar_and_a_miss_still_loads(child, parent, corpus):
    row = scored(child, parent, corpus)

    for bar, reason, checks in [
        ({"max_kld": (row["kld"] + row["kld_high"]) / 2}, "intervals", ["pass", "pass"]),
        ({"max_kld": row["kld"] * 0.99}, "misses the bar", ["fail", "pass"]),
    ]:
        (found,) = scored(child, parent, corpus, **bar)["not_certified_because"]
        envelope = read_envelope(child)
        assert reason in found
        assert (envelope.verdict, envelope.blocks_load) == ("experimental", False)
        assert list(envelope.document["quality"]["checks"].values()) == checks


@pytest.mark.usefixtures("few_positions_certify")
def test_the_margin_is_held_to_its_interval_too(tiny, corpus, tmp_path):
    child = mapped_child(tiny(), corpus, tmp_path)
    row = scored(child, tiny(), corpus)

    between = scored(child, tiny(), corpus, min_margin_top1=(row["margin_top1"] + row["margin_top1_low"]) / 2)
    above = scored(child, tiny(), corpus, min_margin_top1=row["margin_top1"] + 1e-6)

    assert (between["passes"], above["passes"]) == (True, False)
    assert [m["verdict"] for m in (row, between, above)] == ["certified", "experimental", "experimental"]
    assert read_envelope(child).failed_checks == ("margin_top1",)


@pytest.mark.usefixtures("few_positions_certify")
@pytest.mark.parametrize(
    ("cut", "form", "ctx", "verdict"),
    [
        ("attn:2", "declared", WINDOW, "experimental"),
        ("attn:2", "zeroed", WINDOW, "experimental"),
        ("attn:2", "stock", WINDOW, "experimental"),
        ("attn:2", "declared", 4 * WINDOW, "certified"),
        ("attn:1", "declared", WINDOW, "certified"),
        ("mlp:2", "declared", WINDOW, "certified"),
    ],
)
def test_a_global_attention_is_not_certified_within_the_sliding_window(tiny, corpus, tmp_path, cut, form, ctx, verdict):
    child = mapped_child(tiny("gemma4"), corpus, tmp_path, cut, form, ctx=ctx, positions=32)

    assert scored(child, tiny("gemma4"), corpus, ctx=ctx)["verdict"] == verdict


def test_a_child_that_gives_nan_is_outside_the_envelope(tiny, corpus, tmp_path):
    broken = tiny(tensors={"blk.1.ffn_norm.weight": np.full(64, np.nan, np.float32)})
    child = shutil.copy(broken, tmp_path / "child.gguf")
    arguments = ["score", "-m", child, "--reference", tiny(), "--corpus", corpus, "--positions", 256, "--device", "cpu"]

    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    assert "outside-envelope" in result.stdout
    with pytest.raises(SurgeryError, match="unfit to run"):
        engine.load(child, "cpu")
    with pytest.raises(SurgeryError, match="nothing can be measured against it"):
        scored(shutil.copy(tiny(), tmp_path / "sound.gguf"), broken, corpus)


def test_one_envelope_keeps_a_measurement_for_each_reference_text_and_protocol(child, parent, corpus, tiny, tmp_path):
    other_text = corpus_file(tmp_path / "other.txt", 3000)
    for reference, text, changes in [
        (parent, corpus, {}),
        (parent, corpus, {"ctx": 32}),
        (parent, other_text, {}),
        (tiny(), corpus, {}),
        (parent, corpus, {"max_kld": 0}),
    ]:
        latest = scored(child, reference, text, **changes)

    envelope = read_envelope(child)
    kept = envelope.document["measurements"]
    assert len(kept) == 4
    assert kept[0] == latest | {"passages": []}
    assert envelope.document["runtime"]["version"] == f"gguf-surgery-{latest['runtime']['version']}"
    assert envelope.bar_met is False
    assert len(find_record(child, envelope.document["artifact"]["sha256"])["measurements"]) == 5


def test_another_programs_sidecar_is_set_aside(child, parent, corpus):
    theirs = json.dumps({"schema_version": "xyntetik.runner.envelope.v1", "verdict": "certified"})
    sidecar_path(child).write_text(theirs)

    scored(child, parent, corpus)

    assert Path(f"{sidecar_path(child)}.1.old").read_text() == theirs


def test_different_vocabularies_are_refused(tiny, corpus, tmp_path):
    tokens = list(engine.load(tiny(), "cpu").network.file.get("tokenizer.ggml.tokens"))
    tokens[65], tokens[66] = tokens[66], tokens[65]
    child = shutil.copy(tiny(keys={"tokenizer.ggml.tokens": tokens}), tmp_path / "child.gguf")

    with pytest.raises(SurgeryError, match="different vocabularies"):
        scored(child, tiny(), corpus)
    assert not sidecar_path(child).exists()


def test_the_command_shows_the_probe_and_the_task(child, parent, corpus, tmp_path):
    task = tmp_path / "quiz.jsonl"
    task.write_text('{"question": "2 + 2 =", "choices": ["3", "4"], "answer": 1}\n')
    arguments = ["score", "-m", child, "--reference", parent, "--corpus", corpus, "--task", task, "--device", "cpu"]

    result = CliRunner().invoke(main, [*map(str, arguments), "--ctx", "64", "--positions", "256"])

    assert "recall at 192 tokens" in result.stdout
    assert "quiz.jsonl" in result.stdout
    assert "not a capability benchmark" in result.stdout
