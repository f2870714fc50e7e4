"""Latent attention: its sizes and its scale, and what llama.cpp guesses about it from the number of blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.roles import Role
from surgery.loading.keys import Keys, Refusal
from surgery.loading.rope import LOG_MULTIPLIER, RopeSpec

QUERY_RANK = "attention.q_lora_rank"
_KANANA = 48, 128_256  # blocks and tokens


@dataclass(frozen=True)
class LatentSpec:
    query_rank: int  # 0 where the queries come from one matrix
    rank: int
    plain: int  # of a head's query, the values that RoPE leaves alone
    rotary: int
    value_size: int
    scale: float

    def shapes(self, block: BlockSpec, width: int) -> dict[str, tuple[int, ...]]:
        heads, queries = block.heads, block.heads * (self.plain + self.rotary)
        return {
            "attn_q": (queries, width),
            "attn_q_a": (self.query_rank, width),
            "attn_q_a_norm": (self.query_rank,),
            "attn_q_b": (queries, self.query_rank),
            "attn_kv_a_mqa": (self.rank + self.rotary, width),
            "attn_kv_a_norm": (self.rank,),
            "attn_k_b": (heads, self.rank, self.plain),
            "attn_v_b": (heads, self.value_size, self.rank),
            "attn_kv_b": (heads * (self.plain + self.value_size), self.rank),
            "attn_output": (width, heads * self.value_size),
        }


def is_taken_for_lite(anatomy: Anatomy, blocks: int) -> bool:
    """Whether llama.cpp, at this many blocks, ignores the queries' rank and demands `attn_q`."""
    return blocks in (26, 27) or (blocks, anatomy.vocabulary_size) == _KANANA


def has_low_rank_queries(anatomy: Anatomy) -> bool:
    return any("attn_q_a.weight" in block.tensors for block in anatomy.blocks)


def read_latent(keys: Keys, rope: RopeSpec) -> LatentSpec:
    block, rank = keys.anatomy.blocks[0], keys.count("attention.kv_lora_rank")
    key_size = keys.count("attention.key_length_mla", 0)
    value_size = keys.count("attention.value_length_mla", 0)
    counts = {(b.heads, b.kv_heads) for b in keys.anatomy.blocks if b.heads and b.kv_heads}
    if block.keys_only:
        stated = block.head_size, keys.get("attention.value_length", block.head_size)
        if stated != (rank + rope.size, rank) or any(kv_heads != 1 for _, kv_heads in counts):
            raise Refusal(
                f"its latent attention should cache one head, with keys of {rank + rope.size} and values of {rank}"
            )
    else:  # an older file, whose cache holds every head's keys and values
        key_size, value_size = block.head_size, block.value_size
        if not rope.size <= value_size <= key_size or any(heads != kv_heads for heads, kv_heads in counts):
            raise Refusal(f"its attn_kv_b should give every head its own values, of {rope.size} to {key_size}")
    if key_size <= rope.size:
        raise Refusal(f"its heads of {key_size} leave nothing beside the {rope.size} values under RoPE")
    scale = _sharpening(keys, rope) ** 2 / math.sqrt(key_size)
    return LatentSpec(keys.count(QUERY_RANK, 0), rank, key_size - rope.size, rope.size, value_size, scale)


def _sharpening(keys: Keys, rope: RopeSpec) -> float:
    """DeepSeek's YaRN scales the whole of each query and key, where others scale only the part under RoPE."""
    multiplier, log = keys.number(LOG_MULTIPLIER, 0), math.log(rope.stretch)
    if rope.stretch != 1 and not (rope.yarn and multiplier and rope.stretch > 1):
        keys.assume(
            f"scales its RoPE, but not by YaRN with {keys.prefix}{LOG_MULTIPLIER}, so its attention is scaled as "
            "in llama.cpp, which differs from `transformers` there"
        )
    elif rope.stretch != 1 and not keys.anatomy.family.equal_mscales and round(multiplier, 6) != 0.1:
        keys.assume(f"has a {keys.prefix}{LOG_MULTIPLIER} other than 0.1, where llama.cpp differs from `transformers`")
    return rope.magnitude * (1 if rope.yarn and log > 0 else 1 + 0.1 * log) * (1 + multiplier * log)


def llama_cpp_objections(anatomy: Anatomy) -> Iterator[str]:
    count, key = sum(not block.is_prediction for block in anatomy.blocks), f"{anatomy.architecture}.{QUERY_RANK}"
    if is_taken_for_lite(anatomy, count):
        if has_low_rank_queries(anatomy):
            yield f"at {count} blocks it ignores {key}, and wants attn_q"
    elif key not in anatomy.fields:
        yield f"the key {key} is missing"
    elif bool(anatomy.get(key)) != has_low_rank_queries(anatomy):
        yield f"it takes the queries' matrices from {key}, and they are not those"
    for block in anatomy.blocks:
        for name in block.named(Role.ATTENTION):
            if not name.endswith(".weight") and not name.startswith("attn_output."):
                yield f"it does not apply blk.{block.index}.{name}"
