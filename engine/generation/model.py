"""A loaded model, as a program uses it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from engine.devices import open_backend
from engine.generation.session import Session
from engine.network import Network, Variant
from engine.sampling import Sampler, Sampling
from engine.tokenizer import Tokenizer
from surgery.anatomy.cuts import Cut
from surgery.model_file import ModelFile
from surgery.plan.edits import Request
from surgery.plan.experts import check_slice
from surgery.plan.requantising import check_requantise
from surgery.provenance.envelope import read_envelope
from surgery.sources.locate import locate
from surgery.support.arguments import Memory, PathName, checked
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError


class Model:
    """Made by `engine.load`."""

    def __init__(self, network: Network, variant: Variant) -> None:
        self.network, self.variant = network, variant

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.of(self.network.file)
        warn(tokenizer.assumptions)
        return tokenizer

    @property
    def removed(self) -> tuple[Cut, ...]:
        """The cuts that the file declares and those masked at load."""
        return tuple(sorted({*self.network.anatomy.absent, *self.variant.cuts}))

    def tokenize(self, text: str, add_bos: bool | None = None) -> list[int]:
        """Text that looks like a control token stays text. BOS and EOS are as the file asks, or `add_bos` says."""
        return self.tokenizer.encode(text, add_bos=add_bos)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """float32 [len(ids), vocabulary]: at each position, the scores of the next token."""
        network = self.network
        if not len(ids):
            return np.empty((0, network.anatomy.vocabulary_size), np.float32)
        stream = network.forward(network.batch([ids], len(ids)), self.variant, {})
        return network.vouched(network.ops.download(network.head_of(self.variant)(network.ops, stream.x)))

    def session(self, context: int, kv_type: str = "f32", activations: str = "float32") -> Session:
        """An empty KV cache for up to `context` tokens, of "f32", "f16", "q8_0" or "q4_0".

        `activations="int16"` is the fast path, which rounds the inputs of matrix products. "int8" is coarser.
        """
        return Session(self.network, self.variant, context, kv_type, activations)

    def generate(
        self, prompt: Sequence[int], tokens: int, sampling: Sampling | None = None, session: Session | None = None
    ) -> Iterator[str]:
        """Up to `tokens` more tokens, as pieces of text that never split a character. An end-of-turn token stops it."""
        pieces = self._pieces(prompt, tokens, sampling, session)
        # The first step of decoding may compile kernels and say so, which must not come in the middle of the text.
        yield from list(islice(pieces, 2))
        yield from pieces

    def _pieces(
        self, prompt: Sequence[int], tokens: int, sampling: Sampling | None, session: Session | None
    ) -> Iterator[str]:
        if self.tokenizer.adds_eos and len(prompt) > 1 and prompt[-1] == self.tokenizer.eos_id:
            prompt = prompt[:-1]  # `tokenize` ended the text, and it is to go on
        session = session or self.session(self.context_for(prompt, tokens))
        session.check_room(len(prompt) + tokens)
        sampler, decoder = Sampler(sampling or Sampling(), self.tokenizer.suppressed_ids), self.tokenizer.decoder()
        token = None
        for _ in range(tokens):
            token = sampler.choose(session.prefill(prompt) if token is None else session.decode(token))
            if token in self.tokenizer.stop_ids:
                break
            yield decoder.push(token)
        yield decoder.finish()

    def context_for(self, prompt: Sequence[int], tokens: int) -> int:
        self.network.check_length(len(prompt), "the prompt")
        self.network.check_length(len(prompt) + tokens, f"with {tokens:,} to generate, the text")
        return max(1, len(prompt) + tokens)


@checked
def load(
    path: PathName | None,
    device: str = "auto",
    without: Request = (),
    *,
    force: bool = False,
    device_memory: Memory | None = None,
    precision: str = "float32",
) -> Model:
    """Open a GGUF, or an `hf:` name, with the cuts in `without` masked. Weights stay quantised in a read-only map.

    The verdict of an envelope beside the file goes to stderr, and `outside-envelope` is refused unless `force`. So does
    whatever had to be assumed about the file.
    """
    file = ModelFile.open(locate(path))
    if envelope := read_envelope(file.path):
        if envelope.blocks_load and not force:
            raise SurgeryError(
                f"{file.path.name} is marked as unfit to run: {envelope.summary()}. --force loads it anyway."
            )
        say(("Warning: " if envelope.problem else "") + envelope.summary())
    network = Network(file, open_backend(device, device_memory, precision))
    variant = Variant(without)
    network.anatomy.check(variant.cuts)
    for edit in variant.slices:
        check_slice(network.anatomy, edit, variant.cuts)
    for retyped in variant.requantised:
        check_requantise(network.anatomy, retyped)
    warn(network.assumptions)
    return Model(network, variant)
