"""What the engine's kernels take."""

# Far above any real model. Kernels size their scratch by these.
MAX_HEAD_SIZE = 1024
MAX_HEADS_PER_KV = 256
MAX_COLUMNS = 1 << 20

# A test holds these to the engine's decoders, which cannot be imported without numba.
TENSOR_TYPES = frozenset(
    """
    F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 NVFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS TQ1_0 TQ2_0
    IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S
    """.split()  # noqa: SIM905
)
