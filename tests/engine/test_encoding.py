import gguf
import numpy as np
import pytest

from engine.backend import Matrix
from engine.encoding import ggml
from engine.encoding.grids import GRIDS
from engine.encoding.rows import encode_rows
from engine.encoding.tensor import (
    Grams,
    Guide,
    encodable_types,
    encode,
    encode_as_ggml,
    guide_type,
    packed_shape,
    sample_error,
    spans,
    workers,
)
from surgery.support.errors import SurgeryError

RANDOM = np.random.default_rng(15)
MIXING = RANDOM.standard_normal((32, 576)) * 0.25
SCALES = np.exp(RANDOM.standard_normal(576) * 0.5)


def inputs(count, columns=512):
    """Correlated, and of unequal energy, as a real matrix's are."""
    x = RANDOM.standard_normal((count, 576)) + RANDOM.standard_normal((count, 32)) @ MIXING
    return np.ascontiguousarray((x * SCALES)[:, :columns], np.float32)


def guide_of(x, span=8192, starts=None):
    starts = np.array([0, len(x)] if starts is None else starts)
    grams, records = Grams(len(starts) - 1, x.shape[1], span), np.empty(len(starts) - 1, guide_type(x.shape[1], span))
    with workers(2) as each:
        grams.add(x, starts, each)
        grams.write_guide(records, each)
    return Guide(records, span)


def encoded(weights, type_name, guide, threads=2, encode=encode):
    matrix = Matrix("F32", weights.shape[-1], weights.view(np.uint8))
    out = np.empty(packed_shape(matrix, type_name), np.uint8)
    with workers(threads) as each:
        encode(matrix, type_name, guide, out, each)
    return out


def decoded(packed, type_name):
    return gguf.dequantize(packed, gguf.GGMLQuantizationType[type_name])


def error(packed, type_name, weights, x):
    return np.square(x @ (decoded(packed, type_name) - weights).T).sum()


WEIGHTS = (RANDOM.standard_normal((19, 512)) * 0.05).astype(np.float32)
CALIBRATION, UNSEEN = inputs(4096), inputs(1024)
GUIDE = guide_of(CALIBRATION)


@pytest.mark.parametrize("type_name", [*GRIDS, "IQ3_S", "IQ2_XS"])
def test_products_on_unseen_inputs_are_closer_than_with_ggmls_encoder(type_name):
    theirs = ggml.encode(WEIGHTS, type_name, GUIDE.importance(0))
    ratio = error(encoded(WEIGHTS, type_name, GUIDE), type_name, WEIGHTS, UNSEEN) / error(
        theirs, type_name, WEIGHTS, UNSEEN
    )
    assert ratio < (0.6 if type_name in GRIDS else 0.8)


@pytest.mark.parametrize("type_name", [*GRIDS, "IQ3_S", "F16"])
def test_the_error_that_is_reported_is_that_of_the_bytes_as_gguf_reads_them(type_name):
    energy = np.square(SCALES[:512]).astype(np.float32)
    ((_, feedback),) = guide_of(np.diag(np.sqrt(energy))).feedback(0)
    packed, reported = encode_rows(WEIGHTS, type_name, feedback)
    actual = np.square(decoded(packed, type_name) - WEIGHTS) @ (energy + 0.01 * np.median(energy))
    np.testing.assert_allclose(reported, actual, rtol=2e-3)


@pytest.mark.parametrize("type_name", GRIDS)
def test_zeros_stay_zeros_and_odd_rows_stay_close(type_name):
    weights = WEIGHTS[:6].copy()
    weights[0], weights[1], weights[2] = 0, 0.25, np.abs(weights[2])
    weights[3] *= 1e-3
    weights[4] *= 1e4
    weights[5] = -np.abs(weights[5])
    back = decoded(encoded(weights, type_name, guide_of(np.zeros((0, 512), np.float32))), type_name)
    assert not back[0].any()
    limit = {"Q2_K": 0.4, "Q3_K": 0.2}.get(type_name, 0.12)
    assert (np.linalg.norm(back - weights, axis=1)[1:] < limit * np.linalg.norm(weights, axis=1)[1:]).all()


def test_a_short_last_panel_and_several_spans():
    weights, x = (RANDOM.standard_normal((16, 576)) * 0.05).astype(np.float32), inputs(4096, 576)
    assert spans(576, 512) == [slice(0, 256), slice(256, 576)]
    whole, split = (error(encoded(weights, "Q4_0", guide_of(x, span)), "Q4_0", weights, x) for span in (1024, 512))
    assert whole < split < error(gguf.quantize(weights, gguf.GGMLQuantizationType.Q4_0), "Q4_0", weights, x)


def test_each_expert_is_encoded_for_its_own_inputs_whatever_the_threads():
    weights, other = np.stack([WEIGHTS] * 3), np.ascontiguousarray(CALIBRATION[:, ::-1])
    guide = guide_of(np.vstack([CALIBRATION, other]), starts=[0, 4096, 4096, 8192])
    packed = encoded(weights, "Q4_K", guide)
    np.testing.assert_array_equal(packed, encoded(weights, "Q4_K", guide, threads=1))
    np.testing.assert_array_equal(packed[0], encoded(WEIGHTS, "Q4_K", GUIDE))
    own, unreached, foreign = (error(packed[expert], "Q4_K", WEIGHTS, other) for expert in (2, 1, 0))
    assert own < unreached < foreign


@pytest.mark.parametrize(("type_name", "step"), [("F16", 2**-11), ("BF16", 2**-8)])
@pytest.mark.parametrize("columns", [100, 172, 300])
def test_floats_take_rows_of_any_length(type_name, step, columns):
    weights, guide = WEIGHTS[:, :columns].copy(), guide_of(inputs(512, columns))

    np.testing.assert_allclose(decoded(encoded(weights, type_name, guide), type_name), weights, step, step / 10)
    np.testing.assert_array_equal(
        encoded(weights, type_name, guide, encode=encode_as_ggml), ggml.encode(weights, type_name, None)
    )
    assert 0 < sample_error(Matrix("F32", columns, weights.view(np.uint8)), type_name, guide) < np.inf


def test_one_weight_beyond_f16_is_never_stored_as_infinity():
    weights = np.tile(WEIGHTS, (40, 1))
    weights[-1, 7] = -7e4  # in a row that is not sampled
    matrix = Matrix("F32", 512, weights.view(np.uint8))

    assert sample_error(matrix, "BF16", GUIDE) < sample_error(matrix, "F16", GUIDE) == np.inf
    for way in (encode, encode_as_ggml):
        with pytest.raises(SurgeryError, match="F16 cannot hold a weight of -70000"):
            encoded(weights, "F16", GUIDE, encode=way)


def test_without_ggml_only_its_types_are_missing(monkeypatch):
    assert "IQ2_XS" in encodable_types()
    monkeypatch.setattr(ggml, "_quantize_chunk", lambda: None)
    assert encodable_types() == [*GRIDS, "F16", "BF16"]
