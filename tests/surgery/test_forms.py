import struct

import gguf
import numpy as np
import pytest

import surgery
from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import parse_cuts
from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from testkit.random_weights import TYPES
from testkit.sparse import gemma4_31b
from tests.support import raw_gguf as raw
from tests.support.tiny import TOKENS, VARIANTS


def test_gemma_4_31b_without_attention_48_gives_the_published_figures(tmp_path):
    model = ModelFile.open(gemma4_31b(tmp_path / "31b.gguf"))

    record = surgery.remove(model, "attn:48", dry_run=True).record

    assert {tensor["name"]: tensor["bytes"] for tensor in record["tensors_removed"]} == {
        **dict.fromkeys(["blk.48.attn_q.weight", "blk.48.attn_output.weight"], 24_772_608),
        **dict.fromkeys(["blk.48.attn_k.weight", "blk.48.attn_v.weight"], 12_386_304),
        **dict.fromkeys(["blk.48.attn_q_norm.weight", "blk.48.attn_k_norm.weight"], 1024),
    }
    assert (record["parent"]["tensors"], record["tensors_unchanged"]) == (833, 827)
    assert (record["bytes_freed"], record["kv_bytes_freed"]) == (74_319_872, 67_108_864)
    assert plan(model, "attn:48", kv=KvCache(32_768)).kv_bytes_freed == 536_870_912
    assert plan(model, "attn:48", kv=KvCache(32_768, "window")).kv_bytes_freed == 16 << 20


def test_the_31b_header_shrinks_by_111_bytes_which_padding_makes_96_or_128(tmp_path):
    extra = []
    for length in range(32):
        model = ModelFile.open(gemma4_31b(tmp_path / "31b.gguf", keys={"general.name": "n" * (length + 1)}))
        extra.append(model.size - plan(model, "attn:48").size - 74_319_872)

    assert sorted(extra) == [96] * 17 + [128] * 15  # a mean of 111


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", ["attn", "mlp", "block"])
def test_the_declared_form_drops_only_the_cut_and_says_so(tiny, tmp_path, variant, kind):
    result = surgery.remove(tiny(variant), f"{kind}:3", tmp_path / "child.gguf")

    prefix = {"attn": "blk.3.attn_", "mlp": "blk.3.ffn_", "block": "blk.3."}[kind]
    norms = () if kind == "block" else (f"{prefix}norm",)
    model = ModelFile.open(tiny(variant))
    child = ModelFile.open(result.path)
    kept = [name for name in model.tensors if not name.startswith(prefix) or name.startswith(norms)]
    assert list(child.tensors) == kept
    assert all(np.array_equal(child.data(name), model.data(name)) for name in kept)
    assert set(Anatomy.of(child).absent) - set(Anatomy.of(model).absent) == set(parse_cuts(f"{kind}:3"))
    assert Anatomy.of(child) == result.plan.child
    assert result.plan.bytes_freed == sum(t.nbytes for name, t in model.tensors.items() if name not in kept)


def test_the_declared_header_has_the_layout_that_other_writers_use(tiny, tmp_path):
    keys = {"general.file_type": 15, "feed_forward_length": [192] * 4, "general.name": "x"}
    parent = tiny(keys=keys, tensors={"last": np.ones(3)})

    child = surgery.remove(parent, "mlp:0,attn:2", tmp_path / "child.gguf").path

    (before, _), (after, tensors) = raw.read(parent), raw.read(child)

    def counts(*values):
        return struct.pack("<IIQ4I", raw.ARRAY, raw.UINT32, 4, *values)

    moved = {
        "llama.attention.key_length": struct.pack("<II", raw.UINT32, 16),
        "llama.attention.value_length": struct.pack("<II", raw.UINT32, 16),
        "llama.attention.head_count": counts(4, 4, 0, 4),
        "llama.attention.head_count_kv": counts(2, 2, 0, 2),
        "llama.feed_forward_length": counts(0, 192, 192, 192),
        "general.file_type": before["general.file_type"],
    }
    assert list(after.items()) == [*((key, value) for key, value in before.items() if key not in moved), *moved.items()]
    assert child.read_bytes().endswith(tensors["last"][2]), "nothing follows the last tensor"


