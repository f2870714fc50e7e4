"""The base model: pre-norm attention and a gated MLP. An architecture overrides the parts in which it differs.

Each method asks for its tensors once, at load, and returns a function of the operations and the activations. That
function holds only the names of its matrices and norms; the `Sublayer` that it becomes holds the weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from engine.architectures import rope
from engine.architectures.experts import mixture
from engine.architectures.recurrent import MixerBuilder, columns_of_each
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Layer, Scope, TensorRef
from engine.architectures.weights import Weights
from engine.backend import Array, Backend, Batch, Heads
from surgery.anatomy import Anatomy, BlockSpec
from surgery.loading.constants import Constants

Branch = Callable[[Scope, Array, Stream], Any]
Embedding = Callable[[Scope, Batch], Array]
Rotate = Callable[[Scope, Array, int, Batch], Array]


def identity(ops: Any, x: Array, *context: Any) -> Array:
    return x


class Transformer:
    def __init__(self, ops: Backend, weights: Weights, anatomy: Anatomy, constants: Constants) -> None:
        self.ops, self.weights, self.anatomy, self.constants = ops, weights, anatomy, constants
        self.family, self.width, self.eps = anatomy.family, anatomy.width, constants.eps
        self._ropes: dict[tuple[int, bool], Rotate] = {}
        self.temperature = rope.temperature(ops, constants) or identity

    def rope_of_kind(self, head_size: int, sliding: bool) -> Rotate:
        """Blocks of one kind share one, and so a batch's sines and cosines."""
        if (head_size, sliding) not in self._ropes:
            self._ropes[head_size, sliding] = self.rope(head_size, sliding)
        return self._ropes[head_size, sliding]

    def norm(self, name: str, size: int = 0) -> Layer:
        size = size or self.width
        weight = self.weights.vector(name)
        return lambda ops, x: ops.norm(x, size, self.eps, ops.vector(weight, x))

    def embedding(self) -> Embedding:
        table = self.weights.table("token_embd")
        factor = self.embedding_scale()
        if factor == 1:
            return lambda ops, batch: ops.embed(table, batch.ids)
        return lambda ops, batch: ops.scale(ops.embed(table, batch.ids), factor)

    def embedding_scale(self) -> float:
        return 1.0

    def residual_scale(self) -> float:
        return 1.0

    def output_norm(self) -> Layer:
        return self.norm(self.family.output_norm)

    def output(self) -> Layer:
        name = "output" if self.weights.has("output") else "token_embd"
        matrix = self.weights.matrix(name, self.weights.optional_values("output", "bias"))
        return lambda ops, x: ops.matmul(x, matrix)

    def rope(self, head_size: int, sliding: bool) -> Rotate:
        """LongRoPE's long factors apply at every position once the context in use is longer than the original one."""
        if not (spec := self.constants.ropes.get((head_size, sliding))):
            return identity
        by_factors = {
            name: rope.Rope(
                self.ops.upload(rope.frequencies(spec, self.weights.values(name) if name else None)),
                spec.magnitude,
                self.family.adjacent_rope,
            )
            for name in dict.fromkeys(spec.factors)
        }
        short, long = (by_factors[name] for name in spec.factors)
        original = spec.original_context
        return lambda ops, x, size, batch: (long if batch.context > original else short)(ops, x, size, batch)

    def attention_scale(self, block: BlockSpec) -> float:
        by_width = len(self.anatomy.blocks) == self.family.width_scaled_at
        return (self.width / block.heads if by_width else block.head_size) ** -0.5

    def projection(self, block: BlockSpec, part: str) -> TensorRef:
        """The matrix for "q", "k" or "v", which may be rows of a fused one."""
        prefix = f"blk.{block.index}.attn_"
        if not self.weights.has(prefix + "qkv"):
            return self.weights.matrix(prefix + part)
        q_rows, kv_rows = block.heads * block.head_size, block.kv_heads * block.head_size
        q_rows *= 2 if self.family.gated_attention else 1
        places = {"q": (0, q_rows), "k": (q_rows, kv_rows), "v": (q_rows + kv_rows, kv_rows)}
        apart = self.weights.has(prefix + "q", "bias")
        bias = np.concatenate([self.weights.values(prefix + name, "bias") for name in places]) if apart else None
        return self.weights.matrix(prefix + "qkv", bias).part(*places[part])

    def positioned(self, block: BlockSpec, part: str) -> Callable[[Scope, Array, Batch], Array]:
        """What happens to q or k after its projection."""
        name = f"blk.{block.index}.attn_{part}_norm"
        heads = (block.heads if part == "q" else block.kv_heads) if self.family.whole_qk_norm else 1
        norm = self.norm(name, heads * block.head_size) if self.weights.has(name) else identity
        rotate = (
            self.rope_of_kind(block.head_size, bool(block.window)) if self.family.has_rope(block.index) else identity
        )
        temper = self.temperature if part == "q" else identity
        return lambda ops, x, batch: temper(ops, rotate(ops, norm(ops, x), block.head_size, batch), batch)

    def keys_and_values(self, block: BlockSpec) -> Branch:
        k, v, position = self.projection(block, "k"), self.projection(block, "v"), self.positioned(block, "k")
        return lambda ops, h, stream: (position(ops, ops.matmul(h, k), stream.batch), ops.matmul(h, v))

    def attention(self, block: BlockSpec, own_kv: Branch | None) -> Branch:
        """`own_kv` is None where the keys and values are shared, and so are in the stream already."""
        owner = self.anatomy.blocks[block.kv_owner]
        sinks = self.weights.constant(f"blk.{block.index}.attn_sinks") if self.family.sinks else None
        heads = Heads(block.heads, owner.kv_heads, block.head_size, self.attention_scale(block), block.window, sinks)
        query, position = self.projection(block, "q"), self.positioned(block, "q")
        output = self.weights.matrix(f"blk.{block.index}.attn_output")
        finish = self.norm(f"blk.{block.index}.post_attention_norm") if self.family.sandwich_norms else identity

        def attend(ops: Scope, h: Array, stream: Stream) -> Array:
            q, gate, size = ops.matmul(h, query), None, block.head_size
            if self.family.gated_attention:
                q, gate = (columns_of_each(ops, q, 2 * size, start, size) for start in (0, size))
            q, past = position(ops, q, stream.batch), stream.cache.get(owner.index)
            k, v = own_kv(ops, h, stream) if own_kv else stream.shared_kv[owner.index]
            mixed = ops.attend(q, k, v, stream.batch, heads, past)
            if own_kv and past:
                ops.remember(past, k, v, stream.batch)
            return finish(ops, ops.matmul(mixed if gate is None else ops.activate("sigmoid", gate, mixed), output))

        return attend

    def recurrent(self, block: BlockSpec) -> Branch:
        return MixerBuilder(self.ops, self.weights, block, self.eps).build()

    def linear_attention(self, block: BlockSpec) -> Branch:
        matrix = self.weights.matrix(f"blk.{block.index}.attn_output")
        return lambda ops, h, stream: ops.matmul(h, matrix)

    def mlp(self, block: BlockSpec) -> Branch:
        body = self.routed_mlp(block) if block.expert_width else self.dense_mlp(block)
        finish = self.norm(f"blk.{block.index}.post_ffw_norm") if self.family.sandwich_norms else identity
        return lambda ops, h, stream: finish(ops, body(ops, h))

    def mlp_matrix(self, block: BlockSpec, part: str) -> TensorRef:
        """The matrix for "gate", "up" or "down", or for one of a shared expert's, such as "up_shexp"."""
        return self.weights.matrix(f"blk.{block.index}.ffn_{part}")

    def activate(self, ops: Scope, x: Array, up: Array | None) -> Array:
        """Of an MLP's gate and up products, or of the up one alone where there is no gate."""
        return ops.activate(self.family.activation, x, up)

    def dense_mlp(self, block: BlockSpec) -> Layer:
        return self.feed_forward(block, "", self.family.separate_gate or self.family.fused_gate)

    def feed_forward(self, block: BlockSpec, suffix: str, gated: bool) -> Layer:
        gate = self.mlp_matrix(block, "gate" + suffix) if gated else None
        up, down = self.mlp_matrix(block, "up" + suffix), self.mlp_matrix(block, "down" + suffix)
        if gate is None:
            return lambda ops, h: ops.matmul(self.activate(ops, ops.matmul(h, up), None), down)
        return lambda ops, h: ops.matmul(self.activate(ops, ops.matmul(h, gate), ops.matmul(h, up)), down)

    def routed_mlp(self, block: BlockSpec) -> Layer:
        router, experts, spec = self.mlp_matrix(block, "gate_inp"), self.experts(block), self.constants.experts
        latent = [self.mlp_matrix(block, f"latent_{way}") for way in ("down", "up") if spec.latent_width]
        shared = self.shared_expert(block) if spec.shared_width else None

        def mix(ops: Scope, h: Array) -> Array:
            scores = ops.matmul(h, router)
            y = experts(ops, ops.matmul(h, latent[0]) if latent else h, scores)
            y = ops.matmul(y, latent[1]) if latent else y
            return ops.add(y, shared(ops, h)) if shared else y

        return mix

    def shared_expert(self, block: BlockSpec) -> Layer:
        body = self.feed_forward(block, "_shexp", self.family.mixture.gated)
        if self.family.mixture.shared != "gated":
            return body
        gate = self.mlp_matrix(block, "gate_inp_shexp")
        return lambda ops, h: ops.scale_rows(body(ops, h), ops.activate("sigmoid", ops.matmul(h, gate)))

    def experts(self, block: BlockSpec) -> Callable[[Scope, Array, Array], Array]:
        return mixture(self.ops, self.weights, self.anatomy, block, self.constants.experts, self.activate)

    def tail(self, block: BlockSpec) -> Branch | None:
        """What the block does to the stream after its two sublayers."""
        return None
