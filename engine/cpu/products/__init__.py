"""The kernels that read stored weights: decoding, and the matrix products."""
