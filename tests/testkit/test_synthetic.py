import gguf
import numpy as np
import pytest

import engine
from engine.architectures.sublayer import Tap
from engine.network import UNCUT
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


def test_sixty_blocks_do_not_magnify_rounding_past_the_gpu_benchmarks_tolerance(tmp_path):
    class Noise(Tap):
        def multiply(self, ops, ref, x, matrix, routing):
            exact = ops.matmul(x, matrix, routing)
            return exact * (1 + np.float32(2e-6) * np.random.default_rng(0).standard_normal(exact.shape, np.float32))

    plan = synthetic.gemma4_31b_shape(vocabulary=1024)
    plan.keys |= {"embedding_length": 256, "feed_forward_length": 512}
    plan.keys |= {"attention.head_count": 1, "attention.head_count_kv": [1] * 60}
    network = engine.load(synthetic.write(tmp_path / "deep.gguf", plan, "Q8_0"), "cpu").network

    exact, noisy = (network.forward(network.batch([TOKENS], 64), UNCUT, {}, tap=tap).x for tap in (Tap(), Noise()))

    assert 0 < np.abs(network.head(network.ops, noisy) - network.head(network.ops, exact)).max() < 1e-3
