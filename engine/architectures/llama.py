"""Llama, and Mistral, Mixtral and SmolLM2 with it. deci is the same mathematics with each block's own sizes.

SmolLM3's blocks without a rotation, and the query temperature of Mistral 3, are traits of their anatomy.
"""

from engine.architectures.transformer import Transformer


class Llama(Transformer):
    adjacent_rope = True  # conversion reorders the rows of attn_q and attn_k to match
