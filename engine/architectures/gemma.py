"""What Gemma 3 and Gemma 4 share: norms on both sides of each sublayer, GELU, and sliding and global blocks."""

import math

from engine.architectures import rope
from engine.architectures.sublayer import Layer
from engine.architectures.transformer import Rotate, Transformer


class Gemma(Transformer):
    activation = "gelu"
    default_softcap = 0.0
    sliding_size_suffix = ""  # of the key that says how much of a sliding block's head is turned

    def context_length(self) -> int:
        self.weights.accept_keys("attention.sliding_window", "attention.sliding_window_pattern")  # in the anatomy
        return self.anatomy.context_length

    def embedding_scale(self) -> float:
        return math.sqrt(self.width)

    def rope(self, head_size: int, sliding: bool) -> Rotate:
        if not sliding:
            return super().rope(head_size, sliding)
        size = rope.turned_size(self.weights, head_size, self.sliding_size_suffix)
        return rope.Rope(self.ops.upload(rope.plain_frequencies(self.weights, size, "_swa")), 1.0, self.adjacent_rope)

    def head(self) -> Layer:
        head, cap = super().head(), self.weights.number("final_logit_softcapping", self.default_softcap)
        return (lambda ops, x: ops.activate("softcap", head(ops, x), None, cap)) if cap else head
