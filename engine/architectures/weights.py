"""Hands a file's keys and tensors to an architecture, and refuses the file if something that matters is left over."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from engine.architectures.sublayer import Slot
from engine.backend import MAX_COLUMNS, Array, Backend, Matrix
from engine.tensor_types import DECODERS
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

_REQUIRED: Any = object()
_OTHER_MODALITIES = ("v.", "a.", "mm.", "vision.", "audio.")
# Applied through the anatomy, or of no effect on the logits of text.
_ACCOUNTED_KEYS = """
    block_count context_length embedding_length feed_forward_length vocab_size tensor_data_layout
    attention.head_count attention.head_count_kv attention.key_length attention.value_length
    expert_feed_forward_length rope.scaling.finetuned rope.scaling.original_context_length
"""
# Values that converters write although they change nothing. For any other key, that is zero.
_NEUTRAL = {
    "attention.causal": True,
    "embedding_scale": 1,
    "expert_gating_func": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "logit_scale": 1,
    "residual_scale": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
}


class Weights:
    """Tensor names are given without `.weight`, and keys without the architecture's prefix."""

    def __init__(self, file: ModelFile, ops: Backend) -> None:
        self.file, self._ops = file, ops
        self._used_keys, self._used_tensors = set(_ACCOUNTED_KEYS.split()), set[str]()
        self.assumptions: list[str] = []
        self._matrices: dict[str, Matrix] = {}  # of the sublayer being built
        self.multiplied: Counter[str] = Counter()  # by tensor, the weights that one token is multiplied by

    def refuse(self, reason: str) -> SurgeryError:
        return SurgeryError(f"cannot run {self.file.path.name}: {reason}.")

    def key(self, name: str, default: Any = _REQUIRED, *, prefixed: bool = True) -> Any:
        full_name = f"{self.file.architecture}.{name}" if prefixed else name
        self._used_keys.add(name)
        if default is _REQUIRED and full_name not in self.file:
            raise self.refuse(f"the key {full_name} is missing")
        return self.file.get(full_name, default)

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        """A key that must be a finite number, 0 or more."""
        value = self.key(name, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.refuse(f"{self.file.architecture}.{name} should be a number of 0 or more, not {value!r:.40}")
        return value

    def accept_keys(self, *names: str) -> None:
        """Count these as applied."""
        self._used_keys.update(names)

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{name}.{suffix}" in self.file.tensors

    def ignore(self, *names: str) -> None:
        """Accept these tensors and their biases, where present, as having no part in the result."""
        self._used_tensors.update(f"{name}.{suffix}" for name in names for suffix in ("weight", "bias"))

    def table(self, name: str, *shape: int, bias: Array | None = None) -> Slot:
        data = self._data(f"{name}.weight", shape).reshape(*shape[:-1], -1)
        self._matrices[name] = Matrix(self.file.tensors[f"{name}.weight"].type.name, shape[-1], data, bias)
        return Slot(name)

    def matrix(self, name: str, rows: int, columns: int, *, biased: bool = True) -> Slot:
        """With its bias, if the file has one."""
        self.multiplied[name] = rows * columns
        return self.table(name, rows, columns, bias=self.optional_vector(name, rows, "bias") if biased else None)

    def experts(self, name: str, count: int, used: int, rows: int, columns: int) -> Slot:
        self.multiplied[name] = used * rows * columns
        return self.table(name, count, rows, columns)

    def gather(self, build: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """The fields of a `Sublayer`: the function that `build` returns, and the matrices that it asked for."""
        self._matrices, self.multiplied = {}, Counter()
        fields = {"function": build(*arguments), "matrices": self._matrices, "home": self._ops}
        return fields | {"flops": 2 * self.multiplied.total()}

    def values(self, name: str, size: int, suffix: str = "weight") -> np.ndarray:
        """A small tensor, as float32 on the host."""
        data = self._data(f"{name}.{suffix}", (size,))
        return gguf.dequantize(data, self.file.tensors[f"{name}.{suffix}"].type)

    def vector(self, name: str, size: int, suffix: str = "weight") -> Array:
        return self._ops.upload(self.values(name, size, suffix))

    def optional_vector(self, name: str, size: int, suffix: str) -> Array | None:
        return self.vector(name, size, suffix) if self.has(name, suffix) else None

    def _data(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = self.file.tensors.get(name)
        if tensor is None:
            raise self.refuse(f"the tensor {name} is missing")
        if tensor.type.name not in DECODERS:
            raise self.refuse(f"{name} has the tensor type {tensor.type.name}, which is not supported")
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1] or not all(shape):
            raise self.refuse(f"{name} has the shape {list(tensor.shape)}, where the header implies {list(shape)}")
        if shape[-1] > MAX_COLUMNS:
            raise self.refuse(f"{name} has rows of {shape[-1]:,} values, and the limit is {MAX_COLUMNS:,}")
        self._used_tensors.add(name)
        return self.file.data(name)

    def check_nothing_is_left(self) -> None:
        architecture = self.file.architecture
        for name in self.file.tensors:
            if name not in self._used_tensors and not name.startswith(_OTHER_MODALITIES):
                raise self.refuse(f"it has a tensor, {name}, that this engine's {architecture} does not apply")
        groups = [group for group in vars(gguf.Keys).values() if isinstance(group, type)]
        defined = {key for group in groups for key in vars(group).values() if isinstance(key, str)}
        for full_name in self.file.fields:
            name = full_name.removeprefix(f"{architecture}.")
            if name == full_name or name in self._used_keys or name.startswith(_OTHER_MODALITIES):
                continue
            value = self.file.get(full_name)
            if "{arch}." + name not in defined:
                self.assumptions.append(f"The key {full_name} is ignored, since GGUF does not define it.")
            elif value != _NEUTRAL.get(name, 0):
                raise self.refuse(
                    f"it sets {full_name} to {value!r:.40}, which this engine's {architecture} does not apply"
                )
