"""All that `llama-server` takes to run a model for one client, from its header, in one pool of memory or in two.

The weights, the cache and the state are exact. The rest are upper bounds, which tests hold to llama.cpp's own figures.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from surgery.anatomy.graph import FLOAT32, Graph
from surgery.anatomy.kv import MICRO_BATCH, KvCache, caches_by_block
from surgery.anatomy.model import Anatomy
from surgery.anatomy.placement import TABLES, Placement, TensorSplit
from surgery.anatomy.projector import Projector
from surgery.anatomy.roles import split_name
from surgery.model_file import ModelFile

MARGIN = Fraction(4, 100)  # of each pool, for the allocator and other builds
DRIVER_BYTES = 512 << 20  # a GPU's context and kernels, and as much again in RAM for its libraries
MOST_CHECKPOINTS = 4
_PROGRAM_BYTES, _TOKEN_BYTES = 40 << 20, 400  # the second is for a token's text, its merges and its place in samplers


@dataclass(frozen=True)
class ServerSettings:
    """Those that decide its memory."""

    kv: KvCache
    micro_batch: int = MICRO_BATCH  # tokens in one pass
    checkpoints: int = MOST_CHECKPOINTS  # by which a sliding or recurrent model goes back without reading all again
    projector: Projector | None = None
    placement: Placement | None = None  # None: there is one pool


@dataclass(frozen=True)
class FileBytes:
    """A file's bytes."""

    tensors: Mapping[str, int]
    rest: int  # the header and any padding

    @classmethod
    def of(cls, file: ModelFile) -> "FileBytes":
        tensors = {name: tensor.nbytes for name, tensor in file.tensors.items()}
        return cls(tensors, file.size - sum(tensors.values()))

    def size(self, names: Iterable[str]) -> int:
        return sum(map(self.tensors.__getitem__, names))


@dataclass(frozen=True)
class ServerMemory:
    """The bytes in one pool."""

    weights: int
    cache: int
    state: int
    checkpoints: int
    compute: int
    output: int
    program: int
    projector: int = 0
    driver: int = 0

    @property
    def counted(self) -> int:
        return sum(vars(self).values())

    @property
    def margin(self) -> int:
        return math.ceil(self.counted * MARGIN / (1 - MARGIN))

    @property
    def total(self) -> int:
        return self.counted + self.margin

    def room_in(self, budget: int) -> int:
        """The bytes by which the weights could grow."""
        return math.floor(budget * (1 - MARGIN)) - self.counted


@dataclass(frozen=True)
class Usage:
    """What a file takes under some settings."""

    settings: ServerSettings
    ram: ServerMemory  # or the one pool
    gpu: ServerMemory | None


class MemoryCount:
    """Counts one model under one cache, batch and projector, for any weights and any placement."""

    def __init__(self, anatomy: Anatomy, settings: ServerSettings) -> None:
        self._anatomy, self._settings = anatomy, settings
        self._caches = caches_by_block(anatomy, settings.kv, settings.micro_batch)
        self._checkpoints = settings.checkpoints * checkpoint_bytes(anatomy, settings.kv)
        self._graph, self._split = Graph(anatomy, settings.kv, settings.micro_batch), TensorSplit(anatomy)

    def usage(self, weights: FileBytes, placement: Placement | None = None) -> Usage:
        anatomy, settings = self._anatomy, replace(self._settings, placement=placement)
        projector = settings.projector or Projector("", 0, 0, None, False)
        if placement is None:
            loaded = weights.rest + weights.size(weights.tensors.keys() - unloaded_tensors(anatomy))
            compute = self._graph.in_one_pool()
            whole = self._host(loaded, len(anatomy.blocks), compute, projector.weights + projector.buffers)
            return Usage(settings, whole, None)
        (in_ram, on_gpu), first = self._split.under(placement), placement.first_on_gpu(anatomy)
        # The projector is on the GPU, but its inputs, and any step that the GPU lacks, are in RAM.
        host = self._host(weights.rest + weights.size(in_ram), first, self._graph.in_ram(placement), projector.buffers)
        gpu = ServerMemory(
            weights=weights.size(on_gpu),
            cache=sum(self._caches[first:]),
            state=anatomy.state_bytes - host.state,
            checkpoints=0,
            compute=self._graph.on_gpu(placement, largest_borrowed(weights.tensors, in_ram)),
            output=0,
            program=0,
            projector=projector.weights + projector.buffers,
            driver=DRIVER_BYTES,
        )
        return Usage(settings, replace(host, driver=DRIVER_BYTES), gpu)

    def _host(self, weights: int, blocks: int, compute: int, projector: int) -> ServerMemory:
        """It holds the caches of this many blocks."""
        vocabulary = self._anatomy.vocabulary_size
        return ServerMemory(
            weights=weights,
            cache=sum(self._caches[:blocks]),
            state=sum(block.state_bytes for block in self._anatomy.blocks[:blocks]),
            checkpoints=self._checkpoints,
            compute=compute,
            output=FLOAT32 * vocabulary,
            program=_PROGRAM_BYTES + _TOKEN_BYTES * vocabulary,
            projector=projector,
        )


def usage(anatomy: Anatomy, settings: ServerSettings, weights: FileBytes) -> Usage:
    return MemoryCount(anatomy, settings).usage(weights, settings.placement)


def largest_borrowed(sizes: Mapping[str, int], in_ram: Iterable[str]) -> int:
    """To read a prompt, the GPU copies each tensor in RAM in turn, but for the tables."""
    return max(map(sizes.__getitem__, set(in_ram).difference(TABLES)), default=0)


def unloaded_tensors(anatomy: Anatomy) -> set[str]:
    """A prediction head is read only for speculative decoding."""
    heads = {cut.block for cut in anatomy.prediction_cuts}
    return {name for name in anatomy.tensors if (parts := split_name(name)) and parts[0] in heads}


def checkpoint_bytes(anatomy: Anatomy, kv: KvCache) -> int:
    """One holds what the cache cannot take back: the recurrent state, and the windows of sliding blocks."""
    sliding = [block for block in anatomy.blocks if block.window and kv.cache == "window"]
    return anatomy.state_bytes + replace(kv, cache="window").size(sliding)
