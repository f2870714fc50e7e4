"""Convert a small safetensors model to a GGUF that llama.cpp loads, without torch.

`checkpoint` reads it as a `TensorSource`, with the keys that `config` and `vocabulary` give. `cached` decides whether
and where to write that as a file, and imports nothing heavy until it does.
"""
