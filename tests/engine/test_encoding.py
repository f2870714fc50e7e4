import gguf
import numpy as np
import pytest

from engine.backend import Matrix
from engine.encoding import ggml
from engine.encoding.grids import GRIDS
from engine.encoding.hessians import HessianFactors, Hessians, factors_type, spans
from engine.encoding.rows import pack, round_rows
from engine.encoding.tensor import encodable_types, encode, encode_as_ggml, packed_shape, sample_error
from engine.encoding.workers import workers
from surgery.support.errors import SurgeryError

RANDOM = np.random.default_rng(15)
MIXING = RANDOM.standard_normal((32, 576)) * 0.25
SCALES = np.exp(RANDOM.standard_normal(576) * 0.5)


def inputs(count, columns=512):
    """Correlated, and of unequal energy, as a real matrix's are."""
    x = RANDOM.standard_normal((count, 576)) + RANDOM.standard_normal((count, 32)) @ MIXING
    return np.ascontiguousarray((x * SCALES)[:, :columns], np.float32)


def factors_of(x, span=8192, starts=None):
    starts = np.array([0, len(x)] if starts is None else starts)
    hessians = Hessians(len(starts) - 1, x.shape[1], span)
    records = np.empty(len(starts) - 1, factors_type(x.shape[1], span))
    with workers(2) as each:
        hessians.add(x, starts, each)
        hessians.factorise(records, each)
    return HessianFactors(records, span)


def encoded(weights, type_name, factors, threads=2, encode=encode):
    matrix = Matrix("F32", weights.shape[-1], weights.view(np.uint8))
    out = np.empty(packed_shape(matrix, type_name), np.uint8)
    with workers(threads) as each:
        encode(matrix, type_name, factors, out, each)
    return out


def decoded(packed, type_name):
    return gguf.dequantize(packed, gguf.GGMLQuantizationType[type_name])


def error(packed, type_name, weights, x):
    return np.square(x @ (decoded(packed, type_name) - weights).T).sum()


WEIGHTS = (RANDOM.standard_normal((19, 512)) * 0.05).astype(np.float32)
CALIBRATION, UNSEEN = inputs(4096), inputs(1024)
FACTORS = factors_of(CALIBRATION)


@pytest.mark.parametrize("type_name", [*GRIDS, "IQ3_S", "IQ2_XS"])
def test_products_on_unseen_inputs_are_closer_than_with_ggmls_encoder(type_name):
    theirs = ggml.encode(WEIGHTS, type_name, FACTORS.importance(0))
    ratio = error(encoded(WEIGHTS, type_name, FACTORS), type_name, WEIGHTS, UNSEEN) / error(
        theirs, type_name, WEIGHTS, UNSEEN
    )
    assert ratio < (0.6 if type_name in GRIDS else 0.8)


@pytest.mark.parametrize("type_name", [*GRIDS, "IQ3_S", "F16"])
def test_the_error_that_is_reported_is_that_of_the_bytes_as_gguf_reads_them(type_name):
    energy = np.square(SCALES[:512]).astype(np.float32)
    ((_, feedback),) = factors_of(np.diag(np.sqrt(energy))).feedback(0)
    rounded, reported = round_rows(WEIGHTS, type_name, feedback)
    packed = pack(rounded, type_name)
    actual = np.square(decoded(packed, type_name) - WEIGHTS) @ (energy + 0.01 * np.median(energy))
    np.testing.assert_allclose(reported, actual, rtol=2e-3)


