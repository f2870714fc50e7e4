"""All that `llama-server` takes to run a model for one client, from its header.

The cache and the state are exact. The rest are upper bounds, which tests hold to llama.cpp's own figures.
"""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from fractions import Fraction

from surgery.anatomy.blocks import BlockSpec
from surgery.anatomy.kv import MICRO_BATCH, KvCache, cache_bytes, cache_cells
from surgery.anatomy.model import Anatomy
from surgery.anatomy.roles import split_name

MARGIN = Fraction(4, 100)  # of the whole, for the allocator, a GPU's context and other builds
_MICRO_BATCHES = (MICRO_BATCH, 256, 128, 64)  # a smaller one reads prompts much more slowly, and saves little
_MOST_CHECKPOINTS = 4
_BUFFER_SHARE, _CHECKPOINT_SHARE = 0.03, 0.02  # of a budget, past which the bytes are better spent on weights
_FLOAT32 = 4
_MASK_BYTES = (4, 2)  # for each token and cell: an attention mask is made in float32, and then used in float16
_STREAMS = 8  # copies of the stream that are alive, or that leave gaps, beside the largest tensors of a pass
_PROGRAM_BYTES, _TOKEN_BYTES = 40 << 20, 400  # the second is for a token's text, its merges and its place in samplers
_SMALL_TENSORS = 1 << 18


@dataclass(frozen=True)
class ServerSettings:
    """Those that decide its memory."""

    kv: KvCache
    micro_batch: int = MICRO_BATCH  # tokens in one pass
    checkpoints: int = _MOST_CHECKPOINTS  # by which a sliding or recurrent model goes back without reading all again


@dataclass(frozen=True)
class ServerMemory:
    """Bytes."""

    weights: int
    cache: int
    state: int
    checkpoints: int
    compute: int
    output: int
    program: int

    @property
    def margin(self) -> int:
        return math.ceil(sum(astuple(self)) * MARGIN / (1 - MARGIN))

    @property
    def total(self) -> int:
        return sum(astuple(self)) + self.margin

    def room_in(self, budget: int) -> int:
        """The bytes by which the weights could grow."""
        return math.floor(budget * (1 - MARGIN)) - sum(astuple(self))


def server_memory(anatomy: Anatomy, settings: ServerSettings, weights: int) -> ServerMemory:
    """`weights` are the file's bytes, less those that `unloaded_tensors` take."""
    state = anatomy.state_bytes
    return ServerMemory(
        weights=weights,
        cache=cache_bytes(anatomy, settings.kv, settings.micro_batch) - state,
        state=state,
        checkpoints=settings.checkpoints * _checkpoint_bytes(anatomy, settings.kv),
        compute=graph_bytes(anatomy, settings) + _blas_bytes(anatomy),
        output=_FLOAT32 * anatomy.vocabulary_size,
        program=_PROGRAM_BYTES + _TOKEN_BYTES * anatomy.vocabulary_size,
    )


def unloaded_tensors(anatomy: Anatomy) -> set[str]:
    """A prediction head is read only for speculative decoding."""
    heads = {cut.block for cut in anatomy.prediction_cuts}
    return {name for name in anatomy.tensors if (parts := split_name(name)) and parts[0] in heads}


def settings_for(anatomy: Anatomy, kv: KvCache, budget: int | None, least_weights: int) -> ServerSettings:
    """The most generous that take only a small share of the budget, and leave room for the weights; or the leanest."""
    if budget is None:
        return ServerSettings(kv)
    for settings in _within_their_shares(anatomy, kv, budget):
        if server_memory(anatomy, settings, least_weights).total <= budget:
            return settings
    return leanest(kv)


def leanest(kv: KvCache) -> ServerSettings:
    return ServerSettings(kv, _MICRO_BATCHES[-1], 0)


def _within_their_shares(anatomy: Anatomy, kv: KvCache, budget: int) -> Iterator[ServerSettings]:
    checkpoints = min(_MOST_CHECKPOINTS, int(_CHECKPOINT_SHARE * budget / max(1, _checkpoint_bytes(anatomy, kv))))
    for micro_batch in _MICRO_BATCHES:
        settings = ServerSettings(kv, micro_batch, checkpoints)
        if graph_bytes(anatomy, settings) <= _BUFFER_SHARE * budget or micro_batch == _MICRO_BATCHES[-1]:
            yield settings


def _checkpoint_bytes(anatomy: Anatomy, kv: KvCache) -> int:
    """One holds what the cache cannot take back: the recurrent state, and the windows of sliding blocks."""
    sliding = [block for block in anatomy.blocks if block.window and kv.cache == "window"]
    return anatomy.state_bytes + replace(kv, cache="window").size(sliding)


def graph_bytes(anatomy: Anatomy, settings: ServerSettings) -> int:
    """llama.cpp's compute buffer, with flash attention. It is reserved for logits of every token of a micro-batch."""
    trunk, tokens = anatomy.trunk, min(settings.micro_batch, settings.kv.context)
    cells = sum(cache_cells(window, settings.kv, tokens) for window in {block.window for block in trunk})
    experts = anatomy.experts_used * (anatomy.width + max(block.expert_width for block in trunk))
    beside = max(_STREAMS * anatomy.width, experts + 2 * anatomy.width) + 3 * len(trunk) * anatomy.per_layer_width
    step = _FLOAT32 * max(_step_floats(anatomy, block) for block in trunk)
    masks = sum(_MASK_BYTES) * cells
    if anatomy.family.recurrence or anatomy.family.latent_attention:  # their graphs reuse a mask's space less well
        masks += _MASK_BYTES[1] * cells // 2 + step
    largest = max(_FLOAT32 * anatomy.vocabulary_size, masks, _MASK_BYTES[1] * cells + step)
    states = 3 * max(block.state_bytes for block in trunk)
    return tokens * (largest + _FLOAT32 * beside) + states + _SMALL_TENSORS


def _step_floats(anatomy: Anatomy, block: BlockSpec) -> int:
    """The most that one sublayer has alive for a token."""
    attention = 6 * block.heads * block.head_size
    mixer = 4 * (block.recurrence.channels + block.recurrence.inner) if block.recurrence else attention
    experts = anatomy.experts_used * (3 * block.expert_width + anatomy.width)
    return max(mixer, 3 * block.mlp_width + experts)


def _blas_bytes(anatomy: Anatomy) -> int:
    """A build with BLAS expands a dense matrix to float32 before it multiplies a prompt by it."""
    matrices = (tensor for block in anatomy.trunk for tensor in block.tensors.values() if len(tensor.shape) == 2)
    return _FLOAT32 * max((math.prod(tensor.shape) for tensor in matrices), default=0)
