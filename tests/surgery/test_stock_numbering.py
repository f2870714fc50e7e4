"""Stock cuts of the families in which llama.cpp infers something from a block's number, or from their count."""

import json

import numpy as np
import pytest

import surgery
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.commands import run
from tests.support.sweeps import ablate, corpus_file
from tests.support.tiny import TOKENS

OLDER, NEWER = llama_cpp.BUILDS


def cut_exactly(parent, cuts, folder, ids=TOKENS, **options):
    """The stock child, which must give the zeroed form's very logits in the build that its record names, and later."""
    child = surgery.remove(parent, cuts, folder / "stock.gguf", form="stock", **options)
    zeroed = surgery.remove(parent, cuts, folder / "zeroed.gguf", form="zeroed").path
    for build in llama_cpp.BUILDS:
        found, expected = (llama_cpp.logits(path, ids, build=build) for path in (child.path, zeroed))
        if build >= child.record["llama_cpp_build"]:
            np.testing.assert_array_equal(found, expected)
        else:
            assert np.abs(found - expected).max() > 0.1, "the older build was said to be wrong"
    return child


@pytest.mark.parametrize(
    ("variant", "cuts", "deleted"),
    [
        ("gpt-oss", "block:1-2", 2),
        ("gpt-oss", "block:5", 1),
        ("gpt-oss", "block:2", 0),
        ("gpt-oss", "block:0-2", 2),
        ("gpt-oss", "block:1-5", 4),  # one block of each kind must stay
        ("gpt-oss", "mlp:1,block:2,attn:3", 2),
        ("gpt-oss", "mlp:1,attn:2", 0),
        ("gpt-oss", "mlp:4,attn:5", 1),
        ("smollm3", "block:2-5", 4),
        ("smollm3", "block:2", 0),
        ("smollm3", "block:7-8", 2),
        ("smollm3", "mlp:0,block:1-3,attn:4", 4),
        ("mistral3", "block:1,attn:2", 1),
        ("mistral3", "mlp:1,attn:2", 1),
        ("glm4moe", "block:0", 1),
        ("glm4moe-qk", "mlp:0,attn:1,mlp:3", 1),
        ("deepseek2", "block:0,attn:2", 1),
        ("deepseek2", "block:1-3", 3),
        ("deepseek2-old", "mlp:1,attn:2", 1),
        ("mistral4", "block:0,mlp:1,attn:2", 2),
    ],
)
def test_by_default_every_build_runs_the_cut(tiny, tmp_path, variant, cuts, deleted):
    record = cut_exactly(tiny(variant), cuts, tmp_path).record

    assert record["parent"]["blocks"] - record["child"]["blocks"] == deleted
    assert record["llama_cpp_build"] == OLDER


@pytest.mark.parametrize(
    ("variant", "cuts", "deleted", "build"),
    [
        ("gpt-oss", "block:2", 1, NEWER),
        ("gpt-oss", "mlp:1,attn:2", 1, NEWER),
        ("gpt-oss", "block:1,block:3,block:5", 2, NEWER),
        ("gpt-oss", "block:1-2", 2, OLDER),
        ("gemma3", "block:1", 1, NEWER),
        ("gemma3", "block:5", 0, OLDER),  # its only global block
        ("smollm3", "block:2", 0, OLDER),
    ],
)
def test_a_later_build_is_freer(tiny, tmp_path, variant, cuts, deleted, build):
    record = cut_exactly(tiny(variant), cuts, tmp_path, min_build=NEWER).record

    assert record["parent"]["blocks"] - record["child"]["blocks"] == deleted
    assert record["llama_cpp_build"] == build


@pytest.mark.parametrize(("blocks", "deleted"), [(62, 0), (63, 0), (64, 1)])
def test_no_build_lets_gemma3_reach_or_leave_62_blocks(tiny, blocks, deleted):
    parent = ModelFile.open(tiny("gemma3", blocks=blocks, width=32))

    assert len(plan(parent, "block:1", "stock", min_build=NEWER).origins) == blocks - deleted


