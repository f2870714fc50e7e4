"""A fit gives up nothing that its proof cannot see, and claims no more than that proof shows."""

from types import SimpleNamespace

import numpy as np
import pytest

import ablation
import surgery
from ablation.fit import choosing, levers
from ablation.fit.long_context import score_at_length
from ablation.probes import recall
from ablation.report.fit import shares
from surgery.model_file import ModelFile
from tests.support.fitting import QUICK, SHORT, budget_for, fit, refusal, scaled, size_at, states, tensors_of
from tests.support.sweeps import ablate, corpus_file
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def idle_experts(tmp_path_factory):
    """The last four of its eight experts tie with the first four, which win."""
    folder, keys = tmp_path_factory.mktemp("idle"), {"expert_count": 4, "expert_used_count": 1}
    used = tensors_of(tiny_model(folder / "used.gguf", "qwen3moe", keys=keys, blocks=2))
    doubled = {name: np.concatenate([data] * 2) for name, data in used.items() if "_exps" in name or "gate_inp" in name}
    return tiny_model(folder / "idle.gguf", "qwen3moe", keys=keys | {"expert_count": 8}, tensors=doubled, blocks=2)


def test_experts_that_the_text_never_reaches_stay_and_are_named(idle_experts, corpus, tmp_path):
    document = fit(idle_experts, tmp_path / "m.gguf", corpus, "--file-size", size_at(idle_experts, 4.8), *QUICK)
    (file,) = document["files"]

    assert file["experts_kept"] is None
    assert {states(file)[lever] for lever in ("experts", "cuts", "repairs")} == {"switched off"}
    assert any("never reached" in warning and "expert:0.4" in warning for warning in document["warnings"])


def test_even_when_named_they_do_not_go_for_a_gain_of_nothing(idle_experts, corpus, tmp_path):
    options = ["--file-size", size_at(idle_experts, 20), "--with", "experts", *QUICK]
    (file,) = fit(idle_experts, tmp_path / "m.gguf", corpus, *options)["files"]
    assert (file["experts_kept"], states(file)["experts"]) == (None, "does not pay")


def test_a_size_that_only_fewer_experts_reach_says_so(idle_experts, corpus, tmp_path):
    assert "--with experts" in refusal(idle_experts, tmp_path, corpus, "--file-size", size_at(idle_experts, 4), *QUICK)


def test_a_cut_that_gains_but_loses_recall_is_not_made(corpus, tmp_path, monkeypatch):
    parent = scaled(tmp_path / "p.gguf", "llama", {"blk.2.ffn_down.weight": 1e-3, "blk.2.attn_output.weight": 1e-3})
    monkeypatch.setattr(recall, "is_lost", lambda _: True)  # a random model recalls nothing to begin with

    options = ["--file-size", size_at(parent, 5), "--with", "cuts", *QUICK]
    (file,) = fit(parent, tmp_path / "m.gguf", corpus, *options)["files"]

    assert not file["cuts"] and "recalls less" in file["levers"][2]["note"]


def test_a_gain_that_chance_could_give_is_no_gain():
    windows = [SimpleNamespace(ids=range(10))] * 4

    def low(ours, theirs):
        scores = ({"row": {"kld": sum(klds) / 40}, "by_window": klds} for klds in (ours, theirs))
        return choosing._gain(*scores, windows)[1]

    assert low([1, 2, 3, 4], [3, 1, 5, 3]) < 0 < low([1, 2, 3, 4], [1.5, 2.4, 3.6, 4.5])


@pytest.fixture
def tight_budget(tiny, corpus, tmp_path):
    """It has room for a q8_0 cache of 2,048 tokens, and for better types with q4_0."""
    parent = tiny(width=128, blocks=2, keys={"context_length": 4096})
    budget = budget_for(parent, size_at(parent, 4.6), 2048, "q8_0")
    return parent, tmp_path / "m.gguf", corpus, "--budget", budget, "--kv-ctx", "2k", *QUICK


def test_a_cache_is_priced_and_proved_at_the_context_that_it_is_for(tight_budget, monkeypatch):
    seen = {}

    def watched(inputs, structure, work):
        seen[structure.kv_type] = score = score_at_length(inputs, structure, work)
        return score

    monkeypatch.setattr(levers, "score_at_length", watched)
    (file,) = fit(*tight_budget)["files"]

    assert [score["ctx"] for score in seen.values()] == [2048] * 2 == [file["held_out"]["recall"]["ctx"]] * 2
    assert 0 < 10 * seen["q8_0"]["kld_high"] < seen["q4_0"]["kld_high"]
    assert "in up to 2,048 tokens" in next(one["note"] for one in file["levers"] if one["lever"] == "cache")


