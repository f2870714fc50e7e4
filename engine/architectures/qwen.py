"""Qwen2 is the base model, with biases. Qwen3 normalises each head of q and k, and its MoE form has only experts."""

from engine.architectures.transformer import Transformer
from surgery.anatomy import BlockSpec


class Qwen2(Transformer):
    pass


class Qwen3(Transformer):
    qk_norm = True


class Qwen3Moe(Qwen3):
    def expert_width(self, block: BlockSpec) -> int:
        return self.weights.number("expert_feed_forward_length", 0) or block.mlp_width // self.experts_used()
