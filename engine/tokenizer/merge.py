"""The pair-merging loop that all three kinds of vocabulary share."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import pairwise

from surgery.support.errors import SurgeryError

LONGEST_WORD = 1 << 20  # merging takes about 200 bytes for each character


def merge_pairs(word: str, rank: Callable[[str], float | None], joiner: str) -> list[str]:
    """Start from single characters and join the adjacent pair of lowest rank, leftmost on a tie, until none has one.

    A pair is looked up as `rank(left + joiner + right)`. Time is O(n log n) in the length of the word.
    """
    size = len(word)
    if size > LONGEST_WORD:
        raise SurgeryError(
            f"the text has a word of more than {LONGEST_WORD:,} bytes, which is the limit. "
            "Remove it, or break it into lines."
        )
    symbols = list(word)  # by the character at which each starts; empty once absorbed
    previous = list(range(-1, size))
    ranks = map(rank, map(joiner.join, pairwise(word)))
    queue = [(order, start, start + 1, start + 2) for start, order in enumerate(ranks) if order is not None]
    heapify(queue)
    while queue:
        _, start, middle, end = heappop(queue)
        left, right = symbols[start], symbols[middle]
        if len(left) != middle - start or len(right) != end - middle:
            continue  # one side has joined something else since this pair was queued
        symbols[start] = joined = left + right
        symbols[middle] = ""
        previous[end] = start
        before = previous[start]
        if before >= 0 and (order := rank(symbols[before] + joiner + joined)) is not None:
            heappush(queue, (order, before, start, end))
        if end < size and (order := rank(joined + joiner + symbols[end])) is not None:
            heappush(queue, (order, start, end, end + len(symbols[end])))
    return [symbol for symbol in symbols if symbol]
