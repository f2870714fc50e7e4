"""The recurrent mixers. Each is a function of the normed input and the stream, whose cache may hold its state."""

from collections.abc import Callable

import numpy as np

from engine.architectures.stream import Stream
from engine.architectures.sublayer import Scope
from engine.architectures.weights import Weights
from engine.backend import Array, Backend, ScanRule, State
from surgery.anatomy import BlockSpec
from surgery.anatomy.recurrence import DeltaNet, GroupedDeltaNet, Mamba2

Mixer = Callable[[Scope, Array, Stream], Array]
_Pair = Callable[[Scope, Array], tuple[Array, Array]]


def columns_of_each(ops: Scope, x: Array, run: int, start: int, count: int) -> Array:
    """`count` columns from every `run` of them, side by side."""
    return ops.reshape(ops.columns(ops.reshape(x, run), start, count), x.shape[1] // run * count)


class MixerBuilder:
    """Asks for one block's tensors, as a `Transformer` does for its other sublayers."""

    def __init__(self, home: Backend, weights: Weights, block: BlockSpec, eps: float) -> None:
        assert block.recurrence
        self.home, self.weights, self.block, self.eps = home, weights, block, eps
        self.sizes, self.prefix = block.recurrence, f"blk.{block.index}."
        self.matrices = {stem: weights.matrix(self.prefix + stem) for stem in self.sizes.matrices(block.tensors)}
        self.output = self.matrices[self.sizes.output]

    def build(self) -> Mixer:
        if isinstance(self.sizes, DeltaNet):
            return self._delta_net()
        return self._mamba2() if isinstance(self.sizes, Mamba2) else self._short_convolution()

    def _delta_net(self) -> Mixer:
        sizes, size = self.sizes, self.sizes.key_size
        # Qwen3-Next's early files give the channels group by group, each as its query, its key and its values.
        runs = sizes.groups if "ssm_in" in self.matrices else 1
        keys, run = sizes.groups * size // runs, sizes.channels // runs
        in_order = np.split(np.arange(sizes.channels), [runs * keys, 2 * runs * keys])
        convolve = self._convolution(np.hstack([part.reshape(runs, -1) for part in in_order]).ravel())
        rule = self._rule(sizes.heads // sizes.groups if isinstance(sizes, GroupedDeltaNet) else 1, skip=None)
        inputs = self._pair("attn_qkv_gate", "ssm_in", ("attn_qkv", "attn_gate"), (sizes.channels, sizes.inner))
        gates = self._pair("ssm_beta_alpha", "ssm_ba", ("ssm_beta", "ssm_alpha"), (sizes.heads, sizes.heads))
        weight = self.weights.vector(self.prefix + "ssm_norm")
        places = (0, keys), (keys, keys), (2 * keys, run - 2 * keys)
        # An RMS norm leaves a length of sqrt(size). These make it 1 for a key, and 1 / sqrt(size) for a query.
        lengths = [self.home.upload(np.full(size, size**power, np.float32)) for power in (-1.0, -0.5)]

        def mix(ops: Scope, h: Array, stream: Stream) -> Array:
            (x, gate), (betas, steps) = inputs(ops, h), gates(ops, h)
            x = ops.activate("silu", convolve(ops, x, stream))
            q, k, v = (columns_of_each(ops, x, run, *place) for place in places)
            q, k = ops.norm(q, size, self.eps / size, lengths[0]), ops.norm(k, size, self.eps / size, lengths[1])
            y = ops.scan(q, k, v, steps, betas, stream.batch, rule, self._state(stream))
            y = ops.norm(y, size, self.eps, ops.vector(weight, y))
            return ops.matmul(ops.activate("silu", gate, y), self.output)

        return mix

    def _mamba2(self) -> Mixer:
        sizes, inner, convolve = self.sizes, self.sizes.inner, self._convolution()
        rule, keys = self._rule(sizes.heads // sizes.groups, self._constant("ssm_d")), sizes.groups * sizes.key_size
        places = (0, inner), (inner, sizes.channels), (inner + sizes.channels, sizes.heads)
        parts = [self.matrices["ssm_in"].part(*place) for place in places]
        weight = self.weights.vector(self.prefix + "ssm_norm", values=self._values("ssm_norm.weight")[None])

        def mix(ops: Scope, h: Array, stream: Stream) -> Array:
            gate, x, steps = (ops.matmul(h, part) for part in parts)
            x = ops.activate("silu", convolve(ops, x, stream))
            v, k, q = ops.columns(x, 0, inner), ops.columns(x, inner, keys), ops.columns(x, inner + keys, keys)
            y = ops.scan(q, k, v, steps, None, stream.batch, rule, self._state(stream))
            y = ops.norm(ops.activate("silu", gate, y), inner // sizes.groups, self.eps, None)
            # Each group has weights of its own, which are a convolution of one tap.
            return ops.matmul(ops.convolve(y, stream.batch, ops.vector(weight, y), None, None), self.output)

        return mix

    def _short_convolution(self) -> Mixer:
        width, convolve = self.sizes.width, self._convolution()
        parts = [self.matrices["shortconv.in_proj"].part(n * width, width) for n in range(3)]

        def mix(ops: Scope, h: Array, stream: Stream) -> Array:
            before, after, x = (ops.matmul(h, part) for part in parts)
            x = convolve(ops, ops.activate("scaled", x, before, 1.0), stream)
            return ops.matmul(ops.activate("scaled", x, after, 1.0), self.output)

        return mix

    def _state(self, stream: Stream) -> State | None:
        """A cache that lacks it is an error: the mixer would start afresh in the middle of a text."""
        return stream.cache[self.block.index] if stream.cache else None

    def _values(self, name: str) -> np.ndarray:
        return self.weights.values(self.prefix + name, suffix="")

    def _constant(self, name: str) -> Array:
        return self.home.upload(self._values(name))

    def _convolution(self, order: np.ndarray | slice = np.s_[:]) -> Mixer:
        name, sizes = self.sizes.convolution, self.sizes
        taps = self.home.upload(self._values(f"{name}.weight").reshape(sizes.channels, sizes.taps)[order].T.copy())
        bias = self._constant(f"{name}.bias") if f"{name}.bias" in self.block.tensors else None
        return lambda ops, x, stream: ops.convolve(x, stream.batch, taps, bias, self._state(stream))

    def _rule(self, run: int, skip: Array | None) -> ScanRule:
        sizes, bias = self.sizes, self._constant("ssm_dt" if "ssm_dt" in self.block.tensors else "ssm_dt.bias")
        shape = sizes.heads, sizes.groups, sizes.key_size, sizes.inner // sizes.heads
        return ScanRule(*shape, run, self._constant("ssm_a"), bias, skip)

    def _pair(self, stacked: str, grouped: str, stems: tuple[str, str], rows: tuple[int, int]) -> _Pair:
        """The products of two matrices, which a file may hold as one: `stacked`, or `grouped` by key head."""
        if fused := self.matrices.get(grouped):
            first, second = (count // self.sizes.groups for count in rows)

            def project(ops: Scope, h: Array) -> tuple[Array, Array]:
                x, run = ops.matmul(h, fused), first + second
                return columns_of_each(ops, x, run, 0, first), columns_of_each(ops, x, run, first, second)

            return project
        if both := self.matrices.get(stacked):
            one, other = both.part(0, rows[0]), both.part(*rows)
        else:
            one, other = (self.matrices[stem] for stem in stems)
        return lambda ops, h: (ops.matmul(h, one), ops.matmul(h, other))
