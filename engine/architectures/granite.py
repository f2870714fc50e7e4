"""Granite: Llama with four scale factors, for which 0 means absent."""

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

    def head(self) -> Layer:
        head, divisor = super().head(), self.weights.number("logit_scale") or 1.0
        return lambda ops, x: ops.scale(head(ops, x), 1 / divisor)