@pytest.mark.parametrize("type_name", GRIDS)
def test_codes_and_scales_are_the_weights_and_can_change_before_they_are_packed(type_name):
    ((_, feedback),), grid = FACTORS.feedback(0), GRIDS[type_name]
    rounded, _ = round_rows(WEIGHTS, type_name, feedback)
    rounded = rounded._replace(d=rounded.d * np.float16(1.25))
    codes, scales, minimums, d, m = (np.repeat(field, 512 // field.shape[1], 1) for field in rounded)

    scaled, m = grid.levels[codes] * d, m.astype(np.float32) if grid.has_offset else 0
    weights = scaled * scales - m * minimums if grid.multiples else scaled + m

    np.testing.assert_allclose(decoded(pack(rounded, type_name), type_name), weights, atol=1e-7)


@pytest.mark.parametrize("type_name", GRIDS)
def test_zeros_stay_zeros_and_odd_rows_stay_close(type_name):
    weights = WEIGHTS[:6].copy()
    weights[0], weights[1], weights[2] = 0, 0.25, np.abs(weights[2])
    weights[3] *= 1e-3
    weights[4] *= 1e4
    weights[5] = -np.abs(weights[5])
    back = decoded(encoded(weights, type_name, factors_of(np.zeros((0, 512), np.float32))), type_name)
    assert not back[0].any()
    limit = {"Q2_K": 0.4, "Q3_K": 0.2}.get(type_name, 0.12)
    assert (np.linalg.norm(back - weights, axis=1)[1:] < limit * np.linalg.norm(weights, axis=1)[1:]).all()


def test_a_short_last_panel_and_several_spans():
    weights, x = (RANDOM.standard_normal((16, 576)) * 0.05).astype(np.float32), inputs(4096, 576)
    assert spans(576, 512) == [slice(0, 256), slice(256, 576)]
    whole, split = (error(encoded(weights, "Q4_0", factors_of(x, span)), "Q4_0", weights, x) for span in (1024, 512))
    assert whole < split < error(gguf.quantize(weights, gguf.GGMLQuantizationType.Q4_0), "Q4_0", weights, x)


def test_each_expert_is_encoded_for_its_own_inputs_whatever_the_threads():
    weights, other = np.stack([WEIGHTS] * 3), np.ascontiguousarray(CALIBRATION[:, ::-1])
    factors = factors_of(np.vstack([CALIBRATION, other]), starts=[0, 4096, 4096, 8192])
    packed = encoded(weights, "Q4_K", factors)
    np.testing.assert_array_equal(packed, encoded(weights, "Q4_K", factors, threads=1))
    np.testing.assert_array_equal(packed[0], encoded(WEIGHTS, "Q4_K", FACTORS))
    own, unreached, foreign = (error(packed[expert], "Q4_K", WEIGHTS, other) for expert in (2, 1, 0))
    assert own < unreached < foreign


@pytest.mark.parametrize(("type_name", "step"), [("F16", 2**-11), ("BF16", 2**-8)])
@pytest.mark.parametrize("columns", [100, 172, 300])
def test_floats_take_rows_of_any_length(type_name, step, columns):
    weights, factors = WEIGHTS[:, :columns].copy(), factors_of(inputs(512, columns))

    np.testing.assert_allclose(decoded(encoded(weights, type_name, factors), type_name), weights, step, step / 10)
    np.testing.assert_array_equal(
        encoded(weights, type_name, factors, encode=encode_as_ggml), ggml.encode(weights, type_name, None)
    )
    assert 0 < sample_error(Matrix("F32", columns, weights.view(np.uint8)), type_name, factors) < np.inf


def test_one_weight_beyond_f16_is_never_stored_as_infinity():
    weights = np.tile(WEIGHTS, (40, 1))
    weights[-1, 7] = -7e4  # in a row that is not sampled
    matrix = Matrix("F32", 512, weights.view(np.uint8))

    assert sample_error(matrix, "BF16", FACTORS) < sample_error(matrix, "F16", FACTORS) == np.inf
    for way in (encode, encode_as_ggml):
        with pytest.raises(SurgeryError, match="F16 cannot hold a weight of -70000"):
            encoded(weights, "F16", FACTORS, encode=way)


def test_without_ggml_only_its_types_are_missing(monkeypatch):
    assert "IQ2_XS" in encodable_types()
    monkeypatch.setattr(ggml, "_quantize_chunk", lambda: None)
    assert encodable_types() == [*GRIDS, "F16", "BF16"]
