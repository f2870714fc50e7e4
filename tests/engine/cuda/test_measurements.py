"""What the GPU's benchmark counts, which needs no GPU."""

import gguf
import pytest

import engine
from testkit.gpu_measurements import decode_speed


def test_a_token_reads_neither_the_embedding_nor_the_experts_that_it_passes_over(tiny):
    model = engine.load(tiny("qwen3moe"), "cpu")
    anatomy, tensors = model.network.anatomy, gguf.GGUFReader(tiny("qwen3moe")).tensors
    experts = sum(tensor.n_bytes for tensor in tensors if "_exps" in tensor.name)
    others = sum(tensor.n_bytes for tensor in tensors if "_exps" not in tensor.name and "embd" not in tensor.name)

    tokens, read = decode_speed(model, 4, 2)

    assert anatomy.experts_used < anatomy.experts
    assert read / tokens == pytest.approx(others + experts * anatomy.experts_used / anatomy.experts)
