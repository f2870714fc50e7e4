"""Upper bounds on llama.cpp's compute buffers, with flash attention."""

import math
from dataclasses import replace

from surgery.anatomy.blocks import BlockSpec
from surgery.anatomy.kv import KvCache, cache_cells, caches_by_block
from surgery.anatomy.model import Anatomy
from surgery.anatomy.placement import Placement

FLOAT32, _FLOAT16 = 4, 2
_STREAMS = 8  # copies of the stream that are alive, or that leave gaps, beside the largest tensors of a pass
_SMALL_TENSORS = 1 << 18
_VALUE_ROTATION = 64
BORROWED_AT_ONCE = 2  # one tensor, and the gap that a smaller one has left


class Graph:
    """The pass over one micro-batch. The buffers are reserved for a full cache, and for logits of every token."""

    def __init__(self, anatomy: Anatomy, kv: KvCache, micro_batch: int) -> None:
        self._anatomy, trunk, tokens = anatomy, anatomy.trunk, min(micro_batch, kv.context)
        cells = sum(cache_cells(window, kv, tokens) for window in {block.window for block in trunk})
        if any(block.kv_donor is not None for block in trunk):  # those that read another's keys get masks of their own
            cells *= 2
        experts = anatomy.experts_used * (anatomy.width + max(block.expert_width for block in trunk))
        beside = max(_STREAMS * anatomy.width, experts + 2 * anatomy.width) + 3 * len(trunk) * anatomy.per_layer_width
        # Qwen3-VL pads each token's embedding to hold an image's features for its first blocks.
        stacked = anatomy.get(f"{anatomy.architecture}.n_deepstack_layers")
        beside += 2 * stacked * anatomy.width if type(stacked) is int else 0
        self._beside = tokens * FLOAT32 * beside + 3 * max(block.state_bytes for block in trunk) + _SMALL_TENSORS
        self._logits = tokens * FLOAT32 * anatomy.vocabulary_size
        self._step = tokens * FLOAT32 * max(_step_floats(anatomy, block) for block in trunk)
        self._masks = tokens * _FLOAT16 * cells
        self._making_masks = 3 * self._masks  # older builds make them in float32 first
        if anatomy.family.recurrence or anatomy.family.latent_attention:  # their graphs reuse that space less well
            self._making_masks += self._masks // 2 + self._step
        self._caches = caches_by_block(anatomy, kv, micro_batch)
        self._expanded, self._rotations = 0, 0
        if kv.type != "f16":
            # CUDA's attention works on a float16 copy of one block's cache.
            self._expanded = max(caches_by_block(anatomy, replace(kv, type="f16"), micro_batch))
            # Newer builds rotate keys and values before they round them, and keep the matrices with each block's cache.
            self._rotations = FLOAT32 * sum(block.head_size**2 + _VALUE_ROTATION**2 for block in trunk if block.owns_kv)

    @property
    def least_reserved(self) -> int:
        """In one pool, by a build that reuses the masks' space for the logits."""
        return self._beside + max(self._logits, self._making_masks, self._masks + self._step)

    def in_one_pool(self) -> int:
        """A build with BLAS expands a dense matrix to float32 before it multiplies a prompt by it."""
        tensors = (tensor for block in self._anatomy.trunk for tensor in block.tensors.values())
        blas = FLOAT32 * max((math.prod(tensor.shape) for tensor in tensors if len(tensor.shape) == 2), default=0)
        return self._rotations + max(self.least_reserved + blas, self._beside + self._masks + self._logits)

    def in_ram(self, placement: Placement) -> int:
        """Beside a GPU. The masks are always made here."""
        if placement.is_whole(self._anatomy):
            return self._beside + 2 * self._masks
        return self._rotations + self._beside + max(self._making_masks, 2 * self._masks + self._step)

    def on_gpu(self, placement: Placement, borrowed: int) -> int:
        """For a prompt the GPU does the work of what is in RAM too, on copies of a block's cache and of each tensor.

        `borrowed` is the size of the largest such tensor.
        """
        cache = max(self._caches[: placement.first_on_gpu(self._anatomy)], default=0)
        block = self._step + cache + self._expanded + BORROWED_AT_ONCE * borrowed
        return self._rotations + self._beside + max(self._making_masks, self._masks + max(self._logits, block))


def _step_floats(anatomy: Anatomy, block: BlockSpec) -> int:
    """The most that one sublayer has alive for a token."""
    attention = 6 * block.heads * block.head_size
    mixer = 4 * (block.recurrence.channels + block.recurrence.inner) if block.recurrence else attention
    experts = anatomy.experts_used * (3 * block.expert_width + anatomy.width)
    return max(mixer, 3 * block.mlp_width + experts)
