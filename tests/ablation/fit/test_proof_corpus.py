"""A proof on a separate text, as llama-perplexity scores it, and other people's files beside it."""

import json
from pathlib import Path

import numpy as np
import pytest

import ablation
from ablation.fit import method
from ablation.report.fit import Ladder
from ablation.windows.chunks import perplexity_chunks
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from testkit import llama_cpp
from tests.support.fitting import FASTEST, fit, other_text, refusal
from tests.support.sweeps import ablate


@pytest.mark.parametrize("adds_bos", [True, False])
def test_the_windows_are_llama_perplexitys(tiny, tmp_path, adds_bos):
    model, text = tiny(blocks=1, keys={"tokenizer.ggml.add_bos_token": adds_bos}), tmp_path / "text.txt"
    text.write_bytes(" \r\n = Tïtle = \\n <|im_end|> the  model 中\n".encode() * 400)
    llama_cpp.perplexity("-m", model, "-f", text, "-c", 32, "--chunks", 5, "--kl-divergence-base", tmp_path / "base")

    ours = perplexity_chunks(text.read_bytes().decode(), "text", Tokenizer.of(ModelFile.open(model)), 32, 5)

    theirs = np.fromfile(tmp_path / "base", "<i4", 5 * 32, offset=20).reshape(5, 32)  # as they were before BOS went in
    np.testing.assert_array_equal([window.ids[adds_bos:] for window in ours], theirs[:, adds_bos:])
    if adds_bos:
        assert {window.ids[0] for window in ours} == {ModelFile.open(model).get("tokenizer.ggml.bos_token_id")}


def test_a_finished_fit_is_proved_again_with_rivals_and_not_fitted_again(tiny, tmp_path, corpus, monkeypatch):
    parent, out, text = tiny(blocks=2), tmp_path / "m.gguf", other_text(tmp_path / "other.txt")
    options = ["--file-size", "Q4_K_M", *FASTEST]
    first = fit(parent, out, corpus, *options)
    monkeypatch.delattr(method, "encode")
    options += ["--proof-corpus", text]
    second = fit(parent, out, corpus, *options)
    imatrix = str(tmp_path / "m-fit" / second["imatrix"]["name"])
    rival = llama_cpp.quantize(parent, tmp_path / "theirs.gguf", "Q4_K_M", "--imatrix", imatrix)

    document = fit(parent, out, corpus, *options, "--rival", rival)

    (file,), (preset,), (theirs,) = document["files"], document["presets"], document["rivals"]
    measured = file["held_out"]
    assert file["output"] == first["files"][0]["output"] and file == second["files"][0]
    assert json.loads((tmp_path / "m-fit/fit.json.1.old").read_bytes()) == first
    assert (measured["corpus"]["name"], measured["held_out"], document["proof"]["chunks"]) == ("other.txt", True, 9)
    assert measured["positions"] == preset["positions"] == document["protocol"]["held_out_positions"] == 9 * 31
    assert [(part["first"], part["last"]) for part in measured["kld_by_position"]] == [(32, 62)]
    # It is that preset, as llama-quantize writes it.
    assert [theirs[key] for key in ("kld", "kld_p999")] == pytest.approx([preset["kld"], preset["kld_p999"]], rel=0.02)
    assert "theirs.gguf" in (tmp_path / "m-fit/report.html").read_text("utf-8")
    again = ablate("fit", "-m", parent, "-o", out, "--corpus", corpus, *options, "--rival", rival)
    assert "finished already" in again.stderr and "A: theirs.gguf" in again.stdout
    assert ablation.forecast_fit(parent, file_size="Q4_K_M", proof_corpus=text, rival=rival)["seconds"] > 0


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("short.txt", b"Too short.", "fills 0 windows"),
        ("rows.jsonl", b'{"text": "a"}\n' * 500, "one file of plain text"),
        ("latin.txt", b"caf\xe9 " * 500, "not UTF-8"),
        ("copy.txt", None, "repeat text that the fit calibrates or chooses on"),
    ],
)
def test_a_bad_proof_corpus_is_refused_before_any_work(tiny, tmp_path, corpus, name, data, message):
    (tmp_path / name).write_bytes(data or Path(corpus).read_bytes())
    options = [*FASTEST, "--fit-positions", 2048, "--positions", 1024]
    assert message in refusal(tiny(), tmp_path, corpus, "--proof-corpus", tmp_path / name, *options)


def test_a_rival_of_another_vocabulary_is_refused_before_any_work(tiny, tmp_path, corpus):
    tokens = ModelFile.open(tiny()).get("tokenizer.ggml.tokens")
    other = tiny(blocks=1, keys={"tokenizer.ggml.tokens": [*tokens[:256][::-1], *tokens[256:]]})
    assert "vocabular" in refusal(tiny(), tmp_path, corpus, "--rival", other, *FASTEST)
    assert "does not exist" in refusal(tiny(), tmp_path, corpus, "--rival", "absent.gguf", *FASTEST)


@pytest.mark.parametrize(
    ("size", "kld", "words"),
    [
        (990, 0.08, "me/r/x.gguf (A) beats the fitted small: its KLD is 20% lower, in a file 1.0% smaller."),
        (1500, 0.005, "me/r/x.gguf (A) beats the fitted large: its KLD is 50% lower, in a file 25.0% smaller."),
        (1500, 0.02, "its KLD is 37% under the line from small to large."),
        (1500, 0.04, None),
        (1000, 0.11, None),
        (2500, 0.001, None),
    ],
)
def test_a_rival_that_wins_is_said_to(size, kld, words):
    files = [
        {"output": {"name": name}, "bytes": count, "held_out": {"held_out": True, "kld": ours}}
        for name, count, ours in (("small", 1000, 0.1), ("large", 2000, 0.01))
    ]
    rivals = [{"name": "x.gguf", "source": "me/r@1", "bytes": size, "kld": kld}]
    document = {"files": files, "presets": [], "reference": None, "model": {}, "runtime": {"kernel_set": {}}}

    said = Ladder(document | {"rivals": rivals}).defeats()

    assert [sentence.endswith(words) for sentence in said] == ([True] if words else [])
