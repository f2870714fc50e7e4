"""The commands of `ablate` on models with recurrent mixers, as a user runs them."""

import json

import numpy as np
import pytest

import engine
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from tests.support.commands import run
from tests.support.tiny import TOKENS

TEXT = "--ctx", "32", "--positions", "64", "--device", "cpu"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ablate(command, *options):
    return run("ablate", command, *map(str, options), *TEXT)


def test_a_map_names_each_mixer_and_counts_its_state_apart(tiny, tmp_path):
    model = tiny("nemotron_h")
    anatomy = Anatomy.of(ModelFile.open(model))

    printed = ablate("map", "-m", model, "--out", "map", "--exhaustive")

    rows = {row["cut"]: row for row in json.loads((tmp_path / "map/map.json").read_text())["rows"]}
    mamba = "Mamba-2", 0, anatomy.state_bytes // 2
    assert {cut: (row.get("mixer"), row["kv_bytes_freed"], row["state_bytes_freed"]) for cut, row in rows.items()} == {
        **{"attn:0": mamba, "mlp:1": (None, 0, 0), "attn:2": mamba},
        "attn:3": ("attention", anatomy.kv_bytes(4096), 0),
    }
    for text in (printed, (tmp_path / "map/report.html").read_text()):
        assert "attn:2 (Mamba-2)" in text
        assert "19.0 KiB" in text

    child = run("surgery", "remove", "-m", str(model), "--sublayer", "attn:2", "--form", "stock", "-o", "child.gguf")
    score = json.loads(ablate("score", "-m", "child.gguf", "--reference", model, "--json"))
    assert "attn:2: Mamba-2; block deleted" in child
    assert "State freed 19.0 KiB" in child
    assert score["measurements"][0]["kld"] == pytest.approx(rows["attn:2"]["kld"], rel=1e-9)


def test_a_search_writes_a_stock_file_that_keeps_its_prediction_head(tiny, tmp_path):
    bar = "--max-kld", "9", "--min-margin-top1", "0", "--blocks", "1", "--maximize", "bytes", "--form", "stock"

    printed = ablate("search", "-m", tiny("qwen35-mtp"), "-o", "child.gguf", *bar)

    child = Anatomy.of(ModelFile.open(tmp_path / "child.gguf"))
    assert [block.mixer for block in child.trunk] == ["delta net", "delta net", "attention"]
    assert list(map(str, child.prediction_cuts)) == ["block:3"]
    assert "19.0 KiB of recurrent state. The cuts are block:1 (delta net)." in printed


def test_experts_are_ranked_sliced_and_compared(tiny, tmp_path):
    model = tiny("qwen35moe-mtp")

    rows = json.loads(ablate("experts", "-m", model, "-o", "experts", "--json"))["rows"]
    run("surgery", "remove", "-m", str(model), "--keep-experts", "3", "--evidence", "experts", "-o", "child.gguf")
    compared = json.loads(ablate("compare", "child.gguf", "--reference", model, "-o", "compare", "--json"))["rows"]

    child = next(row for row in compared if row["model"] == "child.gguf")
    (record,) = json.loads((tmp_path / "SURGERY.json").read_text())["surgeries"]
    written, masked = engine.load("child.gguf", "cpu"), engine.load(model, "cpu", without=record["recipe"]["cuts"])
    assert [row["kept"] for row in rows] == [3, 2]
    assert [row["kld"] for row in record["evidence"]["rows"]] == [rows[0]["kld"]]
    np.testing.assert_array_equal(written.logits(TOKENS), masked.logits(TOKENS))
    assert child["kld"] > 0
    assert child["state_bytes"] == Anatomy.of(ModelFile.open(model)).state_bytes
