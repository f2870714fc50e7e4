"""Qwen2 is the base model, with biases. All that the later ones add are traits of their anatomy.

Those are Qwen3's QK-norm and its experts' width, and the delta nets and gated attention of Qwen 3.5 and Qwen3-Next.
"""

from engine.architectures.transformer import Transformer

Qwen2 = Qwen3 = Qwen3Moe = Qwen35 = Transformer
