"""The one forward pass. Prefill, decode and a sweep all take a stream through the same steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import numpy as np

from engine.architectures import ARCHITECTURES
from engine.architectures.stream import Step, Stream
from engine.architectures.transformer import Branch, identity
from engine.architectures.weights import Weights
from engine.backend import Backend, Batch, Matrix, Past
from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.cuts import Cut
from surgery.anatomy.families import KV_STEMS, Role, stem_of
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError


@dataclass(frozen=True, eq=False)
class Variant:
    """A model changed in memory: some cuts, and for some cut attentions a square matrix that stands in."""

    cuts: frozenset[Cut] = frozenset()
    repairs: Mapping[int, Matrix] = field(default_factory=dict)  # by block

    def alters(self, step: Step) -> bool:
        """A donor's keys and values outlive any cut, since later blocks read them."""
        return step.kind != "kv" and any(
            cut.block == step.block and cut.kind in ("block", step.kind) for cut in self.cuts
        )


def repair_matrix(values: np.ndarray) -> Matrix:
    """A float32 [width, width] matrix, rounded to Q8_0 as `surgery` stores it."""
    return Matrix("Q8_0", values.shape[1], gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0))


class Network:
    """A file's mathematics on one back end: an embedding, a list of steps and a head."""

    def __init__(self, file: ModelFile, ops: Backend) -> None:
        if file.architecture not in ARCHITECTURES:
            raise SurgeryError(
                f"cannot run {file.path.name}: its architecture, {file.architecture or 'unnamed'}, is not supported. "
                f"The engine runs {', '.join(ARCHITECTURES)}."
            )
        self.file, self.ops, self.anatomy = file, ops, Anatomy.of(file)
        self._weights = weights = Weights(file, ops)
        self._architecture = architecture = ARCHITECTURES[file.architecture](ops, weights, self.anatomy)
        self._residual_scale = architecture.residual_scale()
        self.context_length = architecture.context_length()
        self._embed = architecture.embedding()
        self.steps = [step for block in self.anatomy.blocks for step in self._steps_of(block)]
        self.head, self.head_flops = self._counting_flops(architecture.head)
        weights.check_nothing_is_left()

    def _counting_flops(self, build: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
        self._weights.multiplied.clear()
        return build(*arguments), 2 * self._weights.multiplied.total()

    def _steps_of(self, block: BlockSpec) -> Iterator[Step]:
        """A sublayer that the file declares absent has no step, just as a masked one's is skipped."""
        architecture, weights, prefix = self._architecture, self._weights, f"blk.{block.index}."
        architecture.rope_of_kind(block.head_size, block.window is not None)  # its keys stay valid if all such are cut
        if block.is_empty:
            return
        # Some files keep the norms of a removed sublayer, or the K and V of a block that reads a donor's.
        if not block.has_attention:
            weights.ignore(*(prefix + stem_of(name) for name in block.named(Role.ATTENTION_NORM)))
        if not block.has_mlp:
            weights.ignore(*(prefix + stem_of(name) for name in block.named(Role.MLP_NORM)))
        if block.kv_donor is not None or not block.has_attention:
            weights.ignore(*(prefix + stem for stem in KV_STEMS))
        is_donor = bool(self.anatomy.kv_readers(block.index))

        def attention(block: BlockSpec) -> Branch:
            if block.is_linear:
                return architecture.linear_attention(block)
            return architecture.attention(
                block, architecture.keys_and_values(block) if block.owns_kv and not is_donor else None
            )

        if block.has_attention or is_donor:
            norm = architecture.norm(prefix + "attn_norm")
            if is_donor:
                yield Step(block.index, "kv", norm, *self._counting_flops(architecture.keys_and_values, block))
            if block.has_attention:
                yield Step(block.index, "attn", norm, *self._counting_flops(attention, block))
        if block.has_mlp:
            norm = architecture.norm(prefix + "ffn_norm")
            yield Step(block.index, "mlp", norm, *self._counting_flops(architecture.mlp, block))
        tail, flops = self._counting_flops(architecture.tail, block)
        if tail:
            yield Step(block.index, "tail", identity, tail, flops)

    def check_length(self, tokens: int, what: str = "the text") -> None:
        if tokens > self.context_length:
            limit = (
                "context"
                if self.context_length == self.anatomy.context_length
                else "sliding window, past which runtimes disagree"
            )
            raise SurgeryError(
                f"{what} has {tokens:,} tokens, more than the {self.context_length:,} of the model's {limit}."
            )

    def batch(self, sequences: Sequence[Any], context: int, first_position: int = 0) -> Batch:
        """`context` is the length that the run is set up for, which some architectures' mathematics depends on."""
        lengths = tuple(map(len, sequences))
        ids = np.concatenate(sequences)
        if (
            ids.dtype.kind not in "iu"
            or ids.ndim != 1
            or not 0 <= ids.min() <= ids.max() < self.anatomy.vocabulary_size
        ):
            raise SurgeryError(f"token ids must be whole numbers from 0 to {self.anatomy.vocabulary_size - 1}.")
        self.check_length(first_position + max(lengths))
        positions = np.concatenate([first_position + np.arange(length) for length in lengths])
        return Batch(
            self.ops.upload(ids.astype(np.int32)), self.ops.upload(positions.astype(np.int32)), lengths, context
        )

    def start(self, batch: Batch, ops: Backend | None = None) -> Stream:
        return Stream(self._embed(ops or self.ops, batch), batch)

    def advance(self, stream: Stream, step: Step, variant: Variant, ops: Backend | None = None) -> Stream:
        """The stream after one step."""
        ops = ops or self.ops
        if variant.alters(step):
            if step.kind != "attn" or step.block not in variant.repairs:
                return stream
            result = ops.matmul(step.norm(ops, stream.x), variant.repairs[step.block])
        else:
            result = step.compute(ops, step.norm(ops, stream.x), stream)
        if step.kind == "kv":
            return replace(stream, shared_kv={**stream.shared_kv, step.block: result})
        return replace(stream, x=result if step.kind == "tail" else ops.add(stream.x, result, self._residual_scale))

    def forward(self, batch: Batch, variant: Variant, cache: Mapping[int, Past], ops: Backend | None = None) -> Stream:
        """The stream after every step. The batch's keys and values go into the cache, for the blocks that it has."""
        stream = replace(self.start(batch, ops), cache=cache)
        for step in self.steps:
            stream = self.advance(stream, step, variant, ops)
        for donor in stream.shared_kv.keys() & cache.keys():  # only now, since the last reader needed the old window
            (ops or self.ops).remember(cache[donor], *stream.shared_kv[donor], batch)
        return stream

    def cached_blocks(self, variant: Variant) -> list[BlockSpec]:
        """The blocks whose keys and values a live attention reads."""
        blocks = self.anatomy.blocks
        live = [blocks[step.block] for step in self.steps if step.kind == "attn" and not variant.alters(step)]
        owners = {block.index if block.kv_donor is None else block.kv_donor for block in live if not block.is_linear}
        return [blocks[index] for index in sorted(owners)]
