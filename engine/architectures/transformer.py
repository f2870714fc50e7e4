"""The base model: pre-norm attention and a gated MLP. An architecture overrides the parts in which it differs.

Each method asks for its tensors once, at load, and returns a function of the operations and the activations. That
function holds only the names of its matrices; the `Sublayer` that it becomes holds the weights.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from engine.architectures import rope
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Layer, Scope, Slot
from engine.architectures.weights import Weights
from engine.backend import MAX_HEAD_SIZE, MAX_HEADS_PER_KV, Activation, Array, Backend, Batch, Heads, Routing
from surgery.anatomy import Anatomy, BlockSpec

Branch = Callable[[Scope, Array, Stream], Any]
Embedding = Callable[[Scope, Batch], Array]
Rotate = Callable[[Scope, Array, int, Batch], Array]


def identity(ops: Any, x: Array, *context: Any) -> Array:
    return x


class Transformer:
    adjacent_rope = False
    activation: Activation = "silu"
    eps_key = "attention.layer_norm_rms_epsilon"

    def __init__(self, ops: Backend, weights: Weights, anatomy: Anatomy) -> None:
        self.ops, self.weights, self.anatomy, self.width = ops, weights, anatomy, anatomy.width
        self.family, self.eps = anatomy.family, weights.number(self.eps_key)
        self.rope_of_kind = cache(self.rope)  # blocks of one kind then share a batch's sines and cosines

    def context_length(self) -> int:
        """llama.cpp ignores a sliding window here and `transformers` applies it, so text stays where they agree."""
        return min(self.anatomy.context_length, self.weights.number("attention.sliding_window", 0) or 1 << 31)

    def norm(self, name: str, size: int = 0) -> Layer:
        size = size or self.width
        weight = self.weights.vector(name, size)
        return lambda ops, x: ops.norm(x, size, self.eps, weight)

    def embedding(self) -> Embedding:
        table = self.weights.table("token_embd", self.anatomy.vocabulary_size, self.width)
        factor = self.embedding_scale()
        if factor == 1:
            return lambda ops, batch: ops.embed(table, batch.ids)
        return lambda ops, batch: ops.scale(ops.embed(table, batch.ids), factor)

    def embedding_scale(self) -> float:
        return 1.0

    def residual_scale(self) -> float:
        return 1.0

    def head(self) -> Layer:
        name = "output" if self.weights.has("output") else "token_embd"
        norm, matrix = self.norm("output_norm"), self.weights.matrix(name, self.anatomy.vocabulary_size, self.width)
        return lambda ops, x: ops.matmul(norm(ops, x), matrix)

    def rope(self, head_size: int, sliding: bool) -> Rotate:
        frequencies, magnitude = rope.scaled_frequencies(self.weights, rope.turned_size(self.weights, head_size))
        return rope.Rope(self.ops.upload(frequencies), magnitude, self.adjacent_rope)

    def attention_scale(self, block: BlockSpec) -> float:
        by_width = len(self.anatomy.blocks) == self.family.width_scaled_at
        return (self.width / block.heads if by_width else block.head_size) ** -0.5

    def projection(self, block: BlockSpec, part: str) -> Slot:
        """The matrix for "q", "k" or "v", which may be rows of a fused one."""
        q_rows, kv_rows = block.heads * block.head_size, block.kv_heads * block.head_size
        start, rows = {"q": (0, q_rows), "k": (q_rows, kv_rows), "v": (q_rows + kv_rows, kv_rows)}[part]
        if self.weights.has(fused := f"blk.{block.index}.attn_qkv"):
            return self.weights.matrix(fused, q_rows + 2 * kv_rows, self.width).part(start, rows)
        return self.weights.matrix(f"blk.{block.index}.attn_{part}", rows, self.width)

    def positioned(self, block: BlockSpec, part: str) -> Callable[[Scope, Array, Batch], Array]:
        """What happens to q or k after its projection."""
        norm = self.norm(f"blk.{block.index}.attn_{part}_norm", block.head_size) if self.family.qk_norm else identity
        rotate = self.rope_of_kind(block.head_size, block.window is not None)
        return lambda ops, x, batch: rotate(ops, norm(ops, x), block.head_size, batch)

    def keys_and_values(self, block: BlockSpec) -> Branch:
        k, v, position = self.projection(block, "k"), self.projection(block, "v"), self.positioned(block, "k")
        return lambda ops, h, stream: (position(ops, ops.matmul(h, k), stream.batch), ops.matmul(h, v))

    def attention(self, block: BlockSpec, own_kv: Branch | None) -> Branch:
        """`own_kv` is None where the keys and values are shared, and so are in the stream already."""
        owner = self.anatomy.blocks[block.kv_owner]
        heads = Heads(block.heads, owner.kv_heads, block.head_size, self.attention_scale(block), block.window)
        if heads.count % heads.kv_count or heads.count > MAX_HEADS_PER_KV * heads.kv_count:
            raise self.weights.refuse(
                f"block {block.index} has {heads.count} heads on {heads.kv_count} KV heads; each KV head must serve "
                f"the same number, up to {MAX_HEADS_PER_KV}"
            )
        if block.value_size != heads.size or heads.size > MAX_HEAD_SIZE:
            raise self.weights.refuse(
                f"block {block.index} has keys of {heads.size} and values of {block.value_size}; they must be of one "
                f"size, up to {MAX_HEAD_SIZE}"
            )
        query, position = self.projection(block, "q"), self.positioned(block, "q")
        output = self.weights.matrix(f"blk.{block.index}.attn_output", self.width, heads.count * heads.size)
        finish = self.norm(f"blk.{block.index}.post_attention_norm") if self.family.sandwich_norms else identity

        def attend(ops: Scope, h: Array, stream: Stream) -> Array:
            q, past = position(ops, ops.matmul(h, query), stream.batch), stream.cache.get(owner.index)
            k, v = own_kv(ops, h, stream) if own_kv else stream.shared_kv[owner.index]
            mixed = ops.attend(q, k, v, stream.batch, heads, past)
            if own_kv and past:
                ops.remember(past, k, v, stream.batch)
            return finish(ops, ops.matmul(mixed, output))

        return attend

    def linear_attention(self, block: BlockSpec) -> Branch:
        matrix = self.weights.matrix(f"blk.{block.index}.attn_output", self.width, self.width, biased=False)
        return lambda ops, h, stream: ops.matmul(h, matrix)

    def mlp(self, block: BlockSpec) -> Branch:
        body = self.routed_mlp(block) if self.anatomy.experts else self.dense_mlp(block)
        finish = self.norm(f"blk.{block.index}.post_ffw_norm") if self.family.sandwich_norms else identity
        return lambda ops, h, stream: finish(ops, body(ops, h))

    def mlp_matrix(self, block: BlockSpec, part: str) -> Slot:
        """The matrix for "gate", "up" or "down", or for one of a shared expert's, such as "up_shexp"."""
        shape = (self.width, block.mlp_width) if part.startswith("down") else (block.mlp_width, self.width)
        return self.weights.matrix(f"blk.{block.index}.ffn_{part}", *shape)

    def dense_mlp(self, block: BlockSpec) -> Layer:
        return self.gated_mlp(block, "gate", "up", "down")

    def gated_mlp(self, block: BlockSpec, *parts: str) -> Layer:
        gate, up, down = (self.mlp_matrix(block, part) for part in parts)
        return lambda ops, h: ops.matmul(ops.activate(self.activation, ops.matmul(h, gate), ops.matmul(h, up)), down)

    def routed_mlp(self, block: BlockSpec) -> Layer:
        router = self.weights.matrix(f"blk.{block.index}.ffn_gate_inp", self.anatomy.experts, self.width)
        experts, used = self.experts(block), self.experts_used()
        return lambda ops, h: experts(ops, h, ops.route(ops.matmul(h, router), used, None))

    def experts_used(self) -> int:
        self.weights.accept_keys("expert_count", "expert_used_count")  # in the anatomy
        count, used = self.anatomy.experts, self.anatomy.experts_used
        if not 0 < used <= count:
            raise self.weights.refuse(f"each token would use {used} of {count} experts")
        return used

    def experts(self, block: BlockSpec) -> Callable[[Scope, Array, Routing], Array]:
        def stack(part: str, rows: int, columns: int) -> Slot:
            name = f"blk.{block.index}.ffn_{part}_exps"
            return self.weights.experts(name, self.anatomy.experts, self.experts_used(), rows, columns)

        inner = block.expert_width
        if self.weights.has(f"blk.{block.index}.ffn_gate_up_exps"):
            fused = stack("gate_up", 2 * inner, self.width)
            gate, up = fused.part(0, inner), fused.part(inner, inner)
        else:
            gate, up = stack("gate", inner, self.width), stack("up", inner, self.width)
        down = stack("down", self.width, inner)

        def mix(ops: Scope, h: Array, routing: Routing) -> Array:
            h = ops.dispatch(h, routing)
            h = ops.activate(self.activation, ops.matmul(h, gate, routing), ops.matmul(h, up, routing))
            return ops.combine(ops.matmul(h, down, routing), routing)

        return mix

    def tail(self, block: BlockSpec) -> Branch | None:
        """What the block does to the stream after its two sublayers."""
        return None
