"""Sparse files of published shapes, without their tokens, for counting memory. Each takes milliseconds to write."""

import random
from pathlib import Path

from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.plan.requantising import requantisable
from testkit import published, sparse
from testkit.blueprint import Blueprint

_TYPES, _NARROW_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0"), ("Q4_0", "Q5_0", "Q5_1", "Q8_0")


def _qwen3_next_80b() -> Blueprint:
    keys = {"block_count": 48, "context_length": 262_144, "embedding_length": 2048, "feed_forward_length": 5120}
    keys |= {"attention.head_count": 16, "attention.head_count_kv": 2, "full_attention_interval": 4}
    keys |= {"attention.key_length": 256, "attention.value_length": 256, "rope.dimension_count": 64}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": 4096}
    keys |= {"ssm.time_step_rank": 32, "ssm.group_count": 16, "expert_count": 512, "expert_used_count": 10}
    keys |= {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
    return Blueprint("qwen3next", keys | {"attention.layer_norm_rms_epsilon": 1e-6}, 151_936)


class _Unspelt(Blueprint):
    def header(self) -> dict[str, object]:
        keys = {self.full_key(key): value for key, value in (self.keys | {"vocab_size": self.vocabulary}).items()}
        return {"general.architecture": self.architecture, **keys, "tokenizer.ggml.model": "none"}


_BLUEPRINTS = {
    "qwen3-30b-a3b": (published.qwen3_30b_a3b, "Q4_0"),
    "gpt-oss-20b": (published.gpt_oss_20b, "MXFP4_MOE"),
    "glm-4.5-air": (published.glm_45_air, "Q4_0"),
    "deepseek-v2-lite": (published.deepseek_coder_v2_lite, "Q8_0"),
    "qwen3-next-80b": (_qwen3_next_80b, "Q4_0"),
    "devstral-small-2": (published.devstral_small_2, "Q8_0"),
}
LARGE_SHAPES = ("gemma4-31b", "gemma4-e4b", *_BLUEPRINTS)


def large_shape(folder: Path, name: str, *, mixed: bool = False) -> Path:
    """If `mixed`, each matrix has one of several types at random, as a fitted file's would seem to."""
    path = _write(folder / f"{name}.gguf", name, {})
    if not mixed:
        return path
    with ModelFile.open(path) as file:
        matrices, chosen = requantisable(Anatomy.of(file)), random.Random(0)
    listed = {
        tensor.name: (chosen.choice(_NARROW_TYPES if tensor.shape[-1] % 256 else _TYPES), tensor.shape)
        for tensor in matrices
    }
    return _write(folder / f"{name}-mixed.gguf", name, listed)


def _write(path: Path, name: str, listed: dict[str, tuple[str, tuple[int, ...]]]) -> Path:
    no_tokens = {"tokenizer.ggml.model": "none", "gemma4.vocab_size": 262_144}
    if name == "gemma4-31b":
        return sparse.gemma4_31b(path, keys=no_tokens, listed=listed)
    if name == "gemma4-e4b":
        return sparse.gemma4_e4b(path, unused_kv=False, keys=no_tokens, listed=listed)
    blueprint, mix = _BLUEPRINTS[name]
    return sparse.sparse_model(path, _Unspelt(**vars(blueprint())), mix, listed=listed)
