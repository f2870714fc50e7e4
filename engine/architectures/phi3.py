"""Phi-3 and Phi-4: fused QKV, and a gate fused with the up matrix."""

from engine.architectures.sublayer import TensorRef
from engine.architectures.transformer import Transformer
from surgery.anatomy import BlockSpec


class Phi3(Transformer):
    def mlp_matrix(self, block: BlockSpec, part: str) -> TensorRef:
        if part == "down":
            return super().mlp_matrix(block, part)
        return super().mlp_matrix(block, "up").part(0 if part == "gate" else block.mlp_width, block.mlp_width)
