"""Kernels that find the best few of many scores: the choice of experts, and the comparison of two sets of logits."""

import numpy as np

from engine.backend import LEAST_WEIGHT, NO_MASS_NATS, TOP_TOKENS
from engine.cuda.kernels.thread import (
    ONE,
    ZERO,
    Pointer,
    across_block,
    block_max,
    block_sum,
    blocks_share,
    gpu,
    warp_max,
    warps_share,
)
from engine.cuda.layout import MAX_THREADS, WARP
from engine.graph import Output

_ABSENT, _LEAST_WEIGHT = np.float32(-np.inf), np.float32(LEAST_WEIGHT)
_INDEX_BITS = (1 << 31) - 1
_TOP_RANK = (1 << 63) - 1
_NO_RANK = -(1 << 63) + _INDEX_BITS  # below every score, and names index 0


@gpu.inlined
def _best_below(scores: Pointer, indices: range, limit: int) -> int:
    """The highest rank under `limit`. A rank is one integer that orders by score and then by the lower index."""
    best = _NO_RANK
    for index in indices:
        bits = gpu.bits_of(scores[index] + ZERO)  # the sum turns -0 into 0
        rank = (bits if bits >= 0 else bits ^ _INDEX_BITS) * (1 << 32) + (_INDEX_BITS - index)
        if best < rank < limit:
            best = rank
    return best


@gpu.inlined
def _index_of(rank: int) -> int:
    return _INDEX_BITS - int(rank & _INDEX_BITS)


def gate(
    scores: Pointer,
    bias: Pointer,
    probabilities: Output,
    preferences: Output,
    merits: Output,
    rows: int,
    count: int,
    sigmoid: int,
    groups: int,
    groups_used: int,
) -> None:
    """What a `Gating` weights each expert by, and what it chooses by. `merits`, [rows, groups], is room to work in."""
    size = count // groups
    for row in blocks_share(rows):
        given, wanted = gpu.at(scores, row * count), gpu.at(preferences, row * count)
        merit, peak, mass = gpu.at(merits, row * groups), given[0], ZERO
        if not sigmoid:  # every thread sums them all in order, so that an absent expert changes no bit
            for i in range(count):
                peak = max(peak, given[i])
            for i in range(count):
                mass += gpu.exp(given[i] - peak)
        for i in across_block(count):
            value = ONE / (ONE + gpu.exp(-given[i])) if sigmoid else gpu.exp(given[i] - peak) / mass
            probabilities[row * count + i] = value
            if bias is not None:
                value += bias[i]
            wanted[i] = _ABSENT if given[i] == _ABSENT else value
        gpu.barrier()
        for group in across_block(groups):
            best = second = _ABSENT
            for i in range(group * size, (group + 1) * size):
                best, second = max(best, wanted[i]), max(second, min(best, wanted[i]))
            merit[group] = best + second
        gpu.barrier()
        for i in across_block(count):
            own, ahead = i // size, 0
            for other in range(groups):
                ahead += 1 if merit[other] > merit[own] or (merit[other] == merit[own] and other < own) else 0
            if ahead >= groups_used:
                wanted[i] = _ABSENT


def choose_experts(
    scores: Pointer,
    probabilities: Pointer,
    expert_scales: Pointer,
    chosen: Output,
    weights: Output,
    rows: int,
    count: int,
    used: int,
    normalised: int,
) -> None:
    """Without `probabilities` to weight them by, the softmax of the chosen scores is taken."""
    lane = gpu.thread() % WARP
    for row in warps_share(rows):
        row_scores, first, rank, mass = gpu.at(scores, row * count), row * used, _TOP_RANK, ZERO
        for choice in range(first, first + used):
            rank = warp_max(_best_below(row_scores, range(lane, count, WARP), rank))
            if lane == 0:
                chosen[choice] = _index_of(rank)
                if probabilities is None:
                    weights[choice] = gpu.exp(row_scores[chosen[choice]] - row_scores[chosen[first]])
                else:
                    weights[choice] = probabilities[row * count + chosen[choice]]
                mass += weights[choice]
        if lane == 0:
            for choice in range(first, first + used):
                if normalised:
                    weights[choice] /= _LEAST_WEIGHT if mass < _LEAST_WEIGHT else mass
                if expert_scales is not None:
                    weights[choice] *= expert_scales[chosen[choice]]