def test_the_choice_is_offered_printed_recorded_and_replayed(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent = str(tiny("gpt-oss"))
    command = "remove", "-m", parent, "--sublayer", "block:2", "--form", "stock"

    cautious = " ".join(run("surgery", *command, "--dry-run").split())
    bold = " ".join(run("surgery", *command, "--min-build", str(NEWER), "-o", "child.gguf").split())
    run("surgery", "verify", "child.gguf", "--parent", parent)
    run("surgery", "replay", "SURGERY.json", "-m", parent, "-o", "again.gguf")

    assert "--min-build 11549" in cautious
    assert "build 9222 is the oldest known" in cautious
    assert "build 11549 is the oldest known" in bold
    assert "wrong results without a warning" in bold
    assert json.loads((tmp_path / "SURGERY.json").read_text())["surgeries"][0]["recipe"]["min_build"] == NEWER
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "child.gguf").read_bytes()
    with pytest.raises(SurgeryError, match="Add --form stock"):
        surgery.remove(parent, "block:2", min_build=NEWER)


def test_a_search_deletes_one_block_only_for_a_later_build(tiny, tmp_path):
    text, out = corpus_file(tmp_path / "text.txt", 1200), tmp_path / "child.gguf"
    options = "-m", tiny("gpt-oss"), "-o", out, "--form", "stock", "--blocks", 2, "--saving", "10%", "--device", "cpu"
    options += "--corpus", text, "--ctx", 32, "--positions", 64, "--recall-ctx", 0

    refused, written = ablate("search", *options), ablate("search", *options, "--min-build", NEWER)

    assert "frees any KV" in refused.stderr
    assert written.exit_code == 0, written.stderr
    assert Anatomy.of(ModelFile.open(out)).get("gpt-oss.attention.sliding_window_pattern") == [1, 0, 0, 1, 0]


def test_a_file_with_listed_windows_can_be_cut_again(tiny, tmp_path):
    first = surgery.remove(tiny("gpt-oss"), "block:2", tmp_path / "first.gguf", form="stock", min_build=NEWER).path
    twice = surgery.remove(first, "block:0", tmp_path / "twice.gguf", form="stock")
    zeroed = surgery.remove(tiny("gpt-oss"), "block:0,block:2", tmp_path / "zeroed.gguf", form="zeroed").path

    assert twice.record["llama_cpp_build"] == NEWER
    np.testing.assert_array_equal(*(llama_cpp.logits(path, TOKENS, build=NEWER) for path in (twice.path, zeroed)))


@pytest.mark.parametrize(
    ("blocks", "cuts", "left"), [(28, "block:3", 28), (29, "block:3-5", 28), (28, "block:3-5", 25)]
)
def test_low_rank_queries_never_land_on_26_or_27_blocks(tiny, tmp_path, blocks, cuts, left):
    child = cut_exactly(tiny("deepseek2", blocks=blocks, width=32), cuts, tmp_path, TOKENS[:8])

    assert child.record["child"]["blocks"] == left


def test_a_lite_model_that_leaves_27_blocks_states_its_rank(tiny, tmp_path):
    parent = tiny("deepseek2-lite", blocks=27, width=32, keys={"attention.q_lora_rank": None})

    child = cut_exactly(parent, "block:3-4", tmp_path, TOKENS[:8])

    assert child.record["declaration"] == {"deepseek2.block_count": 25, "deepseek2.attention.q_lora_rank": 0}


@pytest.mark.parametrize(("blocks", "gating"), [(47, 2), (49, 1)])
def test_a_gating_that_llama_cpp_guesses_from_the_size_is_stated(tiny, tmp_path, blocks, gating):
    lists = dict.fromkeys(f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "merges"))
    keys = lists | {"tokenizer.ggml.model": "none", "vocab_size": 154_880, "expert_gating_func": None}
    table = np.random.default_rng(0).standard_normal((154_880, 16), np.float32)
    parent = tiny(
        "deepseek2", blocks=blocks, width=16, keys=keys, tensors={"token_embd.weight": table, "output.weight": None}
    )
    child, zeroed = (
        surgery.remove(parent, "block:3", tmp_path / f"{form}.gguf", form=form) for form in ("stock", "zeroed")
    )

    assert Anatomy.of(ModelFile.open(child.path)).get("deepseek2.expert_gating_func") == gating
    np.testing.assert_array_equal(*(llama_cpp.logits(each.path, TOKENS[:4]) for each in (child, zeroed)))


@pytest.mark.parametrize("name", ["attn_sinks", "attn_kv_a_norm"])
def test_another_familys_kind_of_attention_is_not_cut_on_trust(tiny, name):
    parent = ModelFile.open(tiny("llama", tensors={f"blk.0.{name}.weight": np.ones(4)}))

    with pytest.raises(SurgeryError, match=f"the role of blk.0.{name}.weight is not known"):
        plan(parent, "block:1", "stock")
