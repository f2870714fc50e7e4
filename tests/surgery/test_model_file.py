import hashlib
import os
import subprocess

import pytest

import surgery
from surgery.model_file import ModelFile
from surgery.provenance.verify import verify
from surgery.support import hashing
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support import raw_gguf as raw


def split(model, folder, *options):
    command = [llama_cpp.program("llama-gguf-split"), "--split-max-tensors", "14", *options, model, folder / "m"]
    subprocess.run(command, check=True, capture_output=True)
    return sorted(folder.glob("m-*.gguf"))


@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]])
@pytest.mark.parametrize("form", ["declared", "stock", "zeroed"])
def test_shards_give_the_same_child_as_the_whole_file(tiny, tmp_path, form, options):
    shards = split(tiny(), tmp_path, *options)

    merged = surgery.remove(shards[0], "attn:1,block:3", tmp_path / "merged.gguf", form=form)

    assert len(shards) > 2
    assert merged.sha256 == surgery.remove(tiny(), "attn:1,block:3", tmp_path / "whole.gguf", form=form).sha256
    joined = hashlib.sha256(b"".join(shard.read_bytes() for shard in shards)).hexdigest()
    assert merged.record["parent"]["sha256"] == ModelFile.open(shards[0]).sha256() == joined
    assert verify(ModelFile.open(merged.path), ModelFile.open(shards[0])).ok


def test_shards_linked_from_a_download_cache_open(tiny, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for number, shard in enumerate(split(tiny(), tmp_path)):
        (tmp_path / "snapshot" / shard.name).symlink_to(shard.rename(tmp_path / f"blob{number}"))

    model = ModelFile.open(tmp_path / "snapshot" / "m-00001-of-00003.gguf")

    assert (model.stem, model.tensors) == ("m", ModelFile.open(tiny()).tensors)


def test_a_wrong_set_of_shards_is_refused_by_name(tiny, tmp_path):
    first, second, third = split(tiny(), tmp_path)

    with pytest.raises(SurgeryError, match=f"not the first .* Give {first.name}"):
        ModelFile.open(second)
    third.write_bytes(second.read_bytes())
    with pytest.raises(SurgeryError, match="is not shard 3"):
        ModelFile.open(first)
    second.unlink()
    with pytest.raises(SurgeryError, match=f"shard 2 of 3, {second.name}, is missing"):
        ModelFile.open(first)
    with pytest.raises(SurgeryError, match="one of 3 shards"):
        ModelFile.open(first.rename(tmp_path / "renamed.gguf"))


def test_what_is_not_a_model_file_is_named(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "link").symlink_to("gone")
    for name, cause in {
        "empty": "is empty",
        "link": "link to a file that is gone",
        "no": "not exist",
        "": "folder",
    }.items():
        with pytest.raises(SurgeryError, match=cause):
            ModelFile.open(tmp_path / name)


def test_a_file_with_no_tensors_and_odd_text_opens(tmp_path):
    path = tmp_path / "vocabulary.gguf"
    path.write_bytes(raw.header([raw.key("name", raw.STRING, raw.string(b"caf\xe9"))], alignment=1))

    model = ModelFile.open(path)

    assert (model.tensors, model.architecture, list(model.keys())) == ({}, "", ["name"])
    assert model.get("name").encode("utf-8", "surrogateescape") == b"caf\xe9"
    assert model.get("absent", 7) == 7


def test_a_hash_is_remembered_until_the_file_changes(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "REMEMBER_FROM_BYTES", 0)
    path = tmp_path / "model.gguf"
    path.write_bytes(tiny().read_bytes())

    assert ModelFile.open(path).known_sha256() is None
    child = surgery.remove(path, "attn:1", tmp_path / "child.gguf").path
    for file in (path, child):
        assert ModelFile.open(file).known_sha256() == hashlib.sha256(file.read_bytes()).hexdigest()

    path.write_bytes(path.read_bytes()[:-1] + b"x")
    os.utime(path, (1, 1))
    assert ModelFile.open(path).sha256() == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_cache_that_cannot_be_written_only_costs_time(tiny, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(hashing, "REMEMBER_FROM_BYTES", 0)

    assert ModelFile.open(tiny()).sha256() == hashlib.sha256(tiny().read_bytes()).hexdigest()
