"""`ablate fit` as a user runs it, on tiny models."""

import json
import re
import shutil
from collections import namedtuple

import gguf
import numpy as np
import pytest

import ablation
import engine
import surgery
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache, cache_bytes
from surgery.model_file import ModelFile
from surgery.provenance.replay import replay
from testkit import llama_cpp
from tests.support.commands import run
from tests.support.fitting import QUICK, SHORT, budget_for, fit, refusal, scaled, size_at, states
from tests.support.sweeps import ablate, corpus_file
from tests.support.tiny import TOKENS, tiny_model

Ladder = namedtuple("Ladder", "parent folder sizes document paths")


@pytest.fixture(scope="module")
def ladder(tmp_path_factory, corpus):
    """Two sizes of a model that takes K types, and whose second MLP barely matters."""
    folder = tmp_path_factory.mktemp("ladder")
    parent = scaled(folder / "parent.gguf", "llama", {"blk.1.ffn_down.weight": 0.1}, width=256, blocks=3)
    sizes = [size_at(parent, 4.2), size_at(parent, 5.6)]
    options = [word for size in sizes for word in ("--file-size", size)]
    document = fit(
        parent,
        folder / "m.gguf",
        corpus,
        *options,
        *SHORT,
        "--types",
        "q3_k,Q4_K,Q5_K,Q6_K,IQ4_XS",
    )
    return Ladder(parent, folder, sizes, document, [folder / file["output"]["name"] for file in document["files"]])


def test_each_file_fills_its_size_and_no_more(ladder):
    for size, path, file in zip(ladder.sizes, ladder.paths, ladder.document["files"], strict=True):
        assert 0.99 * size <= path.stat().st_size == file["bytes"] <= size
        assert file["command"][:3] == ["llama-server", "-m", path.name]
    assert not list(ladder.folder.glob("m-fit/work*")) and (ladder.folder / "m-fit" / "report.html").exists()


def test_it_beats_every_preset_that_is_no_larger(ladder):
    pairs = [(f, p) for f in ladder.document["files"] for p in ladder.document["presets"] if p["bytes"] <= f["bytes"]]
    assert pairs and all(file["held_out"]["kld"] < preset["kld"] for file, preset in pairs)


def test_a_preset_is_llama_quantizes_own_file(ladder, corpus, tmp_path):
    """Its imatrix is of other windows of the text, so the KLD is only close."""
    preset, text = ladder.document["presets"][-1], ["--corpus", str(corpus), "--ctx", "64"]
    run("ablate", "imatrix", "-m", str(ladder.parent), "-o", str(tmp_path / "i.gguf"), *text)
    theirs = llama_cpp.quantize(
        ladder.parent, tmp_path / "q.gguf", preset["name"], "--imatrix", str(tmp_path / "i.gguf")
    )
    assert theirs.stat().st_size == pytest.approx(preset["bytes"], abs=1024)
    scored = ablation.run_score(theirs, ladder.parent, corpus=corpus, ctx=64, positions=1024, recall_ctx=0)
    assert scored["llama_cpp"]["kld"] == pytest.approx(preset["kld"], rel=0.3)


def test_bits_go_where_they_matter(ladder):
    tensors = {tensor["name"]: tensor for tensor in ladder.document["files"][1]["tensors"]}
    assert tensors["blk.1.ffn_up.weight"]["bytes"] < 0.8 * tensors["blk.0.ffn_up.weight"]["bytes"]
    assert {tensor["type"] for tensor in tensors.values()} <= {"Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"}


def test_llama_cpp_runs_it_and_the_rest_keeps_its_bytes(ladder):
    np.testing.assert_allclose(
        llama_cpp.logits(ladder.paths[0], TOKENS), engine.load(ladder.paths[0]).logits(TOKENS), atol=1e-3
    )
    parent, child = ModelFile.open(ladder.parent), ModelFile.open(ladder.paths[0])
    for name in (name for name in parent.tensors if "norm" in name):
        np.testing.assert_array_equal(child.data(name), parent.data(name))
    run("surgery", "verify", str(ladder.paths[0]), "--parent", str(ladder.parent))


def test_the_envelope_is_held_out_and_a_later_score_leaves_the_used_text_out(ladder, corpus, tmp_path):
    measured = ladder.document["files"][0]["held_out"]
    assert measured["held_out"] and json.loads(ladder.paths[0].with_suffix(".gguf.envelope.json").read_bytes())[
        "measurements"
    ] == [measured]
    for name in (ladder.paths[0].name, "SURGERY.json"):
        shutil.copy(ladder.folder / name, tmp_path)
    again = ablation.run_score(tmp_path / ladder.paths[0].name, ladder.parent, corpus=corpus, ctx=64, recall_ctx=0)
    assert again["held_out"] and again["positions"] <= again["corpus"]["tokens"] - 1024 - 256


