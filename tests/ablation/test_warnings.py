"""What is guessed or left out reaches the terminal, the stored result and its report."""

import json
import shutil
from pathlib import Path

import pytest
from markupsafe import escape

import ablation
import surgery
from engine.network import Network
from surgery.model_file import ModelFile
from tests.support.sweeps import ablate, corpus_file, run_map

SMALL = ["--ctx", 32, "--positions", 64, "--device", "cpu", "--max-kld", 99, "--min-margin-top1", 0]
ONE_CUT = ["--kinds", "attn", "--blocks", 1]
NO_PROBE = ["--recall-ctx", 0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus_file(Path("text.txt"), 1500)


@pytest.mark.parametrize(
    ("command", "result", "page"),
    [
        (["map", *ONE_CUT, "--out", "out"], "out/map.json", "out/report.html"),
        (["search", "-o", "c.gguf", "--blocks", 1, *NO_PROBE], "c-search/search.json", "c-search/report.html"),
        (["score", "--reference", "parent.gguf", *NO_PROBE], "m.gguf.envelope.json", "m.gguf.report.html"),
    ],
    ids=["map", "search", "score"],
)
def test_a_warning_is_said_once_recorded_and_shown(tiny, monkeypatch, tmp_path, command, result, page):
    shutil.copy(tiny(keys={"tokenizer.ggml.pre": "default"}), "parent.gguf")
    surgery.remove("parent.gguf", "mlp:0", "m.gguf")
    Path("logo.png").write_bytes(b"\0")
    Path("chat.txt").write_text("<s>Hello</s>")
    made = Network.__init__

    def assuming(network, *arguments):
        made(network, *arguments)
        network.assumptions = (f"{network.file.path.name} lacks a key.",)

    monkeypatch.setattr(Network, "__init__", assuming)
    run = ablate(*command, "-m", "m.gguf", "--corpus", tmp_path, *SMALL)
    document = json.loads(Path(result).read_bytes())
    warnings = document.get("measurements", [document])[0]["warnings"]

    for words in ("m.gguf lacks a key", "names no pre-tokenizer", "passed over", "--parse-special"):
        (warning,) = (warning for warning in warnings if words in warning)
        said = warning.replace("(a file): a file", "(logo.png): logo.png")  # what gets published does not name it
        assert run.stderr.count(said) == Path(page).read_text("utf-8").count(escape(warning)) == 1
        assert str(tmp_path) not in warning


def test_the_current_folder_is_the_same_corpus_after_every_command(tiny):
    shutil.copy(tiny(), "m.gguf")
    first = run_map("-m", "m.gguf", "--corpus", ".", *ONE_CUT, *SMALL)
    for command in (
        ["search", "-m", "m.gguf", "-o", "c.gguf", "--repair", "linear", "--blocks", 1, "--corpus", ".", *SMALL],
        ["score", "-m", "c.gguf", "--reference", "m.gguf", "--corpus", ".", *SMALL],
    ):
        assert ablate(*command, *NO_PROBE).exit_code == 0
    assert ablate("card", "c.gguf").exit_code == 0
    again = run_map("-m", "m.gguf", "--corpus", ".", *ONE_CUT, *SMALL)

    assert [again[key] for key in ("corpus", "rows", "warnings")] == [
        first[key] for key in ("corpus", "rows", "warnings")
    ]


def test_parsing_markers_is_recorded_and_binds_the_store(tiny):
    Path("chat.txt").write_text("<s>Hello</s>\n" * 3)
    options = {"corpus": "chat.txt", "kinds": "attn", "blocks": [1], "device": "cpu"}
    spelt, parsed = (ablation.run_map(tiny(), out=str(on), parse_special=on, **options).attrs for on in (False, True))
    common = ["-m", tiny(), "--corpus", "chat.txt", "--device", "cpu", *ONE_CUT]

    assert (parsed["protocol"]["parse_special"], parsed["warnings"]) == (True, [])
    assert "parse_special" not in spelt["protocol"]
    assert parsed["protocol"]["positions"] < spelt["protocol"]["positions"]
    assert run_map(*common, "--out", "True", "--parse-special")["protocol"] == parsed["protocol"]
    for other in (["--out", "True"], ["--out", "False", "--parse-special"]):
        refusal = ablate("map", *common, *other)
        assert refusal.exit_code == 1 and "with --parse-special" in refusal.stderr


def test_a_reference_with_an_unused_token_spelt_differently_scores_the_same(tiny):
    tokens = list(ModelFile.open(tiny()).get("tokenizer.ggml.tokens"))
    tokens[-1] = "<|reserved|>"
    child = surgery.remove(tiny(), "attn:1", "child.gguf").path
    options = {"corpus": "text.txt", "ctx": 32, "positions": 64, "device": "cpu", "recall_ctx": 0}
    plain, respelt = (
        ablation.run_score(child, tiny(keys=k), **options) for k in ({}, {"tokenizer.ggml.tokens": tokens})
    )

    assert (respelt["kld"], plain["warnings"]) == (plain["kld"], [])
    assert "'<|reserved|>'" in respelt["warnings"][0]
