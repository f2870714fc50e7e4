"""Files with the shapes and type mix of large published models, and random weights that keep activations near 1.

They measure speed and memory; their text is noise. Each is streamed to disk in little memory.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from surgery.support.atomic import whole_or_nothing
from testkit import published
from testkit.blueprint import Blueprint, Shape, header_writer, proportional_rope, tensor_rng
from testkit.random_weights import random_blocks

PURE = (  # as with `llama-quantize --pure`
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS", "IQ4_NL"),
    *("Q2_K", "Q3_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "Q5_1", "BF16"),
)
MIXES = ("F16", "Q8_0", "Q4_0", "Q4_K_S", "Q4_K_M", "MXFP4_MOE", *PURE)
_RUN = 256  # values; a whole number of blocks in every type
_POOL_RUNS = 4096
_RUNS_PER_WRITE = 1 << 14


def wide_llama(path: str | Path, type_name: str, blocks: int = 2, vocabulary: int = 32_000) -> Path:
    """Blocks of Llama 3 8B. Its own vocabulary, 128,256, would outweigh two of them."""
    return write(path, llama3_8b_shape(blocks, vocabulary), type_name)


def llama3_8b_shape(blocks: int = 32, vocabulary: int = 128_256) -> Blueprint:
    return Blueprint(
        "llama", _llama_keys(blocks, hidden=14336, context=8192) | {"rope.freq_base": 500_000.0}, vocabulary
    )


def narrow_llama(path: str | Path, blocks: int) -> Path:
    """Blocks of width 512 in F16, small enough that there can be many."""
    keys = _llama_keys(blocks, hidden=1536, context=8192) | {"embedding_length": 512, "rope.dimension_count": 64}
    keys |= {"attention.head_count": 8, "attention.head_count_kv": 4}
    return write(path, Blueprint("llama", keys, 1024), "F16")


def apertus_8b(path: str | Path, blocks: int = 32, vocabulary: int = 131_072) -> Path:
    """Apertus-8B as Q4_K_S, which mixes Q4_K, Q5_K, Q6_K and F32."""
    keys = _llama_keys(blocks, hidden=21504, context=65536) | {
        "rope.freq_base": 12e6,
        "xielu.alpha_p": [0.2] * blocks,
        "xielu.alpha_n": [-1.0] * blocks,
        "xielu.beta": [0.5] * blocks,
        "xielu.eps": [-1e-6] * blocks,
    }
    constants = {"rope_freqs.weight": np.clip(np.geomspace(0.01, 1000, 64), 1, 8)}
    return write(path, Blueprint("apertus", keys, vocabulary, constants=constants), "Q4_K_S")


def gemma4_e4b(path: str | Path, type_name: str = "Q4_0", blocks: int = 42, vocabulary: int = 262_144) -> Path:
    """Gemma 4 E4B. As in the published files, Q8_0 keeps the unused K and V of its shared blocks and Q4_0 does not."""
    keys = _gemma4_keys(blocks) | {
        "context_length": 131_072,
        "embedding_length": 2560,
        "feed_forward_length": 10240,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.sliding_window": 512,
        "attention.shared_kv_layers": 6 * (blocks // 12),  # 18 of 42; whole periods, so that the donors' kinds fit
        "embedding_length_per_layer_input": 256,
    }
    plan = Blueprint("gemma4", keys, vocabulary, tied=True, constants=_gemma4_constants(blocks))
    plan.unused_kv = type_name != "Q4_0"
    return write(path, plan, type_name)


def gemma4_31b(path: str | Path, blocks: int = 60, vocabulary: int = 262_144) -> Path:
    """Gemma 4 31B as Q4_0: 17.6 GB with every block."""
    return write(path, gemma4_31b_shape(blocks, vocabulary), "Q4_0")


def gemma4_31b_shape(blocks: int = 60, vocabulary: int = 262_144) -> Blueprint:
    keys = _gemma4_keys(blocks)
    keys |= {
        "context_length": 262_144,
        "embedding_length": 5376,
        "feed_forward_length": 21504,
        "attention.head_count": 32,
        "attention.head_count_kv": [16 if slides else 4 for slides in keys["attention.sliding_window_pattern"]],
        "attention.sliding_window": 1024,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
    }
    return Blueprint("gemma4", keys, vocabulary, tied=True, global_values=False, constants=_gemma4_constants(blocks))


def qwen35_9b(path: str | Path, blocks: int = 4, vocabulary: int = 32_000) -> Path:
    """Blocks of Qwen 3.5 9B as Q4_K_M, three delta nets to an attention. Its own vocabulary would outweigh four."""
    keys = _llama_keys(blocks, hidden=12288, context=262_144) | {
        "attention.head_count": 16,
        "attention.head_count_kv": 4,
        **dict.fromkeys(["attention.key_length", "attention.value_length"], 256),
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
    }
    return write(path, Blueprint("qwen35", keys, vocabulary), "Q4_K_M")


def gpt_oss_20b(path: str | Path, blocks: int = 2, vocabulary: int = 32_000) -> Path:
    """Blocks of gpt-oss-20b as published: MXFP4 experts and Q8_0 beside them. Its own vocabulary would outweigh two."""
    return write(path, published.gpt_oss_20b(blocks, vocabulary), "MXFP4_MOE")


def qwen3_30b_a3b(path: str | Path, blocks: int = 48) -> Path:
    """Qwen3-30B-A3B as Q4_K_M, with its 128 experts: 17.3 GB with every block."""
    return write(path, published.qwen3_30b_a3b(blocks), "Q4_K_M")


def _llama_keys(blocks: int, hidden: int, context: int) -> dict[str, Any]:
    return {
        "block_count": blocks,
        "context_length": context,
        "embedding_length": 4096,
        "feed_forward_length": hidden,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": 128,
    }


def _gemma4_keys(blocks: int) -> dict[str, Any]:
    return {
        "block_count": blocks,
        # Counted from the end, so that a shortened model still has a global block.
        "attention.sliding_window_pattern": [later % 6 != 0 for later in reversed(range(blocks))],
        "attention.layer_norm_rms_epsilon": 1e-6,
        **dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], 512),
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"], 256),
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }


def _gemma4_constants(blocks: int) -> dict[str, np.ndarray]:
    """With smaller scales each random block renews the stream, and sixty of them magnify any rounding hugely."""
    scales = {f"blk.{block}.layer_output_scale.weight": np.array([0.99]) for block in range(blocks)}
    return proportional_rope(512) | scales


def matrix_type(plan: Blueprint, name: str, mix: str) -> Type:
    """The type that `llama-quantize` gives a matrix in one of `MIXES`."""
    if name == "per_layer_model_proj.weight":
        return Type.F16
    if mix == "MXFP4_MOE":
        return Type.MXFP4 if name.endswith("_exps.weight") else Type.Q8_0
    if mix in ("F16", "Q8_0", *PURE):
        return Type[mix]
    if name == "output.weight" or (plan.tied and name.endswith("token_embd.weight")):
        return Type.Q6_K
    if mix == "Q4_0":
        return Type.Q4_0
    if name.endswith(("attn_v.weight", "ffn_down.weight")):
        block, blocks = int(name.split(".")[1]), plan.keys["block_count"]
        if mix == "Q4_K_S" and block < (4 if "attn_v" in name else blocks // 8):
            return Type.Q5_K
        if mix == "Q4_K_M" and (not blocks // 8 <= block < 7 * blocks // 8 or (block - blocks // 8) % 3 == 2):
            return Type.Q6_K
    return Type.Q4_K


def write(path: str | Path, plan: Blueprint, mix: str) -> Path:
    if mix not in MIXES:
        raise ValueError(f"{mix} is not one of {', '.join(MIXES)}")
    file_type = int(next(kind for kind in gguf.LlamaFileType if kind.name in (f"MOSTLY_{mix}", f"MOSTLY_{mix}_S")))
    writer = header_writer(plan.header() | {"general.file_type": file_type})
    contents: list[Iterator[np.ndarray]] = []
    for name, shape in plan.shapes().items():
        rng = tensor_rng(0, name)
        small = plan.small_tensor(name, shape, rng)
        kind = matrix_type(plan, name, mix) if small is None else Type.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
        contents.append(_matrix(kind, shape, plan.deviation(name, shape), rng) if small is None else iter([small]))

    with whole_or_nothing(path) as partial:
        with closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        with partial.open("ab") as file:
            for chunks in contents:
                writer.write_padding(file, file.tell())
                file.writelines(chunk.data for chunk in chunks)
            writer.write_padding(file, file.tell())
    return Path(path)


def random_matrix(type_name: str, rows: int, columns: int) -> np.ndarray:
    """uint8 [rows, row bytes]. Its products are about as large as its inputs."""
    parts = _matrix(Type[type_name], (rows, columns), columns**-0.5, np.random.default_rng(0))
    return np.concatenate(list(parts)).view(np.uint8).reshape(rows, -1)


def _matrix(kind: Type, shape: Shape, deviation: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Runs drawn from the pool in random order. Tiling it in order would repeat rows, and so tie logits."""
    runs = math.prod(shape) // _RUN
    for start in range(0, runs, _RUNS_PER_WRITE):
        yield _pool(kind, deviation).take(rng.integers(0, _POOL_RUNS, min(_RUNS_PER_WRITE, runs - start)), axis=0)


@cache
def _pool(kind: Type, deviation: float) -> np.ndarray:
    return random_blocks(kind, (_POOL_RUNS, _RUN), np.random.default_rng(kind), deviation)
