"""The engine's operations in PyTorch.

Its libraries choose the order of a sum by the shapes, so here a row's last bits can depend on the rest of its batch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from inspect import isfunction
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.backend import Activation, Backend, Comparison, Gating, Matrix, Routing
from engine.cpu.simd.target import HAS_BFLOAT16, INTEGERS_ARE_FASTER
from engine.encoding.encoder import Encoder
from engine.encoding.workers import Each
from engine.options import FAST_PATHS, FASTEST, LLAMA_CPP
from engine.tensor_types import activation_type
from engine.torch import ranking, rounding, sequences
from engine.torch.decoding import decode
from engine.torch.device import download, take, upload, within_memory
from engine.torch.encoding.encoder import DeviceEncoder
from engine.torch.encoding.self_check import can_encode
from engine.torch.products import PackedProduct
from engine.torch.weights import DeviceWeights, MatrixPanels

_TURN = 1 << 42  # a whole turn, in the integers that stand in for float64 angles
_COMPARISON_ARRAYS = 8  # as large as both sides' logits, that are alive at once
_BFLOAT16_RESULTS, _INT16 = "bfloat16", "int16 on the host"
_Class = TypeVar("_Class", bound=type)


def _xielu(x: Tensor, positive: float, negative: float, beta: float, eps: float) -> Tensor:
    return torch.where(x > 0, positive * x * x, negative * (x.clamp(max=eps).expm1() - x)) + beta * x


_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "scaled": torch.mul,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "xielu": _xielu,
    "softcap": lambda x, cap: cap * (x / cap).tanh(),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu().square(),
    "swish": lambda x, slope, cap: x.clamp(max=cap) * (slope * x.clamp(max=cap)).sigmoid(),
    "clip": lambda x, limit, offset: x.clamp(-limit, limit) + offset,
}


def _guarded(backend: _Class) -> _Class:
    """Any operation may run out of memory, and a sweep must know that from other failures."""
    for name, operation in list(vars(backend).items()):
        if isfunction(operation):
            setattr(backend, name, within_memory()(operation))
    return backend


@_guarded
class TorchBackend:
    """See `engine.backend.Backend` for what each operation computes."""

    def __init__(self, weights: DeviceWeights, activations: str = "float32") -> None:
        self.weights, self.device = weights, weights.device
        self.name = f"torch:{self.device.place.type}"
        fast = FASTEST if self.device.has_bfloat16 else "float32"
        self._activations = fast if activations in FAST_PATHS else activations

    def describe(self) -> dict[str, str]:
        exact = {"backend": self.name, "instruction_set": self.device.description, "precision": "float32"}
        return exact if self._activations == "float32" else exact | {"activations": self._activations}

    def with_activations(self, activations: str) -> Backend:
        return TorchBackend(self.weights, activations)

    def for_gradients(self) -> Backend:
        """They can bear a CPU's bfloat16, which rounds each product's result too. Without it, int16 may be faster."""
        if self.device.is_host and (HAS_BFLOAT16 or INTEGERS_ARE_FASTER):
            return TorchBackend(self.weights, _BFLOAT16_RESULTS if HAS_BFLOAT16 else _INT16)
        return TorchBackend(self.weights, FASTEST)

    def memory_limit(self) -> int | None:
        return None if self.device.is_host else self.device.budget // 2

    def encoder(self, host: Encoder, each: Each) -> Encoder:
        """On a CPU the host's kernels are far faster than eager code."""
        if self.device.is_host or not can_encode(self.device):
            return host
        return DeviceEncoder(self.device, host, each)

    def upload(self, values: np.ndarray) -> Any:
        """What is float64, as only RoPE's frequencies are, stays on the host."""
        return values.copy() if values.dtype == np.float64 else upload(values, self.device.place)

    def download(self, array: Tensor) -> np.ndarray:
        return download(array)

    def write(self, array: Tensor, values: np.ndarray) -> None:
        array.copy_(upload(values, self.device.place))

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device=self.device.place)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """Only the rows wanted are sent: a table can take gigabytes."""
        return decode(self.upload(table.data[self.download(ids)]), table.type_name)

    def matmul(self, x: Tensor, matrix: Matrix, routing: Routing | None = None) -> Tensor:
        # F32 matrices stay exact on the fast path, as on the CPU: routers are among them.
        is_rounded = self._activations in (FASTEST, _BFLOAT16_RESULTS) and matrix.type_name != "F32"
        dtype = torch.bfloat16 if is_rounded else torch.float32
        input_type = activation_type(matrix.type_name) if self._activations == LLAMA_CPP else "F32"
        in_int16 = self._activations == _INT16 and matrix.type_name != "F32"
        product = PackedProduct(MatrixPanels(self.weights, matrix), routing, dtype, input_type, in_int16)(x)
        return product if matrix.bias is None else product + matrix.bias

    def round_activations(self, x: Tensor, type_name: str) -> Tensor:
        return rounding.round_activations(x, type_name)

    def norm(self, x: Tensor, size: int, eps: float, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
        runs, shape = x.reshape(-1, size), (int(size),)
        if bias is None:
            return functional.rms_norm(runs, shape, weight, float(eps)).view(x.shape)
        return functional.layer_norm(runs, shape, weight, bias, float(eps)).view(x.shape)

    def rotation(self, positions: Tensor, frequencies: np.ndarray, magnitude: float) -> Tensor:
        """Whole turns are dropped in integers. In float32, the angle at position 100,000 would be off by 0.004."""
        speeds = self.upload(np.rint(frequencies / math.tau % 1 * _TURN).astype(np.int64))
        turned = (positions.long()[:, None] * speeds + _TURN // 2 & _TURN - 1) - _TURN // 2
        angles = turned.float() * (math.tau / _TURN)
        return torch.cat([angles.cos(), angles.sin()], 1) * float(magnitude)

    def rope(self, x: Tensor, head_size: int, rotation: Tensor, adjacent: bool) -> Tensor:
        heads, (cos, sin) = x.reshape(len(x), -1, head_size), rotation[:, None].chunk(2, 2)
        rotated, rest = heads.split([rotation.shape[1], int(head_size) - rotation.shape[1]], 2)
        a, b = rotated.unflatten(2, (-1, 2)).unbind(3) if adjacent else rotated.chunk(2, 2)
        pair = [a * cos - b * sin, a * sin + b * cos]
        return torch.cat([torch.stack(pair, 3).flatten(2), rest] if adjacent else [*pair, rest], 2).view(x.shape)

    def hadamard(self, x: Tensor, size: int) -> Tensor:
        runs = x
        for bit in range(int(size).bit_length() - 1):
            a, b = runs.reshape(-1, 2, 1 << bit).unbind(1)
            runs = torch.stack([a + b, a - b], 1)
        return runs.view(x.shape) * size**-0.5

    def round_to(self, type_name: str, x: Tensor) -> Tensor:
        return decode(rounding.for_cache(x, type_name), type_name)

    attend = staticmethod(within_memory()(sequences.attend))
    remember = staticmethod(within_memory()(sequences.remember))
    convolve = staticmethod(within_memory()(sequences.convolve))
    scan = staticmethod(within_memory()(sequences.scan))

    def activate(self, kind: Activation, x: Tensor, times: Tensor | None = None, *parameters: float) -> Tensor:
        y = _ACTIVATIONS[kind](x, *map(float, parameters))
        return y if times is None else y * times

    def add(self, x: Tensor, y: Tensor, y_scale: float = 1.0) -> Tensor:
        return torch.add(x, y, alpha=float(y_scale))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * float(factor)

    def columns(self, x: Tensor, start: int, count: int) -> Tensor:
        return x.narrow(1, int(start), int(count)).contiguous()

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def beside(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], 1)

    def reshape(self, x: Tensor, width: int) -> Tensor:
        return x.view(-1, width)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        return take(x, indices)

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        return x * factors

    def route(self, scores: Tensor, used: int, expert_scales: Tensor | None, gating: Gating | None = None) -> Routing:
        return ranking.route(scores, used, expert_scales, gating)

    def dispatch(self, x: Tensor, routing: Routing) -> Tensor:
        return take(x, routing.sources)

    def combine(self, y: Tensor, routing: Routing) -> Tensor:
        return (routing.weights[:, None] @ take(y, routing.slots))[:, 0]

    def compare(self, parent: Tensor, variant: Tensor, targets: Tensor) -> Comparison:
        at_once = max(1, self.device.panel // (_COMPARISON_ARRAYS * parent.shape[1]))
        return ranking.compare(parent, variant, targets, at_once)

    def capture(self, step: Callable[[Backend], Tensor], activations: str) -> Callable[[], np.ndarray]:
        """Nothing is recorded: each token takes the steps anew."""
        ops = self.with_activations(activations)
        return lambda: self.download(step(ops))
