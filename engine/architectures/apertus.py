"""Apertus: QK-norm, and an MLP with no gate whose activation, xIELU, has learned parameters in each block."""

import numpy as np

from engine.architectures.sublayer import Layer
from engine.architectures.transformer import Transformer
from surgery.anatomy import BlockSpec
from surgery.loading.constants import XIELU


class Apertus(Transformer):
    def dense_mlp(self, block: BlockSpec) -> Layer:
        up, down = self.mlp_matrix(block, "up"), self.mlp_matrix(block, "down")
        alpha_p, alpha_n, beta, eps = (self.constants.xielu[name][block.index] for name in XIELU)
        parameters = np.logaddexp(0, alpha_p), beta + np.logaddexp(0, alpha_n), beta, eps  # stored before softplus
        return lambda ops, h: ops.matmul(ops.activate("xielu", ops.matmul(h, up), None, *parameters), down)
