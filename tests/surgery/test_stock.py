"""llama.cpp must run each stock file, and give exactly the logits of the zeroed form."""

import random
from functools import cache

import numpy as np
import pytest

import surgery
from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support import raw_gguf as raw
from tests.support.tiny import TOKENS, VARIANTS


@cache
def uncut_logits(parent):
    return llama_cpp.logits(parent, TOKENS)


def stock(parent, cuts, folder, source=None, rest=None):
    """Write the stock form (of `rest`, from `source`, if given) and hold it to the zeroed form and to its claims."""
    folder.mkdir(exist_ok=True)
    result = surgery.remove(source or parent, rest or cuts, folder / "stock.gguf", form="stock", kv_ctx=256)
    zeroed = surgery.remove(parent, cuts, folder / "zeroed.gguf", form="zeroed")

    logits = llama_cpp.logits(result.path, TOKENS)
    np.testing.assert_array_equal(logits, llama_cpp.logits(zeroed.path, TOKENS))
    assert np.abs(logits - uncut_logits(parent)).max() > 0.01, "the cut did nothing"
    assert result.record["kv"]["child_bytes"] == llama_cpp.kv_bytes(result.path, 256)
    assert result.record["kv"]["parent_bytes"] - result.record["kv"]["child_bytes"] == result.plan.kv_bytes_freed
    assert {"name": "llama.cpp", "loads": "yes", "note": ""} in result.record["runtimes"]
    return result


def methods(result):
    return [method["method"] for method in result.record["methods"]]


def expected_method(variant, kind):
    family = variant.split("-")[0]
    if kind == "block":
        return "zeroed" if family == "gemma3" else "deleted"
    if family in ("llama", "deci") and variant != "llama-experts":
        return "deci" if kind == "attn" else "stub"
    return "stub" if family == "gemma4" else "zeroed"


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", ["attn", "mlp", "block"])
def test_every_cut_of_every_architecture(tiny, tmp_path, variant, kind):
    result = stock(tiny(variant), f"{kind}:3", tmp_path)

    assert methods(result) == [expected_method(variant, kind)]
    assert (result.plan.bytes_freed > 0) == (methods(result) != ["zeroed"])


@pytest.mark.parametrize(
    ("variant", "cuts", "expected", "architecture", "blocks"),
    [
        ("llama-biases", "attn:0", ["deci"], "deci", 4),
        ("llama", "block:0,attn:1", ["deleted", "deci"], "deci", 3),
        ("llama", "mlp:0", ["stub"], "deci", 4),
        ("llama", "attn:1,mlp:1", ["deleted"] * 2, "llama", 3),
        ("llama", "mlp:1,attn:2", ["merged"] * 2, "llama", 3),
        ("apertus", "mlp:0,block:1,attn:2", ["merged", "deleted", "merged"], "apertus", 2),
        ("deci", "block:0", ["deleted"], "deci", 5),
        ("deci", "mlp:0,attn:2", ["merged", "deci"], "deci", 5),
        ("gemma3", "block:6", ["deleted"], "gemma3", 6),
        ("gemma3", "block:5-6", ["deleted", "zeroed"], "gemma3", 6),  # llama.cpp aborts with no global block
        ("gemma3-62", "block:61", ["zeroed"], "gemma3", 62),
        ("gemma4", "attn:2,mlp:2", ["stub"] * 2, "gemma4", 6),  # the output scale still applies
        ("gemma4", "block:2,block:5", ["deleted", "stub"], "gemma4", 5),
        ("gemma4-e", "attn:4-5", ["stub"] * 2, "gemma4", 9),
        ("gemma4-e", "block:4", ["stub"], "gemma4", 9),
        ("gemma4-e", "block:0,block:7", ["deleted"] * 2, "gemma4", 7),
        ("gemma4-e", "block:4-8", ["deleted"] * 5, "gemma4", 4),
        ("gemma4-e-full", "attn:6,attn:8", ["stub"] * 2, "gemma4", 9),
    ],
)
def test_the_cases_that_go_silently_wrong(tiny, tmp_path, variant, cuts, expected, architecture, blocks):
    result = stock(tiny(variant), cuts, tmp_path)

    assert (methods(result), result.plan.child.architecture, len(result.plan.child.blocks)) == (
        expected,
        architecture,
        blocks,
    )