def test_a_replay_gives_the_same_hash_but_only_from_the_same_text(ladder, corpus, tmp_path):
    words = [ladder.folder / "SURGERY.json", ladder.parent, tmp_path / "again.gguf"]
    with pytest.raises(surgery.SurgeryError, match=r"calibrated on corpus\.txt\. Give that text"):
        replay(*words, child=ladder.paths[0].name)
    with pytest.raises(surgery.SurgeryError, match="is not the text that this fit was calibrated on"):
        replay(*words, child=ladder.paths[0].name, corpus=[corpus_file(tmp_path / "other.txt", 900)])
    assert replay(*words, child=ladder.paths[0].name, corpus=[corpus]).path.read_bytes() == ladder.paths[0].read_bytes()


def test_the_plan_gives_llama_quantize_the_same_types(ladder, tmp_path):
    file = ladder.document["files"][0]
    listing = str(ladder.folder / "m-fit" / file["tensor_type_file"])
    theirs = ModelFile.open(
        llama_cpp.quantize(ladder.parent, tmp_path / "q.gguf", "Q8_0", "--tensor-type-file", listing)
    )
    assert {t["name"]: t["type"] for t in file["tensors"]}.items() <= {
        n: t.type.name for n, t in theirs.tensors.items()
    }.items()


def test_a_sublayer_that_does_nothing_is_cut_only_if_cuts_are_named(tmp_path, corpus):
    parent = scaled(tmp_path / "p.gguf", "llama", {"blk.2.ffn_down.weight": 1e-3, "blk.2.attn_output.weight": 1e-3})
    options = ["--file-size", size_at(parent, 5), *QUICK]
    (cut,) = fit(parent, tmp_path / "a.gguf", corpus, *options, "--with", "cuts")["files"]
    (whole,) = fit(parent, tmp_path / "b.gguf", corpus, *options)["files"]
    assert cut["cuts"] in (["block:2"], ["attn:2", "mlp:2"]) and not whole["cuts"]
    assert (states(cut)["cuts"], states(whole)["cuts"], states(cut)["experts"]) == (
        "used",
        "switched off",
        "not applicable",
    )
    assert cut["held_out"]["kld"] < whole["held_out"]["kld"]
    np.testing.assert_allclose(
        llama_cpp.logits(tmp_path / "a.gguf", TOKENS), engine.load(tmp_path / "a.gguf").logits(TOKENS), atol=1e-3
    )


def test_a_repair_is_used_where_it_pays_and_replays(tmp_path, corpus):
    """With large keys like its queries, attention 1 reads only its own token, and so is linear."""
    keys = np.eye(64, dtype=np.float32)[:32] * 30
    queries = np.repeat(keys.reshape(2, 16, 64), 2, 0).reshape(64, 64)
    tensors = {"blk.1.attn_q.weight": queries, "blk.1.attn_k.weight": keys}
    tensors["blk.1.attn_output.weight"] = np.random.default_rng(0).normal(0, 0.02, (64, 64))
    parent = tiny_model(tmp_path / "p.gguf", blocks=3, tensors=tensors)
    options = [
        "--budget",
        budget_for(parent, size_at(parent, 4.6), 256),
        "--without",
        "cache",
        "--with",
        "repairs",
    ]
    (file,) = fit(parent, tmp_path / "a.gguf", corpus, *options, *QUICK)["files"]
    assert (file["repaired"], states(file)["repairs"]) == ([1], "used")
    again = replay(tmp_path / "SURGERY.json", parent, tmp_path / "again.gguf", corpus=[corpus])
    assert again.sha256 == file["output"]["sha256"]


def test_experts_that_are_never_used_go_and_those_that_are_stay(tmp_path, corpus):
    keys, options = {"expert_count": 8, "expert_used_count": 1}, {"blocks": 2}
    used = tiny_model(tmp_path / "used.gguf", "qwen3moe", keys=keys | {"expert_count": 4}, **options)
    rows = {
        t.name: np.array(t.data) for t in gguf.GGUFReader(used).tensors if "_exps" in t.name or "gate_inp" in t.name
    }
    # Each of these has the same score as an earlier one, which wins the tie.
    doubled = {name: np.concatenate([data, data]) for name, data in rows.items()}
    idle = tiny_model(tmp_path / "idle.gguf", "qwen3moe", keys=keys, tensors=doubled, **options)
    named = ["--with", "experts", "--positions", 1024]  # on fewer, one tipped route widens the gain's interval to zero
    (kept,) = fit(used, tmp_path / "a.gguf", corpus, "--file-size", size_at(used, 8), *QUICK, *named)["files"]
    (sliced,) = fit(idle, tmp_path / "b.gguf", corpus, "--file-size", size_at(idle, 4.8), *QUICK, *named)["files"]
    assert (kept["experts_kept"], states(kept)["experts"]) == (None, "does not pay")
    assert sliced["experts_kept"] < 8 and states(sliced)["experts"] == "used"
    assert any("never reached" in warning and "b.gguf lacks them" in warning for warning in sliced["warnings"])
    run("surgery", "verify", str(tmp_path / "b.gguf"), "--parent", str(idle))


