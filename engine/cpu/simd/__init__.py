"""What kernels are written in: the processor's vector registers, as numba types and intrinsics."""
