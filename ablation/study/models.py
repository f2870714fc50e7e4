"""Opens the models of a job, and checks that they can be compared."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from ablation.settings import Settings
from ablation.study.soundness import check_whole
from ablation.windows import Windows
from engine.backend import TOP_TOKENS, Backend
from engine.devices import open_backend
from engine.network import Network
from engine.tokenizer import Tokenizer
from engine.tokenizer.comparison import compare_vocabularies
from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import KINDS, Cut
from surgery.loading import ollama
from surgery.sources.locate import open_model
from surgery.support.errors import SurgeryError

DEFAULT_CTX = 512


def open_device(settings: Settings, prefer_torch: bool = False) -> Backend:
    """`prefer_torch` is as for `open_backend`, and is given by a fit, which works here even beside a cluster."""
    if not settings.scheduler:
        return open_backend(settings.device, **settings.device_options, prefer_torch=prefer_torch)
    # The device that is named is the workers'.
    return open_backend("auto" if prefer_torch and settings.device != "cpu" else "cpu", prefer_torch=prefer_torch)


def open_networks(models: Sequence[str | Path | None], settings: Settings, prefer_torch: bool = False) -> list[Network]:
    """All on one back end."""
    files, ops = list(map(open_model, models)), open_device(settings, prefer_torch)
    networks = [Network(file, ops) for file in files]
    for file in files:
        check_whole(file, settings.allow_zeros)
    return networks


def is_stock(anatomy: Anatomy) -> bool:
    """Whether llama.cpp may run it, by itself or inside Ollama."""
    return ollama.judge_current(anatomy).loads != "no"


def open_tokenizer(network: Network) -> Tokenizer:
    if network.anatomy.vocabulary_size < TOP_TOKENS:
        raise SurgeryError(
            f"{network.file.path.name} has fewer than {TOP_TOKENS} tokens, too few for the top-token metrics."
        )
    return Tokenizer.of(network.file)


def check_vocabularies(tokenizer: Tokenizer, others: Iterable[Network], windows: Windows) -> list[str]:
    """Refuse a model that cannot be given these windows. Returns warnings on how the rest differ."""
    used = np.concatenate([window.ids for window in windows])
    sample = "".join(map(windows.text_of, windows.take(None)))
    comparisons = (compare_vocabularies(tokenizer, Tokenizer.of(other.file), used, sample) for other in others)
    return [sentence for sentences in comparisons for sentence in sentences]


def window_length(networks: Sequence[Network], asked: int | None) -> int:
    ctx = asked or min(DEFAULT_CTX, *(network.context_length for network in networks))
    for network in networks:
        network.check_length(ctx, "a window of --ctx")
    return ctx


def cuts_in(anatomy: Anatomy, blocks: Collection[int] | None, kinds: Collection[str] = KINDS) -> list[Cut]:
    """Every possible cut of these blocks, or for None of all. A block that is one sublayer is listed once."""
    for block in blocks or ():
        if not 0 <= block < len(anatomy.blocks):
            raise SurgeryError(f"block {block} is out of range. The model has blocks 0 to {len(anatomy.blocks) - 1}.")
    cuts = [cut for cut in anatomy.possible_cuts() if cut.kind in kinds and (blocks is None or cut.block in blocks)]
    repeats = {anatomy.extent(cut) for cut in cuts if anatomy.extent(cut) != cut}
    return [cut for cut in cuts if cut not in repeats]


def unexercised_blocks(network: Network, ctx: int) -> list[int]:
    """The global blocks of a model with sliding ones, if windows of `ctx` never reach past the sliding window."""
    blocks = network.anatomy.blocks
    reach = max(block.window or 0 for block in blocks)
    return [block.index for block in blocks if block.window is None] if ctx <= reach else []


def unexercised_cuts(network: Network, ctx: int, cuts: Iterable[Cut]) -> list[Cut]:
    """Those that take the attention of such a block, and so may look better than they are."""
    blocks = unexercised_blocks(network, ctx)
    return [cut for cut in cuts if cut.covers("attn") and cut.block in blocks]
