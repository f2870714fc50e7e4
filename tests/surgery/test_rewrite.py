import hashlib
import random
import struct
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import surgery
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.provenance.verify import verify
from surgery.writing import stream as rewrite
from testkit import llama_cpp
from testkit.sparse import gemma4_31b
from tests.support import raw_gguf as raw
from tests.support.tiny import TOKENS

ODD_KEYS = [
    raw.key("odd.latin1", raw.STRING, raw.string(b"caf\xe9\x00")),
    raw.key(b"odd.\xff", raw.BOOL, b"\x01"),
    raw.key("odd.empty", raw.ARRAY, raw.array(raw.STRING, 0)),
    raw.key("odd.nan", raw.FLOAT32, bytes.fromhex("0100a07f")),  # a signalling NaN, which a Python float would quieten
    raw.key("odd.nested", raw.ARRAY, raw.array(raw.ARRAY, 1, raw.array(raw.UINT8, 2, b"ab"))),
]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def small(tiny):
    return tiny("gemma4-e", tensor_type="Q4_0", width=32, keys={"tokenizer.ggml.merges": None})


@settings(max_examples=25)
@given(
    form=st.sampled_from(["declared", "stock", "zeroed"]),
    cuts=st.dictionaries(st.sampled_from([0, 1, 3, 6, 8]), st.sampled_from(["attn", "mlp", "block"]), min_size=1),
    layout=st.fixed_dictionaries(
        {
            "version": st.sampled_from([2, 3]),
            "alignment": st.sampled_from([None, 1, 8, 24, 64, 4096]),
            "gap": st.integers(0, 2),
            "tail": st.binary(max_size=40),
            "extra_keys": st.lists(st.sampled_from(ODD_KEYS), unique=True),
        }
    ),
    shuffle=st.none() | st.integers(),
    chunk=st.sampled_from([100, 1000, 1 << 20]),
)
def test_any_layout_of_a_parent_gives_the_same_tensors_and_true_hashes(small, form, cuts, layout, shuffle, chunk):
    cuts = [f"{kind}:{block}" for block, kind in cuts.items()]
    order = None if shuffle is None else lambda tensors: random.Random(shuffle).sample(tensors, len(tensors))
    with tempfile.TemporaryDirectory() as folder:
        parent = raw.repack(small, Path(folder, "parent"), data_order=order, **layout)
        tidy = ModelFile.open(surgery.remove(small, cuts, Path(folder, "tidy"), form=form).path)

        with mock.patch.object(rewrite, "CHUNK_BYTES", chunk):
            result = surgery.remove(parent, cuts, Path(folder, "child"), form=form)

        child = ModelFile.open(result.path)
        assert (result.record["parent"]["sha256"], result.sha256) == (sha256(parent), sha256(result.path))
        assert (child.size, child.version, child.alignment) == (result.plan.size, 3, layout["alignment"] or 32)
        assert list(child.tensors.values()) == list(tidy.tensors.values())
        assert all(np.array_equal(child.data(name), tidy.data(name)) for name in tidy.tensors)
        assert all(key in result.path.read_bytes() for key in layout["extra_keys"])
        assert verify(child, ModelFile.open(parent)).ok


def test_gguf_and_llama_cpp_read_the_child_of_an_odd_parent(tiny, tmp_path):
    model = tiny("gemma4")  # ends on a 4-byte tensor, which the copy leaves unpadded
    parent = raw.repack(model, tmp_path / "sha256-0a1b", version=2, alignment=256, extra_keys=ODD_KEYS[::2][:2])

    child = surgery.remove(parent, "block:1", tmp_path / "child.gguf", form="stock").path

    plain = surgery.remove(model, "block:1", tmp_path / "plain.gguf", form="stock").path
    assert raw.read(child)[1] == raw.read(plain)[1]
    np.testing.assert_array_equal(llama_cpp.logits(child, TOKENS), llama_cpp.logits(plain, TOKENS))


def test_tensors_past_4_gb_are_read_from_the_right_place(tiny, tmp_path, monkeypatch):
    model, hole = ModelFile.open(tiny()), 5 << 30
    keys = [raw.key(name, field.type, field.raw) for name, field in model.fields.items()]
    start = model.place("token_embd.weight")[1]
    entries = [raw.entry(n, t.shape[::-1], t.type, hole + model.place(n)[1] - start) for n, t in model.tensors.items()]
    with (tmp_path / "far.gguf").open("wb") as file:
        file.write(raw.header(keys, entries))
        file.seek(hole, 1)
        file.write(tiny().read_bytes()[start:])

    far = plan(ModelFile.open(tmp_path / "far.gguf"), "attn:1")
    monkeypatch.setattr(far.parent, "known_sha256", lambda: "not needed")
    _, digest, _ = rewrite.stream_to(far, tmp_path / "child.gguf", lambda _: None)

    assert digest == surgery.remove(tiny(), "attn:1", tmp_path / "near.gguf").sha256


def test_offsets_past_4_gb_are_written_whole(tmp_path):
    planned = plan(ModelFile.open(gemma4_31b(tmp_path / "31b.gguf")), "attn:48")

    [offset] = struct.unpack("<Q", planned.header[-8:])

    assert offset == sum(-(-piece.info.nbytes // 32) * 32 for piece in planned.pieces[:-1]) > 17e9
