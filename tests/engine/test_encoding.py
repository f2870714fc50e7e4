import gguf
import numpy as np
import pytest

from engine.backend import Matrix
from engine.encoding import byte_sums, ggml
from engine.encoding.encoder import Encoding, HessianShape
from engine.encoding.grids import GRIDS
from engine.encoding.hessians import ABSORBED, HostHessians, spans
from engine.encoding.operands import Operand, add_product
from engine.encoding.rows import TRIES, pack, round_rows
from engine.encoding.tensor import encode, encode_as_ggml, row_errors
from engine.encoding.waves import felt_by_row, rows_of, waves_of
from engine.encoding.workers import workers
from surgery.support.errors import SurgeryError

RANDOM = np.random.default_rng(15)
MIXING = RANDOM.standard_normal((32, 576)) * 0.25
SCALES = np.exp(RANDOM.standard_normal(576) * 0.5)


def inputs(count, columns=512, rng=RANDOM):
    """Correlated, and of unequal energy, as a real matrix's are."""
    x = rng.standard_normal((count, 576)) + rng.standard_normal((count, 32)) @ MIXING
    return np.ascontiguousarray((x * SCALES)[:, :columns], np.float32)


def factors_of(x, span=8192, starts=None, weights=None, misses=None, pooled=False, threads=2):
    starts = np.array([0, len(x)] if starts is None else starts)
    shape = HessianShape(len(starts) - 1, x.shape[1], span, 0 if misses is None else misses.shape[1], pooled)
    with workers(threads) as each:
        hessians = HostHessians(shape, each)
        hessians.add(x, starts, weights, misses)
        return hessians.factorise()


def matrix_of(weights):
    return Matrix("F32", weights.shape[-1], weights.view(np.uint8))


def encoded(weights, type_name, factors, threads=2):
    with workers(threads) as each:
        return encode([Encoding(matrix_of(weights), type_name, factors)], TRIES, each)[0]


def as_ggml(weights, type_name):
    with workers(2) as each:
        return encode_as_ggml(matrix_of(weights), type_name, None, each)


def decoded(packed, type_name):
    return gguf.dequantize(packed, gguf.GGMLQuantizationType[type_name])


def error(packed, type_name, weights, x):
    return np.square(x @ (decoded(packed, type_name) - weights).T).sum()


WEIGHTS = (RANDOM.standard_normal((19, 512)) * 0.05).astype(np.float32)
CALIBRATION, UNSEEN = inputs(4096), inputs(1024)
FACTORS = factors_of(CALIBRATION)


@pytest.mark.parametrize("type_name", [*GRIDS, "IQ3_S", "IQ2_XS"])
def test_products_on_unseen_inputs_are_closer_than_with_ggmls_encoder(type_name):
    theirs = ggml.encode(WEIGHTS, type_name, np.square(CALIBRATION).mean(0))
    ratio = error(encoded(WEIGHTS, type_name, FACTORS), type_name, WEIGHTS, UNSEEN) / error(
        theirs, type_name, WEIGHTS, UNSEEN
    )
    assert ratio < (0.6 if type_name in GRIDS else 0.8)


@pytest.mark.parametrize("type_name", [*GRIDS, "IQ3_S", "F16"])
def test_the_error_that_is_reported_is_that_of_the_bytes_as_gguf_reads_them(type_name):
    energy = np.square(SCALES[:512]).astype(np.float32)
    feedback = factors_of(np.diag(np.sqrt(energy)))[0][0].feedback
    rounded, reported = round_rows(WEIGHTS, type_name, feedback)
    packed = pack(rounded, type_name)
    actual = np.square(decoded(packed, type_name) - WEIGHTS) @ (energy + 0.01 * np.median(energy))
    np.testing.assert_allclose(reported, actual / energy.sum(), rtol=2e-3)


@pytest.mark.parametrize("type_name", GRIDS)
def test_codes_and_scales_are_the_weights_and_can_change_before_they_are_packed(type_name):
    feedback, grid = FACTORS[0][0].feedback, GRIDS[type_name]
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


@pytest.mark.parametrize("type_name", [name for name, grid in GRIDS.items() if not grid.has_offset])
def test_the_small_weights_of_one_very_loud_input_are_kept(type_name):
    x, weights = inputs(2048, rng=np.random.default_rng(1)), WEIGHTS.copy()
    x[:, 300] = np.random.default_rng(2).standard_normal(2048) * 1e4
    weights[:, 300] /= 50

    found = decoded(encoded(weights, type_name, factors_of(x)), type_name)

    assert np.linalg.norm(found[:, 300] - weights[:, 300]) < 0.3 * np.linalg.norm(weights[:, 300])


def gradients_by_head(count, rng, heads=9):
    """Two draws of [count, heads, 32], in which each head has a few strong directions of its own."""
    mixing = rng.standard_normal((heads, 4, 32))
    return (rng.standard_normal((2, count, heads, 1, 4)) @ mixing)[..., 0, :] + rng.normal(
        0, 0.5, (2, count, heads, 32)
    )


