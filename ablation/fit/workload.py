"""The time and the work disk of a fit's stages, counted from the shapes of its parent's matrices."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ablation.fit import checkpoints
from ablation.fit.calibration import tensors_of
from ablation.fit.curvature import is_in_waves
from ablation.fit.effort import ROUGH_SPAN, ROUGH_TRIES, Effort
from ablation.fit.preset_names import PRESETS
from ablation.fit.resources import Needs, input_widths, states_bytes
from ablation.fit.speeds import Throughput
from ablation.fit.text import CHECKED_POSITIONS, TRIED_POSITIONS
from ablation.fit.workplace import work_room
from ablation.probes.recall import sequences_for
from ablation.sweep.sizing import flops
from engine.encoding.hessians import spans
from engine.encoding.waves import bundle_size
from engine.network import UNCUT, Network
from surgery.plan.requantising import requantisable

# For one weight, in the FLOPs that a plain product would do in the same time.
_ROUNDING, _A_TRY, _CHECKING = 1100, 110, 50
_GGML = {"IQ2_XS": 85_000, "IQ": 38_000, "Q3_K": 8000, "Q6_K": 4000, "Q8_0": 600, "": 13_000}  # by how a type starts
_COMPARING, _WATCHING, _FACTORISING = 300, 1700, 1500  # likewise for a logit, an activation and an entry of a Hessian
_READING = 500  # columns' worth of products that it costs to meter an input and prepare it for its Hessian
_STARTING_SECONDS = 5
_SAMPLED = 700  # rows of a matrix that are rounded to price it, over all types
_MOVES = 2500  # positions' worth of a pass that finding them costs
_TRAINED_BITS = 3.5  # a weight, under which a file is usually far enough from its parent to be trained
_DISK_BYTES_A_SECOND = 500e6  # written, read back and hashed


class CacheTrials(NamedTuple):
    types: int  # beside f16
    files: int  # that will have one of those
    length: int


@dataclass(frozen=True)
class Workload:
    network: Network
    ctx: int
    effort: Effort
    calibration: int  # positions, as are the next two
    training: int
    held_out: int
    span: int
    gradients: bool
    file_sizes: Sequence[int]
    presets: Collection[str]
    rounds: int  # of encoding
    speeds: Throughput
    caches: CacheTrials

    @cached_property
    def _head(self) -> float:
        return float(self.network.head.flops)

    @cached_property
    def _body(self) -> float:
        return flops(self.network, UNCUT, self.ctx) - self._head

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tensor.shape for tensor in requantisable(self.network.anatomy)]

    @cached_property
    def _weights(self) -> int:
        return sum(map(math.prod, self._shapes))

    def _inputs(self) -> Iterator[tuple[int, int, int]]:
        """The experts and the columns of each distinct input, and the rows that a token gives it."""
        for sublayer in self.network.sublayers:
            for experts, columns in input_widths(self.network, sublayer):
                yield experts, columns, min(experts, self.network.anatomy.experts_used or 1)

    def _hessians(self, positions: int, span: int) -> float:
        summing = factorising = 0.0
        for experts, columns, rows in self._inputs():
            widths = [part.stop - part.start for part in spans(columns, span)]
            summing += sum(positions * rows * n * (n + _READING) for n in widths)
            factorising += sum(experts * n * n * (n / 3 + _FACTORISING) for n in widths)
        return summing / self.speeds.hessians + factorising / self.speeds.sums

    def _encoding(self, span: int, tries: int) -> float:
        feedback = sum(math.prod(shape) * spans(shape[-1], span)[0].stop for shape in self._shapes)
        return feedback / self.speeds.sums + self._weights * (_ROUNDING + _A_TRY * tries) / self.speeds.search

    def _scoring(self, positions: int, passes: int, heads: int, compared: int, speed: float) -> float:
        logits = compared * _COMPARING * self.network.anatomy.vocabulary_size
        return positions * (passes * self._body + heads * self._head + logits) / speed

    def _recalling(self, positions: int) -> float:
        """Of the parent and one other."""
        length = self.caches.length
        tokens = sequences_for(positions, length) * length if length else 0
        return 2 * tokens * (flops(self.network, UNCUT, length) - self._head) / self.speeds.fast

    @cached_property
    def _activations(self) -> int:
        used = self.network.anatomy.experts_used or 1
        return sum(sum(shape[-2:]) * (used if len(shape) == 3 else 1) for shape in self._shapes)

    def _backward(self, positions: int) -> float:
        return positions * (3 * self._body + 2 * self._head + _WATCHING * self._activations) / self.speeds.gradients

    def _training(self) -> float:
        """Every file is checked, which takes about half of a pass for gradients."""
        if not (self.gradients and self.training):
            return 0
        files = sum(8 * size < _TRAINED_BITS * self._weights for size in self.file_sizes)
        checks = self._backward(CHECKED_POSITIONS) / 2 * (len(self.file_sizes) + files)
        teaching = (CHECKED_POSITIONS + bool(files) * self.training) * self._body / self.speeds.fast
        return checks + teaching + files * self._backward(self.training)

    @property
    def _priced(self) -> int:
        """Positions."""
        is_whole = self.gradients and self.effort.weighs_tokens
        return self.calibration if is_whole else min(self.effort.sample, self.calibration)

    @cached_property
    def seconds(self) -> dict[str, float]:
        """By stage."""
        effort, speeds, files, body = self.effort, self.speeds, len(self.file_sizes), self._body
        sampled = sum(_SAMPLED * shape[-1] * (len(shape) - 1) for shape in self._shapes) / self._weights
        price = self._priced * body / speeds.fast + self._hessians(self._priced, ROUGH_SPAN)
        price += min(sampled, 20) * self._encoding(ROUGH_SPAN, 48)
        if not self.gradients:  # a probe leaves the parent's stream half way, on average
            price += self._encoding(ROUGH_SPAN, ROUGH_TRIES) + _MOVES * body / speeds.fast
            price += self._scoring(effort.probed, effort.probes // 2 + 3, effort.probes, effort.probes, speeds.fast)
        if tried := self.caches.types:
            price += self._scoring(1024, tried + 1, 3 * tried, tried, speeds.fast)
            price += tried * self._recalling(self.calibration)
        hessians, forward = self._hessians(self.calibration, self.span), self.calibration * body / speeds.fast
        encode = forward + hessians
        if effort.follows_child:  # twice through each step; the writers have most of the Hessians and a third more
            encode += (
                files * (2 * forward + 0.75 * hessians + self.calibration * body / 3 / speeds.hessians)
                - 0.75 * hessians
            )
        # Files that do not follow their own streams share a tensor where they give it the same type.
        encode += files ** (1 if effort.follows_child else 0.8) * self._encoding(self.span, effort.tries)
        encode += (
            files * self._scoring(TRIED_POSITIONS, 2, 2, 1, speeds.fast) + sum(self.file_sizes) / _DISK_BYTES_A_SECOND
        )
        ways = (speeds.fast,) if effort.proves_briefly else (speeds.fast, speeds.exact)
        prove = sum(self._scoring(self.held_out, files + 1, 2 * files, files, speed) for speed in ways)
        prove += self.caches.files * self._recalling(self.held_out)
        count = len(self.presets)
        presets = self._scoring(self.held_out, count, count + 1, count, speeds.fast)
        as_ggml = sum(next(n for start, n in _GGML.items() if PRESETS[name].startswith(start)) for name in self.presets)
        return {
            "check": _STARTING_SECONDS
            + self._weights * _CHECKING / speeds.host
            + self.network.file.size / 3 / _DISK_BYTES_A_SECOND,
            "weigh": self.gradients * self._backward(self._priced),
            "price": price,
            "encode": self.rounds * encode + self._training(),
            "prove": prove + bool(self.presets) * presets + self._weights * as_ggml / speeds.host,
        }

    @property
    def work_bytes(self) -> int:
        """The most at any stage. What only saves time is left out where there is no room for it."""
        network, room, effort = self.network, work_room(self.network.file.size), self.effort

        def with_streams(kept: int, positions: int, seconds: float) -> int:
            size = Needs(network, positions, self.ctx, False).saved_stream
            copies = min(checkpoints.KEPT, int(seconds / checkpoints.SECONDS_BETWEEN_SAVES))
            return kept + copies * size if kept + checkpoints.KEPT * size <= room else kept

        multiplied = {name for sublayer in network.sublayers for name in tensors_of(sublayer)}
        shapes = [tensor.shape for tensor in requantisable(network.anatomy) if tensor.name in multiplied]
        kept = self.gradients * 4 * sum(self._priced + math.prod(shape[:-1]) for shape in shapes)
        if self.gradients and effort.weighs_tokens:
            in_waves = (one.shape[-2] for one in requantisable(network.anatomy) if is_in_waves(one.name))
            kept += 4 * sum(rows * bundle_size(rows) for rows in in_waves)
        probed = 0 if self.gradients else (effort.probes + 2) * effort.probed
        peaks = [with_streams(kept, self._priced + probed, self.seconds["price"])]
        kept += 4 * sum(math.prod(shape) // shape[-2] for shape in shapes)
        streams = 1 + effort.follows_child * len(self.file_sizes)
        peaks.append(with_streams(kept, streams * self.calibration, self.seconds["encode"]))
        states = states_bytes(network, self.held_out)
        kept += states // (1 + effort.proves_briefly) if states <= room else 0
        return max(*peaks, with_streams(kept, len(self.presets) * self.held_out, self.seconds["prove"] / 3))
