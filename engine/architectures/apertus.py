"""Apertus: QK-norm, and an MLP with no gate whose activation, xIELU, has learned parameters in each block."""

import numpy as np

from engine.architectures.sublayer import Layer
from engine.architectures.transformer import Transformer
from surgery.anatomy import BlockSpec


class Apertus(Transformer):
    def head(self) -> Layer:
        if not self.weights.has("output"):
            raise self.weights.refuse("the tensor output.weight is missing, and Apertus never ties it to the embedding")
        return super().head()

    def dense_mlp(self, block: BlockSpec) -> Layer:
        up, down = self.mlp_matrix(block, "up"), self.mlp_matrix(block, "down")
        alpha_p, alpha_n, beta, eps = (self._xielu(name, block) for name in ("alpha_p", "alpha_n", "beta", "eps"))
        parameters = np.logaddexp(0, alpha_p), beta + np.logaddexp(0, alpha_n), beta, eps  # stored before softplus
        return lambda ops, h: ops.matmul(ops.activate("xielu", ops.matmul(h, up), None, *parameters), down)

    def _xielu(self, name: str, block: BlockSpec) -> float:
        values, count = np.asarray(self.weights.key(f"xielu.{name}", prefixed=False)), len(self.anatomy.blocks)
        if values.dtype.kind != "f" or values.shape not in ((), (count,)):
            raise self.weights.refuse(f"xielu.{name} should be one float, or one for each of the {count} blocks")
        return float(np.broadcast_to(values, count)[block.index])
