"""The kernels that work on activations alone."""
