import gguf
import numpy as np
import pytest
from scipy.special import log_softmax

import engine
from engine.cpu.simd.target import INTEGERS_ARE_FASTER
from engine.cuda.kernels.twins import HostBlock
from engine.generation.session import append
from engine.tensor_types import DECODERS, block_shape, is_quantised
from surgery.sources.hub import DownloadError
from surgery.sources.locate import locate
from testkit import llama_cpp
from tests.support.tiny import TOKENS, tiny_model

TEXT = "A river rises in the hills, gathers its streams and slows as it nears the sea. " * 3


def logits(path):
    return engine.load(path, "cpu").logits(TOKENS)


@pytest.mark.parametrize("type_name", DECODERS)
def test_every_type_runs_as_its_dequantised_twin(tiny, type_name, tmp_path):
    path = tiny("llama-experts", tensor_type=type_name, width=256, blocks=1)
    dense = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}

    twin = tiny_model(tmp_path / "dense.gguf", "llama-experts", width=256, blocks=1, tensors=dense)

    np.testing.assert_allclose(logits(path), logits(twin), rtol=0, atol=1e-4)


@pytest.mark.parametrize("type_name", ["F16", "Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS"])
def test_the_real_model_matches_llama_cpp(smollm2, type_name):
    model = engine.load(smollm2(type_name), "cpu")
    ids = model.tokenize(TEXT)

    assert ids == llama_cpp.tokenize(smollm2(type_name), TEXT)
    np.testing.assert_allclose(model.logits(ids), llama_cpp.logits(smollm2(type_name), ids), rtol=0, atol=1e-3)


def test_int16_activations_barely_move_the_real_model(smollm2):
    model = engine.load(smollm2("Q4_K_M"), "cpu")
    ids = model.tokenize(TEXT)[:24]
    stepped, batched = (model.session(24, activations="int16") for _ in range(2))

    decoded, prefilled = [stepped.decode(token).copy() for token in ids], batched.logits_of(*append({batched: ids}))

    exact = log_softmax(model.logits(ids).astype(np.float64), axis=1)
    for logits, is_rounded in ((decoded, True), (prefilled, INTEGERS_ARE_FASTER)):
        kld = (np.exp(exact) * (exact - log_softmax(np.float64(logits), axis=1))).sum(1).mean()
        assert kld < 1e-5 and (kld > 1e-10) == is_rounded


def test_int8_activations_move_it_far_less_than_llama_cpps_own(smollm2):
    model = engine.load(smollm2("Q4_K_M"), "cpu")
    ids = model.tokenize(TEXT)[:24]
    exact = log_softmax(model.logits(ids).astype(np.float64), axis=1)

    def kld(activations):
        session = model.session(24, activations=activations)
        logits = np.float64([session.decode(token).copy() for token in ids])
        return (np.exp(exact) * (exact - log_softmax(logits, axis=1))).sum(1).mean()

    assert 1e-5 < kld("int8") < kld("llama.cpp") / 3


@pytest.mark.parametrize("name", [name for name in DECODERS if is_quantised(name)])
def test_no_code_is_beyond_its_types_bounds(name):
    """The integer products count on them."""
    decoder, (count, size) = DECODERS[name], block_shape(name)
    blocks = np.random.default_rng(0).integers(0, 256, (50, size), np.uint8)
    codes = np.array([decoder.code(HostBlock(block), np.arange(count)) for block in blocks])
    assert decoder.lowest <= codes.min() and codes.max() <= decoder.highest


@pytest.fixture(scope="module")
def gpt2():
    try:
        return locate("hf:openai-community/gpt2")
    except DownloadError as error:
        pytest.skip(f"gpt2 could not be downloaded: {error}")


def test_real_gpt2_matches_llama_cpp(gpt2):
    """By KLD, because llama.cpp's half-precision GELU shifts whole rows of logits, which lie near -100."""
    model = engine.load(gpt2, "cpu")
    ids = model.tokenize(TEXT)

    ours, theirs = (
        log_softmax(side.astype(np.float64), axis=1) for side in (model.logits(ids), llama_cpp.logits(gpt2, ids))
    )

    assert (np.exp(theirs) * (theirs - ours)).sum(1).max() < 1e-5


def test_real_gpt2_matches_transformers(gpt2):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = engine.load(gpt2, "cpu")
    ids = model.tokenize(TEXT)

    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")(torch.tensor([ids])).logits

    # Its logits reach 300, and PyTorch's own float32 is 1.6e-3 from its float64, in the small ones too.
    np.testing.assert_allclose(model.logits(ids), theirs[0].numpy(), rtol=0, atol=4e-3)
