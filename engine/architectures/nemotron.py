"""Nemotron-H: each block is one sublayer, a Mamba-2, an attention with no positions, or an MLP with no gate."""

from engine.architectures.transformer import Transformer


class NemotronH(Transformer):
    activation = "relu2"
