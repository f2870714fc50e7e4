import hashlib

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import surgery
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.provenance.replay import read_matrices, replay
from surgery.provenance.verify import verify
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.tiny import TOKENS, VARIANTS

MATRIX = np.random.default_rng(0).normal(0, 0.125, (64, 64)).astype(np.float32)
STORED = gguf.quantize(MATRIX, Type.Q8_0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_declared_repair_is_one_square_matrix_after_the_norm(tiny, tmp_path, variant):
    parent = ModelFile.open(tiny(variant))

    result = surgery.remove(parent, "attn:3", tmp_path / "child.gguf", repairs={3: MATRIX})

    child = ModelFile.open(result.path)
    block = Anatomy.of(child).blocks[3]
    assert (block.is_linear, block.heads) == (True, Anatomy.of(parent).blocks[3].heads)
    attention = {name for name in block.tensors if "attn" in name or "attention" in name} - {"attn_norm.bias"}
    assert attention == {"attn_norm.weight", "attn_output.weight"}
    assert child.data("blk.3.attn_output.weight").tobytes() == STORED.tobytes()
    [added] = result.record["tensors_added"]
    assert (added["type"], added["sha256"]) == ("Q8_0", hashlib.sha256(STORED).hexdigest())
    assert result.plan.bytes_freed == sum(t["bytes"] for t in result.record["tensors_removed"]) - STORED.nbytes
    assert result.plan.kv_bytes_freed == plan(parent, "attn:3").kv_bytes_freed > 0
    assert verify(child, parent).ok


@pytest.mark.parametrize("block", [0, 1, 3])
def test_llama_cpp_applies_the_matrix_as_out_by_in(tiny, tmp_path, block):
    # At the first position an attention is linear: its output matrix times its value matrix, each KV head used twice.
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tiny()).tensors}
    values = np.repeat(weights[f"blk.{block}.attn_v.weight"].reshape(2, 16, 64), 2, axis=0).reshape(64, 64)
    matrix = weights[f"blk.{block}.attn_output.weight"] @ values

    result = surgery.remove(tiny(), f"attn:{block}", tmp_path / "child.gguf", form="stock", repairs={block: matrix})

    error = np.abs(llama_cpp.logits(result.path, TOKENS) - llama_cpp.logits(tiny(), TOKENS)).max(axis=1)
    assert error[0] < 0.03 < 0.3 < error[1:].max()
    assert llama_cpp.kv_bytes(result.path, 4096) == llama_cpp.kv_bytes(tiny(), 4096) - result.plan.kv_bytes_freed


def test_a_repair_follows_its_block_through_renumbering(tiny, tmp_path):
    cuts, repairs = "block:0,mlp:1,attn:2,mlp:2", {2: MATRIX}

    result = surgery.remove(tiny(), cuts, tmp_path / "child.gguf", form="stock", repairs=repairs)

    assert ModelFile.open(result.path).data("blk.1.attn_output.weight").tobytes() == STORED.tobytes()
    assert np.isfinite(llama_cpp.logits(result.path, TOKENS)).all()
    assert verify(ModelFile.open(result.path), ModelFile.open(tiny())).ok


@pytest.mark.parametrize(
    ("variant", "cuts", "form", "cause"),
    [
        ("qwen3", "attn:1", "stock", "only in a dense llama model, and this model is qwen3"),
        ("llama-experts", "attn:1", "stock", "has experts"),
        ("llama", "attn:1", "zeroed", "cannot hold a repair"),
        ("llama", "block:1", "declared", "attn:1 is not cut"),
        ("gemma4-e", "attn:5", "declared", "block 8 reads its keys"),
    ],
)
def test_a_plan_refuses_a_repair_that_cannot_be_written(tiny, variant, cuts, form, cause):
    with pytest.raises(SurgeryError, match=cause):
        surgery.remove(tiny(variant), cuts, form=form, repairs={int(cuts[-1]): MATRIX}, dry_run=True)


@pytest.mark.parametrize(
    ("matrix", "cause"), [(MATRIX[:32], "shape"), (MATRIX * np.nan, "finite"), (MATRIX * 1e9, "large")]
)
def test_a_bad_matrix_is_refused(tiny, tmp_path, matrix, cause):
    with pytest.raises(SurgeryError, match=cause):
        surgery.remove(tiny(), "attn:1", tmp_path / "child.gguf", repairs={1: matrix})
    assert not list(tmp_path.iterdir())


def test_a_repair_replays_only_with_its_matrix_and_is_verified_by_hash(tiny, tmp_path):
    result = surgery.remove(tiny(), "attn:1", tmp_path / "child.gguf", repairs={1: MATRIX})
    record, again = tmp_path / "SURGERY.json", tmp_path / "again.gguf"
    np.savez(tmp_path / "matrices.npz", **{"1": MATRIX})

    with pytest.raises(SurgeryError, match="replays only with them"):
        replay(record, tiny(), again)
    with pytest.raises(SurgeryError, match="not the expected"):
        replay(record, tiny(), again, repairs={1: MATRIX.T})
    with pytest.raises(SurgeryError, match=r"not an \.npz"):
        read_matrices(record)
    assert replay(record, tiny(), again, repairs=read_matrices(tmp_path / "matrices.npz")).sha256 == result.sha256

    result.path.write_bytes(result.path.read_bytes().replace(STORED.tobytes(), STORED[::-1].tobytes()))
    difference = verify(ModelFile.open(result.path), ModelFile.open(tiny())).difference
    assert difference == "the added tensor blk.1.attn_output.weight does not have its recorded SHA-256"