def test_gemma3_loses_a_whole_period_of_blocks_but_never_reaches_62(tiny, tmp_path):
    assert methods(stock(tiny("gemma3", blocks=14), "block:2-7", tmp_path)) == ["deleted"] * 6
    assert len(plan(ModelFile.open(tiny("gemma3", blocks=63)), "block:62", "stock").origins) == 63


@pytest.mark.parametrize("variant", ["llama-biases", "deci", "qwen3moe", "gemma3", "gemma4-moe", "gemma4-e", "apertus"])
def test_random_sets_of_cuts(tiny, tmp_path, variant):
    rng, model = random.Random(variant), ModelFile.open(tiny(variant))
    count = model.get(f"{model.architecture}.block_count")
    for attempt in range(4):
        kinds = (rng.choice([["attn"], ["mlp"], ["block"], ["attn", "mlp"]]) for _ in range(count))
        cuts = [f"{kind}:{block}" for block, chosen in enumerate(kinds) for kind in chosen if block != 3]
        cuts = [cut for cut in cuts if (variant, cut) != ("deci", "attn:1")]
        stock(tiny(variant), rng.sample(cuts, rng.randint(2, len(cuts))), tmp_path / str(attempt))


@pytest.mark.parametrize("tensor_type", ["Q4_0", "Q4_K", "BF16"])
@pytest.mark.parametrize(("variant", "cuts"), [("llama", "attn:0,mlp:1,block:3"), ("gemma4-e", "block:1,attn:2,mlp:6")])
def test_quantised_stubs_and_slices(tiny, tmp_path, variant, cuts, tensor_type):
    stock(tiny(variant, tensor_type=tensor_type, width=256), cuts, tmp_path)


@pytest.mark.parametrize(
    ("variant", "first", "form", "second", "together"),
    [
        ("llama", "attn:0,mlp:2", "declared", "block:1", "attn:0,mlp:2,block:1"),
        ("llama", "block:1", "stock", "attn:1", "block:1,attn:2"),
        ("llama", "attn:1", "stock", "block:0", "attn:1,block:0"),
        ("qwen3", "block:1", "declared", "attn:2", "block:1,attn:2"),
        (
            "gemma4-e",
            "attn:0,attn:4,mlp:5,attn:7,block:1",
            "declared",
            "mlp:2",
            "attn:0,attn:4,mlp:5,attn:7,block:1,mlp:2",
        ),
    ],
)
def test_a_cut_model_is_cut_again(tiny, tmp_path, variant, first, form, second, together):
    once = surgery.remove(tiny(variant), first, tmp_path / "once.gguf", form=form)

    stock(tiny(variant), together, tmp_path, once.path, second)


def test_tensors_that_llama_cpp_needs_are_not_invented(tiny, tmp_path):
    once = surgery.remove(tiny("qwen3"), "attn:1", tmp_path / "once.gguf")

    with pytest.raises(SurgeryError, match="attn:1, which this file has already lost"):
        plan(ModelFile.open(once.path), "block:3", "stock")


def test_only_per_block_arrays_are_shortened_and_they_keep_their_type(tiny, tmp_path):
    keys = {"general.tags": list("abcd"), "rope.dimension_sections": [1, 2, 3, 4], "attention.head_count": [4] * 4}
    parent = tiny("apertus", keys=keys)

    child = stock(parent, "block:1", tmp_path).path

    before, after = raw.values(parent), raw.values(child)
    changed = {key for key in before if before[key] != after[key] and not key.startswith("GGUF.")}
    arrays = {"apertus.attention.head_count", "xielu.alpha_p", "xielu.alpha_n", "xielu.beta", "xielu.eps"}
    assert changed == {"apertus.block_count", *arrays}
    assert all(after[key] == before[key][:1] + before[key][2:] for key in arrays)
    assert ModelFile.open(child).fields["apertus.attention.head_count"].type_name == "INT32[3]"


def test_a_stock_file_can_be_quantised_by_llama_cpp(tiny, tmp_path):
    result = surgery.remove(tiny(tensor_type="F16"), "attn:0,mlp:1,attn:3", tmp_path / "stock.gguf", form="stock")

    quantised = llama_cpp.quantize(result.path, tmp_path / "q8.gguf", "Q8_0")

    assert np.abs(llama_cpp.logits(quantised, TOKENS) - llama_cpp.logits(result.path, TOKENS)).max() < 0.2


def test_a_real_quantised_model(smollm2, tmp_path):
    result = stock(smollm2("Q4_0"), "attn:20,mlp:24,block:12", tmp_path)

    assert result.plan.kv_freed(KvCache(4096, "full")) == 2 * (3 << 20)
