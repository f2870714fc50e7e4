"""Files that another program made or quantised: their history, their held-out text and their cards."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import surgery
from ablation.measuring import verdict
from surgery.model_file import ModelFile
from surgery.provenance.descent import history_of
from testkit import llama_cpp
from tests.support.commands import run
from tests.support.reports import succeed
from tests.support.sweeps import ablate, corpus_file, graded_model
from tests.support.tiny import tiny_model

TEXT = ("--corpus", "text.txt", "--ctx", 64, "--device", "cpu")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus_file(tmp_path / "text.txt", 2000)


def score(model, *arguments):
    result = succeed("score", "-m", model, "--reference", "parent.gguf", *TEXT, "--recall-ctx", 0, *arguments, "--json")
    return json.loads(result.stdout)["measurements"][0]


def card(model):
    succeed("card", model, "--overwrite")
    return " ".join(Path("README.md").read_text("utf-8").split())


def history(name):
    return history_of(ModelFile.open(name))


def test_a_foreign_file_is_certified_only_on_somebodys_word(tiny, monkeypatch):
    monkeypatch.setattr(verdict, "CERTIFYING_POSITIONS", 500)
    shutil.copy(tiny(), "parent.gguf")
    shutil.copy(tiny(tensor_type="Q8_0"), "theirs.gguf")
    assert "ablate score" in ablate("card", "theirs.gguf").stderr

    unvouched, vouched = score("theirs.gguf"), score("theirs.gguf", "--held-out-by", " A <Publisher> ")

    assert (unvouched["verdict"], unvouched["held_out"], "held_out_by" in unvouched) == ("experimental", False, False)
    assert (vouched["verdict"], vouched["held_out"], vouched["held_out_by"]) == ("certified", True, "A <Publisher>")
    assert r"word of **A \<Publisher\>**" in card("theirs.gguf") and "pruned" not in card("theirs.gguf")
    assert "A &lt;Publisher&gt;" in Path("theirs.gguf.report.html").read_text("utf-8")
    assert ablate("score", "-m", "theirs.gguf", "--reference", "parent.gguf", "--held-out-by", " ").exit_code == 1


def test_a_word_does_not_override_what_a_file_or_its_record_shows():
    graded_model(Path("parent.gguf"))
    succeed("map", "-m", "parent.gguf", *TEXT, "--blocks", 1, "--kinds", "attn")
    surgery.remove("parent.gguf", "attn:1", "cut.gguf", evidence="parent-map")
    tiny_model(Path("fitted.gguf"), tensor_type="Q8_0", keys={"quantize.imatrix.dataset": "/data/text.txt"})

    for model in ("cut.gguf", "fitted.gguf"):
        measurement = score(model, "--held-out-by", "me")
        assert not measurement["held_out"] and "held_out_by" not in measurement


def test_a_child_that_llama_cpp_quantised_keeps_its_cuts_its_held_out_text_and_its_lineage():
    graded_model(Path("parent.gguf"))
    succeed("map", "-m", "parent.gguf", *TEXT, "--positions", 512, "--blocks", 1, "--kinds", "attn")
    cut = surgery.remove("parent.gguf", "attn:1", "cut.gguf", form="stock", evidence="parent-map")
    llama_cpp.quantize("cut.gguf", "small.gguf", "Q4_0")

    child, quantised = score("cut.gguf"), score("small.gguf")

    assert quantised["held_out"] and quantised["positions"] == child["positions"] < child["corpus"]["tokens"]
    assert quantised["inferred_history"]["child"] == {"name": "cut.gguf", "sha256": cut.sha256}
    assert "inferred" in quantised["warnings"][-1]
    for name in ("cut.gguf", "parent.gguf"):
        Path(name).unlink()
    assert all(part in card("small.gguf") for part in ("**inferred**", "`attn:1`", cut.sha256, "surgery remove"))


@pytest.mark.parametrize(
    ("variant", "form", "cuts"),
    [
        ("llama", "stock", ["block:1", "block:2"]),
        ("qwen3", "zeroed", ["attn:1", "attn:2"]),
        ("qwen3moe", "stock", ["expert:0-3.1", "expert:0-2.1,expert:3.2"]),
    ],
)
def test_children_of_one_shape_are_told_apart_by_their_weights(tiny, variant, form, cuts):
    shutil.copy(tiny(variant), "parent.gguf")
    for number, cut in enumerate(cuts):
        surgery.remove("parent.gguf", cut, f"cut{number}.gguf", form=form)
    llama_cpp.quantize("cut1.gguf", "small.gguf", "Q4_0")
    Path("elsewhere").mkdir()
    surgery.remove(tiny(variant, seed=1), cuts[1], "elsewhere/cut.gguf", form=form)
    llama_cpp.quantize("elsewhere/cut.gguf", "stranger.gguf", "Q4_0")

    for witness in ("cut1.gguf", "parent.gguf"):
        inferred = history("small.gguf").inferred
        assert (inferred["child"]["name"], inferred["checked_against"]["name"]) == ("cut1.gguf", witness)
        assert history("stranger.gguf").record is None
        Path(witness).unlink()
    assert history("small.gguf").record is None and "may be a quantised copy" in history("small.gguf").note


def test_the_card_of_a_sliced_model_counts_its_experts_names_their_text_and_makes_the_same_bytes(tiny):
    shutil.copy(tiny("qwen3moe"), "parent.gguf")
    evidence = {
        "schema_version": "gguf-surgery.experts.v1",
        "model": {"name": "parent.gguf", "sha256": ModelFile.open("parent.gguf").sha256()},
        "corpus": {"name": "prose.txt", "fingerprint": ""},
        "rankings": [{"block": block, "ranking": [(block + i) % 4 for i in range(4)]} for block in range(4)],
        "rows": [],
    }
    Path("experts.json").write_text(json.dumps(evidence))
    surgery.remove("parent.gguf", (), "sliced.gguf", keep_experts=3, evidence="experts.json")

    text = card("sliced.gguf")

    expected = ("**3 of 4 experts**", "chosen on prose.txt", "other languages", "`4 experts`", "block 1, expert 0")
    assert [part for part in expected if part not in text] == [] and "expert:" not in text
    made = Path("sliced.gguf").rename("published.gguf").read_bytes()
    run(*shlex.split(Path("README.md").read_text("utf-8").split("```sh")[-1].removesuffix("```\n")))
    assert Path("sliced.gguf").read_bytes() == made
