"""Our search in the IQ1 to IQ3 types, judged by `gguf`, by ggml and by brute force."""

import ctypes

import gguf
import numpy as np
import pytest

from engine.encoding import ggml
from engine.encoding.feedback import factorise
from engine.encoding.grids import GRIDS
from engine.encoding.lattices import LATTICES, SHIFT
from engine.encoding.rows import pack, round_rows
from engine.encoding.tensor import encodable_types
from engine.encoding.workers import workers
from testkit import ggml_cpu
from testkit.llama_cpp import library_path

RANDOM = np.random.default_rng(26)
MIXING, SIZES = RANDOM.standard_normal((32, 512)) * 0.25, np.exp(RANDOM.standard_normal(512) * 0.5)
SEEN, UNSEEN = (
    (RANDOM.standard_normal((count, 512)) + RANDOM.standard_normal((count, 32)) @ MIXING) * SIZES
    for count in (4096, 1024)
)
WEIGHTS = (RANDOM.standard_normal((19, 512)) * 0.05).astype(np.float32)
each_lattice = pytest.mark.parametrize("type_name", LATTICES)


def feedback_of(hessian, shrinkage=0.2):
    with workers(1) as each:
        return factorise([hessian.astype(np.float32)], [1.0], [shrinkage], each)[0]


def floored(hessian):
    """As `factorise` takes it."""
    return hessian + 0.01 * np.median(hessian.diagonal()) * np.eye(len(hessian))


HESSIAN = SEEN.T @ SEEN
FEEDBACK, EVEN = feedback_of(HESSIAN), feedback_of(np.eye(512))


def decoded(packed, type_name):
    return gguf.dequantize(packed, gguf.GGMLQuantizationType[type_name])


def through(weights, type_name, feedback, **options):
    return decoded(pack(round_rows(weights, type_name, feedback, **options)[0], type_name), type_name)


def error(back, weights=WEIGHTS, x=UNSEEN):
    return np.square(x @ (back - weights).T).sum()


