"""The pair-merging loop that all kinds of vocabulary share."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise, repeat

Rank = Callable[[str, int], int]  # as `dict.get`: the pair, and what to return if it is never joined

_NEVER = 1 << 29  # above any rank, and small enough for Python to compare fast
_STEP = 32  # characters of a long word that are merged at a time
_OVERLAP = 4  # characters before them that are merged again, at the least
_REMEMBERED_STEPS = 256  # a long word is often one thing repeated


def merge_pairs(word: str, rank: Rank, joiner: str) -> list[str]:
    """Start from single characters and join the adjacent pair of lowest rank, leftmost on a tie, until none has one.

    A pair is looked up as `left + joiner + right`. Time is linear in the length of the word, which is taken in steps.
    That is exact, because symbols are the result for their text if and only if every two neighbours are the result
    for theirs. So the last few symbols are merged again with the next step, and if the first of them comes out
    unchanged, all before it stand. If it does not, more are taken back.
    """
    if len(word) <= _STEP:
        return _merge(rank, joiner, word)
    merge = lru_cache(_REMEMBERED_STEPS)(partial(_merge, rank, joiner))
    symbols: list[str] = []
    for start in range(0, len(word), _STEP):
        first, overlap = start, _OVERLAP
        while True:
            reopened = ""
            while symbols and start - first < overlap:
                reopened = symbols.pop()
                first -= len(reopened)
            merged = merge(word[first : start + _STEP])
            if not symbols or merged[0] == reopened:
                break
            overlap = 2 * (start - first)
        symbols += merged
    return symbols


def _merge(rank: Rank, joiner: str, text: str) -> list[str]:
    """By the definition. Searching a short list for each merge is faster than keeping a heap."""
    symbols = list(text)
    ranks = [*map(rank, map(joiner.join, pairwise(text)), repeat(_NEVER)), _NEVER]  # of each with the next
    while (lowest := min(ranks)) < _NEVER:
        at = ranks.index(lowest)
        symbols[at] = joined = symbols[at] + symbols.pop(at + 1)
        del ranks[at]
        if at:
            ranks[at - 1] = rank(f"{symbols[at - 1]}{joiner}{joined}", _NEVER)
        if at + 1 < len(symbols):
            ranks[at] = rank(f"{joined}{joiner}{symbols[at + 1]}", _NEVER)
    return symbols
