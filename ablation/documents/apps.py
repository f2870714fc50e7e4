"""What Ollama and LM Studio must be told, to run a fitted file as its llama-server command does.

From 0.30 Ollama starts llama-server, and hands on its own environment, in which LLAMA_ARG_* stand for flags.
"""

import re
from pathlib import PurePath

from ablation.documents.fit import FittedFile, Footprint
from ablation.documents.llama_server import server_of

NOT_RUN = "Neither was run to check the memory, and each takes some for itself."


def modelfile(file: FittedFile, context: int, *paths: str) -> str:
    """`paths` lead from the Modelfile's folder to the model and to any projector. Each must be `is_plain`."""
    server = server_of(file)
    parameters: list[tuple[str, object]] = [("num_ctx", context), ("num_batch", server["micro_batch"])]
    # With experts in RAM, this alone would overfill the GPU. Left out, Ollama finds a placement for itself.
    if "gpu_layers" in server and not server.get("cpu_moe"):
        parameters.append(("num_gpu", server["gpu_layers"]))
    if file.get("has_prediction_head"):  # or Ollama would load it, with a cache of its own
        parameters.append(("draft_num_predict", 0))
    parameters += [("stop", f'"{token}"') for token in file.get("stop_tokens", []) if is_plain(token)]
    lines = ["# To keep to the memory that was counted, start Ollama 0.30 or later with these in its environment:"]
    lines += [f"#   {setting}" for setting in ollama_environment(file)]
    lines += [f"FROM {path}" for path in paths]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters]
    return "".join(f"{line}\n" for line in lines)


def is_plain(text: str) -> bool:
    """Whether a Modelfile can hold it. It has no escapes."""
    return bool(text) and text.isprintable() and '"' not in text and text == text.strip()


def ollama_command(file: FittedFile, path: PurePath) -> list[str | PurePath]:
    """`path` is the Modelfile's. The tag is the hash's start, since Ollama replaces a model of the same name."""
    name = re.sub(r"[^a-z0-9_.-]+", "-", PurePath(file["output"]["name"]).stem.lower()).strip("_.-")[:80]
    return ["ollama", "create", f"{name or 'fitted'}:{file['output']['sha256'][:6]}", "-f", path]


def ollama_environment(file: Footprint) -> list[str]:
    """As NAME=VALUE, for `ollama serve`. A Modelfile can set none of these."""
    server = server_of(file)
    settings: dict[str, object] = {
        "OLLAMA_FLASH_ATTENTION": 1,
        "OLLAMA_KV_CACHE_TYPE": file["kv_type"],
        "OLLAMA_NUM_PARALLEL": 1,
        "LLAMA_ARG_CACHE_RAM": 0,
        "LLAMA_ARG_CTX_CHECKPOINTS": server["checkpoints"],
        "LLAMA_ARG_REPACK": 0,
    }
    if server.get("cpu_moe"):
        settings |= {"LLAMA_ARG_N_GPU_LAYERS": server.get("gpu_layers"), "LLAMA_ARG_N_CPU_MOE": server["cpu_moe"]}
    if "projector" in server and server["projector"]["image_tokens"]:
        settings["LLAMA_ARG_IMAGE_MAX_TOKENS"] = server["projector"]["image_tokens"]
    return [f"{name}={value}" for name, value in settings.items()]


def lm_studio_settings(file: Footprint, context: int) -> dict[str, str]:
    """By their labels among its advanced settings for loading a model."""
    server = server_of(file)
    settings: dict[str, object] = {"Context Length": context}
    if "gpu_layers" in server:
        # Keeping it in memory would lock the GPU's part of the file in RAM too.
        settings |= {"GPU Offload": f"{server['gpu_layers']} (or its most)", "Keep Model in Memory": "off"}
    if server.get("cpu_moe"):
        settings["Number of layers for which to force MoE weights onto CPU"] = server["cpu_moe"]
    settings |= {
        "Evaluation Batch Size": server["micro_batch"],
        "Max Concurrent Predictions": 1,
        "Context Checkpoints": server["checkpoints"],
        "Flash Attention": "on",
    }
    if file["kv_type"] != "f16":
        settings |= {f"{part} Cache Quantization Type": file["kv_type"].upper() for part in "KV"}
    return {label: str(value) for label, value in settings.items()}


def ollama_in_words(file: Footprint) -> str:
    return f"Start Ollama 0.30 or later with {' '.join(ollama_environment(file))} in its environment."


def lm_studio_in_words(file: Footprint, context: int) -> str:
    settings = "; ".join(f"{label}: {value}" for label, value in lm_studio_settings(file, context).items())
    return f"In LM Studio, load it with {settings}."
