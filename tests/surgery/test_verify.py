import hashlib
import json

import numpy as np
import pytest

import surgery
from surgery.model_file import ModelFile
from surgery.provenance.verify import verify
from surgery.support.errors import SurgeryError


@pytest.fixture
def parent(tiny):
    return ModelFile.open(tiny("gemma4-e"))


@pytest.fixture
def child(parent, tmp_path):
    return surgery.remove(parent, "block:1,attn:3", tmp_path / "child.gguf", form="stock").path


def edit_record(child, edit):
    path = child.with_name("SURGERY.json")
    document = json.loads(path.read_bytes())
    edit(document["surgeries"][0])
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("rehashed", [False, True])
@pytest.mark.parametrize(
    ("tensor", "offset", "difference"),
    [
        (
            "blk.1.ffn_up.weight",
            777,
            "tensor blk.1.ffn_up.weight differs from the parent's blk.2.ffn_up.weight at its byte 777",
        ),
        (
            "per_layer_token_embd.weight",
            5000,
            "differs from the parent's per_layer_token_embd.weight at its byte 5,000",
        ),
        ("blk.2.attn_output.weight", 0, "tensor blk.2.attn_output.weight differs from zeros"),
        ("blk.0.layer_output_scale.weight", 9, "in the header or the padding"),
    ],
)
def test_one_flipped_bit_is_named_even_if_the_record_vouches_for_it(
    parent, child, tensor, offset, difference, rehashed
):
    assert verify(ModelFile.open(child), parent).ok
    content = bytearray(child.read_bytes())
    content[ModelFile.open(child).place(tensor)[1] + offset] ^= 1
    child.write_bytes(content)
    if rehashed:
        edit_record(child, lambda record: record["child"].update(sha256=hashlib.sha256(content).hexdigest()))

    assert difference in verify(ModelFile.open(child), parent).difference


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        (lambda content: content + b"x", "bytes long, not"),
        (lambda content: content.replace(b"gpt-2", b"gpt-3"), "the key tokenizer.ggml.pre has another value"),
        (lambda content: content.replace(b"rope.freq_base_swa", b"rope.freq_base_swb"), "freq_base_swa is missing"),
        (lambda content: content.replace(b"blk.7.proj", b"blk.7.pruj"), "tensor blk.7.proj.weight is missing"),
    ],
)
def test_a_changed_header_or_length_is_named(parent, child, edit, difference):
    child.write_bytes(edit(child.read_bytes()))

    assert difference in verify(ModelFile.open(child), parent).difference


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        (lambda record: record.update(kv_bytes_freed=1), "`kv_bytes_freed`"),
        (lambda record: record["tensors_removed"].pop(), "`tensors_removed`"),
        (lambda record: record["child"].update(sha256="0" * 64), "but the record says 000"),
        (lambda record: record["recipe"].update(cuts=["block:0", "attn:3"]), "differs from the parent's"),
        (lambda record: record["recipe"].update(cuts=["block:99"]), "does not apply"),
    ],
)
def test_a_false_record_is_caught(parent, child, edit, difference):
    edit_record(child, edit)

    assert difference in verify(ModelFile.open(child), parent).difference


def test_a_parent_that_differs_only_in_what_was_removed_is_not_the_parent(tiny, child):
    other = tiny("gemma4-e", tensors={"blk.1.attn_norm.weight": np.ones(64)})

    assert "is not the recorded parent" in verify(ModelFile.open(child), ModelFile.open(other)).difference


def test_a_child_without_provenance_is_not_verified(parent, child):
    child.with_name("SURGERY.json").unlink()

    with pytest.raises(SurgeryError, match=r"no SURGERY\.json"):
        verify(ModelFile.open(child), parent)
