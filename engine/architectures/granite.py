"""Granite: Llama with four scale factors."""

from engine.architectures.sublayer import Layer
from engine.architectures.transformer import Transformer
from surgery.anatomy import BlockSpec


class Granite(Transformer):
    def residual_scale(self) -> float:
        return self.constants.residual_scale

    def embedding_scale(self) -> float:
        return self.constants.embedding_scale

    def attention_scale(self, block: BlockSpec) -> float:
        return self.constants.attention_scale or super().attention_scale(block)

    def head(self) -> Layer:
        factor = 1 / self.constants.logit_divisor
        if self.weights.has("output", "bias"):
            head = super().head()
            return lambda ops, x: ops.scale(head(ops, x), factor)
        norm, project = self.norm("output_norm"), self.output()  # its input is far smaller than the logits
        return lambda ops, x: project(ops, ops.scale(norm(ops, x), factor))
