"""A model's generation_config.json, and the sampling keys that llama.cpp's converter makes of it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from surgery.sources.importer.source import GENERATION, read_json
from surgery.support.console import warn
from surgery.support.errors import SurgeryError

# By the name in generation_config.json, the key under `general.sampling.` and its type.
_SAMPLING: dict[str, tuple[str, Callable[[Any], np.generic]]] = {
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", np.float32),
    "min_p": ("min_p", np.float32),
    "xtc_probability": ("xtc_probability", np.float32),
    "xtc_threshold": ("xtc_threshold", np.float32),
    "temperature": ("temp", np.float32),
    "penalty_last_n": ("penalty_last_n", np.int32),
    "repetition_penalty": ("penalty_repeat", np.float32),
    "penalty_repeat": ("penalty_repeat", np.float32),
    "mirostat": ("mirostat", np.int32),
    "mirostat_tau": ("mirostat_tau", np.float32),
    "mirostat_eta": ("mirostat_eta", np.float32),
}


def read_generation(folder: Path) -> dict[str, Any]:
    """It changes no logit, so one that cannot be read does not stop the import."""
    try:
        return read_json(folder / GENERATION) if (folder / GENERATION).exists() else {}
    except SurgeryError as error:
        warn([f"the model is imported without its own stop tokens and sampling, since {error}"])
        return {}


def sampling_keys(generation: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp takes these as its defaults."""
    keys: dict[str, Any] = {}
    if isinstance(generation.get("sequence"), str):
        keys["general.sampling.sequence"] = generation["sequence"]
    for name, (key, kind) in _SAMPLING.items():
        value = generation.get(name)
        if isinstance(value, int | float) and abs(value) < 2**31:
            keys[f"general.sampling.{key}"] = kind(value)
    return keys
