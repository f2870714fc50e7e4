"""The KV cache at which savings are counted."""

from collections.abc import Iterable
from dataclasses import dataclass

from surgery.anatomy.blocks import BlockSpec


@dataclass(frozen=True)
class KvCache:
    context: int = 4096
    cache: str = "full"  # or "window", which keeps only a sliding block's window

    def size(self, blocks: Iterable[BlockSpec]) -> int:
        return sum(block.kv_bytes(self.context, self.cache) for block in blocks)
