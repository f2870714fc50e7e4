"""Gemma 3. Its norms, its sliding blocks and the 27B model's attention scale are traits of its anatomy."""

from engine.architectures.gemma import Gemma

Gemma3 = Gemma
