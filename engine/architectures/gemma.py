"""What Gemma 3 and Gemma 4 share: a scaled embedding and capped logits."""

import math

from engine.architectures.sublayer import Layer
from engine.architectures.transformer import Transformer


class Gemma(Transformer):
    def embedding_scale(self) -> float:
        return math.sqrt(self.width)

    def output(self) -> Layer:
        project, cap = super().output(), self.constants.softcap
        return (lambda ops, x: ops.activate("softcap", project(ops, x), None, cap)) if cap else project
