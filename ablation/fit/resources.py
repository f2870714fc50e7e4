"""The memory and the disk that a fit needs while it runs, from the header alone."""

import math
from dataclasses import dataclass

from ablation.fit.calibration import batch_rows, experts_of, tensors_of
from ablation.fit.effort import ROUGH_SPAN
from ablation.sweep.sizing import Sizer, default_memory
from ablation.walk import FASTEST_ROWS
from engine.architectures.sublayer import Sublayer
from engine.encoding.feedback import PANEL
from engine.encoding.hessians import FACTORISED_AT_ONCE, spans
from engine.encoding.tensor import TILE_ROWS
from engine.host import available_memory
from engine.network import Network
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

SPANS = (8192, 4096, 2048, ROUGH_SPAN, 512, PANEL)
_TILE_COPIES = 6  # of float32 weights, while a thread rounds them
_SAVED_FOR_GRADIENTS = 3  # times what a step needs going forwards
_PYTORCH_BYTES = 1 << 30  # the library, and its decoded weights
_STEP_ROWS = 512  # of a batch in training: more would leave few steps
_BYTES_A_TRAINED_ROW = 16  # its factor twice, its gradient and the mean square of that
_BYTES_A_WEIGHT = 1.1  # of an encoded tensor, at most


def memory_for(network: Network, asked: int | None) -> int:
    """A GPU's default is its own free memory, and the host may have less."""
    return asked or min(default_memory(network), available_memory() // 2)


def input_widths(network: Network, sublayer: Sublayer) -> list[tuple[int, int]]:
    """The experts and the columns of each input that gets a Hessian. Matrices are taken to share those they could."""
    widths = dict[tuple[bool, int, int], None]()
    for name in tensors_of(sublayer):
        if "ffn_gate_inp" not in name:
            widths[
                name.endswith("attn_output.weight"), experts_of(network, name), network.source.tensors[name].shape[-1]
            ] = None
    return [(experts, columns) for _, experts, columns in widths]


def states_bytes(network: Network, positions: int) -> int:
    """Of the reference, in both arithmetics."""
    return 2 * 4 * network.anatomy.width * positions


@dataclass(frozen=True)
class Needs:
    """Bytes of working memory for a pass over some text, beside the mapped weights."""

    network: Network
    positions: int
    ctx: int
    follows_child: bool
    folds: bool = False

    @property
    def _sizer(self) -> Sizer:
        return Sizer(self.network, None, self.ctx, 0, 1.0, self.network.ops.name, 1)

    @property
    def stream(self) -> int:
        return self._sizer.bytes_needed(self.positions, 1, 0) - self._sizer.bytes_needed(self.positions, 0, 0)

    @property
    def working(self) -> int:
        """Of one batch inside a step."""
        return self._sizer.bytes_needed(min(self.positions, max(self.ctx, batch_rows(self.network))), 0, 0)

    @property
    def saved_stream(self) -> int:
        return 4 * self.network.anatomy.width * self.positions

    def thread(self, span: int) -> int:
        widest = max(matrix.columns for part in self.network.sublayers for matrix in part.matrices.values())
        return 4 * _TILE_COPIES * TILE_ROWS * min(span, widest)

    def least(self, span: int) -> int:
        """For one file and one thread."""
        parts = (self._sublayer(part, span, self.working) for part in (self.network.embedding, *self.network.sublayers))
        return (1 + self.follows_child) * self.stream + max(parts) + self.thread(span)

    def _sublayer(self, sublayer: Sublayer, span: int, working: int) -> int:
        """The most of three moments: summing, factorising and encoding."""
        weights = [math.prod(self.network.source.tensors[name].shape) for name in tensors_of(sublayer)]
        if sublayer is self.network.embedding:
            return int(_BYTES_A_WEIGHT * max(weights))
        sums, largest = 0, 0
        for experts, columns in input_widths(self.network, sublayer):
            entries = [(part.stop - part.start) ** 2 for part in spans(columns, span)]
            sums += 4 * experts * sum(entries)
            largest = max(largest, 4 * min(experts * sum(entries), max(FACTORISED_AT_ONCE, *entries)))
        pull = 4 * max(weights, default=0) if self.follows_child and sublayer is not self.network.head else 0
        folded = 8 * max(weights, default=0) if self.folds and sublayer is not self.network.head else 0
        return int(pull + sums + max(2 * working + folded / 2, 1.5 * largest, _BYTES_A_WEIGHT * sum(weights) + folded))

    def span_in(self, memory: int) -> int:
        """The longest."""
        for span in SPANS:
            if self.least(span) <= memory:
                return span
        raise SurgeryError(
            f"calibrating on {self.positions:,} positions needs {human_bytes(self.least(SPANS[-1]))} of working "
            f"memory, and there is {human_bytes(memory)}. Raise --memory or lower --fit-positions."
        )

    def threads(self, span: int, memory: int) -> int:
        """They may have half of what is spare."""
        return 1 + max(0, memory - self.least(span)) // 2 // self.thread(span)

    def files_at_once(self, span: int, memory: int, files: int) -> int:
        """Their streams have the other half."""
        return 1 + max(0, memory - self.least(span)) // 2 // self.stream if self.follows_child else files


def gradient_rows(network: Network, ctx: int, memory: int) -> int:
    """Of a batch, whose stream before every step is kept, beside what one step saves. 0 if not one window fits."""
    needs = Needs(network, ctx, ctx, False)
    window = len(network.steps) * needs.stream + _SAVED_FOR_GRADIENTS * needs.working
    return ctx * min(
        max(1, FASTEST_ROWS[network.ops.name] // ctx), (memory - min(memory // 2, _PYTORCH_BYTES)) // window
    )


def training_rows(network: Network, positions: int, ctx: int, memory: int) -> int:
    """Likewise, beside the parent's last stream for all the text and a factor for every row."""
    rows = sum(math.prod(matrix.shape[:-1]) for step in network.steps for matrix in step.matrices.values())
    held = Needs(network, positions, ctx, False).saved_stream + _BYTES_A_TRAINED_ROW * rows
    return min(max(ctx, _STEP_ROWS), gradient_rows(network, ctx, max(0, memory - held)))
