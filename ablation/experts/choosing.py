"""Ranks one block's experts from its observations, in three ways."""

import math

import numpy as np
from scipy.special import softmax

from ablation.documents.records import BlockWorth
from surgery.loading.experts import ExpertSpec

CHUNK = 2048  # tokens worked on at once
CHUNK_BYTES = 32 << 20  # enough for those
_USUAL = ExpertSpec()


def token_bytes(used: int) -> int:
    """What ranking holds for each token of the text. The observations themselves may be a map of a file."""
    return 32 * (used + 1)


def worth(block: int, observed: np.ndarray, weights: np.ndarray, spec: ExpertSpec = _USUAL) -> BlockWorth:
    """`weights` is each token's part in the error. Shares and saliency count all tokens alike, as others' do."""
    experts, used = observed["order"].shape[1], observed["saliency"].shape[1]
    chosen = observed["order"][:, :used].ravel()
    uses = np.bincount(chosen, minlength=experts)
    saliency = np.bincount(chosen, observed["saliency"].ravel(), experts) / np.maximum(uses, 1)
    by_error, alone = _greedy(observed, weights / weights.sum(), spec)
    return {
        "block": block,
        "share": (uses / len(observed)).tolist(),
        "saliency": saliency.tolist(),
        "error": alone.tolist(),
        "orders": {
            "error": by_error,
            "reap": np.argsort(-saliency, kind="stable").tolist(),
            "frequency": np.argsort(-uses, kind="stable").tolist(),
        },
    }


def _greedy(observed: np.ndarray, weights: np.ndarray, spec: ExpertSpec) -> tuple[list[int], np.ndarray]:
    """Bar whichever expert adds least to the error, again and again. Returns them best first, and each one's alone."""
    (tokens, experts), used = observed["order"].shape, observed["saliency"].shape[1]
    alive, gone = np.ones(experts, bool), list[int]()
    # For each token, the experts that it uses and the next in line, and what losing each would add to its error.
    line, added = np.empty((tokens, used + 1), np.intp), np.zeros((tokens, used + 1))
    # Of experts that no token would miss, the one that the router rates lowest goes first.
    places = np.zeros(experts)
    for start in range(0, tokens, CHUNK):
        places += np.argsort(observed["order"][start : start + CHUNK]).sum(0)
    stale = np.arange(tokens)
    while alive.sum() > used:
        for start in range(0, len(stale), CHUNK):
            rows = stale[start : start + CHUNK]
            line[rows], errors = _errors(observed[rows], alive, spec)
            added[rows] = (errors - errors[:, -1:]) * weights[rows, None]
        costs = np.bincount(line.ravel(), added.ravel(), experts)
        if not gone:
            alone = costs
        worst_first = [int(expert) for expert in np.lexsort((-places, costs)) if alive[expert]]
        gone.append(worst_first[0])
        alive[gone[-1]] = False
        stale = np.flatnonzero((line == gone[-1]).any(1))
    return (gone + worst_first[1:])[::-1], alone


def _errors(observed: np.ndarray, alive: np.ndarray, spec: ExpertSpec) -> tuple[np.ndarray, np.ndarray]:
    """Each token's best `used + 1` living experts, and its error without each. The last is the error as things are."""
    tokens, used = observed["saliency"].shape
    count = math.isqrt(2 * observed["gram"].shape[1])  # of candidates
    entries = np.zeros((count, count), np.intp)
    entries[np.triu_indices(count)] = np.arange(observed["gram"].shape[1])
    gram = observed["gram"].take(np.maximum(entries, entries.T), 1)

    living = alive[observed["order"]]
    places = np.nonzero(living & (living.cumsum(1, np.uint16) <= used + 1))[1].reshape(tokens, used + 1)
    weights, before = _routing_weights(observed, living, places, spec)
    moved = weights @ (places[..., None] == np.arange(count)).astype(np.float32)
    moved[..., :used] -= before
    errors = np.einsum("tlc,tlc->tl", moved @ gram, moved)
    # An expert beyond the candidates was not run. Take its effect to be of a spare one's size, and unlike any other.
    typical = gram.diagonal(axis1=1, axis2=2)[:, used:].mean(1)
    errors += np.einsum("tlp,tlp,tp->tl", weights, weights, (places >= count) * typical[:, None])
    return np.take_along_axis(observed["order"], places, 1), errors


def _routing_weights(
    observed: np.ndarray, living: np.ndarray, places: np.ndarray, spec: ExpertSpec
) -> tuple[np.ndarray, np.ndarray]:
    """[token, lost, place] without each of the experts at `places`, and [token, 1, used] in the whole model."""
    used = places.shape[1] - 1
    logits = np.take_along_axis(observed["logits"], places, 1).astype(np.float32)
    without = np.where(np.eye(used + 1, dtype=bool), -np.inf, logits[:, None])
    before = observed["logits"][:, None, :used].astype(np.float32)
    if spec.normalised:
        return softmax(without, 2), softmax(before, 2)
    if spec.sigmoid:
        return np.exp(without), np.exp(before)
    # A softmax over all that are left. The last of the places is not lost, but merely not in use.
    others = living.copy()
    np.put_along_axis(others, places[:, :used], False, 1)
    rest = (np.exp(observed["logits"].astype(np.float32)) * others).sum(1, keepdims=True)
    mass = np.maximum(np.exp(without[..., :used]).sum(2) + rest, np.finfo(np.float32).tiny)
    return np.exp(without) / mass[..., None], np.exp(before)
