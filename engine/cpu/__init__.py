"""The CPU back end: numba loops over a few vector intrinsics."""
