"""Checks a GPU against the reference on a tiny input."""

from collections.abc import Iterator

import gguf
import numpy as np

from engine.backend import Array, Backend, Batch, Gating, Heads, Matrix, Past, ScanRule
from engine.reference.backend import ReferenceBackend
from surgery.support.errors import SurgeryError

_TOLERANCE = {"float32": 1e-4, "tf32": 2e-2, "bfloat16": 1e-1}
_ROWS, _WIDTH, _EXPERTS = 5, 64, 3
_HEADS = Heads(2, 1, _WIDTH // 2, 0.2, 4)


class SelfCheckError(SurgeryError):
    """The GPU's numbers cannot be trusted."""


def results(ops: Backend, same_bits: bool = True) -> Iterator[tuple[str, np.ndarray]]:
    """Every kernel's result. No input is another's output, so the first to differ is the one at fault."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def matrix(*shape: int) -> Matrix:
        return Matrix("Q4_0", _WIDTH, gguf.quantize(normal(*shape, _WIDTH) / 8, gguf.GGMLQuantizationType.Q4_0))

    x, y, weight, scores = map(
        ops.upload, (normal(_ROWS, _WIDTH), normal(_ROWS, _WIDTH), normal(_WIDTH), normal(_ROWS, _EXPERTS))
    )
    k, v = (ops.upload(normal(_ROWS, _HEADS.size)) for _ in "kv")
    ids, dense, experts = ops.upload(np.arange(_ROWS, dtype=np.int32)), matrix(24), matrix(_EXPERTS, 8)
    batch, routing = Batch(ids, ids, (_ROWS,), _ROWS), ops.route(scores, 2, None)
    past = Past(*(ops.empty((1, 4, _HEADS.size)) for _ in "kv"))
    ops.remember(past, k[:-1], v[:-1], Batch(ids[:-1], ids[:-1], (_ROWS - 1,), _ROWS))
    last = Batch(ids[-1:], ids[-1:], (1,), _ROWS)
    rotation = ops.rotation(ids, ops.upload(np.geomspace(1, 1e-3, _HEADS.size // 2)), 1.0)
    rule = ScanRule(2, 1, _HEADS.size, 1, 2, *map(ops.upload, (-np.exp(normal(2)), normal(2), normal(2))))
    keys, taps, pairs = map(ops.upload, (normal(_ROWS, _HEADS.size) / 6, normal(3, _WIDTH), normal(_ROWS, 2)))
    arrays: dict[str, Array] = {
        "embedding": ops.embed(dense, ids),
        "matrix product": ops.matmul(x, dense),
        "rounding to 8 bits": ops.round_activations(x, "Q8_0"),
        "rounding to 16 bits": ops.round_activations(x, "BF16"),
        "norm": ops.norm(x, _WIDTH, 1e-6, weight),
        "RoPE": ops.rope(x, _HEADS.size, rotation, False),
        "attention": ops.attend(x, k, v, batch, _HEADS, None),
        "convolution": ops.convolve(x, batch, taps, weight, None),
        "delta net": ops.scan(keys, keys, pairs, pairs, pairs, batch, rule, None),
        "Mamba-2 scan": ops.scan(keys, keys, pairs, pairs, None, batch, rule, None),
        "Hadamard transform": ops.hadamard(x, _WIDTH),
        "rounding for a KV cache": ops.round_to("Q4_0", x),
        "rounding for a float16 cache": ops.round_to("F16", x),
        "stacking of rows": ops.stack([y[3:], x]),
        "activation": ops.activate("gelu", x, y),
        "mixture of experts": ops.combine(ops.matmul(ops.dispatch(x, routing), experts, routing), routing),
        "gating of experts": ops.route(y, 3, None, Gating(True, True, weight, 4, 2)).weights,
        "scaling of rows": ops.scale_rows(x, ops.upload(normal(_ROWS, 1))),
    }
    yield from ((name, ops.download(array)) for name, array in arrays.items())
    if same_bits:
        alone = ops.download(ops.matmul(x[-1:], dense))
        yield "product of one row alone", alone != ops.download(arrays["matrix product"])[-1:]
    replay = ops.capture(
        lambda ops: ops.matmul(ops.attend(x[-1:], k[-1:], v[-1:], last, _HEADS, past), dense), "float32"
    )
    yield "recorded token", replay()
    comparison = ops.compare(x, y, ids)
    yield from ((f"comparison ({name})", values) for name, values in vars(comparison).items())


def check(ops: Backend, same_bits: bool = True) -> None:
    """With `same_bits`, a row must also get the bits in a batch that it gets alone."""
    tolerance = _TOLERANCE[ops.describe()["precision"]]
    pairs = zip(results(ops, same_bits), results(ReferenceBackend(), same_bits), strict=True)
    for (name, found), (_, expected) in pairs:
        error = np.abs(found.astype(np.float64) - expected).max()
        if not error <= tolerance:
            raise SelfCheckError(
                f"the GPU failed its check against the CPU: its {name} is off by {error:.2g}. Use --device cpu."
            )
