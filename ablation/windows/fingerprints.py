"""A small record of which text was used, that finds the text again in a corpus that has since been changed.

A fingerprint is the hashes of passages that tile the text. Every passage of another text is hashed to look for them,
so it does not matter where the text has moved to.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from surgery.support.errors import SurgeryError

PASSAGE = 64  # characters

_HASH_BYTES = 6
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHUNK = 1 << 18  # characters hashed at a time
_THINNING = 8  # one passage in this many, picked by its hash, is enough to cover a copy
_STOCK_REPEATS = 4  # a passage found this often is boilerplate, such as a system prompt or a licence
_STOCK_SHARE = 0.9  # boilerplate makes a span count as used only if it is nearly all of it

Span = tuple[int, int]


def fingerprint(text: str, spans: Iterable[Span], documents: np.ndarray) -> str:
    """Base64 of the passages that cover `spans`. documents: [count, 2], the span of each in order.

    Passages start afresh in each document, so that they are still found when documents are reordered.
    """
    text = text.ljust(PASSAGE)
    hashes = [np.empty(0, np.uint64)]
    for first, end in _merged(spans):
        first = min(first, len(text) - PASSAGE)
        end = max(end, first + PASSAGE)
        overlapping = documents[documents[:, 1].searchsorted(first, "right") : documents[:, 0].searchsorted(end)]
        starts = [
            start
            for low, high in overlapping.clip(first, end).tolist()
            for start in (*range(low, high - PASSAGE, PASSAGE), high - PASSAGE)
        ]
        hashes.append(_passage_hashes(text[first:end])[np.maximum(np.array(starts, np.int64) - first, 0)])
    packed = np.unique(np.concatenate(hashes)).astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_HASH_BYTES]
    return base64.b64encode(packed.tobytes()).decode()


def were_used(text: str, spans: Sequence[Span], fingerprints: Iterable[str]) -> list[bool]:
    """For each span of `text`, whether it holds text that one of the fingerprints records."""
    found, passages = _find(text, fingerprints)
    return _judge(text, spans, found, np.bincount(passages)[passages])


def repeat(text: str, spans: Sequence[Span], others: Sequence[Span], documents: np.ndarray) -> list[bool]:
    """For each span, whether it holds text of `others`, which lie elsewhere in `text`. The rest of it is not read."""
    found, passages = _find(text, [fingerprint(text, others, documents)])
    in_spans, in_others = _inside(text, spans), _inside(text, others)
    counts = np.bincount(passages, (in_spans | in_others)[found])[passages]
    # The passage of a very short span runs on into its neighbour, which does not thereby repeat it.
    elsewhere = ~(in_others[found] | in_others[found + PASSAGE - 1])
    return _judge(text, spans, found[elsewhere], counts[elsewhere])


def are_copies(text: str, spans: Sequence[Span]) -> list[bool]:
    """For each span, whether nearly all of it has occurred earlier in the spans."""
    inside, starts, hashes = _inside(text, spans), [], []
    for offset, chunk in _chunks_of_hashes(text):
        kept = np.flatnonzero((chunk % _THINNING == 0) & inside[offset : offset + chunk.size])
        starts.append(kept + offset)
        hashes.append(chunk[kept])
    _, firsts = np.unique(np.concatenate(hashes), return_index=True)
    copied = _cover(len(text), np.delete(np.concatenate(starts), firsts))
    return [_is_nearly_all(copied[first:end]) for first, end in spans]


def _find(text: str, fingerprints: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """Where in `text` recorded passages begin, and a number for the passage at each."""
    known = np.unique(np.concatenate([np.empty(0, np.uint64), *map(_unpack, fingerprints)]))
    if not known.size:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    starts, which = [], []
    for offset, hashes in _chunks_of_hashes(text):
        nearest = known.searchsorted(hashes).clip(max=known.size - 1)
        hits = np.flatnonzero(known[nearest] == hashes)
        starts.append(hits + offset)
        which.append(nearest[hits])
    return np.concatenate(starts), np.concatenate(which)


def _chunks_of_hashes(text: str) -> Iterator[tuple[int, np.ndarray]]:
    """The hash of every passage, some at a time, with where the first of those begins."""
    text = text.ljust(PASSAGE)
    for offset in range(0, len(text) - PASSAGE + 1, _CHUNK):
        yield offset, _passage_hashes(text[offset : offset + _CHUNK + PASSAGE - 1])


def _judge(text: str, spans: Sequence[Span], found: np.ndarray, counts: np.ndarray) -> list[bool]:
    """Whether each span counts as used. `counts` says how often the passage at each start in `found` occurs."""
    if not found.size:
        return [False] * len(spans)
    covered, distinctive = _cover(len(text), found), _cover(len(text), found[counts < _STOCK_REPEATS])
    return [bool(distinctive[first:end].any()) or _is_nearly_all(covered[first:end]) for first, end in spans]


def _is_nearly_all(marked: np.ndarray) -> bool:
    return bool(marked.size and marked.mean() >= _STOCK_SHARE)


def _inside(text: str, spans: Iterable[Span]) -> np.ndarray:
    """bool [characters], at least a passage's."""
    inside = np.zeros(max(len(text), PASSAGE), bool)
    for first, end in spans:
        inside[first:end] = True
    return inside


def _passage_hashes(text: str) -> np.ndarray:
    """uint64 [len(text) - PASSAGE + 1]. Saved fingerprints depend on these exact values."""
    hashes = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.uint64)
    width = 1
    while width < PASSAGE:  # each round joins the hashes of two neighbouring halves
        hashes = (hashes[:-width] * _MULTIPLIER + hashes[width:]) * _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        width *= 2
    return hashes >> np.uint64(64 - 8 * _HASH_BYTES)


def _unpack(fingerprint: str) -> np.ndarray:
    try:
        packed = np.frombuffer(base64.b64decode(fingerprint, validate=True), np.uint8).reshape(-1, _HASH_BYTES)
    except (TypeError, ValueError):
        raise SurgeryError("the record of which text was used is damaged, so none can be shown held out.") from None
    return np.pad(packed, ((0, 0), (0, 8 - _HASH_BYTES))).view("<u8").ravel()


def _cover(length: int, starts: np.ndarray) -> np.ndarray:
    """bool [length]: the characters inside passages that begin at `starts`, which are distinct."""
    steps = np.zeros(max(length, PASSAGE) + 1, np.int8)
    steps[starts] += 1
    steps[starts + PASSAGE] -= 1
    return steps.cumsum(dtype=np.int8)[:-1] > 0


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for first, end in sorted(spans):
        if merged and first <= merged[-1][1]:
            first = merged.pop()[0]
        merged.append((first, end))
    return merged
