"""Holds `activations="llama.cpp"` to build 11549, which has no BLAS and so rounds a batch of any size.

A difference in the last bit tips some rounding, and that tips many more. So only the reference follows llama.cpp's
logits, and only until that happens; the CPU's fast path is held to the size of the damage.
"""

import gguf
import numpy as np
import pytest
from scipy.special import log_softmax

import engine
from engine.devices import open_backend
from engine.generation.model import Model
from engine.network import Network, Variant
from engine.options import LLAMA_CPP
from engine.reference.backend import ReferenceBackend
from engine.tensor_types import ACTIVATION_BLOCKS, DECODERS, activation_type
from surgery.model_file import ModelFile
from testkit import ggml_cpu, llama_cpp
from tests.engine.operation_cases import normal
from tests.support.tiny import TOKENS

BACK_ENDS = {"cpu": lambda: open_backend("cpu"), "reference": ReferenceBackend}


def logits(path, ops, ids=TOKENS):
    return Model(Network(ModelFile.open(path), ops), Variant()).logits(ids)


def rounding_cpu():
    return open_backend("cpu", activations=LLAMA_CPP)


def kld(first, second):
    first, second = (log_softmax(np.float64(side), axis=1) for side in (first, second))
    return (np.exp(first) * (first - second)).sum(1)


def test_each_type_of_weights_takes_ggmls_type_of_input():
    assert {name: activation_type(name) for name in DECODERS} == {n: ggml_cpu.vec_dot_type(n) for n in DECODERS}


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("type_name", ACTIVATION_BLOCKS)
def test_the_rounding_is_ggmls_bit_for_bit(back_end, type_name):
    x = normal(60, 512) * np.geomspace(1e-9, 1e4, 60, dtype=np.float32)[:, None]
    x[0], x[1], x[2] = 0, np.arange(512) % 32 * 8 + 6, np.arange(512) + 2048  # the whole numbers make ties

    np.testing.assert_array_equal(BACK_ENDS[back_end]().round_activations(x, type_name), ggml_cpu.rounded(x, type_name))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("type_name", ACTIVATION_BLOCKS)
def test_nothing_overflows_and_a_nan_is_not_rounded_away(back_end, type_name):
    ops, x = BACK_ENDS[back_end](), normal(2, 256)
    np.testing.assert_array_equal(
        ops.round_activations(x * 2**40, type_name), ops.round_activations(x * 2**8, type_name) * 2**32
    )
    for place in (0, 37, 255):
        spoilt = np.where(np.arange(256) == place, np.float32("nan"), x)
        assert np.isnan(ops.round_activations(spoilt, type_name)[:, place]).all()


@pytest.mark.parametrize("variant", ["llama", "granitemoe-shared"])
@pytest.mark.parametrize("type_name", [name for name in DECODERS if name != "F32"])
def test_logits_move_as_llama_cpps_do(tiny, variant, type_name):
    path = tiny(variant, tensor_type=type_name, width=256, blocks=1)
    exact, theirs = logits(path, ReferenceBackend()), llama_cpp.logits(path, TOKENS, build=11549)
    defined, fast = logits(path, ReferenceBackend(activations=LLAMA_CPP)), logits(path, rounding_cpu())
    damage = np.median(kld(exact, theirs))

    assert np.median(kld(exact, defined)) == pytest.approx(damage, rel=0.2)
    assert np.median(kld(exact, fast)) == pytest.approx(damage, rel=0.2 if type_name != "F16" else 0.5)
    if activation_type(type_name) != "Q8_1":  # whose sum llama.cpp rounds too, which tips the rest
        assert kld(theirs, defined).min() < damage / 1000


@pytest.mark.parametrize("type_name", ["Q8_0", "Q5_1", "Q4_K"])
def test_two_loud_channels_that_no_weight_reads_drown_the_rest(tiny, type_name):
    tensors = {}
    for tensor in gguf.GGUFReader(tiny(width=256)).tensors:
        if tensor.name.endswith(("ffn_norm.weight", "ffn_gate.weight", "ffn_up.weight")):
            tensors[tensor.name] = np.array(tensor.data)
            tensors[tensor.name][..., [3, 100]] = 150 if "norm" in tensor.name else 0
    parent = tiny(width=256, tensors=tensors)
    child = llama_cpp.quantize(parent, parent.with_name("child.gguf"), type_name)
    ids = np.random.default_rng(0).integers(0, 300, 256).tolist()
    exact = logits(child, open_backend("cpu"), ids)
    session = engine.load(child, "cpu").session(256, activations=LLAMA_CPP)

    damage = kld(exact, llama_cpp.logits(child, ids, build=11549)).mean()
    assert damage > 0.005
    assert kld(exact, logits(child, rounding_cpu(), ids)).mean() == pytest.approx(damage, rel=0.1)
    assert kld(exact, [session.decode(token).copy() for token in ids]).mean() == pytest.approx(damage, rel=0.1)


def test_another_process_can_open_the_same_back_end():
    described = open_backend("cpu").with_activations(LLAMA_CPP).describe()

    assert described["activations"] == LLAMA_CPP
    assert open_backend("cpu", activations=described["activations"]).describe() == described
    assert rounding_cpu().with_activations("float32").describe() == open_backend("cpu").describe()