@pytest.mark.parametrize("type_name", ["Q4_K", "IQ3_S"])
def test_later_rows_cancel_what_is_felt_of_earlier_rows_errors_as_foreseen(type_name):
    rng = np.random.default_rng(1)
    weights, (seen, unseen) = rng.standard_normal((2, 288, 512), np.float32), gradients_by_head(500, rng)
    waves = waves_of(np.einsum("thi,thj->hij", seen, seen))

    def felt(waves, threads=2):
        """By the rows together, and by each as if it were alone: [2, experts]."""
        with workers(threads) as each:
            (packed,) = encode([Encoding(matrix_of(weights), type_name, FACTORS, waves)], 16, each)
        errors, gradients = (decoded(packed, type_name) - weights) @ UNSEEN.T, unseen.reshape(500, -1)
        return np.array([np.square(gradients @ errors), np.square(gradients) @ np.square(errors)]).sum((2, 3))

    (together, alone), foreseen = felt(waves) / felt(()), felt_by_row(waves).sum() / np.square(seen).sum()
    assert sorted(np.hstack(rows_of(waves)).ravel()) == list(range(288)) and (felt(waves, 1) == felt(waves)).all()
    assert (together < 0.2).all()
    assert 0.8 * together + 0.2 * alone == pytest.approx(foreseen, rel=0.1)  # as G is shrunk


def test_rows_that_are_felt_apart_keep_their_own_weights():
    weights = np.random.default_rng(0).uniform(1, 9, (3, 16))

    waves = waves_of(weights[..., None] * np.eye(16))

    np.testing.assert_allclose(felt_by_row(waves), weights.ravel(), rtol=0.01)
    assert not any(wave.gains.any() for wave in waves)


@pytest.mark.parametrize("felt_rows", [0, 1, 3])
def test_rows_that_are_hardly_felt_give_waves_that_are_finite(felt_rows):
    gradients = RANDOM.standard_normal((2, 8)).astype(np.float32) * (np.arange(8) < felt_rows) * np.float32(1e-12)

    waves = waves_of((gradients.T @ gradients)[None])

    assert all(np.abs(wave.gains).max(initial=0) < 10 for wave in waves) and (felt_by_row(waves) > 0).all()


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
    np.testing.assert_array_equal(as_ggml(weights, type_name), ggml.encode(weights, type_name, None))
    assert 0 < row_errors(Encoding(matrix_of(weights), type_name, factors), np.array([[0, 3]]), TRIES)[0] < np.inf


def test_one_weight_beyond_f16_is_never_stored_as_infinity():
    weights = np.tile(WEIGHTS, (40, 1))
    weights[-1, 7] = -7e4

    for way in (lambda: encoded(weights, "F16", FACTORS), lambda: as_ggml(weights, "F16")):
        with pytest.raises(SurgeryError, match="F16 cannot hold a weight of -70000"):
            way()


@pytest.mark.usefixtures("float_sums")
def test_the_factors_solve_with_the_shrunk_hessian_whatever_the_threads():
    x, rows = inputs(2048, 576), RANDOM.standard_normal((5, 576)).astype(np.float32)
    hessian = x.T.astype(np.float64) @ x
    energy = hessian.diagonal() + 0.01 * np.median(hessian.diagonal())
    shrunk = hessian * (1 - (0.2 + 0.8 * 576 / (576 + 2048)))
    np.fill_diagonal(shrunk, energy)

    two, one = (factors_of(x, threads=threads)[0][0].feedback for threads in (2, 1))

    np.testing.assert_array_equal(two.factors, one.factors)
    np.testing.assert_allclose(two.solve(rows) @ (shrunk / hessian.trace()), rows, atol=2e-4)


def test_a_matrix_makes_up_for_the_misses_that_its_inputs_explain():
    drift = (RANDOM.standard_normal(WEIGHTS.shape) * 0.01).astype(np.float32)
    misses = CALIBRATION @ drift.T + RANDOM.standard_normal((4096, 19), np.float32) * 0.1

    plain, absorbing = (encoded(WEIGHTS, "Q8_0", factors_of(CALIBRATION, misses=m)) for m in (None, misses))

    left = error(absorbing, "Q8_0", WEIGHTS + drift, UNSEEN) / error(plain, "Q8_0", WEIGHTS + drift, UNSEEN)
    assert (1 - ABSORBED) ** 2 < left < 0.35


def test_tokens_that_weigh_more_get_closer_products():
    other = np.ascontiguousarray(CALIBRATION[:, ::-1])
    both, weights = np.vstack([CALIBRATION, other]), np.repeat(np.float32([1, 0.01]), 4096)

    even, weighed = (encoded(WEIGHTS, "Q4_K", factors_of(both, weights=w)) for w in (None, weights))

    assert error(weighed, "Q4_K", WEIGHTS, UNSEEN) < 0.85 * error(even, "Q4_K", WEIGHTS, UNSEEN)


