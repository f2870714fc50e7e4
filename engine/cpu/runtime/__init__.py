"""Compiles kernels, keeps them between runs, and runs them on all cores."""
