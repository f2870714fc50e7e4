"""Phi-3 and Phi-4: fused QKV, a gate fused with the up matrix, and two sets of RoPE factors."""

from engine.architectures import rope
from engine.architectures.sublayer import Slot
from engine.architectures.transformer import Rotate, Transformer
from surgery.anatomy import BlockSpec


class Phi3(Transformer):
    def mlp_matrix(self, block: BlockSpec, part: str) -> Slot:
        if part == "down":
            return super().mlp_matrix(block, part)
        fused = self.weights.matrix(f"blk.{block.index}.ffn_up", 2 * block.mlp_width, self.width)
        return fused.part(0 if part == "gate" else block.mlp_width, block.mlp_width)

    def rope(self, head_size: int, sliding: bool) -> Rotate:
        """The long factors apply at every position once the context in use is longer than the original one."""
        if not self.weights.has("rope_factors_long") or not self.weights.has("rope_factors_short"):
            return super().rope(head_size, sliding)

        def with_factors(name: str) -> rope.Rope:
            frequencies, magnitude = rope.scaled_frequencies(
                self.weights, rope.turned_size(self.weights, head_size), name
            )
            return rope.Rope(self.ops.upload(frequencies), magnitude, self.adjacent_rope)

        short, long = with_factors("rope_factors_short"), with_factors("rope_factors_long")
        original = rope.original_context(self.weights)
        return lambda ops, x, size, batch: (long if batch.context > original else short)(ops, x, size, batch)
