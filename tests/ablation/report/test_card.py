import hashlib
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import ModelCard

import surgery
from surgery.cli import main as surgery_command
from tests.support.reports import CHILD, CORPUS, PARENT, TASK, card_tokens, edit, succeed
from tests.support.shell import words_in_a_shell
from tests.support.sweeps import ablate


def parsed(path="README.md"):
    """The front matter as Hugging Face reads it, and the body's tokens."""
    return ModelCard(Path(path).read_text("utf-8")).data, card_tokens(path)


def words(tokens):
    return " ".join(token.content for token in tokens if token.content)


def run(token):
    for line in token.content.splitlines():
        result = CliRunner().invoke(surgery_command, words_in_a_shell(line)[1:])
        assert result.exit_code == 0, result.output


def test_a_card_holds_the_record_and_the_envelope_as_text(copy):
    [record] = json.loads(Path("SURGERY.json").read_bytes())["surgeries"]
    measurements = json.loads(Path(f"{CHILD}.envelope.json").read_bytes())["measurements"]
    Path(PARENT).unlink()

    succeed("card", f"./{CHILD}", "--license", "mit\ntags: [x]")

    data, tokens = parsed()
    assert (data.license, data.base_model, data.tags) == ("mit\ntags: [x]", None, ["gguf", "pruned", "gguf-surgery"])
    expected = [CHILD, CORPUS, PARENT.replace("\x1b", r"\x1b"), record["child"]["sha256"], record["parent"]["sha256"]]
    expected += [tensor["name"] for tensor in record["tensors_removed"] + record["tensors_added"]]
    expected += [f"{record['file_bytes_freed']:,}", *(f"{entry['kld']:.4f}" for entry in measurements)]
    expected += [
        "Recall at",
        "Multiple-choice task not measured",
        f"Task {TASK} (n = 2)",
        "llama.cpp no",
        "not a capability benchmark",
    ]
    assert [part for part in expected if part not in words(tokens)] == []
    assert not {token.type for token in tokens} & {"html_inline", "html_block", "link_open", "image", "em_open"}


def test_the_commands_of_a_repaired_model_make_the_same_bytes(copy):
    succeed("card", f"./{CHILD}")
    next(Path("the search").glob("*-matrices.npz")).rename("matrices.npz")

    for token in parsed()[1]:
        if token.info == "sh":
            run(token)

    assert "In cmd.exe:" in words(parsed()[1])
    assert Path("again.gguf").read_bytes() == Path(CHILD).read_bytes()


def test_an_unmeasured_chain_says_so_and_its_commands_make_the_same_bytes(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny(), "a model.gguf")
    surgery.remove("a model.gguf", "attn:1", "first.gguf", form="stock", parent_source="owner/repo@abc123")
    sha256 = surgery.remove("first.gguf", "block:2", "second.gguf", form="stock").sha256
    Path("second.gguf").rename("-published.gguf")

    assert "not measured" in succeed("card", "./-published.gguf").stderr

    data, tokens = parsed()
    assert data.base_model == "owner/repo"
    assert all(part in words(tokens) for part in ("Not measured", "abc123", "llama.cpp yes", "attn:1", "block:2"))
    assert "KLD" not in words(tokens)
    verify, make = (token for token in tokens if token.type == "fence")
    run(verify)
    Path("elsewhere").mkdir()
    shutil.copy("a model.gguf", "elsewhere")
    monkeypatch.chdir("elsewhere")
    run(make)
    assert hashlib.sha256(Path("-published.gguf").read_bytes()).hexdigest() == sha256


def test_a_model_that_does_not_run_is_shown_as_such(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nan.gguf").write_bytes(tiny().read_bytes()[:-4096] + b"\xff" * 4096)
    surgery.remove("nan.gguf", "attn:1", "child.gguf")
    ablate("score", "-m", "child.gguf", "--reference", tiny(), "--positions", 64, "--device", "cpu")

    succeed("card", "child.gguf")

    assert all(part in words(parsed()[1]) for part in ("does not run", "outside-envelope", "KLD, nats not measured"))


def test_a_readme_is_replaced_only_on_request(copy):
    Path("README.md").write_text("mine")

    assert "--overwrite" in ablate("card", f"./{CHILD}").stderr
    assert Path("README.md").read_text() == "mine"
    succeed("card", f"./{CHILD}", "--overwrite")
    assert Path("README.md").read_text("utf-8").startswith("---\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([PARENT], "has a record"),
        ([f"./{CHILD}"], "another file"),
        ([f"./{CHILD}", "--overwrite", "-o", PARENT], ".md"),
    ],
)
def test_bad_input_is_named_and_no_card_is_written(copy, arguments, cause):
    edit(Path(f"{CHILD}.envelope.json"), lambda document: document["artifact"].update(sha256="0" * 64))

    result = ablate("card", *arguments)

    assert (result.exit_code, cause in result.stderr, Path("README.md").exists()) == (1, True, False)
