"""A tiny model whose sublayers matter little and unequally, as a real one's do, and text to measure it on."""

import gguf
import numpy as np

from ablation.corpus import read_corpus
from tests.support.tiny import tiny_model


def graded_model(path, variant="llama", *, blocks=6, seed=0):
    tiny_model(path, variant, blocks=blocks, seed=seed)
    random = np.random.default_rng(seed)
    outputs = {
        tensor.name: np.array(tensor.data) * random.uniform(0.05, 0.3)
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name.endswith(("attn_output.weight", "ffn_down.weight"))
    }
    return tiny_model(path, variant, blocks=blocks, seed=seed, tensors=outputs)


def write_corpus(path, characters=12_000):
    path.write_text("\n".join(read_corpus([]).documents)[:characters], encoding="utf-8")
    return path