def test_a_budget_counts_all_that_its_command_takes(tiny, tmp_path, corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent = tiny(width=128, blocks=2, keys={"context_length": 4096})
    budget = budget_for(parent, size_at(parent, 4.6), 4096)
    options = ["--corpus", corpus, "--budget", budget, "--kv-ctx", 4000, "--recall-ctx", 256, *QUICK]

    *_, memory, command = ablate("fit", "-m", parent, *options).stdout.splitlines()

    (file,) = json.loads((tmp_path / "llama-fitted-fit" / "fit.json").read_bytes())["files"]
    assert (file["kv_type"], file["held_out"]["protocol"]["kv_type"], states(file)["cache"]) == ("q8_0", "q8_0", "used")
    assert file["memory"]["weights"] == (tmp_path / "llama-fitted.gguf").stat().st_size
    assert sum(file["memory"].values()) <= budget and "q8_0 cache" in memory and "margin" in memory
    shared, bounds = "-c 4000 -np 1 -b 64 -ub 64 -fa on", "--no-repack --cache-ram 0 --ctx-checkpoints 4"
    assert command == f"llama-server -m llama-fitted.gguf {shared} {bounds} -ctk q8_0 -ctv q8_0"
    theirs = llama_cpp.buffers("llama-fitted.gguf", f"{shared} -ctk q8_0 -ctv q8_0".split())
    assert file["cache_bytes"] == pytest.approx(theirs["cache"], rel=0.01)
    assert file["memory"]["compute"] >= theirs["compute"]


def test_a_budget_that_is_too_small_names_the_least_and_the_context_that_fits(tiny, tmp_path, corpus):
    parent, options = tiny(blocks=2, keys={"context_length": 1 << 16}), ["--recall-ctx", 0, *QUICK]
    said = refusal(parent, tmp_path, corpus, "--budget", "48M", "--kv-ctx", "64k", *options)
    least, context = map(int, re.search(r"reached is (\d+) bytes.*lower --kv-ctx to (\d+)", said).groups())

    for budget, tokens in ((least - 1, "64k"), ("48M", context + 256)):
        assert "cannot be fitted" in refusal(parent, tmp_path, corpus, "--budget", budget, "--kv-ctx", tokens, *options)
    for name, budget, tokens in (("a.gguf", least, "64k"), ("b.gguf", 48 << 20, context)):
        (file,) = fit(parent, tmp_path / name, corpus, "--budget", budget, "--kv-ctx", tokens, *options)["files"]
        assert sum(file["memory"].values()) <= budget


def test_a_window_cache_counts_the_batch_that_llama_cpp_adds(tiny):
    anatomy = Anatomy.of(ModelFile.open(tiny("gemma3")))
    one_block = KvCache(1).size(anatomy.blocks[:1])
    assert cache_bytes(anatomy, KvCache(4096, "window")) == one_block * (4096 + 6 * 768)


def test_with_no_size_it_is_the_smallest_under_the_bar(tiny, tmp_path, corpus):
    parent, loose = tiny(blocks=2), ["--min-margin-top1", 0.5, *QUICK, "--without", "cuts"]
    (file,) = fit(parent, tmp_path / "a.gguf", corpus, "--max-kld", 0.01, *loose)["files"]
    (stricter,) = fit(parent, tmp_path / "b.gguf", corpus, "--max-kld", 0.001, *loose)["files"]
    assert file["bytes"] < stricter["bytes"] and file["held_out"]["passes"]
    assert file["race"][-1]["won"] and file["race"][-1]["kld"] > 0.4 * 0.01, "it is far larger than the bar needs"


def test_the_least_size_is_named_and_can_be_reached(tiny, tmp_path, corpus):
    parent = tiny("granitemoe", blocks=2)
    least = int(re.search(r"reached is (\d+) bytes", refusal(parent, tmp_path, corpus, "--file-size", "1K", *QUICK))[1])
    assert "cannot be fitted" in refusal(parent, tmp_path, corpus, "--file-size", least - 1, *QUICK)
    assert fit(parent, tmp_path / "m.gguf", corpus, "--file-size", least, *QUICK)["files"][0]["bytes"] <= least


def test_a_parent_that_fits_is_left_as_it_is(tiny, tmp_path, corpus):
    parent = tiny(blocks=2, tensor_type="Q8_0")
    document = fit(parent, tmp_path / "m.gguf", corpus, "--file-size", "1G", *QUICK)
    assert document["files"][0]["held_out"]["kld"] == 0
    assert [words in " ".join(document["warnings"]) for words in ("already quantised", "parent's own tensors")] == [
        True
    ] * 2


def test_without_types_only_the_other_levers_act(tiny, tmp_path, corpus):
    parent = tiny(width=128, blocks=2, keys={"context_length": 4096})
    budget = budget_for(parent, parent.stat().st_size + 1024, 4096, "q8_0")
    (file,) = fit(parent, tmp_path / "m.gguf", corpus, "--budget", budget, "--without", "types", *QUICK)["files"]
    assert (file["kv_type"], states(file)["types"]) == ("q8_0", "switched off")
    assert not any(tensor["changed"] for tensor in file["tensors"])


def test_a_reference_takes_the_place_of_a_quantised_parent(tiny, tmp_path, corpus):
    original, parent = tiny(blocks=2), tiny(blocks=2, tensor_type="Q5_0")
    options = ["--file-size", size_at(original, 5.2), *QUICK, "--without", "cuts"]
    alone, against = (
        fit(parent, tmp_path / f"{len(more)}.gguf", corpus, *options, *more) for more in ([], ["--reference", original])
    )
    assert "already quantised" not in " ".join(against["warnings"])
    assert against["files"][0]["held_out"]["reference"]["sha256"] == ModelFile.open(original).sha256()
    assert against["files"][0]["held_out"]["kld"] > 1.2 * alone["files"][0]["held_out"]["kld"]


@pytest.mark.parametrize("variant", ["gemma4", "gemma4-e", "gpt2", "qwen35moe-mtp", "deepseek2", "gpt-oss"])
def test_other_families_fit(tiny, tmp_path, variant):
    """On the default corpus, from Python."""
    parent = tiny(variant)
    options = {"ctx": 64, "positions": 64, "fit_positions": 256, "presets": False, "types": "Q4_0,Q8_0"}
    (file,) = ablation.run_fit(parent, tmp_path / "m.gguf", file_size=size_at(parent, 8), **options)["files"]
    assert [part["name"] for part in file["held_out"]["by_source"]] == ["prose", "code", "chat", "languages", "maths"]
    assert file["bytes"] <= size_at(parent, 8) and file["held_out"]["kld"] < 0.1
    child = Anatomy.of(ModelFile.open(tmp_path / "m.gguf"))
    assert file["cache_bytes"] == child.kv_bytes(256) + child.state_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--file-size", "Q4_K_XL"], "nor a preset of llama-quantize"),
        (["--file-size", "Q4_K_M,"], "is not a size"),
        (["--file-size", "0bpw"], "out of range"),
        (["--file-size", "2bpw"], "cannot be fitted to 2bpw, in"),
        (["--ladder", "--without", "types"], "has no rung"),
        (["--file-size", "big"], "is not a size"),
        (["--file-size", "0"], "is not a size"),
        (["--types", "Q4_K_M"], "'Q4_K_M' is none"),
        (["--types", "Q4_K"], "multiple of 256"),
        (["--without", "heads"], "--without"),
        (["--with", "heads"], "--with"),
        (["--with", "repairs", "--without", "cuts"], "which --without rules out"),
        (["--budget", "20M"], "with its cache and buffers at a context of 256"),
        (["--fit-positions", "100000"], "lower --fit-positions"),
        (["--positions", "100000"], "lower --positions"),
        (["--memory", "64K"], "Raise --memory"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny, tmp_path, corpus, options, message):
    assert message in refusal(tiny(), tmp_path, corpus, "--ctx", 64, *options)


def test_too_little_text_a_full_disk_and_a_taken_name_are_refused(tiny, tmp_path, corpus, monkeypatch):
    assert "Give more text" in refusal(tiny(), tmp_path, corpus_file(tmp_path / "short.txt", 300), "--ctx", 64)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1 << 30, 0, 1 << 16))
        assert "not enough free space" in refusal(tiny(), tmp_path, corpus, "--ctx", 64)
    (tmp_path / "out.gguf").write_text("mine")
    assert "already exists" in refusal(tiny(), tmp_path, corpus, "--ctx", 64)
