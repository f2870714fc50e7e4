"""A checkpoint is used where it lies, as the GGUF that it would be imported as."""

import gc
import json
import shutil
import weakref

import ml_dtypes
import numpy as np
import pytest

from engine.devices import open_backend
from engine.generation.model import Model
from engine.network import UNCUT, Network
from surgery.model_file import ModelFile
from surgery.model_file.contents import find_hole
from surgery.provenance.descent import history_of
from surgery.provenance.removal import remove
from surgery.provenance.replay import replay
from surgery.provenance.verify import verify
from surgery.sources.importer import arrays, checkpoint
from surgery.sources.locate import locate, open_header, open_model
from surgery.support import hashing
from surgery.support.errors import SurgeryError
from testkit.checkpoints import added_token
from tests.support.commands import run
from tests.support.safetensors_model import safetensors_model
from tests.support.tiny import TOKENS

CARD = "---\nlicense: mit\n---\n"
# What `locate` of release 886d562 wrote for `with_more_files`.
RELEASED = {
    "llama-biases": "2fa70c15676afbf9f8aab04a12cd703a4436eaf61b410d93bfd7676024718056",
    "granitemoe": "88ec3fbf150a25bd385886041d9311558b1eda4522fa7515601bf6a54054100d",
    "gpt2": "89729a68bd47df341a4b5555f61a5af1fb66893bf8b5bbc46cf8e330ee0fa635",
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("surgery.sources.importer.cached.cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(hashing, "cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(arrays, "_RUN_ITEMS", 1000)  # so that a tiny tensor is read in several runs
    return tmp_path / "cache"


@pytest.fixture
def published(tiny, tmp_path):
    return lambda variant="granitemoe", **options: safetensors_model(
        tmp_path / "My-Model", tiny(variant), **{"dtype": ml_dtypes.bfloat16, "shards": 3} | options
    )


def with_more_files(folder):
    """Each of which the first release passed over."""
    (folder / "generation_config.json").write_text(
        '{"temperature": 0.5, "eos_token_id": [317, 318], "bos_token_id": 316}'
    )
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ a }}", "mask_token": "<|x|>"}')
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer["added_tokens"][-1] = added_token(319, "<|x|>", special=False)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def logits(file):
    return Model(Network(file, open_backend("cpu")), UNCUT).logits(TOKENS)


@pytest.mark.parametrize("variant", ["llama-biases", "granitemoe", "gpt2"])
def test_a_checkpoint_is_its_import_without_being_written(published, cache, variant):
    file = open_model(folder := published(variant))
    found = file.path, file.size, file.sha256(), file.fields, file.tensors, [*map(file.place, file.tensors)]
    direct, read = logits(file), file.reader(0).read()
    assert not list(cache.rglob("*.gguf*")) and find_hole(file) is None
    assert open_model(file.location).sha256() == open_header(folder)[0].sha256() == file.sha256()

    file = ModelFile.open(locate(folder))
    assert found == (file.path, file.size, file.sha256(), file.fields, file.tensors, [*map(file.place, file.tensors)])
    assert read == file.path.read_bytes()
    np.testing.assert_array_equal(direct, logits(file))
    assert open_model(folder).paths == [file.path]


@pytest.mark.parametrize("cuts", ["attn:1", "block:0,expert:1-3.2"])
def test_a_child_is_written_verified_and_replayed_from_the_safetensors_alone(published, cache, tmp_path, cuts):
    folder = published()
    child = remove(folder, cuts, tmp_path / "child.gguf", form="stock")

    assert "Verified" in run("surgery", "verify", str(child.path), "--parent", str(folder))
    assert replay(tmp_path / "SURGERY.json", folder, tmp_path / "again.gguf").sha256 == child.sha256
    assert not list(cache.rglob("*.gguf*"))
    assert (
        remove(locate(folder), cuts, tmp_path / "usual.gguf", form="stock").record["parent"] == child.record["parent"]
    )
    assert (tmp_path / "usual.gguf").read_bytes() == child.path.read_bytes()


