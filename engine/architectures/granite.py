"""Granite: Llama with four scale factors, for which 0 means absent. Its experts may have a shared one beside them."""

from dataclasses import replace

from engine.architectures.llama import Llama
from engine.architectures.sublayer import Layer
from engine.architectures.transformer import Rotate, identity
from surgery.anatomy import BlockSpec


class Granite(Llama):
    def residual_scale(self) -> float:
        return self.weights.number("residual_scale", 0) or 1.0

    def embedding_scale(self) -> float:
        return self.weights.number("embedding_scale", 0) or 1.0

    def attention_scale(self, block: BlockSpec) -> float:
        return self.weights.number("attention.scale", 0) or super().attention_scale(block)

    def rope(self, head_size: int, sliding: bool) -> Rotate:
        rotate = super().rope(head_size, sliding)
        return rotate if self.weights.key("rope.scaling.finetuned", True) else identity

    def routed_mlp(self, block: BlockSpec) -> Layer:
        routed, inner = super().routed_mlp(block), self.weights.number("expert_shared_feed_forward_length", 0)
        if not inner:
            return routed
        shared = self.gated_mlp(replace(block, mlp_width=inner), "gate_shexp", "up_shexp", "down_shexp")
        return lambda ops, h: ops.add(routed(ops, h), shared(ops, h))

    def head(self) -> Layer:
        head, divisor = super().head(), self.weights.number("logit_scale") or 1.0
        return lambda ops, x: ops.scale(head(ops, x), 1 / divisor)
