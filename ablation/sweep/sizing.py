"""Splits a sweep into jobs that fit in memory and end soon enough to be saved. No result depends on the split."""

import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ablation.sweep.lockstep import SweepJob, branch_point
from ablation.sweep.store import rounds_as_llama_cpp
from ablation.walk import FASTEST_ROWS
from engine.host import available_memory
from engine.network import UNCUT, Network, Variant
from engine.options import FASTEST
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

SECONDS_BETWEEN_SAVES = 120.0  # a fifth of the promised ten minutes, in case the machine slows down
_TILE_ROWS = {"cpu": 512, "cuda": 2048, "torch:cpu": 512, "torch:cuda": 2048, "torch:mps": 1024}
_FEWEST_TILE_ROWS = 16
_WHOLE_PRODUCT_ROWS = 512  # a GPU pads each product to a multiple of this
_LOGITS_AT_ONCE = 3  # the parent's, a variant's, and a copy while a soft cap or a scale is applied
_EAGER_COPIES = 3  # PyTorch keeps what a kernel of ours would not: each partial result, and the experts' padding
_METRIC_BYTES = 256  # of one variant at one position, until its window is summed


def default_memory(network: Network) -> int:
    """What the device has free, or half of what this process may take, so that mapped weights can stay cached."""
    return network.ops.memory_limit() or available_memory() // 2


def flops(network: Network, variant: Variant, ctx: int, first_step: int = 0) -> float:
    """Of one position of a window of `ctx`, from that step to the logits."""
    total = float(network.head.flops)
    for step in filter(None, map(variant.edited, network.steps[first_step:])):
        block = network.anatomy.blocks[step.block]
        keys = 0 if step.kv is None else min(ctx / 2, block.window or ctx)
        total += step.flops + 4 * keys * block.heads * block.head_size
        if block.recurrence and step.kind == "attn" and block.index not in variant.repaired:
            total += block.recurrence.flops
    return total


def measure_speed(network: Network, ids: np.ndarray, ctx: int) -> float:
    """FLOP/s, from the first block on part of a window. An untimed pass comes first, to compile and to read weights."""
    stream, steps = network.start(network.batch([ids[:512]], ctx)), network.steps[:2]
    for _ in range(2):
        started, ahead = time.perf_counter(), stream
        for step in steps:
            ahead = network.advance(ahead, step, UNCUT)
        network.ops.download(ahead.x[:1])
    return max(1, len(ids[:512]) * sum(step.flops for step in steps)) / (time.perf_counter() - started)


