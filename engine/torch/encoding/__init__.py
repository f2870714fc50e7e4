"""GPTQ on a GPU, batched over rows and experts. `engine.encoding` is its definition, and has the reasons."""
