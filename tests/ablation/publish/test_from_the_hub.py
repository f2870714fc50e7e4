"""Two commands from a model's name on a mock of the Hub, and then what a reader does with the result."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import pytest

from surgery.model_file import ModelFile
from surgery.writing.copies import fetch
from testkit import llama_cpp
from testkit.serving import llama_serving
from tests.support.fitting import FASTEST, other_text
from tests.support.hub import COMMIT, MockHub
from tests.support.reports import card_tokens, succeed
from tests.support.safetensors_model import safetensors_model
from tests.support.sweeps import ABLATE, corpus_file

FIGURES = ("Mean +KLD", "Median +KLD", "Same top p", r"Mean PPL\(Q\)/PPL\(base\)")
SURGERY = [sys.executable, "-c", "from surgery.cli import main; main()"]


@pytest.fixture(scope="module")
def hub(tmp_path_factory, tiny):
    """It has me/Tiny, and me/Tiny-GGUF as it was published from that."""
    root, home = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("publisher")
    folder = safetensors_model(root / "Tiny", tiny("llama"), dtype=ml_dtypes.bfloat16)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: other/Pretrained\n---\n")
    (root / "Theirs").mkdir()
    llama_cpp.quantize(fetch(folder, home / "whole"), root / "Theirs" / "Tiny-Q5_0.gguf", "Q5_0")
    with MockHub(root).serving() as server:
        env = server.environment(home) | {"NUMBA_CACHE_DIR": str(Path(os.environ["GGUF_SURGERY_CACHE"], "kernels"))}
        corpus = corpus_file(home / "mine.txt", 6000)
        words = ["fit", "-m", "hf:me/Tiny", "--ladder", "--quantized-by", "me", "--corpus", corpus, *FASTEST]
        text = other_text(home / "other.txt")
        words += ["--proof-corpus", text, "--positions", 1024, "--rival", "hf:me/Theirs:Q5_0"]
        done = subprocess.run([*ABLATE, *map(str, words)], cwd=home, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        server.results = home / "Tiny-fitted-fit"
        server.fit = json.loads((server.results / "fit.json").read_bytes())
        limit = server.fit["files"][-2]["bytes"]
        options = ["--repo", "me/Tiny-GGUF", "--split-size", limit, "--proof-text", text]
        server.said = succeed("publish", server.results, "-o", root / "Tiny-GGUF", *options).stderr
        yield server


def commands(folder, *programs):
    blocks = (token.content for token in card_tokens(folder / "README.md") if token.info == "sh")
    return [shlex.split(line) for block in blocks for line in block.splitlines() if line.startswith(programs)]


def test_the_header_and_the_card_have_the_credits_with_no_option_but_a_name(hub):
    folder = hub.root / "Tiny-GGUF"
    header = ModelFile.open(folder / "Tiny-fitted-Q4_K_M.gguf")

    assert [header.get(f"general.{key}") for key in ("license", "quantized_by", "base_model.0.repo_url")] == [
        "apache-2.0",
        "me",
        "https://huggingface.co/me/Tiny",
    ]
    assert "base_model: me/Tiny\n" in (folder / "README.md").read_text("utf-8") and "headers" not in hub.said


def test_llama_server_takes_each_label_from_the_hub_and_runs_that_file(hub, tmp_path):
    program, _, last, *flags = commands(hub.root / "Tiny-GGUF", "llama-server")[0]
    assert last == "me/Tiny-GGUF:Q8_0" and len(hub.fit["files"]) >= 4
    for label in (file["label"] for file in hub.fit["files"]):
        hub.sent.clear()
        words = [llama_cpp.program(program), "-hf", f"me/Tiny-GGUF:{label}", *flags, "-t", 1]
        with llama_serving(words, hub.environment(tmp_path), offline=False) as server:
            status, reply = server.ask("/completion", {"prompt": "Why", "n_predict": 2, "grammar": "root ::= [a-z]{9}"})

        assert (status, reply["tokens_predicted"]) == (200, 2)
        assert len(hub.sent) == 1 + (label == "Q8_0"), "the largest is in two shards"
        assert all(re.fullmatch(rf"Tiny-fitted-{label}(-0000\d-of-00002)?\.gguf", name) for name in hub.sent)


def as_a_reader(hub, words, folder):
    program = SURGERY if words[0] == "surgery" else [llama_cpp.program(words[0])]
    env = hub.environment(folder.parent)
    done = subprocess.run([*program, *words[1:]], cwd=folder, env=env, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_the_cards_check_runs_in_a_copy_of_the_folder_with_an_empty_cache(hub, tmp_path):
    copy = shutil.copytree(hub.root / "Tiny-GGUF", tmp_path / "copy")
    (check,) = commands(copy, "surgery verify")

    assert check[-1] == f"hf:me/Tiny@{COMMIT}" and "Verified" in as_a_reader(hub, check, copy)


def test_the_cards_llama_perplexity_repeats_its_figures_there_too(hub, tmp_path):
    assert not (hub.root / "Tiny-GGUF/proof.txt").samefile(hub.results.parent / "other.txt")
    copy = shutil.copytree(hub.root / "Tiny-GGUF", tmp_path / "copy")
    *first, last = commands(copy, "surgery fetch", "llama-perplexity")
    for words in first:
        as_a_reader(hub, words, copy)

    for file in hub.fit["files"]:
        (name,) = (path.name for path in sorted(copy.glob(f"*-{file['label']}*.gguf"))[:1])
        words = [name if word == "Tiny-fitted-Q4_K_M.gguf" else word for word in last]
        # On a busy machine, llama-perplexity sometimes exits before its logger has written the last lines.
        runs = (as_a_reader(hub, words, copy) for _ in range(6))
        printed = next(run for run in runs if re.search(r"Same top p: .*\n", run))
        theirs = [float(re.search(rf"{label} *: +([\d.]+)", printed)[1]) for label in FIGURES]
        ours = file["held_out"]
        assert theirs[:2] == pytest.approx([ours["kld"], ours["kld_median"]], rel=0.1)
        assert theirs[2] == pytest.approx(100 * ours["top1"], abs=3)
        assert theirs[3] == pytest.approx(ours["perplexity"] / ours["parent_perplexity"], abs=0.005)


def test_a_rival_from_the_hub_is_in_the_cards_table(hub):
    (rival,) = hub.fit["rivals"]
    row = rf"\| A: me/Theirs/Tiny-Q5_0.gguf \|.*\| {rival['kld']:.6f} \|"
    assert re.search(row, (hub.root / "Tiny-GGUF/README.md").read_text("utf-8"))


@pytest.mark.parametrize("subject", [".", "../Tiny-fitted-Q8_0.gguf"])
def test_the_other_cards_name_the_parent_on_the_hub_too(hub, tmp_path, subject):
    succeed("card", (hub.results / subject).resolve(), "-o", tmp_path / "README.md")
    lines = commands(tmp_path, "surgery")
    assert lines and all(f"hf:me/Tiny@{COMMIT}" in words for words in lines)


def test_a_gguf_in_a_folder_of_its_repository_is_found_by_its_recorded_name(hub, tiny, tmp_path):
    (hub.root / "Quants" / "F32").mkdir(parents=True)
    shutil.copy(tiny(), hub.root / "Quants/F32/m-F32.gguf")
    (folder := tmp_path / "cut").mkdir()
    cut = ["surgery", "remove", "-m", "hf:me/Quants/F32/m-F32.gguf", "--sublayer", "attn:1", "-o", "cut.gguf"]
    as_a_reader(hub, cut, folder)
    succeed("card", folder / "cut.gguf")
    copy = shutil.copytree(folder, tmp_path / "reader" / "copy")

    assert "Verified" in as_a_reader(hub, commands(copy, "surgery verify")[0], copy)
