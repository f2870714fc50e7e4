import gguf
import numpy as np
import pytest

from testkit import llama_cpp, synthetic
from tests.support.tiny import TOKENS, blueprint


@pytest.mark.parametrize(
    ("variant", "blocks", "mix"),
    [("apertus", 9, "Q4_K_S"), ("llama", 9, "Q4_K_M"), ("llama", 2, "Q4_0"), ("gemma4-e", 6, "Q4_0")],
)
def test_the_type_mix_is_llama_quantize_s(tiny, tmp_path, variant, blocks, mix):
    source = tiny(variant, width=256, blocks=blocks, tensor_type="F16")
    quantised = gguf.GGUFReader(llama_cpp.quantize(source, tmp_path / "out.gguf", mix))
    real = {tensor.name: tensor.tensor_type for tensor in quantised.tensors if len(tensor.shape) > 1}

    assert {name: synthetic.matrix_type(blueprint(variant, 256, blocks), name, mix) for name in real} == real


def test_a_streamed_file_runs_in_llama_cpp_with_well_scaled_logits_and_no_ties(tmp_path):
    path = synthetic.gemma4_e4b(tmp_path / "e4b.gguf", blocks=2, vocabulary=8192)
    logits = llama_cpp.logits(path, TOKENS)

    assert 0.5 < logits.std() < 2
    assert len(np.unique(logits[:2].T, axis=0)) == 8192
    assert len(llama_cpp.tokenize(path, " the zoo", add_bos=False)) <= 3, "the merges did nothing"
