"""No command needs more descriptors for a model with more blocks or shards, or for more files."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from surgery.model_file import ModelFile
from surgery.sources.locate import locate
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.commands import run
from tests.support.safetensors_model import safetensors_model
from tests.support.sweeps import ablate, corpus_file, damped_model

resource = pytest.importorskip("resource")

QUICK = ["--corpus", "text.txt", "--ctx", "16", "--positions", "32", "--device", "cpu"]


@contextmanager
def few_descriptors(spare=36):
    """Each test has more shards, files or blocks than are to spare."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + spare, limits[1]))  # noqa: PTH208
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus_file(tmp_path / "text.txt", 3000)


def in_shards(model):
    command = [llama_cpp.program("llama-gguf-split"), "--split-max-tensors", "1", model, "m"]
    subprocess.run(command, check=True, capture_output=True)
    return min(name for name in os.listdir() if name.startswith("m-"))  # noqa: PTH208


@pytest.mark.parametrize(
    "command",
    [
        "surgery inspect M",
        "surgery diff M M",
        "gguf-engine run -m M -p a -n 2",
        "ablate map -m M --blocks 1 QUICK",
        "ablate score -m M --reference M --recall-ctx 0 QUICK",
        "ablate imatrix -m M -o imatrix.gguf QUICK",
        "ablate experts -m M QUICK",
    ],
)
def test_a_model_may_have_more_shards_than_descriptors(tiny, command):
    first = in_shards(tiny("granitemoe"))

    with few_descriptors():
        assert run(*command.replace("QUICK", " ".join(QUICK)).replace("M", first).split())


def test_a_shard_without_a_descriptor_is_still_watched(tiny):
    with ModelFile.open(in_shards(tiny())) as file:
        last = file.data(list(file.tensors)[-1])
        file.paths[-2].unlink()
        file.check_unwritten()
        os.truncate(file.paths[-1], 0)

        assert not last.any()
        with pytest.raises(SurgeryError, match="changed while"):
            file.check_unwritten()


def test_a_checkpoint_may_have_more_shards_than_descriptors(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))
    published = safetensors_model(tmp_path / "model", tiny(), shards=39)

    with few_descriptors():
        assert len(ModelFile.open(locate(published)).tensors) == 39


def test_more_files_than_descriptors_are_compared_on_more_texts(tiny, tmp_path):
    for kind in ("models", "texts"):
        (tmp_path / kind).mkdir()
    for number in range(12):
        with open(shutil.copy(tiny(), f"models/{number}.gguf"), "ab") as file:  # noqa: PTH123
            file.write(bytes(32 * number))  # so that no two have one hash
        (tmp_path / "texts" / f"{number}.txt").write_text(f"This is text number {number}.")

    with few_descriptors(11):
        assert "11.gguf" in run(
            "ablate", "compare", "models", "--reference", str(tiny()), "--corpus", "texts", *QUICK[2:]
        )


def test_more_shards_than_descriptors_are_cut_and_verified(tiny):
    first = in_shards(tiny())

    with few_descriptors():
        run("surgery", "remove", "-m", first, "--sublayer", "attn:1", "-o", "child.gguf")
        assert "Verified" in run("surgery", "verify", "child.gguf", "--parent", first)


def test_more_blocks_than_descriptors_are_repaired(tmp_path):
    model = damped_model(tmp_path / "deep.gguf", blocks=40)
    options = ["--repair", "linear", "--shortlist", "1", "--max-kld", "1e-9", *QUICK]  # so that the search ends at once

    with few_descriptors():
        result = ablate("search", "-m", model, "-o", "child.gguf", *options)

    assert "The frontier" in result.stdout, result.stderr
