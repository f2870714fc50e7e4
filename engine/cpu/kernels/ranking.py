"""Kernels that find the best few of many scores: the choice of experts, and the comparison of two sets of logits."""

import math

import numpy as np

from engine.backend import LEAST_WEIGHT, TOP_TOKENS
from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import Pointer, at, compiled, exp, if_less, lane_numbers, largest, load, total, widen


@compiled
def _best(scores: Pointer, count: int, best: Pointer, kept: int) -> None:
    """The indices of the `kept` largest scores, best first and the lower on a tie. All are valid even with NaN."""
    for start in range(0, count, LANES):
        if start >= kept and start + LANES <= count and largest(load(scores, start)) <= scores[best[kept - 1]]:
            continue
        for i in range(start, min(start + LANES, count)):
            place = min(i, kept)
            while place > 0 and scores[best[place - 1]] < scores[i]:
                if place < kept:
                    best[place] = best[place - 1]
                place -= 1
            if place < kept:
                best[place] = i


def gate(
    rows: range,
    scratch: Pointer,
    scores: Pointer,
    bias: Pointer,
    probabilities: Pointer,
    preferences: Pointer,
    count: int,
    sigmoid: bool,
    groups: int,
    groups_used: int,
) -> None:
    """What a `Gating` weights each expert by, and what it chooses by. Sums go in order, so a 0 changes no bit."""
    size = count // groups
    for row in rows:
        given, odds, wanted = at(scores, row * count), at(probabilities, row * count), at(preferences, row * count)
        peak, mass = given[0], 0.0
        if not sigmoid:
            for i in range(count):
                peak = max(peak, given[i])
            for i in range(count):
                mass += math.exp(given[i] - peak)
        for i in range(count):
            odds[i] = 1 / (1 + math.exp(-given[i])) if sigmoid else math.exp(given[i] - peak) / mass
            wanted[i] = -np.inf if given[i] == -np.inf else odds[i]
            if bias is not None:
                wanted[i] += bias[i]
        for group in range(groups):
            best = second = np.float32(-np.inf)
            for i in range(group * size, (group + 1) * size):
                best, second = max(best, wanted[i]), max(second, min(best, wanted[i]))
            scratch[group] = best + second
        for group in range(groups):
            ahead = 0
            for other in range(groups):
                ahead += scratch[other] > scratch[group] or (scratch[other] == scratch[group] and other < group)
            for i in range(size if ahead >= groups_used else 0):
                wanted[group * size + i] = -np.inf


def route(
    task: int,
    scratch: Pointer,
    scores: Pointer,
    probabilities: Pointer,
    expert_scales: Pointer,
    slots: Pointer,
    weights: Pointer,
    sources: Pointer,
    experts: Pointer,
    starts: Pointer,
    rows: int,
    count: int,
    used: int,
    normalised: bool,
) -> None:
    """Choose each row's experts, then give out the slots by a counting sort. `slots` holds the choices meanwhile.

    Without `probabilities` to weight them by, the softmax of the chosen scores is taken.
    """
    for expert in range(count + 1):
        starts[expert] = 0
    for row in range(rows):
        row_scores, chosen, mass = at(scores, row * count), at(slots, row * used), 0.0
        _best(row_scores, count, chosen, used)
        for i in range(used):
            if probabilities is None:
                weights[row * used + i] = math.exp(row_scores[chosen[i]] - row_scores[chosen[0]])
            else:
                weights[row * used + i] = probabilities[row * count + chosen[i]]
            mass += weights[row * used + i]
            starts[chosen[i]] += 1
        for i in range(used):
            if normalised:
                weights[row * used + i] /= LEAST_WEIGHT if mass < LEAST_WEIGHT else mass
            if expert_scales is not None:
                weights[row * used + i] *= expert_scales[chosen[i]]
    for expert in range(count):
        starts[expert + 1] += starts[expert]
    for choice in range(rows * used - 1, -1, -1):
        expert = slots[choice]
        starts[expert] -= 1
        slot = starts[expert]
        slots[choice], sources[slot], experts[slot] = slot, choice // used, expert


def compare(
    row: int,
    scratch: Pointer,
    parent: Pointer,
    variant: Pointer,
    targets: Pointer,
    kld: Pointer,
    top_ids: Pointer,
    top_logprobs: Pointer,
    target_logprobs: Pointer,
    vocabulary: int,
) -> None:
    p, q = at(parent, row * vocabulary), at(variant, row * vocabulary)
    top = at(top_ids, 2 * row * TOP_TOKENS)
    _best(p, vocabulary, top, TOP_TOKENS)
    _best(q, vocabulary, at(top, TOP_TOKENS), TOP_TOKENS)
    p_peak, q_peak = p[top[0]], q[top[TOP_TOKENS]]
    p_mass = q_mass = weighted_gap = widen(0.0)
    for i in range(0, vocabulary, LANES):
        left = vocabulary - i
        a, b = load(p, i, left) - p_peak, load(q, i, left) - q_peak
        gap, p_weight, q_weight = a - b, exp(a), exp(b)
        if left < LANES:
            p_weight = if_less(lane_numbers(), left, p_weight, 0.0)
            q_weight = if_less(lane_numbers(), left, q_weight, 0.0)
        p_mass += widen(p_weight)
        q_mass += widen(q_weight)
        weighted_gap += widen(if_less(0.0, p_weight, p_weight * gap, 0.0))  # 0 log 0 is 0
    # A logit of NaN or +inf makes its side's mass NaN, and so the KLD.
    p_log, q_log = math.log(total(p_mass)), math.log(total(q_mass))
    kld[row] = total(weighted_gap) / total(p_mass) + (q_log - p_log)
    p_log, q_log = p_log + np.float64(p_peak), q_log + np.float64(q_peak)
    target_logprobs[2 * row], target_logprobs[2 * row + 1] = p[targets[row]] - p_log, q[targets[row]] - q_log
    for side in range(2):
        rated = at(top_logprobs, (2 * row + side) * 2 * TOP_TOKENS)
        for i in range(TOP_TOKENS):
            token = top[side * TOP_TOKENS + i]
            rated[i], rated[TOP_TOKENS + i] = p[token] - p_log, q[token] - q_log
