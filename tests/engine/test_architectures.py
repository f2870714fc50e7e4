import numpy as np
import pytest

import engine
from testkit import llama_cpp
from tests.support import transformers_twin
from tests.support.tiny import TOKENS, VARIANTS, tolerance


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_llama_cpp(tiny, variant):
    ours = engine.load(tiny(variant), "cpu").logits(TOKENS)

    np.testing.assert_allclose(ours, llama_cpp.logits(tiny(variant), TOKENS), rtol=0, atol=tolerance(variant))


@pytest.mark.optional
@pytest.mark.parametrize("variant", ["gemma4", "gemma4-moe", "gemma4-e", "apertus"])
def test_logits_match_transformers(tiny, variant):
    ours = engine.load(tiny(variant), "cpu").logits(TOKENS)

    np.testing.assert_allclose(ours, transformers_twin.logits(tiny(variant), TOKENS), rtol=0, atol=2e-4)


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
