"""Read a safetensors model as a GGUF that llama.cpp loads, without torch.

Its keys come from `config` (with `readers` and `rope`), `vocabulary`, `generation` and `card`. Its tensors are `arrays`
that pass through `stored`, `quantised`, `naming` and `layouts`. `checkpoint` joins the two as a `TensorSource`.
`cached` finds a model's files and writes the GGUF if one is wanted, and imports nothing heavy until it must.
"""
