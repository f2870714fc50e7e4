"""A text in the windows that llama-perplexity cuts it into, so that its figures and ours are of the same positions."""

import numpy as np

from ablation.windows.selection import Window, Windows
from engine.tokenizer import Tokenizer

_CHARACTERS_A_TOKEN = 6  # a first guess
_SPARE_TOKENS = 256  # those before a cut in the text may not be the whole text's


def scored_in_a_chunk(ctx: int) -> int:
    """Its second half, but for the last position, which has no next token."""
    return ctx - 1 - ctx // 2


def perplexity_chunks(text: str, name: str, tokenizer: Tokenizer, ctx: int, most: int) -> Windows:
    """The first whole ones, in order. The file's last newline is dropped, and BOS replaces each one's first token."""
    text, bos = text.removesuffix("\n"), np.array(tokenizer.encode("", add_eos=False), np.int32)
    length = _CHARACTERS_A_TOKEN * (most * ctx + _SPARE_TOKENS)
    ids, starts = tokenizer.encode_with_offsets(text[:length])
    while length < len(text) and len(ids) < most * ctx + _SPARE_TOKENS:
        length *= 2
        ids, starts = tokenizer.encode_with_offsets(text[:length])
    text = text[:length]
    ids, places = np.concatenate([bos, ids]), [*([0] * len(bos)), *starts.tolist(), len(text)]
    windows = [
        Window(np.concatenate([bos, ids[first + len(bos) : first + ctx]]), 0, (places[first], places[first + ctx]))
        for first in range(0, min(most, len(ids) // ctx) * ctx, ctx)
    ]
    whole = np.array([[0, len(text)]])
    return Windows(windows, text, whole, f"the text {name}", ctx, 0, 0, 0, sources=[name], first_scored=ctx // 2)