@dataclass(frozen=True)
class Sizer:
    network: Network
    reference: Network | None
    ctx: int
    memory: int  # bytes, for activations and logits
    speed: float  # FLOP/s
    backend: str
    workers: int
    first_scored: int = field(default=0, kw_only=True)  # as `Windows` has it

    def cost(self, variant: Variant) -> float:
        """The FLOPs that a variant adds to a job at each position."""
        return flops(self.network, variant, self.ctx, branch_point(self.network, variant))

    @property
    def parent_cost(self) -> float:
        """Of the uncut model, from which variants branch, and of the reference if that is another."""
        return sum(flops(network, UNCUT, self.ctx) for network in (self.network, self.reference) if network)

    @property
    def can_screen(self) -> bool:
        """Whether there is a faster path. F32 matrices have none, and llama.cpp's rounding takes it already.

        PyTorch's bfloat16 errs by more than a race allows for.
        """
        ops, parts = self.network.ops, self.network.sublayers
        if rounds_as_llama_cpp(ops.describe()):
            return False
        is_faster = self.backend == "cpu" and ops.with_activations(FASTEST).describe() != ops.describe()
        return is_faster and any(matrix.type_name != "F32" for part in parts for matrix in part.matrices.values())

    def halved(self) -> "Sizer":
        return replace(self, memory=self.memory // 2)

    def bytes_needed(self, rows: int, variants: int, tile_rows: int) -> int:
        stream, working = (
            max(sizes) for sizes in zip(*map(_row_bytes, filter(None, (self.network, self.reference))), strict=True)
        )
        if self.backend.startswith("torch"):
            working *= _EAGER_COPIES
        logits = _LOGITS_AT_ONCE * tile_rows * self.network.anatomy.vocabulary_size * 4
        return rows * (working + (variants + 2) * (stream + _METRIC_BYTES)) + logits

    def shape(self, variants: int) -> tuple[int, int, int]:
        """The windows in a batch, the most variants in a group, and the rows in a tile of logits."""
        least = self.bytes_needed(self.ctx, 1, _FEWEST_TILE_ROWS)
        if least > self.memory:
            raise SurgeryError(
                f"one window of {self.ctx:,} tokens needs {human_bytes(least)} of working memory, and there is "
                f"{human_bytes(self.memory)}. Raise --memory or lower --ctx."
            )
        spare_rows = (self.memory - least) // 2 // self.bytes_needed(0, 0, 1)
        tile_rows = min(_TILE_ROWS[self.backend], _FEWEST_TILE_ROWS + spare_rows)
        tile_rows = tile_rows // _WHOLE_PRODUCT_ROWS * _WHOLE_PRODUCT_ROWS or tile_rows
        room = self.memory - self.bytes_needed(0, 0, tile_rows)
        in_time = int(SECONDS_BETWEEN_SAVES * self.speed / (4 * self.parent_cost * self.ctx))
        windows = max(
            1, min(FASTEST_ROWS[self.backend] // self.ctx, room // self.bytes_needed(self.ctx, variants, 0), in_time)
        )
        alone, with_one = (self.bytes_needed(windows * self.ctx, count, 0) for count in (0, 1))
        return windows, max(1, min(variants, (room - alone) // (with_one - alone))), tile_rows

    def peak_bytes(self, variants: int) -> int:
        windows, group, tile_rows = self.shape(variants)
        return self.bytes_needed(windows * self.ctx, group, tile_rows)

    def job(
        self, windows: Sequence[np.ndarray], variants: Mapping[str, Variant], screened: Container[str] = ()
    ) -> SweepJob:
        _, most, tile_rows = self.shape(len(variants))
        allowance = SECONDS_BETWEEN_SAVES * self.speed / sum(map(len, windows))
        ordered = sorted(variants.items(), key=lambda item: branch_point(self.network, item[1]))
        groups = list(self._groups(ordered, most, allowance))
        return SweepJob(windows, groups, self.ctx, tile_rows, screened, first_scored=self.first_scored)

    def _groups(
        self, variants: Iterable[tuple[str, Variant]], most: int, allowance: float
    ) -> Iterator[dict[str, Variant]]:
        group: dict[str, Variant] = {}
        spent = self.parent_cost
        for name, variant in variants:
            cost = self.cost(variant)
            if group and (len(group) == most or spent + cost > allowance):
                yield group
                group, spent = {}, 0.0
            group[name], spent = variant, spent + cost
        yield group


def _row_bytes(network: Network) -> tuple[int, int]:
    """For one position: what a stream keeps, and the most that is alive inside a step besides."""
    anatomy, blocks = network.anatomy, network.anatomy.blocks
    shared_kv = sum(2 * block.kv_heads * block.head_size for block in blocks if anatomy.kv_readers(block.index))
    per_layer = 5 * len(blocks) * anatomy.per_layer_width
    attention = max((9 if anatomy.family.gated_attention else 6) * block.heads * block.head_size for block in blocks)
    # A mixer's inputs before and after their convolution and activation, and its gate, values and results.
    attention = max(attention, *(3 * m.channels + 4 * m.inner if (m := b.recurrence) else 0 for b in blocks))
    experts = anatomy.experts_used * (3 * max(block.expert_width for block in blocks) + 2 * anatomy.width)
    widest = max(attention, experts, *(3 * block.mlp_width for block in blocks))
    return 4 * (anatomy.width + shared_kv), 4 * (widest + 4 * anatomy.width + per_layer)
