"""Convert a small safetensors model to a GGUF that llama.cpp loads, without torch.

`cached` decides whether and where to convert, and imports nothing heavy. `convert` writes the file, from the keys and
tensor names that `config` gives and the tokenizer that `vocabulary` gives.
"""
