"""GPT-2: learned positions, layer norms, fused QKV and an MLP with no gate."""

from engine.architectures.sublayer import Layer
from engine.architectures.transformer import Embedding, Transformer


class Gpt2(Transformer):
    def norm(self, name: str, size: int = 0) -> Layer:
        weight, bias = self.weights.vector(name), self.weights.vector(name, "bias")
        return lambda ops, x: ops.norm(x, self.width, self.eps, ops.vector(weight, x), ops.vector(bias, x))

    def embedding(self) -> Embedding:
        tokens = super().embedding()
        positions = self.weights.table("position_embd")
        return lambda ops, batch: ops.add(tokens(ops, batch), ops.embed(positions, batch.positions))
