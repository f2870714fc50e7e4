"""The back end for NVIDIA GPUs. Importing any module here needs the `cuda` extra."""
