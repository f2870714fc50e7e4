"""GPT-2: learned positions, layer norms, fused QKV and an MLP with no gate."""

from engine.architectures.sublayer import Layer
from engine.architectures.transformer import Embedding, Rotate, Transformer, identity
from surgery.anatomy import BlockSpec


class Gpt2(Transformer):
    eps_key = "attention.layer_norm_epsilon"

    def norm(self, name: str, size: int = 0) -> Layer:
        weight, bias = self.weights.vector(name, self.width), self.weights.vector(name, self.width, "bias")
        return lambda ops, x: ops.norm(x, self.width, self.eps, weight, bias)

    def embedding(self) -> Embedding:
        tokens = super().embedding()
        positions = self.weights.table("position_embd", self.anatomy.context_length, self.width)
        return lambda ops, batch: ops.add(tokens(ops, batch), ops.embed(positions, batch.positions))

    def rope(self, head_size: int, sliding: bool) -> Rotate:
        return identity

    def dense_mlp(self, block: BlockSpec) -> Layer:
        up, down = self.mlp_matrix(block, "up"), self.mlp_matrix(block, "down")
        return lambda ops, h: ops.matmul(ops.activate("gelu", ops.matmul(h, up)), down)
