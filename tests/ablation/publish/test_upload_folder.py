"""What `ablate publish` writes, what it leaves alone, and what it refuses."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ablation
import surgery
from ablation.publish import run
from ablation.publish.release import _model_name
from surgery.model_file import ModelFile
from surgery.model_file.types import file_type_of
from surgery.provenance import find_record
from testkit import llama_cpp
from testkit.projectors import sparse_projector
from tests.support.commands import run as command
from tests.support.hub_labels import label_on_the_hub
from tests.support.reports import edit, succeed
from tests.support.sweeps import ablate
from tests.support.tiny import TOKENS

UP, Q4 = Path("up"), "Tiny-7B-fitted-Q4_K_M.gguf"
RELEASED = Path(__file__).parents[2] / "released/886d562/files"


def publish(*options):
    return succeed("publish", "results", "-o", UP, *options)


def contents(folder=UP):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(*options, results="results"):
    before = contents(".")
    result = ablate("publish", results, "-o", UP, *options)
    assert result.exit_code in (1, 2) and contents(".") == before
    return result.stderr


def test_the_folder_holds_the_linked_files_and_their_proofs_and_nothing_of_the_publishers(fit, tmp_path):
    printed = publish("--repo", "me/Tiny-GGUF").stdout

    models = [f"Tiny-7B-fitted-{file['label']}.gguf" for file in fit["files"]]
    others = {"SURGERY.json", "README.md", "kld.png", "imatrix.gguf"}
    assert {path.name for path in UP.iterdir()} == {*models, *(f"{name}.envelope.json" for name in models), *others}
    for name, file in zip(models, fit["files"], strict=True):
        assert (UP / name).samefile(Path("models", file["output"]["name"])) and not (UP / name).is_symlink()
        assert label_on_the_hub(name) == file_type_of(ModelFile.open(UP / name)) == file["label"]
        assert surgery.read_envelope(UP / name).document["artifact"]["path"] == name
        assert "Verified" in command("surgery", "verify", str(UP / name), "--parent", "Tiny-F32.gguf")
    private = (b"acme", b"hunter", b"private", b"pytest", str(tmp_path.parent).encode())
    assert [(path, word) for path, data in contents().items() for word in private if word in data] == []
    listed = json.loads((UP / "SURGERY.json").read_bytes())["published"]
    assert listed.items() < {path.name: hashlib.sha256(data).hexdigest() for path, data in contents().items()}.items()
    assert shlex.split(printed.splitlines()[-1]) == ["hf", "upload", "me/Tiny-GGUF", "up", "."]


def test_llama_quantize_makes_the_measured_preset_from_the_imatrix(fit):
    publish()
    made = llama_cpp.quantize("Tiny-F32.gguf", Path("q.gguf"), "Q4_K_M", "--imatrix", "up/imatrix.gguf")
    plain = llama_cpp.quantize("Tiny-F32.gguf", Path("plain.gguf"), "Q4_K_M")

    assert not np.array_equal(*(ModelFile.open(path).data("blk.0.ffn_up.weight") for path in (made, plain)))
    llama_cpp.quantize("Tiny-F32.gguf", Path("low.gguf"), "IQ2_XXS", "--imatrix", "up/imatrix.gguf")


def test_run_again_it_updates_only_what_it_wrote(fit):
    publish()
    (UP / "LICENSE").write_text("mine")
    before, times = contents(), {path: path.stat().st_mtime_ns for path in UP.iterdir() if path.stem != "SURGERY"}
    assert "also holds LICENSE" in publish().stderr
    assert contents() == before and all(path.stat().st_mtime_ns == then for path, then in times.items())

    upload = shlex.split(publish("--without", "q8_0").stdout.splitlines()[-1])

    gone = {path.name for path in before.keys() - contents().keys()}
    assert gone == {"Tiny-7B-fitted-Q8_0.gguf", "Tiny-7B-fitted-Q8_0.gguf.envelope.json"} == set(upload[6::2])
    assert (UP / "LICENSE").read_text() == "mine" and Path("models/m-Q8_0.gguf").exists()
    assert "fitted-Q8_0" not in (UP / "README.md").read_text("utf-8") + (UP / "SURGERY.json").read_text()


def test_a_run_that_was_stopped_is_finished_by_the_next(fit, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(run, "published_record", stop)
        assert ablate("publish", "results", "-o", UP).exit_code == 130
    publish()
    succeed("publish", "results", "-o", "whole")
    assert list(map(Path.read_bytes, sorted(UP.iterdir()))) == list(
        map(Path.read_bytes, sorted(Path("whole").iterdir()))
    )


def test_where_links_are_refused_the_files_are_copied(fit, monkeypatch):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    published = ablation.run_publish("results", UP)
    assert published.files["Q4_K_M"] == [Q4] and not (UP / Q4).samefile("models/m-Q4_K_M.gguf")
    assert (UP / Q4).read_bytes() == Path("models/m-Q4_K_M.gguf").read_bytes()


def test_shards_load_in_llama_cpp_and_verify_and_give_way_to_the_whole_file(fit):
    limit = fit["files"][0]["bytes"]
    files = ablation.run_publish("results", UP, split_size=limit // 3).files

    shards, whole = [UP / name for name in files["Q4_K_M"]], Path("models/m-Q4_K_M.gguf")
    assert len(shards) > 3 and max(shard.stat().st_size for shard in shards) <= limit // 3
    np.testing.assert_array_equal(llama_cpp.logits(shards[0], TOKENS), llama_cpp.logits(whole, TOKENS))
    merge = [llama_cpp.program("llama-gguf-split"), "--merge", shards[0], "merged.gguf"]
    subprocess.run(merge, check=True, capture_output=True)
    assert ModelFile.open("merged.gguf").tensors == ModelFile.open(whole).tensors
    assert "Verified" in command("surgery", "verify", str(shards[0]), "--parent", "Tiny-F32.gguf")
    assert surgery.read_envelope(shards[0]).verdict and find_record(shards[0], ModelFile.open(shards[0]).sha256())

    mixed = ablation.run_publish("results", UP, split_size=limit).files
    assert [len(names) > 1 for names in mixed.values()] == [False, True, True]
    publish()
    assert not list(UP.glob("*-of-*"))


@pytest.mark.parametrize(("damage", "message"), [(-40, "recorded SHA-256"), (None, "its shards hold the right")])
def test_a_damaged_shard_does_not_verify(fit, damage, message):
    names = ablation.run_publish("results", UP, split_size="60kB").files["Q4_K_M"]
    data = bytearray((UP / names[1]).read_bytes())
    if damage:
        data[len(data) // 2] ^= 1
    (UP / names[1]).write_bytes(data if damage else data + b"more")

    with pytest.raises(AssertionError, match=message):
        command("surgery", "verify", str(UP / names[0]), "--parent", "Tiny-F32.gguf")


def test_a_projector_is_published_under_a_name_that_llama_cpp_finds(fit):
    projector = sparse_projector(Path("eyes.gguf"), "gemma3", 64)
    publish("--mmproj", projector)

    assert (UP / "mmproj-Tiny-7B-Q4_0.gguf").samefile(projector)
    assert "--mmproj mmproj-Tiny-7B-Q4_0.gguf" in (UP / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("original", "name"),
    [
        ("Qwen3-8B-BF16-00001-of-00002.gguf", "Qwen3-8B"),
        ("Meta-Llama-3.1-8B.UD-Q8_K_XL.gguf", "Meta-Llama-3.1-8B"),
        ("glm_f16-mtp-imatrix-x-GGUF", "glm_-MTP-x"),
        ("<b> $(x).gguf", "b-x"),
        ("F16.gguf", "model"),
    ],
)
def test_nothing_in_a_models_name_can_pass_for_a_label_or_a_companion(original, name):
    assert _model_name(original) == name


def test_an_unfinished_fit_and_other_results_are_refused(fit):
    assert "not the results of a finished fit" in refusal(results="models")
    assert "not the results of a finished fit" in refusal(results="models/m-Q8_0.gguf")
    edit(Path("results/fit.json"), lambda document: document.update(partial=True))
    assert "is unfinished" in refusal()


@pytest.mark.parametrize(
    ("path", "how", "message"),
    [
        ("models/m-Q8_0.gguf", "flip", "has changed since its proof"),
        ("results/imatrix-*", "flip", "has changed since the fit"),
        ("models/m-Q8_0.gguf", "delete", "Put it back, or give --without Q8_0"),
        ("models/m-Q8_0.gguf.envelope.json", "delete", "is missing or damaged"),
        ("models/SURGERY.json", "delete", "has no record of it"),
    ],
)
def test_a_file_that_is_not_as_it_was_proved_is_refused(fit, path, how, message):
    (path,) = Path().glob(path)
    data = path.read_bytes()
    path.unlink()
    if how == "flip":
        path.write_bytes(data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
    assert message in refusal() and not UP.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--license", "mit\ntags: x"], "identifier of a licence"),
        (["--repo", "me"], "OWNER/NAME"),
        (["--without", "Q6_K"], "this fit's labels are"),
        (["--split-size", "8kB"], "Give --split-size at least"),
        (["--mmproj", "Tiny-F32.gguf"], "is not a projector"),
    ],
)
def test_a_bad_option_is_refused(fit, options, message):
    assert message in refusal(*options) and not UP.exists()


def test_nobodys_files_are_lost(fit):
    UP.mkdir()
    shutil.copy("models/SURGERY.json", UP)
    assert "did not write, such as SURGERY.json" in refusal()
    (UP / "SURGERY.json").rename(UP / ".gitattributes")
    publish("--without", "Q4_K_M")

    (UP / Q4).write_text("mine")
    assert f"{Q4} is not from `ablate publish`" in refusal()
    (UP / Q4).unlink()
    card = (UP / "README.md").read_bytes()
    (UP / "README.md").write_bytes(card + b"My own words.")
    assert "README.md has been edited" in refusal()
    (UP / "README.md").write_bytes(card)

    Path("models/m-Q8_0.gguf").unlink()
    edit(Path("results/fit.json"), lambda document: document["files"].pop())
    assert "may be its only copy" in refusal()
    other = shutil.copytree(RELEASED / "fitted", "other") / Path("small-fit")
    assert "holds the files of Tiny-F32.gguf" in refusal("--license", "mit", results=other)


def test_a_released_fit_needs_a_licence_and_then_gets_a_label_and_no_quotation(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "files"))
    assert "Give the original's with --license" in refusal(results="fitted/small-fit")

    said = succeed("publish", "fitted/small-fit", "-o", UP, "--license", "mit").stderr

    (model,) = UP.glob("*.gguf")
    assert label_on_the_hub(model.name) and "gave no labels" in said and "headers do not say" in said
    assert "Verified" in command("surgery", "verify", str(model), "--parent", "parent.gguf")
    assert not [path for path, data in contents().items() if b"parent_choice" in data or b"text.txt" in data]
