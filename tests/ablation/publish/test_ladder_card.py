"""The card, as its readers meet it."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from ablation.publish import picks
from ablation.publish.card import card_of
from ablation.publish.options import PublishOptions
from ablation.publish.release import plan_release
from ablation.publish.repeating import WIKITEXT_SHA256
from surgery.anatomy.budget import Budget, ways_to_run
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import FileBytes
from surgery.model_file import ModelFile
from testkit import sparse
from tests.support.reports import PAYLOAD, card_tokens, edit, succeed
from tests.support.sweeps import ablate

OUR_WORDS = r"\b(parent|child|rungs?|ladder|bar|levers?|held.out|positions?|margin top|verdict|stock|nats|race)\b"


def card(*options):
    succeed("publish", "results", "-o", "up", *options)
    return ModelCard.load("up/README.md")


def test_it_has_front_matter_the_figures_the_commands_and_the_prompt_format_and_none_of_our_words(fit):
    found = card("--repo", "me/Tiny-GGUF")

    data, text = found.data.to_dict(), found.text
    expected = {"license": "mit", "base_model": "org/Tiny-7B", "base_model_relation": "quantized", "quantized_by": "me"}
    assert expected.items() < data.items()
    assert re.findall(r"^## (.*)", text, re.M)[:3] == ["Which file to take", "How close they are", "Run it"]
    assert re.findall(r"^\| (.+) GB \| \*\*Q8_0", text, re.M) == ["8 to 32"]
    for row in [*(file["held_out"] for file in fit["files"]), *fit["presets"]]:
        figures = [f"{row['kld']:.6f}", f"{row['kld_median']:.4f}", f"{row['kld_p999']:.4f}"]
        figures += [f"{row['top1']:.2%}", f"{row['perplexity'] / row['parent_perplexity']:.4f}"]
        assert re.search(".*".join(figures), text) and row["kld_median"] < row["kld_p99"] < row["kld_p999"]
    for line in (
        "llama-server -hf me/Tiny-GGUF:Q8_0 -c 256 ",
        "ollama run hf.co/me/Tiny-GGUF:Q8_0\n",
        "lms get https://huggingface.co/me/Tiny-GGUF@Q8_0\n",
        "<|im_start|>system\n{system_prompt}<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n",
        "](kld.png)",
    ):
        assert line in text
    prose = " ".join(token.content for token in card_tokens("up/README.md") if token.type == "text")
    assert re.findall(OUR_WORDS, prose, re.I) == []


def test_stored_text_stays_text(fit):
    def spoil(document):
        document["presets"][0]["name"] = document["files"][0]["runs_in"] = PAYLOAD + "[a](b)"

    edit(Path("results/fit.json"), spoil)
    found = card("--quantized-by", "a: [b")

    kinds = [token.type for token in card_tokens("up/README.md")]
    assert not {"html_inline", "html_block"} & set(kinds) and kinds.count("link_open") == 2
    assert found.data.to_dict()["quantized_by"] == "a: [b" and "\x1b" not in found.text


@pytest.mark.parametrize("context", [4096, 65536])
def test_each_memory_gets_the_closest_file_that_its_budget_holds(fit, tmp_path, context):
    """The files stand for three of 31 billion weights."""
    release, files = plan_release(PublishOptions("results", "up", repo="me/Big")), []
    for file, type_name in zip(release.files, ("Q2_K", "Q4_0", "Q8_0"), strict=True):
        large = ModelFile.open(sparse.gemma4_31b(tmp_path / type_name, mix=type_name))
        files.append(replace(file, proved=replace(file.proved, file=large)))
    release = replace(release, files=files, kv=KvCache(context, "window"))

    advice = picks.advise(release)

    for row in advice:
        budget = Budget(row.gigabytes << 30)
        fitting = [one for one in files if ways_to_run(one.anatomy, release.kv, budget, FileBytes.of(one.proved.file))]
        assert (row.in_one_pool and row.in_one_pool.file) is (fitting[-1] if fitting else None)
        for pick in filter(None, (row.in_one_pool, row.on_a_gpu)):
            assert pick.takes <= budget.ram and shlex.join(pick.command) in card_of(release)
        assert not row.on_a_gpu or row.on_a_gpu.footprint["server"]["gpu_layers"] == 61
    taken = [row.in_one_pool and files.index(row.in_one_pool.file) for row in advice]
    assert taken == ([None, 0, 0, 1, 1] if context == 4096 else [None, None, None, 0, 1])
    assert f"| {8 if context == 4096 else '8 to 16'} GB | none fits |" in card_of(release)


@pytest.mark.parametrize(
    ("sha256", "words"),
    [
        (WIKITEXT_SHA256, "-f wikitext-2-raw/wiki.test.raw --chunks 9 "),
        ("0" * 64, "Put the text `my.txt` in the folder"),
    ],
)
def test_readers_are_told_where_the_text_is_and_where_a_rival_wins(fit, sha256, words):
    def add(document):
        ours = document["files"][1]
        rival = {
            "name": "theirs.gguf",
            "sha256": "1" * 64,
            "bytes": ours["bytes"],
            "kld": ours["held_out"]["kld"] * 0.8,
        }
        document["rivals"] = [document["presets"][0] | rival]
        document["proof"] = {"name": "my.txt", "sha256": sha256, "chunks": 9}

    edit(Path("results/fit.json"), add)
    text = card().text

    assert words in text and ("hf download ggml-org/ci" in text) == (sha256 == WIKITEXT_SHA256)
    assert "**theirs.gguf (A) beats the fitted Q4_K_M: its KLD is 20% lower, in a file of the same size.**" in text
    refused = ablate("publish", "results", "-o", "up", "--proof-text", "acme-merger.txt")
    assert "is not the text that the fit was proved on" in refused.stderr
