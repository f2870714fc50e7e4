"""Text to token ids and back, built from the vocabulary in a GGUF header."""

from engine.tokenizer.tokenizer import Masked, StreamDecoder, Tokenizer

__all__ = ["Masked", "StreamDecoder", "Tokenizer"]
