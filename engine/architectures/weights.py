"""Hands a file's tensors to an architecture, and makes sure that it takes every one that counts."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import gguf
import numpy as np

from engine.architectures.sublayer import Slot
from engine.backend import Array, Backend, Matrix
from surgery.model_file import ModelFile

_NEARLY_ZERO = 2.0**-64  # a scale that silences a product, and by which a bias can still be divided


class Weights:
    """Names are given without `.weight`. `shapes` holds the tensors to apply, which `surgery.loading` has checked."""

    def __init__(self, file: ModelFile, ops: Backend, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._file, self._ops, self._shapes = file, ops, shapes
        self._taken = set[str]()
        self._matrices: dict[str, Matrix] = {}  # of the sublayer being built
        self._multiplied: Counter[str] = Counter()  # by tensor, the weights that one token is multiplied by

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{name}.{suffix}" in self._shapes

    def table(self, name: str, bias: Array | None = None) -> Slot:
        *rows, columns = self._shapes[f"{name}.weight"]
        data = self._data(f"{name}.weight").reshape(*rows, -1)
        self._matrices[name] = Matrix(self._file.tensors[f"{name}.weight"].type.name, columns, data, bias)
        return Slot(name)

    def matrix(self, name: str, bias: np.ndarray | None = None) -> Slot:
        """With its scale and its bias, if the file has them. `bias` stands in for one that is stored elsewhere."""
        rows, columns = self._shapes[f"{name}.weight"]
        self._multiplied[name] = rows * columns
        scale = (float(self.values(name, "scale")[0]) or _NEARLY_ZERO) if self._is_scaled(name) else 1.0
        if self.has(name, "bias"):
            bias = self.values(name, "bias")
        # The file's bias comes after the scale, and a matrix's own comes before it.
        self.table(name, None if bias is None else self._ops.upload(bias / np.float32(scale)))
        return Slot(name, scale=scale)

    def experts(self, name: str, used: int) -> Slot:
        _, rows, columns = self._shapes[f"{name}.weight"]
        self._multiplied[name] = used * rows * columns
        return self.table(name)

    def gather(self, build: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """The fields of a `Sublayer`: the function that `build` returns, and the matrices that it asked for."""
        self._matrices, self._multiplied = {}, Counter()
        fields = {"function": build(*arguments), "matrices": self._matrices, "home": self._ops}
        return fields | {"flops": 2 * self._multiplied.total()}

    def values(self, name: str, suffix: str = "weight") -> np.ndarray:
        """A small tensor, as float32 on the host. With no suffix, `name` is its whole name."""
        name = f"{name}.{suffix}" if suffix else name
        return gguf.dequantize(self._data(name), self._file.tensors[name].type)

    def optional_values(self, name: str, suffix: str) -> np.ndarray | None:
        return self.values(name, suffix) if self.has(name, suffix) else None

    def vector(self, name: str, suffix: str = "weight") -> Array:
        return self._ops.upload(self.values(name, suffix))

    def check_nothing_is_left(self) -> None:
        left = self._shapes.keys() - self._taken
        assert not left, f"{self._file.architecture} was admitted with tensors that it never applies: {sorted(left)}"

    def _is_scaled(self, name: str) -> bool:
        """The `.scale` of Gemma 4's router is a norm's weight instead."""
        return self._shapes.get(f"{name}.scale") == (1,)

    def _data(self, name: str) -> np.ndarray:
        self._taken.add(name)
        return self._file.data(name)
