import shlex

import numpy as np
import pytest
from click.testing import CliRunner

from ablation.measuring.suggestion import suggest
from surgery.anatomy.kv import KvCache
from surgery.cli import main
from surgery.model_file import ModelFile
from testkit import llama_cpp
from tests.support.sweeps import ablate, corpus_file, graded_model
from tests.support.tiny import TOKENS


@pytest.mark.parametrize(
    ("variant", "passing", "cut", "form", "words"),
    [
        ("llama", "attn:2 block:1", "attn:2", "stock", "for llama.cpp"),
        ("qwen3", "attn:2 block:1", "block:1", "stock", "attn:2 does less harm"),
        ("qwen3", "attn:2 mlp:1", "attn:2", "declared", "llama.cpp cannot load"),
        ("llama", "", None, "stock", "llama.cpp loads"),
        ("llama-experts", "", None, "declared", "only in a dense llama"),
    ],
)
def test_the_form_is_one_that_can_be_run(tiny, variant, passing, cut, form, words):
    rows = [{"cut": name, "passes": True} for name in passing.split()] + [{"cut": "block:3", "passes": False}]

    suggestion = suggest(ModelFile.open(tiny(variant)), rows, KvCache())

    assert (suggestion["cut"], suggestion["form"]) == (cut, form)
    assert words in suggestion["note"]


def test_the_next_command_writes_a_file_for_llama_cpp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, corpus = graded_model(tmp_path / "a\xa0b\u3000&%.gguf"), corpus_file(tmp_path / "text.txt")
    options = ["--corpus", corpus, "--ctx", 48, "--positions", 480, "--device", "cpu", "--kinds", "attn"]

    printed = ablate("map", "-m", model, *options).output
    _, *words = shlex.split(printed.rpartition("Next: ")[2].splitlines()[0])

    assert CliRunner().invoke(main, [*words, "-o", "child.gguf"]).exit_code == 0
    assert np.isfinite(llama_cpp.logits("child.gguf", TOKENS)).all()
