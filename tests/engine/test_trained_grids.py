import gguf
import ml_dtypes
import numpy as np
import pytest

from engine.encoding.trained import recover

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def trained(storage, lowest=-8, highest=7, size=0.01):
    """Each block reaches its own number of steps. Returns the weights as they were trained, and as they are stored."""
    random = np.random.default_rng(9)
    reach = random.integers(1, 9, (24, 8, 1))
    levels = np.clip(np.rint(random.uniform(-1, 1, (24, 8, 32)) * (reach + 0.49)), lowest, highest)
    steps = (size * np.exp(random.standard_normal((24, 8, 1)) * 0.5)).astype(np.float16)
    exact = (levels * steps).reshape(24, 256).astype(np.float32)
    return exact, exact.astype(storage).astype(np.float32)


@pytest.mark.parametrize(("lowest", "highest"), [(-8, 7), (-7, 7), (-7, 8)])
@pytest.mark.parametrize(("storage", "rounding"), [(np.float32, 0), (np.float16, 2**-10), (ml_dtypes.bfloat16, 2**-8)])
def test_the_grid_comes_back_where_the_usual_encoder_misses_it(storage, rounding, lowest, highest):
    exact, stored = trained(storage, lowest, highest)

    np.testing.assert_allclose(gguf.dequantize(recover(stored), Q4_0), exact, rtol=rounding)
    assert not np.allclose(gguf.dequantize(gguf.quantize(stored, Q4_0), Q4_0), exact, rtol=0.05)


def test_zero_constant_and_vanishing_rows_are_on_a_grid():
    _, stored = trained(np.float16)
    stored[0], stored[1], stored[2] = 0, -0.25, (stored[2] * 1e-4).astype(np.float16)
    np.testing.assert_allclose(gguf.dequantize(recover(stored), Q4_0), stored, rtol=2**-9, atol=5e-7)


@pytest.mark.parametrize("stray", [0.03, 1.02, 3.5, 8, 9, np.inf, np.nan])
def test_one_weight_off_the_grid_is_enough_to_say_no(stray):
    _, stored = trained(ml_dtypes.bfloat16)
    stored[-1, -32:] = np.tile(np.arange(-8, 8), 2) / 64
    assert recover(stored) is not None
    stored[-1, -1] = stray / 64
    assert recover(stored) is None


@pytest.mark.parametrize("size", [1e-9, 1e-5, 0.02, 100])
def test_ordinary_weights_are_on_no_grid(size):
    assert recover((np.random.default_rng(9).standard_normal((4, 64)) * size).astype(np.float32)) is None


def test_what_q4_0_cannot_hold_is_refused():
    exact, _ = trained(np.float32)
    assert recover(exact[:, :48]) is None
    assert recover(exact * np.float32(2**30)) is None
    assert recover(exact * np.float32(2**-30)) is None