def test_a_donor_keeps_its_keys_and_values_while_a_reader_lives(tiny):
    model = ModelFile.open(tiny("gemma4-e"))

    alone = plan(model, "attn:4")

    donor = alone.child.blocks[4]
    assert (donor.heads, donor.kv_heads, alone.kv_bytes_freed) == (0, 2, 0)
    attention = {name.split(".")[0] for name in donor.tensors if name.startswith("attn_")}
    assert attention == {"attn_norm", "attn_k", "attn_v", "attn_k_norm"}
    assert plan(model, "attn:6").kv_bytes_freed == 0
    assert plan(model, "block:4,attn:6-7").kv_bytes_freed == plan(model, "attn:4,attn:6-7").kv_bytes_freed == 4096 * 128
    with pytest.raises(SurgeryError, match="block:4: blocks 6 and 7 read its keys and values"):
        plan(model, "block:4")


@pytest.mark.parametrize(
    ("variant", "cut", "zeroed", "ones"),
    [
        ("gpt2", "attn:1", ["attn_output.weight", "attn_output.bias"], []),
        ("llama-biases", "mlp:1", ["ffn_down.weight", "ffn_down.bias"], []),
        ("qwen3moe", "mlp:1", ["ffn_down_exps.weight"], []),
        ("gemma4-moe", "mlp:1", ["ffn_down.weight", "ffn_down_exps.weight"], []),
        (
            "gemma4-e",
            "block:1",
            ["attn_output.weight", "ffn_down.weight", "proj.weight"],
            ["layer_output_scale.weight"],
        ),
    ],
)
def test_the_zeroed_form_changes_the_outputs_and_nothing_else(tiny, tmp_path, variant, cut, zeroed, ones):
    result = surgery.remove(tiny(variant), cut, tmp_path / "child.gguf", form="zeroed")

    shapes = ModelFile.open(tiny(variant)).tensors
    values = {f"blk.1.{name}": value for names, value in ((zeroed, 0.0), (ones, 1.0)) for name in names}
    expected = tiny(variant, tensors={name: np.full(shapes[name].shape, value) for name, value in values.items()})
    assert result.path.read_bytes() == expected.read_bytes()
    assert (result.plan.bytes_freed, result.plan.kv_bytes_freed) == (0, 0)


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_zero_bytes_decode_to_zero(kind):
    shape = gguf.quant_shape_to_byte_shape((1, 256), kind)

    assert not gguf.dequantize(np.zeros(shape, np.uint8), kind).any()


@pytest.mark.parametrize("variant", ["llama", "deci", "qwen3", "gemma4"])
@pytest.mark.parametrize("cut", ["attn:0", "attn:3", "mlp:3", "block:0", "block:3"])
def test_what_is_said_of_llama_cpp_and_a_declared_file_is_true(tiny, tmp_path, variant, cut):
    result = surgery.remove(tiny(variant), cut, tmp_path / "child.gguf")

    try:
        runs = np.isfinite(llama_cpp.logits(result.path, TOKENS)).all()
    except llama_cpp.LlamaCppError:
        runs = False
    said = {runtime["name"]: runtime["loads"] for runtime in result.record["runtimes"]}
    assert said["llama.cpp"] == ("yes" if runs else "no")


@pytest.mark.parametrize(("cuts", "cause"), [("", "no cut was named"), ("block:0-3", "every block")])
def test_a_plan_needs_a_cut_and_a_survivor(tiny, cuts, cause):
    with pytest.raises(SurgeryError, match=cause):
        plan(ModelFile.open(tiny()), cuts)
