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

    def output_norm(self) -> Layer:
        """The logits' divisor goes here unless they have a bias, since this is far smaller than they are."""
        norm = super().output_norm()
        return norm if self.weights.has("output", "bias") else self._divided(norm)

    def output(self) -> Layer:
        project = super().output()
        return self._divided(project) if self.weights.has("output", "bias") else project

    def _divided(self, layer: Layer) -> Layer:
        return lambda ops, x: ops.scale(layer(ops, x), 1 / self.constants.logit_divisor)