def assign_slots(
    chosen: Pointer,
    slots: Output,
    sources: Output,
    experts: Output,
    starts: Output,
    choices: int,
    count: int,
    used: int,
) -> None:
    """A stable counting sort. A thread block takes an expert, and each of its threads a span of the choices."""
    found, span = gpu.shared(choices, MAX_THREADS), (choices + gpu.threads() - 1) // gpu.threads()
    first, last = gpu.thread() * span, min((gpu.thread() + 1) * span, choices)
    for expert in blocks_share(count + 1):
        lower = same = 0
        for choice in range(first, last):
            lower += 1 if chosen[choice] < expert else 0
            same += 1 if chosen[choice] == expert else 0
        slot = block_sum(lower)
        if gpu.thread() == 0:
            starts[expert] = slot
        found[gpu.thread()] = same
        gpu.barrier()
        for earlier in range(gpu.thread()):
            slot += found[earlier]
        gpu.barrier()
        for choice in range(first, last):
            if chosen[choice] == expert:
                slots[choice], sources[slot], experts[slot] = slot, choice // used, expert
                slot += 1


@gpu.inlined
def _best_tokens(logits: Pointer, vocabulary: int, top: Pointer) -> None:
    """Each thread keeps the best of its stripe of the vocabulary, and all help to find the winner's next."""
    mine, threads = _best_below(logits, across_block(vocabulary), _TOP_RANK), gpu.threads()
    for place in range(TOP_TOKENS):
        rank = block_max(mine)
        token = _index_of(rank)
        stripe = range(token % threads + gpu.thread() * threads, vocabulary, threads * threads)
        following = block_max(_best_below(logits, stripe, rank))
        if gpu.thread() == token % threads:
            mine, top[place] = following, token


def compare(
    parent: Pointer, variant: Pointer, targets: Pointer, top_ids: Output, results: Output, rows: int, vocabulary: int
) -> None:
    """results: float64 [rows, 3 + 4 * TOP_TOKENS]: the KLD, the two target and then the top log-probabilities."""
    for row in blocks_share(rows):
        p, q = gpu.at(parent, row * vocabulary), gpu.at(variant, row * vocabulary)
        top, out = gpu.at(top_ids, 2 * row * TOP_TOKENS), gpu.at(results, row * (3 + 4 * TOP_TOKENS))
        for side in range(2):
            _best_tokens(q if side else p, vocabulary, gpu.at(top, side * TOP_TOKENS))
        gpu.barrier()
        p_peak, q_peak = p[top[0]], q[top[TOP_TOKENS]]
        p_mass = q_mass = weighted_gap = np.float64(0)
        for i in across_block(vocabulary):
            a, b = p[i] - p_peak, q[i] - q_peak
            p_weight = gpu.exp(a)
            p_mass += p_weight
            q_mass += gpu.exp(b)
            if a >= -NO_MASS_NATS:
                weighted_gap += p_weight * (a - b)
        p_mass, q_mass, weighted_gap = block_sum(p_mass), block_sum(q_mass), block_sum(weighted_gap)
        p_log, q_log = gpu.log(p_mass), gpu.log(q_mass)
        if gpu.thread() == 0:
            out[0] = weighted_gap / p_mass + (q_log - p_log)
            out[1], out[2] = p[targets[row]] - (p_log + p_peak), q[targets[row]] - (q_log + q_peak)
        for i in across_block(2 * TOP_TOKENS):
            rated = 3 + i + i // TOP_TOKENS * TOP_TOKENS
            out[rated], out[rated + TOP_TOKENS] = p[top[i]] - (p_log + p_peak), q[top[i]] - (q_log + q_peak)