def test_a_few_very_heavy_tokens_do_not_switch_feedback_off():
    seen, heavy = inputs(8192, rng=np.random.default_rng(1)), np.ones(8192, np.float32)
    heavy[::512], seen[::512] = 2000, seen[0] / 10  # as for V at each window's first token, whose input is quiet

    even, weighed = (encoded(WEIGHTS, "Q4_0", factors_of(seen, weights=w)) for w in (None, heavy))

    assert error(weighed, "Q4_0", WEIGHTS, UNSEEN) < 1.2 * error(even, "Q4_0", WEIGHTS, UNSEEN)


def with_massive_rows(x, loudness):
    """Like granite's: one row of each window has four loud inputs, and some quieter ones."""
    rng, x = np.random.default_rng(1), x / np.sqrt(np.square(x).mean())
    row = np.zeros(x.shape[1])
    row[[3, 70, 200, 333, 10, 90, 150, 410]] = [1, 0.6, -0.6, 0.3, 0.04, -0.02, 0.005, 0.002]
    x[::512] += loudness * row * rng.uniform(0.8, 1.2, (len(x[::512]), 1))
    return x


@pytest.mark.parametrize("loudness", [2e4, 1e6])
@pytest.mark.parametrize("absorbs", [False, True])
def test_a_massive_activation_costs_the_other_tokens_little(loudness, absorbs):
    x, unseen = with_massive_rows(CALIBRATION, loudness), with_massive_rows(UNSEEN, loudness)[::512]
    gain = 1.02 if absorbs else 1  # what the massive rows' products lack
    misses = (gain - 1) * (np.arange(len(x)) % 512 == 0)[:, None].astype("f4") * (x @ WEIGHTS.T) if absorbs else None

    packed = encoded(WEIGHTS, "IQ4_NL", factors_of(x, misses=misses))

    without = encoded(WEIGHTS, "IQ4_NL", factors_of(CALIBRATION))
    assert error(packed, "IQ4_NL", WEIGHTS, UNSEEN) < 1.4 * error(without, "IQ4_NL", WEIGHTS, UNSEEN)
    assert error(packed, "IQ4_NL", gain * WEIGHTS, unseen) < 0.01 * error(without, "IQ4_NL", gain * WEIGHTS, unseen)


def test_an_expert_that_meets_only_massive_activations_is_factorised():
    x = CALIBRATION.copy()
    x[:8] = np.where(np.arange(512) % 4, 1, 1e4) * x[0]

    (span,), _ = factors_of(x, starts=[0, 8, len(x)])

    assert all(panel.within.diagonal().min() > 0 for panel in span.feedback.panels())


def test_a_rarely_used_expert_borrows_the_others_inputs():
    weights, starts = np.stack([WEIGHTS] * 3), [0, 4090, 4096, 4096]

    alone, pooled = (encoded(weights, "Q4_K", factors_of(CALIBRATION, starts=starts, pooled=p)) for p in (False, True))

    for expert in (1, 2):
        assert error(pooled[expert], "Q4_K", WEIGHTS, UNSEEN) < 0.7 * error(alone[expert], "Q4_K", WEIGHTS, UNSEEN)


def test_it_never_overshoots_where_few_inputs_all_move_together():
    x = (RANDOM.standard_normal((300, 1)) + 0.1 * RANDOM.standard_normal((300, 512))).astype(np.float32)
    drift = np.full(WEIGHTS.shape, 0.01, np.float32)

    moved = decoded(encoded(WEIGHTS, "Q8_0", factors_of(x, misses=x @ drift.T)), "Q8_0") - WEIGHTS

    assert (moved / drift).mean() == pytest.approx(ABSORBED, rel=0.05)


@pytest.mark.parametrize("tokens", [1, 256, 771])
def test_sums_in_bytes_are_near_and_never_overflow(tokens, monkeypatch):
    """Equal columns fill the 16-bit sums, in both halves of a lane or in one; equal peaks fill a pair of products."""
    monkeypatch.setattr(byte_sums, "IS_FASTER", True)
    x, weights, place = inputs(tokens, 300), RANDOM.uniform(0.5, 2, tokens).astype(np.float32), np.arange(tokens)
    hard = [place >= 0, place % 4 < 2, place < 2, place < 0, 1 + 1e9 * (place == 0)]
    x[:, :15] = np.stack([sign * column / np.sqrt(weights) for column in hard for sign in (1, 1, -1)], 1)
    whole, part = np.ones((300, 300), np.float32), np.zeros((300, 300), np.float32)
    with workers() as each:
        rounded = Operand.of_each(x, weights, {0: slice(0, tokens)}, each)[0]

    add_product(whole, rounded, rounded)
    add_product(part[:256, 256:], rounded[0:256], rounded[256:300])

    exact = (x.T * weights.astype(np.float64)) @ x
    lengths = np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))
    assert (np.abs(whole - 1 - exact) <= 0.04 * lengths + 1e-6).all()
    assert np.median(np.abs(whole - 1 - exact)[15:, 15:] / lengths[15:, 15:]) < 0.002
    np.testing.assert_allclose(part[:256, 256:] + 1, whole[:256, 256:], rtol=1e-6)
    assert not part[256:].any() and not part[:, :256].any()
