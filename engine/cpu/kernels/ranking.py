"""Kernels that find the best few of many scores: the choice of experts, and the comparison of two sets of logits."""

import math

import numpy as np

from engine.backend import LEAST_WEIGHT, TOP_TOKENS
from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import (
    Pointer,
    any_above,
    at,
    compiled,
    exp,
    if_less,
    inlined,
    lane_numbers,
    load,
    prefetch,
    store,
    total,
    widen,
)
from engine.graph import Output

_RUN = 1024  # logits whose powers wait in the scratch to be summed


@compiled
def _best(scores: Pointer, count: int, best: Pointer, kept: int) -> None:
    """The indices of the `kept` largest scores, best first and the lower on a tie. All are valid even with NaN."""
    least = scores[0]  # of those kept so far
    for start in range(0, count, LANES):
        if start >= kept and start + LANES <= count and not any_above(load(scores, start), least):
            continue
        for i in range(start, min(start + LANES, count)):
            if i < kept or scores[i] > least:
                place = last = min(i, kept - 1)
                while place > 0 and scores[best[place - 1]] < scores[i]:
                    best[place] = best[place - 1]
                    place -= 1
                best[place] = i
                least = scores[best[last]]


def gate(
    rows: range,
    scratch: Pointer,
    scores: Pointer,
    bias: Pointer,
    probabilities: Output,
    preferences: Output,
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
    slots: Output,
    weights: Output,
    sources: Output,
    experts: Output,
    starts: Output,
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


@inlined
def _masses(p: Pointer, q: Pointer, p_peak: float, q_peak: float, count: int, scratch: Pointer) -> tuple[float, ...]:
    """The sums of e**(logit - peak) on each side, and of the parent's times the gap. The next row is fetched meanwhile.

    One loop for both the powers and the sums is slower: its chains of instructions are too long to overlap.
    """
    p_mass = q_mass = weighted_gap = widen(0.0)
    for start in range(0, count, _RUN):
        length = min(_RUN, count - start)
        for i in range(0, length, LANES):
            prefetch(p, count + start + i)
            prefetch(q, count + start + i)
            left = length - i
            a, b = load(p, start + i, left) - p_peak, load(q, start + i, left) - q_peak
            gap, p_weight, q_weight = a - b, exp(a), exp(b)
            if left < LANES:
                p_weight = if_less(lane_numbers(), left, p_weight, 0.0)
                q_weight = if_less(lane_numbers(), left, q_weight, 0.0)
            store(scratch, 3 * i, p_weight)
            store(scratch, 3 * i + LANES, q_weight)
            store(scratch, 3 * i + 2 * LANES, if_less(0.0, p_weight, p_weight * gap, 0.0))  # 0 log 0 is 0
        for i in range(0, 3 * length, 3 * LANES):
            p_mass += widen(load(scratch, i))
            q_mass += widen(load(scratch, i + LANES))
            weighted_gap += widen(load(scratch, i + 2 * LANES))
    return total(p_mass), total(q_mass), total(weighted_gap)


def compare(
    rows: range,
    scratch: Pointer,
    parent: Pointer,
    variant: Pointer,
    targets: Pointer,
    kld: Output,
    top_ids: Output,
    top_logprobs: Output,
    target_logprobs: Output,
    vocabulary: int,
) -> None:
    for row in rows:
        p, q = at(parent, row * vocabulary), at(variant, row * vocabulary)
        top = at(top_ids, 2 * row * TOP_TOKENS)
        _best(p, vocabulary, top, TOP_TOKENS)
        _best(q, vocabulary, at(top, TOP_TOKENS), TOP_TOKENS)
        p_peak, q_peak = p[top[0]], q[top[TOP_TOKENS]]
        p_mass, q_mass, weighted_gap = _masses(p, q, p_peak, q_peak, vocabulary, scratch)
        # A logit of NaN or +inf makes its side's mass NaN, and so the KLD.
        p_log, q_log = math.log(p_mass), math.log(q_mass)
        kld[row] = weighted_gap / p_mass + (q_log - p_log)
        p_log, q_log = p_log + np.float64(p_peak), q_log + np.float64(q_peak)
        target_logprobs[2 * row], target_logprobs[2 * row + 1] = p[targets[row]] - p_log, q[targets[row]] - q_log
        for side in range(2):
            rated = at(top_logprobs, (2 * row + side) * 2 * TOP_TOKENS)
            for i in range(TOP_TOKENS):
                token = top[side * TOP_TOKENS + i]
                rated[i], rated[TOP_TOKENS + i] = p[token] - p_log, q[token] - q_log
