"""A model under another name, whole or as shards."""

import numpy as np
import pytest
from click.testing import CliRunner
from gguf import GGUFValueType

from surgery.cli import main
from surgery.model_file import ModelFile
from surgery.model_file.header import Field
from surgery.model_file.virtual import VirtualFile
from surgery.writing.copies import write_out
from surgery.writing.shards import merged, split
from testkit import llama_cpp


def fetch(model, folder):
    return CliRunner().invoke(main, ["fetch", str(model), "-o", str(folder)], catch_exceptions=False)


def shards_of(file, folder):
    folder.mkdir()
    for shard in split(file, "m", file.size // 2):
        write_out(shard, folder / shard.path.name)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("alignment", [32, 256])
def test_shards_keep_to_their_size_and_are_the_same_model(tiny, tmp_path, alignment):
    plain, whole = ModelFile.open(tiny()), tmp_path / "whole.gguf"
    fields = plain.fields | {"general.alignment": Field.number(GGUFValueType.UINT32, alignment)}
    write_out(VirtualFile(plain, fields, whole, plain.paths, "aligned"), whole)
    file = ModelFile.open(whole)

    shards = shards_of(file, tmp_path / "shards")

    assert file.alignment == alignment and all(shard.stat().st_size <= file.size // 2 for shard in shards)
    assert merged(ModelFile.open(shards[0])).sha256() == file.sha256()
    np.testing.assert_array_equal(llama_cpp.logits(shards[0], [1, 5, 9]), llama_cpp.logits(tiny(), [1, 5, 9]))


def test_fetch_brings_every_shard_and_replaces_no_other_file(tiny, tmp_path):
    shards, there = shards_of(ModelFile.open(tiny()), tmp_path / "shards"), tmp_path / "there"

    assert [fetch(shards[0], there).exit_code for _ in range(2)] == [0, 0]
    assert all((there / shard.name).samefile(shard) for shard in shards)

    (mine := there / shards[1].name).unlink()
    mine.write_text("mine")
    refused = fetch(shards[0], there)
    assert refused.exit_code and "already exists" in refused.stderr and mine.read_text() == "mine"
