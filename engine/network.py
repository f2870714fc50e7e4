"""The one forward pass. Prefill, decode and a sweep all take a stream through the same steps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from engine.architectures import MATHEMATICS
from engine.architectures.kv_format import KvFormat
from engine.architectures.stream import Stream
from engine.architectures.sublayer import NO_TAP, Head, Step, Sublayer, Tap
from engine.architectures.transformer import Branch, identity
from engine.architectures.weights import Weights
from engine.backend import Backend, Batch
from engine.variant import UNCUT, Variant
from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.recurrence import Recurrence
from surgery.loading import Refusal, admit, check_architecture
from surgery.model_file import ModelFile, TensorSource
from surgery.support.errors import SurgeryError

__all__ = ["UNCUT", "Network", "Variant", "guard_files"]

# Raise it with any change that moves a file's logits by more than rounding. A sweep resumes only under the same one.
NUMERICS_VERSION = 1


class Network:
    """A model's mathematics on one back end: an embedding, a list of steps and a head."""

    def __init__(self, source: TensorSource, ops: Backend) -> None:
        try:
            check_architecture(source.architecture)
            self.source, self.ops, self.anatomy = source, ops, Anatomy.of(source)
            admitted = admit(self.anatomy)
        except Refusal as refusal:
            raise SurgeryError(f"cannot run {source.path.name}: {refusal}.") from None
        # A sentence for each default, alias or ignored key that may change the numbers.
        self.assumptions = tuple(f"{source.path.name} {clause}." for clause in admitted.assumptions)
        self._weights = weights = Weights(source, ops, admitted.shapes)
        architecture = MATHEMATICS[self.anatomy.family.mathematics](ops, weights, self.anatomy, admitted.constants)
        self._architecture = architecture
        self._residual_scale = architecture.residual_scale()
        self.constants, self.context_length = admitted.constants, admitted.constants.context_length
        self.embedding = Sublayer(**weights.gather(architecture.embedding(), identity))
        self.steps = [step for block in self.anatomy.trunk for step in self._steps_of(block)]
        self.head = Head(**weights.gather(architecture.output(), architecture.output_norm()))
        weights.check_nothing_is_left()

    @property
    def file(self) -> ModelFile:
        """The source, for a job that needs a GGUF on disk: to hash it, cut it or record where it is."""
        if not isinstance(self.source, ModelFile):
            raise SurgeryError(f"{self.source.path} is not a GGUF file as it is run here. Write it as one first.")
        return self.source

    @property
    def sublayers(self) -> list[Sublayer]:
        """All that follows the embedding, in order."""
        return [*self.steps, self.head]

    def _steps_of(self, block: BlockSpec) -> Iterator[Step]:
        """A sublayer that the file declares absent has no step, just as a masked one's is skipped."""
        architecture, weights, prefix = self._architecture, self._weights, f"blk.{block.index}."
        architecture.rope_of_kind(block.head_size, block.window is not None)  # takes its factors, though all be cut
        if block.is_empty:
            return
        is_donor = bool(self.anatomy.kv_readers(block.index))

        def attention(block: BlockSpec) -> Branch:
            if block.recurrence:
                return architecture.recurrent(block)
            if block.is_linear:
                return architecture.linear_attention(block)
            return architecture.attention(
                block, architecture.keys_and_values(block) if block.owns_kv and not is_donor else None
            )

        def gather(function: Branch, norm: str) -> dict[str, Any]:
            return weights.gather(function, architecture.norm(prefix + norm))

        if block.has_attention or is_donor:
            held = KvFormat.of(self.anatomy, block)
            if is_donor:
                yield Step(
                    block.index, "kv", kv_format=held, **gather(architecture.keys_and_values(block), "attn_norm")
                )
            if block.has_attention:
                kv = block.kv_owner if block.attends else None
                yield Step(block.index, "attn", kv, kv_format=held, **gather(attention(block), "attn_norm"))
        if block.has_mlp:
            yield Step(block.index, "mlp", **gather(architecture.mlp(block), self.anatomy.family.mlp_norm))
        if tail := architecture.tail(block):
            yield Step(block.index, "tail", **weights.gather(tail, identity))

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

    def start(
        self, batch: Batch, ops: Backend | None = None, tap: Tap = NO_TAP, variant: Variant | None = None
    ) -> Stream:
        embedding = variant.with_types(self.embedding) if variant else self.embedding
        if embedding is not self.embedding:  # what it leaves in the memo is not for the streams of other variants
            batch = replace(batch, memo=dict(batch.memo))
        return Stream(embedding(ops or self.ops, batch, tap=tap), batch)

    def head_of(self, variant: Variant) -> Head:
        """What turns that variant's final x into logits. `head` is the file's own."""
        return variant.with_types(self.head)

    def advance(
        self, stream: Stream, step: Step, variant: Variant, ops: Backend | None = None, tap: Tap = NO_TAP
    ) -> Stream:
        """The stream after one step."""
        ops = ops or self.ops
        if (edited := variant.edited(step)) is None:
            return stream
        inputs = edited.normed(ops, stream.x, tap)
        result = edited(ops, inputs, stream, tap=tap)
        tap.sublayer(step, inputs, result)
        if step.kind == "kv":
            return replace(stream, shared_kv={**stream.shared_kv, step.block: result})
        return replace(stream, x=result if step.kind == "tail" else ops.add(stream.x, result, self._residual_scale))

    def forward(
        self, batch: Batch, variant: Variant, cache: Mapping[int, Any], ops: Backend | None = None, tap: Tap = NO_TAP
    ) -> Stream:
        """The stream after every step. Each `Past` and `State` in the cache, by block, takes in the batch."""
        stream = replace(self.start(batch, ops, tap, variant), cache=cache)
        for step in self.steps:
            stream = self.advance(stream, step, variant, ops, tap)
        for step in filter(None, map(variant.edited, self.steps)):
            if step.kind == "kv" and step.block in cache:  # only now, since the last reader needed the old window
                step.kv_format.remember(ops or self.ops, cache[step.block], *stream.shared_kv[step.block], batch)
        return stream

    def vouched(self, logits: np.ndarray) -> np.ndarray:
        """The same logits, unless the file was written while they were computed."""
        self.source.check_unwritten()
        return logits

    def cached_blocks(self, variant: Variant) -> list[BlockSpec]:
        """The blocks whose keys and values a live attention reads."""
        owners = {step.kv for step in filter(None, map(variant.edited, self.steps))}
        return [block for block in self.anatomy.blocks if block.index in owners]

    def recurrent_blocks(self, variant: Variant) -> dict[int, Recurrence]:
        """By block, the recurrent mixers that are neither cut nor replaced."""
        cut = {cut.block for cut in variant.cuts if cut.covers("attn")}
        return {b.index: b.recurrence for b in self.anatomy.trunk if b.recurrence and b.index not in cut}


@contextmanager
def guard_files(*networks: Network | None) -> Iterator[None]:
    """Refuse what the block computed if a model's file changed. That also explains any other error in it."""
    try:
        yield
    finally:
        for network in filter(None, networks):
            network.source.check_unchanged()
