import numba
import numpy as np
import pytest

import engine
import surgery
from engine.network import Variant
from surgery.anatomy.cuts import Cut
from surgery.plan.edits import Replace, pack_repair
from tests.support.tiny import TOKENS, VARIANTS


def logits(path, without=(), ids=TOKENS):
    return engine.load(path, "cpu", without).logits(ids)


def assert_forms_agree(path, cut, folder, ids=TOKENS):
    masked = logits(path, [cut], ids)
    threads = numba.get_num_threads()
    for form in ("declared", "zeroed"):
        child = surgery.remove(path, cut, folder / f"{form}.gguf", form=form).path
        numba.set_num_threads(1 if form == "zeroed" else threads)
        try:
            np.testing.assert_array_equal(logits(child, (), ids), masked, err_msg=f"{form} {cut}")
        finally:
            numba.set_num_threads(threads)
        child.unlink()
    assert np.abs(masked - logits(path, (), ids)).max() > 0.01, "the cut did nothing"


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("cut", ["attn:0", "mlp:3", "block:3"])
def test_masked_zeroed_and_removed_are_bit_identical(tiny, variant, cut, tmp_path):
    assert_forms_agree(tiny(variant), cut, tmp_path)


@pytest.mark.parametrize("cut", ["attn:4", "attn:5", "attn:7", "block:8", "attn:5,attn:8", "attn:2,attn:5,attn:8"])
def test_cuts_of_kv_donors_and_their_readers(tiny, cut, tmp_path):
    assert_forms_agree(tiny("gemma4-e"), cut, tmp_path)


@pytest.mark.parametrize("cut", ["attn:20", "mlp:7", "block:12"])
def test_the_forms_agree_on_the_real_model(smollm2, cut, tmp_path):
    assert_forms_agree(smollm2("Q4_0"), cut, tmp_path)


def test_both_layouts_of_shared_blocks_are_one_function(tiny):
    np.testing.assert_array_equal(logits(tiny("gemma4-e")), logits(tiny("gemma4-e-full")))


def test_a_block_is_more_than_its_two_sublayers_only_on_gemma4(tiny):
    np.testing.assert_array_equal(logits(tiny("llama"), "block:1"), logits(tiny("llama"), "attn:1,mlp:1"))
    for variant in ("gemma4", "gemma4-e"):
        assert np.abs(logits(tiny(variant), "block:1") - logits(tiny(variant), "attn:1,mlp:1")).max() > 0.1


@pytest.mark.parametrize("variant", ["llama-biases", "gemma4-e", "granite", "gpt2"])
def test_a_repair_in_memory_is_the_repaired_file(tiny, variant, tmp_path):
    matrix = np.random.default_rng(0).normal(0, 0.1, (64, 64)).astype(np.float32)
    model = engine.load(tiny(variant), "cpu")
    model.variant = Variant([Replace(Cut("attn", 1), pack_repair(1, matrix, 64))])

    child = surgery.remove(tiny(variant), "attn:1", tmp_path / "repaired.gguf", repairs={1: matrix}).path

    np.testing.assert_array_equal(logits(child), model.logits(TOKENS))
    assert np.abs(logits(child) - logits(tiny(variant), "attn:1")).max() > 0.1
