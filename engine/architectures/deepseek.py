"""DeepSeek 2 and its kin, GLM-4.7-Flash and Kimi among them: attention over a latent, which all heads share."""

import numpy as np

from engine.architectures.stream import Stream
from engine.architectures.sublayer import Layer, Scope, TensorRef
from engine.architectures.transformer import Branch, Transformer
from engine.backend import Array, Batch, Heads, Routing
from surgery.anatomy import BlockSpec
from surgery.loading.latent import LatentSpec


class DeepSeek2(Transformer):
    """Most arrays here have a row for each head of each token."""

    @property
    def latent(self) -> LatentSpec:
        assert self.constants.latent
        return self.constants.latent

    def queries(self, block: BlockSpec) -> Layer:
        prefix = f"blk.{block.index}.attn_q"
        if self.weights.has(prefix):
            whole = self.weights.matrix(prefix)
            return lambda ops, h: ops.matmul(h, whole)
        down, up = self.weights.matrix(prefix + "_a"), self.weights.matrix(prefix + "_b")
        norm = self.norm(prefix + "_a_norm", self.latent.query_rank)
        return lambda ops, h: ops.matmul(norm(ops, ops.matmul(h, down)), up)

    def keys_and_values(self, block: BlockSpec) -> Branch:
        """The latent and the rotary key, side by side, serve as both. An older file expands them for each head."""
        prefix, spec, size = f"blk.{block.index}.attn_kv_", self.latent, block.head_size
        down, norm = self.weights.matrix(prefix + "a_mqa"), self.norm(prefix + "a_norm", spec.rank)
        up, rotate = None if block.keys_only else self.weights.matrix(prefix + "b"), self.rope_of_kind(size, False)

        def project(ops: Scope, h: Array, stream: Stream) -> tuple[Array, Array]:
            both = ops.matmul(h, down)
            latent = norm(ops, ops.columns(both, 0, spec.rank))
            rotary = rotate(ops, ops.columns(both, spec.rank, spec.rotary), spec.rotary, stream.batch)
            if up is None:
                return (keys := ops.beside(latent, rotary)), keys
            each = ops.reshape(ops.matmul(latent, up), spec.plain + spec.value_size)
            k = ops.beside(ops.columns(each, 0, spec.plain), ops.take(rotary, _tokens(ops, stream.batch, block.heads)))
            # Values must be as long as keys, so they begin with some columns that are dropped afterwards.
            v = ops.columns(each, spec.plain + spec.value_size - size, size)
            return ops.reshape(k, block.heads * size), ops.reshape(v, block.heads * size)

        return project

    def attention(self, block: BlockSpec, own_kv: Branch | None) -> Branch:
        assert own_kv
        prefix, spec, count, size = f"blk.{block.index}.attn_", self.latent, block.heads, block.head_size
        heads = Heads(count, block.kv_heads, size, spec.scale, None)
        project, rotate, temper = self.queries(block), self.rope_of_kind(size, False), self.temperature
        into, out_of = (
            self.weights.experts(prefix + part, count) if block.keys_only else None for part in ("k_b", "v_b")
        )
        output = self.weights.matrix(prefix + "output")

        def query(ops: Scope, h: Array, batch: Batch) -> Array:
            q = ops.reshape(project(ops, h), spec.plain + spec.rotary)
            plain, rotary = ops.columns(q, 0, spec.plain), ops.columns(q, spec.plain, spec.rotary)
            rotary = ops.reshape(rotate(ops, ops.reshape(rotary, count * spec.rotary), spec.rotary, batch), spec.rotary)
            plain = _by_head(ops, plain, into, batch, count) if into else plain
            return temper(ops, ops.reshape(ops.beside(plain, rotary), count * size), batch)

        def attend(ops: Scope, h: Array, stream: Stream) -> Array:
            batch, past = stream.batch, stream.cache.get(block.index)
            k, v = own_kv(ops, h, stream)
            mixed = ops.reshape(ops.attend(query(ops, h, batch), k, v, batch, heads, past), size)
            if past:
                ops.remember(past, k, v, batch)
            if out_of:
                mixed = _by_head(ops, ops.columns(mixed, 0, spec.rank), out_of, batch, count)
            else:
                mixed = ops.columns(mixed, size - spec.value_size, spec.value_size)
            return ops.matmul(ops.reshape(mixed, count * spec.value_size), output)

        return attend


def _tokens(ops: Scope, batch: Batch, heads: int) -> Array:
    """For each head of each token, that token's row."""
    if (key := ("tokens", heads)) not in batch.memo:
        batch.memo[key] = ops.upload(np.arange(len(batch.ids), dtype=np.int32).repeat(heads))
    return batch.memo[key]


def _by_head(ops: Scope, x: Array, matrices: TensorRef, batch: Batch, heads: int) -> Array:
    """Each row times its own head's matrix: the heads are experts, with a routing that never changes."""
    if (key := ("heads", heads)) not in batch.memo:
        rows = len(batch.ids)
        sources = np.arange(rows * heads, dtype=np.int32).reshape(rows, heads).T.ravel()
        slots, starts = sources.argsort().astype(np.int32), rows * np.arange(heads + 1, dtype=np.int32)
        fields = slots[:, None], np.ones((len(slots), 1), np.float32), sources, sources % heads, starts
        batch.memo[key] = Routing(*map(ops.upload, fields)), ops.upload(slots)
    routing, back = batch.memo[key]
    return ops.take(ops.matmul(ops.dispatch(x, routing), matrices, routing), back)
