"""gpt-oss: a clamped SwiGLU. Its attention sinks, its windows and its experts' biases are traits of its anatomy."""

from engine.architectures.sublayer import Scope
from engine.architectures.transformer import Transformer
from engine.backend import Array

_SLOPE, _LIMIT = 1.702, 7.0  # no key holds these


class GptOss(Transformer):
    def activate(self, ops: Scope, x: Array, up: Array | None) -> Array:
        return ops.activate("swish", x, ops.activate("clip", up, None, _LIMIT, 1.0), _SLOPE, _LIMIT)
