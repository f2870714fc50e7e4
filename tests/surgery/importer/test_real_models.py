import numpy as np
import pytest
from scipy.special import log_softmax

import engine
from surgery.sources.hub import DownloadError
from surgery.sources.locate import locate, source_of
from testkit import llama_cpp

TEXT = (
    "In 1889 the tower wasn't meant to stay:  it was 312 m tall, and “useless”.\n\n"
    "def f(x):\n\treturn x**2  # 東京\nThe capital of France is Paris, and the capital of Italy is"
)


def test_smollm2_answers_in_llama_cpp(smollm2):
    path = smollm2("BF16")
    best = llama_cpp.logits(path, llama_cpp.tokenize(path, TEXT))[-1].argmax()

    assert [best] == llama_cpp.tokenize(path, " Rome")


@pytest.mark.parametrize(
    ("name", "allowed"),
    # llama.cpp takes GPT-2's GELU from a half-precision table, which also shifts a position's logits together.
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 1e-3),
        ("openai-community/gpt2", 5e-2),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", 1e-3),
    ],
)
def test_a_real_model_matches_transformers(name, allowed):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    try:
        path = locate(f"hf:{name}")
    except DownloadError as error:
        pytest.skip(str(error))
    revision = source_of(f"hf:{name}").removeprefix(f"{name}@")
    ids = transformers.AutoTokenizer.from_pretrained(name, revision=revision)(TEXT).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].numpy()

    assert llama_cpp.tokenize(path, TEXT) == ids
    # llama.cpp rounds the activations that meet BF16 experts, so there our engine stands in for it.
    found = engine.load(path, "cpu").logits(ids) if "granite" in name else llama_cpp.logits(path, ids)
    assert np.abs(log_softmax(found, -1) - log_softmax(expected, -1)).max() < allowed
