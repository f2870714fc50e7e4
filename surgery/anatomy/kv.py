"""The types of a KV cache, and the cache at which savings are counted."""

from collections.abc import Iterable
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from surgery.anatomy.blocks import KV_CACHES, BlockSpec
from surgery.anatomy.model import Anatomy
from surgery.model_file.header import aligned
from surgery.support.arguments import choice, token_count
from surgery.support.errors import SurgeryError

KV_TYPES = ("f32", "f16", "q8_0", "q4_0")  # as llama.cpp's -ctk and -ctv spell them
_F16_BYTES = 2
_CACHE_CELLS = 256  # llama.cpp rounds a cache up to a multiple of this
MICRO_BATCH = 512  # its default


def check_kv_type(kv_type: str, blocks: Iterable[BlockSpec] = ()) -> None:
    """Refuse a type that is unknown, or that cannot hold these blocks' heads. llama.cpp refuses the same."""
    if kv_type not in KV_TYPES:
        raise SurgeryError(f"{kv_type!r} is not a type of KV cache. Use {', '.join(KV_TYPES[:-1])} or {KV_TYPES[-1]}.")
    group, _ = _group_of(kv_type)
    for block in blocks if group > 1 else ():
        for size in (block.head_size, block.value_size):
            if block.owns_kv and size % group:
                raise SurgeryError(
                    f"a {kv_type} KV cache stores each head in groups of {group} values, and the heads of block "
                    f"{block.index} have {size}. Use f16."
                )


def _group_of(kv_type: str) -> tuple[int, int]:
    """The values that are stored together, and their bytes."""
    return GGML_QUANT_SIZES[GGMLQuantizationType[kv_type.upper()]]


@dataclass(frozen=True)
class KvCache:
    context: int = 4096
    cache: str = "full"  # or "window", which keeps only a sliding block's window
    type: str = "f16"

    def __post_init__(self) -> None:
        object.__setattr__(self, "context", token_count(1, 1 << 32)("kv_ctx", self.context))
        object.__setattr__(self, "cache", choice(*KV_CACHES)("kv_cache", self.cache))

    def size(self, blocks: Iterable[BlockSpec]) -> int:
        blocks = list(blocks)
        check_kv_type(self.type, blocks)
        values = sum(block.kv_bytes(self.context, self.cache) for block in blocks) // _F16_BYTES
        group, group_bytes = _group_of(self.type)
        return values // group * group_bytes


def cache_cells(window: int | None, kv: KvCache, micro_batch: int = MICRO_BATCH) -> int:
    """The positions that llama.cpp makes room for, in a block with this sliding window or with none."""
    wanted = min(kv.context, window + micro_batch) if window and kv.cache == "window" else kv.context
    return aligned(wanted, _CACHE_CELLS)


def cache_bytes(anatomy: Anatomy, kv: KvCache, micro_batch: int = MICRO_BATCH) -> int:
    """What llama.cpp allocates for one sequence: keys and values, and the state of any recurrent mixers."""
    return sum(caches_by_block(anatomy, kv, micro_batch)) + anatomy.state_bytes


def caches_by_block(anatomy: Anatomy, kv: KvCache, micro_batch: int) -> list[int]:
    """Its keys and values alone."""
    windows = {block.window for block in anatomy.blocks}
    allocated = {window: KvCache(cache_cells(window, kv, micro_batch), "full", kv.type) for window in windows}
    return [allocated[block.window].size([block]) for block in anatomy.blocks]
