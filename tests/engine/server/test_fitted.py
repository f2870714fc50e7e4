"""`serve` and `chat` run a fitted file as it was fitted."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from engine.cli import main
from engine.generation.scheduler import Scheduler
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError
from surgery.writing.copies import write_out
from surgery.writing.shards import split

FITTED = Path(__file__).parents[2] / "released/886d562/files/fitted"


@pytest.fixture
def model(tmp_path):
    """Its record says that it was fitted to a budget, with a q8_0 cache of 96 tokens."""
    document = json.loads((FITTED / "SURGERY.json").read_bytes())
    (record,) = document["surgeries"]
    record["fit"] |= {"kv_type": "q8_0", "goal": {"kind": "budget", "bytes": 1 << 26}}
    record["evidence"]["protocol"]["kv_ctx"] = 96
    (tmp_path / "SURGERY.json").write_text(json.dumps(document))
    return Path(shutil.copy(FITTED / "small.gguf", tmp_path))


@pytest.fixture
def slots(monkeypatch):
    def stop(self, model, *, context, kv_type, parallel, **_):
        raise SurgeryError(f"[{parallel} of {context} in {kv_type}]")

    monkeypatch.setattr(Scheduler, "__init__", stop)
    return lambda *words: CliRunner().invoke(main, [*map(str, words), "--device", "cpu"]).stderr


@pytest.mark.parametrize("command", [["chat"], ["serve", "--port", 0]], ids=["chat", "serve"])
def test_the_fit_gives_what_the_user_does_not(model, slots, command):
    said = slots(*command, "-m", model)
    assert "[1 of 96 in q8_0]" in said and "a context of 96 and its cache in q8_0" in said
    assert "[1 of 64 in q8_0]" in slots(*command, "-m", model, "-c", 64)
    assert "[1 of 96 in f32]" in slots(*command, "-m", model, "--kv-type", "f32")


def test_only_a_budget_means_one_slot(model, slots):
    assert "[3 of 96 in q8_0]" in slots("serve", "--port", 0, "-m", model, "--parallel", 3)
    assert "[4 of 64 in f16]" in slots("serve", "--port", 0, "-m", FITTED / "small.gguf", "-c", 64)


def test_published_shards_run_as_their_whole_file_does(model, slots):
    shards = split(ModelFile.open(model), "small", model.stat().st_size // 2)
    paths = [model.with_name(shard.path.name) for shard in shards]
    for shard, path in zip(shards, paths, strict=True):
        write_out(shard, path)
    document = json.loads(model.with_name("SURGERY.json").read_bytes())
    document["surgeries"][0]["shards"] = {"names": [p.name for p in paths], "sha256": ModelFile.open(paths[0]).sha256()}
    model.with_name("SURGERY.json").write_text(json.dumps(document))
    assert "[1 of 96 in q8_0]" in slots("chat", "-m", paths[0])


def test_another_file_of_the_same_size_takes_nothing_from_that_record(model, slots):
    model.write_bytes(model.read_bytes()[:-40] + bytes(40))
    said = slots("serve", "--port", 0, "-m", model, "-c", 64)
    assert "[4 of 64 in f32]" in said and "fitted" not in said


def test_a_damaged_record_does_not_stop_the_model(model, slots):
    model.with_name("SURGERY.json").write_text("{")
    said = slots("chat", "-m", model, "-c", 64)
    assert "[1 of 64 in f32]" in said and "could be looked up" in said