def test_a_cache_that_loses_recall_is_barred(tight_budget, monkeypatch):
    monkeypatch.setattr(recall, "is_lost", lambda _: True)
    parent, out, corpus, *options = tight_budget

    result = ablate("fit", "-m", parent, "-o", out, "--corpus", corpus, *options)

    assert result.exit_code == 1 and "recalls less in a text of 2,048 tokens" in result.stderr and not out.exists()


@pytest.mark.parametrize(("pairs", "lost"), [([(3, 0), (3, 0)], True), ([(5, 0)], False), ([(0, 9)], False)])
def test_recall_is_lost_by_the_trials_of_all_distances_together(pairs, lost):
    parts = [{"only_parent_right": parent, "only_child_right": child} for parent, child in pairs]
    assert recall.is_lost({"by_distance": parts}) is lost


def test_the_child_of_a_quantised_parent_gets_no_pass_and_is_told_what_to_download(tiny, corpus, tmp_path):
    keys = {"general.source.repo_url": "https://huggingface.co/owner/original"}
    parent, options = tiny(blocks=2, tensor_type="Q8_0", keys=keys), ["--max-kld", 1, "--min-margin-top1", 0, *SHORT]

    document = fit(parent, tmp_path / "m.gguf", corpus, "--file-size", size_at(tiny(blocks=2), 6), *options)

    measured = document["files"][0]["held_out"]
    assert measured["llama_cpp"]["passes"] and not measured["passes"]
    assert document["presets"] and not any(preset["passes"] for preset in document["presets"])
    assert surgery.read_envelope(tmp_path / "m.gguf").failed_checks == ("original_reference",)
    assert "Download hf:owner/original" in " ".join(document["warnings"])


def test_text_that_chose_the_parents_cuts_is_not_held_out_from_its_child(tiny, corpus, tmp_path):
    original = tiny()
    evidence = ablation.run_map(original, out=tmp_path / "map", corpus=corpus, ctx=64, kinds="block", exhaustive=True)
    parent = surgery.remove(original, "block:2", tmp_path / "cut.gguf", form="stock", evidence=evidence.attrs["path"])
    options = ["--file-size", "1G", "--without", "types", "--reference", original, *QUICK]

    (seen,) = fit(parent.path, tmp_path / "a.gguf", corpus, *options)["files"]
    other = tmp_path / "other.txt"
    other.write_text(corpus_file(other, 20_000).read_text("utf-8")[10_000:], "utf-8")
    (unseen,) = fit(parent.path, tmp_path / "b.gguf", other, *options)["files"]

    assert not seen["held_out"]["held_out"] and unseen["held_out"]["held_out"]
    assert "that are not held out" in (tmp_path / "a-fit" / "report.html").read_text("utf-8")


def test_a_corpus_that_holds_one_text_three_times_gives_a_proof_that_score_calls_held_out(tiny, corpus, tmp_path):
    parent, thrice = tiny(blocks=2), tmp_path / "thrice.txt"
    thrice.write_text(corpus.read_text("utf-8") * 3, "utf-8")
    options = ["--file-size", "1G", "--without", "types", "--ctx", 64, "--no-presets"]

    (file,) = fit(parent, tmp_path / "m.gguf", thrice, *options)["files"]
    scored = ablation.run_score(tmp_path / "m.gguf", parent, corpus=corpus, ctx=64, recall_ctx=0)

    assert file["held_out"]["held_out"] and scored["held_out"]
    assert scored["positions"] > 0.7 * file["held_out"]["positions"]


def test_the_terminal_gives_the_reports_shares(tiny, corpus, tmp_path):
    parent = tiny(blocks=2)
    words = ["-m", parent, "-o", tmp_path / "m.gguf", "--corpus", corpus, "--file-size", size_at(parent, 6), *QUICK]
    shown = ablate("fit", *words, "--types", "Q4_0,Q8_0", "-v").stdout

    matrices = [tensor for tensor in ModelFile.open(tmp_path / "m.gguf").tensors.values() if len(tensor.shape) > 1]
    share = sum(np.prod(t.shape) for t in matrices if t.type.name == "Q8_0") / sum(np.prod(t.shape) for t in matrices)
    assert 0 < share < 1 and shares([{"type": "Q8_0", "bytes": 34}, {"type": "Q4_0", "bytes": 18}])["Q8_0"] == 0.5
    assert f"Q8_0 {share:.1%}" in shown and f"Q8_0 {share:.1%}" in (tmp_path / "m-fit/report.html").read_text("utf-8")


def test_a_chat_template_that_cannot_run_does_not_stop_a_fit_on_the_default_corpus(tiny, tmp_path):
    parent = tiny(blocks=2, keys={"tokenizer.chat_template": "a-name-that-nobody-knows"})
    options = {"ctx": 64, "positions": 64, "fit_positions": 256, "presets": False, "without": "types"}
    assert ablation.run_fit(parent, tmp_path / "m.gguf", file_size="1G", **options)["files"][0]["held_out"]
