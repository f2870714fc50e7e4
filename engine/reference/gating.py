"""The formulas of a `Gating`, on the host."""

import numpy as np

from engine.backend import LEAST_WEIGHT, Gating
from engine.reference.activations import sigmoid


def probabilities(scores: np.ndarray, gating: Gating) -> np.ndarray:
    if gating.sigmoid:
        return sigmoid(scores.astype(np.float64))
    odds = np.exp(scores.astype(np.float64) - scores.max(-1, keepdims=True))
    return odds / odds.cumsum(-1)[..., -1:]  # summed in order, so that an absent expert changes no bit


def preferences(scores: np.ndarray, gating: Gating) -> np.ndarray:
    """What experts are chosen by: minus infinity for one that is absent, or outside its row's best groups."""
    biased = probabilities(scores, gating) + (0 if gating.bias is None else gating.bias)
    grouped = np.where(scores == -np.inf, -np.inf, biased).reshape(len(scores), gating.groups, -1)
    places = np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable").argsort()
    return np.where(places[..., None] < gating.groups_used, grouped, -np.inf).reshape(scores.shape)


def weights(chosen: np.ndarray, gating: Gating) -> np.ndarray:
    """From the probabilities of the experts in use."""
    return chosen / np.maximum(chosen.sum(-1, keepdims=True), LEAST_WEIGHT) if gating.normalised else chosen
