"""A probe of long-range recall, which a mean over ordinary text hardly tests.

Facts such as "The code of the red otter is 4719." are planted in the corpus's own text, and each is stated again a set
distance later. A model recalls one if, the second time, every token of the code is its first choice.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from ablation.probes.paired import RatedPrompt, Rating, mcnemar, paired_accuracy, rate
from ablation.windows import Windows
from engine.network import UNCUT, Network, Variant
from engine.tokenizer import Tokenizer
from surgery.provenance.results import Measurement, Recall, RecallAtDistance

_COLOURS = ("red", "blue", "green", "black", "white", "yellow", "brown", "silver")
_THINGS = ("otter", "tower", "piano", "river", "lemon", "wagon", "candle", "garden", "mirror", "island")
_WINDOWS_IN_A_SEQUENCE = 4
_LONGEST_BY_DEFAULT = 4096
_DISTANCES = 5
_FACTS_PER_DISTANCE = 8  # in one sequence
_SHARE_OF_POSITIONS = 5  # the probe reads a fifth as many tokens as are scored, and at least one sequence
_MOST_SEQUENCES = 16
_SIGNIFICANT = 0.05


def probe_length(networks: Sequence[Network], ctx: int, asked: int | None) -> int:
    if asked is not None:
        for network in networks:
            network.check_length(asked, "a sequence of --recall-ctx")
        return asked
    wanted = max(ctx, min(_WINDOWS_IN_A_SEQUENCE * ctx, _LONGEST_BY_DEFAULT))
    return min(wanted, *(network.context_length for network in networks))


def probe(
    parent: Network, child: Network, tokenizer: Tokenizer, windows: Windows, ctx: int, variant: Variant = UNCUT
) -> Recall | None:
    """None if no fact fits twice in `ctx` tokens."""
    prompts, distances = generate(tokenizer, windows, ctx)
    if not prompts:
        return None
    return summarise(rate(parent, child, prompts, ctx, "Probing recall", variant), distances, ctx, len(prompts))


def summarise(ratings: Sequence[Rating], distances: Sequence[int], ctx: int, sequences: int) -> Recall:
    logprobs, right = np.array([r.logprobs for r in ratings]), np.array([r.greedy for r in ratings])

    def at(distance: int) -> RecallAtDistance:
        chosen = np.equal(distances, distance)
        means = [float(mean) if np.isfinite(mean) else None for mean in logprobs[chosen].mean(0)]
        trials, paired = int(chosen.sum()), paired_accuracy(right[chosen])
        return {"distance": distance, "trials": trials, **paired, "logprob": means[1], "parent_logprob": means[0]}

    return {"ctx": ctx, "sequences": sequences, "by_distance": [at(distance) for distance in sorted(set(distances))]}


def sequences_for(positions: int, ctx: int) -> int:
    return min(max(1, positions // (_SHARE_OF_POSITIONS * ctx)), _MOST_SEQUENCES)


def generate(tokenizer: Tokenizer, windows: Windows, ctx: int) -> tuple[list[RatedPrompt], list[int]]:
    """The sequences, and for each of their answers how many tokens earlier it was stated."""
    if not ctx:
        return [], []
    random, opening = np.random.default_rng([windows.seed, ctx]), tokenizer.encode("", add_eos=False)
    text = np.concatenate([window.ids[len(opening) :] for window in windows])
    prompts, distances = [], []
    for ids in np.resize(text, (sequences_for(windows.positions, ctx), ctx)):
        ids[: len(opening)] = opening
        if planted := list(_plant(ids, max(1, len(opening)), _facts(tokenizer, random), random)):
            prompts.append(RatedPrompt(ids.tolist(), [answer for answer, _ in planted]))
            distances += [distance for _, distance in planted]
    return prompts, distances


def _facts(tokenizer: Tokenizer, random: np.random.Generator) -> Iterator[tuple[list[int], range]]:
    """Each one's tokens, and which of them hold the code. No subject comes twice."""
    for colour, thing in random.permutation(list(product(_COLOURS, _THINGS))):
        lead = f"\nThe code of the {colour} {thing} is "
        ids, starts = tokenizer.encode_with_offsets(f"{lead}{random.integers(1000, 10_000)}.\n")
        first, last = np.searchsorted(starts, [len(lead), len(lead) + 3], side="right") - 1
        yield ids.tolist(), range(first, last + 1)


def _plant(
    ids: np.ndarray, first: int, facts: Iterator[tuple[list[int], range]], random: np.random.Generator
) -> Iterator[tuple[range, int]]:
    """Write facts over `ids`, twice each, wherever there is room. Yields each second code's place and its distance."""
    taken = np.zeros(len(ids), bool)
    taken[:first] = True
    distances = [3 * len(ids) >> (2 + halvings) for halvings in range(_DISTANCES)]
    for distance, (fact, code) in zip(distances * _FACTS_PER_DISTANCE, facts, strict=False):
        if not len(fact) <= distance <= len(ids) - len(fact):
            continue
        free = np.convolve(taken, np.ones(len(fact)), "valid") == 0
        if (places := np.flatnonzero(free[:-distance] & free[distance:])).size:
            earlier = int(random.choice(places))
            for start in (earlier, earlier + distance):
                ids[start : start + len(fact)], taken[start : start + len(fact)] = fact, True
            yield range(earlier + distance + code.start, earlier + distance + code.stop), distance


def is_lost(recall: Recall) -> bool:
    """Whether the child is worse than its parent by more than chance, over all distances together."""
    only_parent = sum(part["only_parent_right"] for part in recall["by_distance"])
    only_child = sum(part["only_child_right"] for part in recall["by_distance"])
    return only_parent > only_child and mcnemar(only_parent, only_child) < _SIGNIFICANT


def recall_warning(measurement: Measurement) -> str | None:
    """A sentence, if the child is worse than its parent at some distance by more than chance."""
    lost = [
        f"{part['distance']:,}"
        for part in (measurement["recall"]["by_distance"] if "recall" in measurement else [])
        if part["p_value"] < _SIGNIFICANT and part["accuracy"] < part["parent_accuracy"]
    ]
    if not lost:
        return None
    return f"it recalls less than its parent at a distance of {' and '.join(lost)} tokens. The bar does not test that."
