"""Where converted models, compiled kernels and remembered hashes live."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """The cache folder, which may not exist yet. GGUF_SURGERY_CACHE overrides the platform's usual place."""
    chosen = os.environ.get("GGUF_SURGERY_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("gguf-surgery", appauthor=False)
