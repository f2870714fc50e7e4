"""Qwen2 is the base model, with biases. Qwen3's QK-norm and its experts' width are traits of their anatomy."""

from engine.architectures.transformer import Transformer

Qwen2 = Qwen3 = Qwen3Moe = Transformer
