"""The PyTorch back end: NVIDIA, AMD and Apple GPUs, and gradients. Only this folder imports torch.

Nothing here is float64, which Apple's GPUs lack. Shapes never depend on values, so the host need not wait for any.
"""

from engine.host import ask_torch_for_huge_pages

ask_torch_for_huge_pages()
