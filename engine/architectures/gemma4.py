"""Gemma 4: normalised values, experts beside a dense MLP, per-layer embeddings, and a scale on the whole stream."""

import math

from engine.architectures.gemma import Gemma
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Scope
from engine.architectures.transformer import Branch, Embedding, identity
from engine.backend import Array, Batch
from surgery.anatomy import BlockSpec

_PER_LAYER_INPUTS = "per-layer inputs"


class Gemma4(Gemma):
    def attention_scale(self, block: BlockSpec) -> float:
        return 1.0

    def embedding(self) -> Embedding:
        """Each block's per-layer input depends on the tokens alone, so it is computed here, once for the batch."""
        embed, size = super().embedding(), self.anatomy.per_layer_width
        if not size:
            return embed
        table, project = self.weights.table("per_layer_token_embd"), self.weights.matrix("per_layer_model_proj")
        norm = self.norm("per_layer_proj_norm", size)

        def embed_with_inputs(ops: Scope, batch: Batch) -> Array:
            x = embed(ops, batch)
            projected = norm(ops, ops.scale(ops.matmul(x, project), self.width**-0.5))
            inputs = ops.add(projected, ops.embed(table, batch.ids), math.sqrt(size))
            batch.memo[_PER_LAYER_INPUTS] = ops.scale(inputs, math.sqrt(0.5))
            return x

        return embed_with_inputs

    def keys_and_values(self, block: BlockSpec) -> Branch:
        """Without attn_v, values are the keys before their norm and RoPE. They get a norm with no weight."""
        key, position = self.projection(block, "k"), self.positioned(block, "k")
        has_values = any(self.weights.has(f"blk.{block.index}.{stem}") for stem in ("attn_v", "attn_qkv"))
        value = self.projection(block, "v") if has_values else None

        def project(ops: Scope, h: Array, stream: Stream) -> tuple[Array, Array]:
            k = ops.matmul(h, key)
            v = ops.matmul(h, value) if value else k
            return position(ops, k, stream.batch), ops.norm(v, block.head_size, self.eps, None)

        return project

    def mlp(self, block: BlockSpec) -> Branch:
        prefix = f"blk.{block.index}."
        dense, finish = self.dense_mlp(block), self.norm(prefix + "post_ffw_norm")
        if not self.weights.has(prefix + "ffn_gate_inp"):
            return lambda ops, h, stream: finish(ops, dense(ops, h))
        router, experts = self.weights.matrix(prefix + "ffn_gate_inp"), self.experts(block)
        scale = self.weights.values(prefix + "ffn_gate_inp", "scale") * self.width**-0.5
        router_norm = self.weights.vector(prefix + "ffn_gate_inp", "scale", scale)
        before, after_dense, after_experts = (
            self.norm(prefix + name) for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        )

        def both(ops: Scope, h: Array, stream: Stream) -> Array:
            scores = ops.matmul(ops.norm(stream.x, self.width, self.eps, ops.vector(router_norm, stream.x)), router)
            mixed = experts(ops, before(ops, stream.x), scores)
            return finish(ops, ops.add(after_dense(ops, dense(ops, h)), after_experts(ops, mixed)))

        return both

    def tail(self, block: BlockSpec) -> Branch | None:
        add_input = self._per_layer_step(block) if self.anatomy.per_layer_width else identity
        if not self.weights.has(name := f"blk.{block.index}.layer_output_scale"):
            return add_input
        factor = float(self.weights.values(name)[0])
        return lambda ops, x, stream: ops.scale(add_input(ops, x, stream), factor)

    def _per_layer_step(self, block: BlockSpec) -> Branch:
        size, prefix = self.anatomy.per_layer_width, f"blk.{block.index}."
        gate = self.weights.matrix(prefix + "inp_gate")
        project, norm = self.weights.matrix(prefix + "proj"), self.norm(prefix + "post_norm")

        def add_input(ops: Scope, x: Array, stream: Stream) -> Array:
            inputs = ops.columns(stream.batch.memo[_PER_LAYER_INPUTS], block.index * size, size)
            return ops.add(x, norm(ops, ops.matmul(ops.activate("gelu", ops.matmul(x, gate), inputs), project)))

        return add_input
