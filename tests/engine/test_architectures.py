from functools import cache

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import engine
from engine.generation.model import Model
from engine.network import Network, Variant
from engine.reference.backend import ReferenceBackend
from surgery.model_file import ModelFile
from testkit import llama_cpp
from tests.support.llama_cpp_gelu import logits_and_gelu_inputs
from tests.support.tiny import TOKENS, VARIANTS, tolerance, uses_gelu

TIGHT = 1e-4  # float32's error in these logits is at most 1.3e-5


def on_the_reference(path, ops=None):
    return Model(Network(ModelFile.open(path), ops or ReferenceBackend()), Variant())


class RoundingAsLlamaCpp(ReferenceBackend):
    """Looks GELU up at llama.cpp's own inputs, once ours are found to be the same but for float32's error.

    That error now and then picks the table's next entry, and in later blocks each such step causes many more.
    """

    def __init__(self, inputs):
        super().__init__(gelu_table=True)
        self.inputs = inputs

    def activate(self, kind, x, times=None, *parameters):
        if kind == "gelu":
            rows = np.concatenate([rows for rows in self.inputs if rows.shape[1] == x.shape[1]])
            theirs = rows[cdist(x, rows).argmin(1)]  # it orders its operations, and experts' rows, in another way
            x = np.where(np.abs(x - theirs) < TIGHT, theirs, x)
        return super().activate(kind, x, times, *parameters)


@cache
def oracle(path):
    """llama.cpp's logits, and the reference that should give them."""
    if not uses_gelu(path.stem):
        return llama_cpp.logits(path, TOKENS), ReferenceBackend()
    logits, inputs = logits_and_gelu_inputs(path, TOKENS)
    return logits, RoundingAsLlamaCpp(inputs)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_matches_llama_cpp(tiny, variant):
    theirs, ops = oracle(tiny(variant))

    np.testing.assert_allclose(on_the_reference(tiny(variant), ops).logits(TOKENS), theirs, rtol=0, atol=TIGHT)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cpu_matches_the_reference_and_llama_cpp(tiny, variant):
    ours = engine.load(tiny(variant), "cpu").logits(TOKENS)

    np.testing.assert_allclose(ours, on_the_reference(tiny(variant)).logits(TOKENS), rtol=0, atol=TIGHT)
    np.testing.assert_allclose(ours, oracle(tiny(variant))[0], rtol=0, atol=tolerance(variant))


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("gemma3", {"rope.freq_base": 1.01e6}),
        ("gemma4", {"attention.layer_norm_rms_epsilon": 1e-5}),
        ("gemma4", {"final_logit_softcapping": 10.2}),
        ("gpt2", {"attention.layer_norm_epsilon": 1e-4}),
    ],
)
def test_a_mistake_that_the_gelu_table_would_hide_is_found(tiny, variant, keys):
    (theirs, ops), mistaken = oracle(tiny(variant)), tiny(variant, keys=keys)

    hidden, found = (np.abs(on_the_reference(mistaken, way).logits(TOKENS) - theirs).max() for way in (None, ops))

    assert hidden < tolerance(variant)
    assert found > TIGHT


@pytest.mark.parametrize("variant", ["gemma4-e", "gemma4-moe", "gpt2"])
def test_the_reference_decodes_what_it_prefills(tiny, variant):
    model = on_the_reference(tiny(variant))
    session = model.session(24)

    stepwise = [session.prefill(TOKENS[:10]), *map(session.decode, TOKENS[10:14]), session.prefill(TOKENS[14:24])]

    np.testing.assert_allclose(stepwise, model.logits(TOKENS[:24])[[9, 10, 11, 12, 13, 23]], rtol=0, atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_decode_matches_prefill(tiny, variant):
    model = engine.load(tiny(variant), "cpu")
    session = model.session(len(TOKENS))

    session.prefill(TOKENS[:5])
    stepwise = [session.prefill(TOKENS[5:20]), *(session.decode(token).copy() for token in TOKENS[20:40])]
    last = session.prefill(TOKENS[40:])

    expected = model.logits(TOKENS)
    np.testing.assert_array_equal(stepwise[0], expected[19])
    np.testing.assert_allclose(stepwise, expected[19:40], rtol=0, atol=1e-3)
    np.testing.assert_allclose(last, expected[-1], rtol=0, atol=1e-3)