def test_a_copy_of_a_lost_child_is_known_by_the_checkpoint(published, tmp_path):
    parent = open_model(published())
    child = remove(parent, "attn:1", tmp_path / "child.gguf", form="stock").path
    (tmp_path / "copy.gguf").write_bytes(child.read_bytes() + bytes(32))
    child.unlink()

    assert history_of(ModelFile.open(tmp_path / "copy.gguf"), [parent]).inferred["cuts"] == ["attn:1"]


def test_a_network_keeps_only_a_block_of_what_had_to_be_made(published, monkeypatch):
    made, make = [], checkpoint.Checkpoint._make

    def watched(self, name):
        data = make(self, name)
        made.append((name, weakref.ref(data)))
        return data

    monkeypatch.setattr(checkpoint, "LEAST_KEPT_BYTES", 0)
    monkeypatch.setattr(checkpoint.Checkpoint, "_make", watched)
    file = open_model(published())
    network = Network(file, open_backend("cpu"))
    assert all(matrix.rows for step in network.steps for matrix in step.matrices.values())
    assert not [name for name, _ in made if len(file.tensors[name].shape) > 1]

    made.clear()
    network.forward(network.batch([TOKENS], 64), UNCUT, {})
    gc.collect()

    names = [name for name, _ in made]
    assert len(names) == len(set(names)) == 4 * 5  # Q, K, the router, and the two halves of the experts' input
    assert {name.split(".")[1] for name, data in made if data() is not None} == {"3"}
    assert np.shares_memory(*(file.data("blk.0.ffn_down_exps.weight") for _ in range(2)))


def test_the_hash_is_remembered_until_anything_that_makes_the_bytes_changes(published, monkeypatch):
    monkeypatch.setattr(hashing, "REMEMBER_FROM_BYTES", 0)
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    folder = published("llama", config={"rope_scaling": scaling})
    digest, config = open_model(folder).sha256(), folder / "config.json"
    assert open_model(folder).known_sha256() == digest

    config.write_text(config.read_text().replace('"factor": 8', '"factor": 9'))  # which changes a tensor, and no key
    assert open_model(folder).sha256() != digest


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"short")])
def test_weights_that_change_under_a_write_leave_no_child(published, tmp_path, harm):
    parent = open_model(folder := published())
    harm(folder / "model-2-of-3.safetensors")

    with pytest.raises(SurgeryError, match="changed while"):
        remove(parent, "attn:1", tmp_path / "child.gguf")
    assert not list(tmp_path.glob("*.gguf*"))


def test_tensors_that_a_file_does_not_align_are_copied(published):
    folder = published("llama", shards=1, dtype=np.float32)
    expected, raw = logits(open_model(folder)), (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(raw[:8], "little")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").write_bytes((length + 1).to_bytes(8, "little") + b" " + raw[8:])

    assert open_model(folder).data("output.weight").ctypes.data % 4 == 0
    np.testing.assert_array_equal(logits(open_model(folder)), expected)


@pytest.mark.parametrize("variant", RELEASED)
def test_a_record_of_the_first_release_still_verifies_and_replays(published, tmp_path, variant):
    folder = with_more_files(published(variant))
    released = open_model(folder).known_as([RELEASED[variant]])
    assert released.sha256() == RELEASED[variant] != open_model(folder).sha256()
    child = remove(released, "attn:1", tmp_path / "child.gguf")

    for name in ("in place", "imported"):
        assert verify(ModelFile.open(child.path), open_model(folder)).ok
        assert replay(tmp_path / "SURGERY.json", folder, tmp_path / f"{name}.gguf").sha256 == child.sha256
        locate(folder)
    assert "not the recorded parent" in verify(ModelFile.open(child.path), open_model(published("qwen2"))).difference


def test_only_a_card_that_cannot_change_is_copied_and_either_copy_is_the_parent(published, tmp_path):
    folder = published()
    before = open_model(folder).sha256()
    (folder / "README.md").write_text(CARD)
    snapshot = shutil.copytree(folder, tmp_path / "models--me--My-Model" / "snapshots" / ("a" * 40))
    child = remove(open_model(snapshot), "attn:1", tmp_path / "child.gguf").path

    assert open_model(folder).sha256() == before
    assert ModelFile.open(child).get("general.license") == "mit"
    assert verify(ModelFile.open(child), open_model(folder)).ok