def ggml_products(packed, type_name, x):
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_K]
    blocks, results = np.zeros((x.size // count, size), np.uint8), np.zeros(len(packed), np.float32)
    ggml_cpu._traits("Q8_K").from_float(x.ctypes.data, blocks.ctypes.data, x.size)
    strided = (ctypes.c_void_p, ctypes.c_size_t)
    dot = ctypes.CFUNCTYPE(None, ctypes.c_int, *strided * 3, ctypes.c_int)(ggml_cpu._traits(type_name).vec_dot)
    for number, row in enumerate(packed):
        dot(x.size, results[number:].ctypes.data, 0, row.ctypes.data, 0, blocks.ctypes.data, 0, 1)
    return results


def odd_rows():
    weights = WEIGHTS[:10].copy()
    weights[0], weights[1], weights[2] = 0, 0.25, -np.abs(weights[2])
    weights[3:9] *= np.array([1e-3, 1e4, 1e-12, 1e-40, 1e9, 1e36], np.float32)[:, None]
    weights[9, 32:] = 0
    return weights


@each_lattice
def test_the_bytes_are_exactly_the_codes_and_scales_and_have_the_reported_error(type_name):
    rounded, reported = round_rows(WEIGHTS, type_name, feedback_of(HESSIAN, shrinkage=0))
    codes, scales, _, d, _ = (np.repeat(field, 512 // field.shape[1], 1) for field in rounded)

    back = decoded(pack(rounded, type_name), type_name)

    np.testing.assert_array_equal(back, LATTICES[type_name].levels[codes] * scales * d)
    np.testing.assert_allclose(reported, ((back - WEIGHTS) @ floored(HESSIAN) * (back - WEIGHTS)).sum(1), rtol=1e-3)


@each_lattice
def test_products_are_closer_than_with_ggmls_encoder_even_with_few_tries(type_name):
    theirs = error(decoded(ggml.encode(WEIGHTS, type_name, HESSIAN.diagonal() / len(SEEN)), type_name))
    quick, usual = error(through(WEIGHTS, type_name, FEEDBACK, tries=4)), error(through(WEIGHTS, type_name, FEEDBACK))
    assert usual < quick < min(0.6 * theirs, 1.15 * usual)


@each_lattice
def test_the_search_alone_is_closer_than_ggmls_with_nothing_to_feed_back(type_name):
    theirs = decoded(ggml.encode(WEIGHTS, type_name, np.ones(512)), type_name)
    assert np.square(through(WEIGHTS, type_name, EVEN) - WEIGHTS).sum() < np.square(theirs - WEIGHTS).sum()


@each_lattice
def test_errors_are_fed_back_inside_a_block(type_name):
    weights, hessian, x = WEIGHTS[:, :256], HESSIAN[:256, :256], UNSEEN[:, :256]
    fed, unfed = (through(weights, type_name, feedback_of(hessian, shrinkage)) for shrinkage in (0.2, 1))
    assert error(fed, weights, x) < 0.7 * error(unfed, weights, x)


@each_lattice
def test_each_run_is_the_nearest_that_its_scale_can_store(type_name):
    """Against every point, and every choice of the weight that gives way to parity. Refitting `d` moves a few."""
    lattice, weights, hessian = LATTICES[type_name], WEIGHTS[:4], np.diag(np.square(SIZES))
    rounded, reported = round_rows(weights, type_name, feedback_of(hessian))
    scale = (np.repeat(rounded.scales, lattice.group, 1) * np.repeat(rounded.d.astype(float), 256, 1)).reshape(-1, 8)
    x = weights.reshape(-1, 8) / scale
    importance = np.tile(floored(hessian).diagonal(), 4).reshape(-1, 8) * scale**2

    def least(x):
        shape = (len(x), -1, 1, lattice.table.shape[1])
        return (np.square(x.reshape(shape) - lattice.table) * importance.reshape(shape)).sum(3).min(2).sum(1)

    if lattice.shifted:
        best = np.min([least(x + shift).reshape(-1, lattice.shifted // 8).sum(1) for shift in (SHIFT, -SHIFT)], 0)
    else:
        turned = np.min([least(np.abs(x) * signs) for signs in 1 - 2 * np.eye(8)], 0)
        best = np.where(lattice.has_parity & ((x < 0).sum(1) % 2 == 1), turned, least(np.abs(x)))
    assert 0.9999 < reported.sum() / best.sum() < 1.02


@each_lattice
def test_zeros_stay_zeros_and_odd_rows_stay_close(type_name):
    weights = odd_rows()
    rounded, reported = round_rows(weights, type_name, EVEN)
    back = decoded(pack(rounded, type_name), type_name)

    assert not back[0].any() and np.isfinite(back).all() and (reported >= 0).all()
    held = [1, 2, 3, 4, 9]
    limit = {"1": 0.55, "2": 0.4, "3": 0.25}[type_name[2]]
    assert (np.linalg.norm((back - weights)[held], axis=1) < limit * np.linalg.norm(weights[held], axis=1)).all()
    assert np.abs(back[5:7]).max() < 1e-6
    assert (np.sign(back[7]) == np.sign(weights[7])).mean() > 0.7, "what is too large is clipped"


@each_lattice
def test_a_loud_input_does_not_blind_the_search_to_its_neighbours(type_name):
    energy = np.ones(512)
    energy[3::256] = 1e8
    quiet = [column for column in range(8) if column != 3]
    back = through(WEIGHTS, type_name, feedback_of(np.diag(energy)))
    assert np.square(back - WEIGHTS)[:, quiet].sum() < 0.5 * np.square(WEIGHTS[:, quiet]).sum()
    assert np.square(back - WEIGHTS)[:, 3].sum() < 1e-3 * np.square(WEIGHTS[:, 3]).sum()


@each_lattice
def test_ggml_accepts_the_bytes_and_multiplies_by_the_same_weights(type_name):
    library, kind = ctypes.CDLL(str(library_path(11549))), gguf.GGMLQuantizationType[type_name]
    library.ggml_validate_row_data.restype = ctypes.c_bool
    packed = pack(round_rows(np.vstack([WEIGHTS, odd_rows()]), type_name, FEEDBACK)[0], type_name)
    assert library.ggml_validate_row_data(kind, packed.ctypes, ctypes.c_size_t(packed.size))

    x, rows = UNSEEN[0].astype(np.float32), packed[: len(WEIGHTS)]
    expected = decoded(rows, type_name) @ ggml_cpu.rounded(x, "Q8_K")
    np.testing.assert_allclose(ggml_products(rows, type_name, x), expected, atol=1e-4)


@pytest.mark.parametrize("type_name", ["IQ1_M", "IQ3_XXS", "Q4_K", "Q4_0", "F16"])
def test_a_rows_bytes_do_not_depend_on_the_rows_beside_it(type_name):
    together, alone = (pack(round_rows(rows, type_name, EVEN)[0], type_name) for rows in (WEIGHTS, WEIGHTS[17:18]))
    np.testing.assert_array_equal(together[17:18], alone)


@pytest.mark.parametrize("type_name", GRIDS)
def test_a_grid_takes_any_number_of_tries_and_few_lose_little(type_name):
    quick, usual = (error(through(WEIGHTS, type_name, FEEDBACK, tries=tries)) for tries in (6, 48))
    assert usual < quick < 1.5 * usual


def test_every_type_is_encoded_without_ggml(monkeypatch):
    monkeypatch.setattr(ggml, "_quantize_chunk", lambda: None)
    assert set(LATTICES) < set(encodable_types())
    for type_name in encodable_types():
        assert error(through(WEIGHTS, type_name, FEEDBACK, tries=4)) < 0.2 * error(0)
