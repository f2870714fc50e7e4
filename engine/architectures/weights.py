"""Hands a source's tensors to an architecture, and makes sure that it takes every one that counts."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from engine.architectures.lazy import matrix_of
from engine.architectures.sublayer import Layer, TensorRef
from engine.backend import Array, Backend, Matrix
from surgery.model_file import TensorSource

_NEARLY_ZERO = 2.0**-64  # a scale that silences a product, and by which a bias can still be divided


class Weights:
    """Names are given without `.weight`. `shapes` holds the tensors to apply, which `surgery.loading` has checked."""

    def __init__(self, source: TensorSource, ops: Backend, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._source, self._ops, self._shapes = source, ops, shapes
        self._taken = set[str]()
        self._matrices: dict[str, Matrix] = {}  # of the sublayer being built
        self._vectors: dict[str, Array] = {}  # likewise
        self._multiplied: Counter[str] = Counter()  # by tensor, the weights that one token is multiplied by

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{name}.{suffix}" in self._shapes

    def table(self, name: str, bias: Array | None = None) -> TensorRef:
        *rows, columns = self._shapes[f"{name}.weight"]
        self._taken.add(f"{name}.weight")
        self._matrices[name] = matrix_of(self._source, f"{name}.weight", rows, columns, bias)
        return TensorRef(name)

    def matrix(self, name: str, bias: np.ndarray | None = None) -> TensorRef:
        """With its scale and its bias, if the file has them. `bias` stands in for one that is stored elsewhere."""
        rows, columns = self._shapes[f"{name}.weight"]
        self._multiplied[name] = rows * columns
        scale = (float(self.values(name, "scale")[0]) or _NEARLY_ZERO) if self._is_scaled(name) else 1.0
        if self.has(name, "bias"):
            bias = self.values(name, "bias")
        # The file's bias comes after the scale, and a matrix's own comes before it.
        self.table(name, None if bias is None else self._ops.upload(bias / np.float32(scale)))
        return TensorRef(name, scale=scale)

    def experts(self, name: str, used: int) -> TensorRef:
        _, rows, columns = self._shapes[f"{name}.weight"]
        self._multiplied[name] = used * rows * columns
        return self.table(name)

    def vector(self, name: str, suffix: str = "weight", values: np.ndarray | None = None) -> TensorRef:
        """Of a norm. `values` stands in for the tensor's own, where an operation needs them in another form."""
        ref = TensorRef(f"{name}.{suffix}".removesuffix(".weight"))
        self._vectors[ref.name] = self._ops.upload(self.values(name, suffix) if values is None else values)
        return ref

    def gather(self, function: Callable[..., Any], norm: Layer) -> dict[str, Any]:
        """The fields of a `Sublayer`, with the matrices and vectors that were asked for since the last one's."""
        tensors = {"matrices": self._matrices, "vectors": self._vectors, "flops": 2 * self._multiplied.total()}
        self._matrices, self._vectors, self._multiplied = {}, {}, Counter()
        return {"function": function, "norm": norm, "home": self._ops, **tensors}

    def values(self, name: str, suffix: str = "weight") -> np.ndarray:
        """A small tensor, as float32 on the host. With no suffix, `name` is its whole name."""
        name = f"{name}.{suffix}" if suffix else name
        self._taken.add(name)
        return self._source.values(name).ravel()

    def optional_values(self, name: str, suffix: str) -> np.ndarray | None:
        return self.values(name, suffix) if self.has(name, suffix) else None

    def constant(self, name: str, suffix: str = "weight") -> Array:
        """On the device, for an operation that takes it as part of its rule. Only another source can swap it."""
        return self._ops.upload(self.values(name, suffix))

    def check_nothing_is_left(self) -> None:
        left = self._shapes.keys() - self._taken
        assert not left, f"{self._source.architecture} was admitted with tensors that it never applies: {sorted(left)}"

    def _is_scaled(self, name: str) -> bool:
        """The `.scale` of Gemma 4's router is a norm's weight instead."""
        return self._shapes.get(f"{name}.scale") == (1,)
