"""Parent and child on the same prompts: how each rates the answers, and whether they differ by more than chance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from ablation.walk import BATCH_ROWS
from engine.network import UNCUT, Network, Variant
from surgery.provenance.results import PairedAccuracy
from surgery.support.console import progress

_TILE_ROWS = 64  # positions whose logits exist at once


@dataclass(frozen=True, eq=False)
class RatedPrompt:
    ids: Sequence[int]
    answers: Sequence[range]  # runs of tokens to rate; none starts at 0


@dataclass(frozen=True, eq=False)
class Rating:
    """One answer. Index 0 is the parent and 1 the child."""

    logprobs: np.ndarray  # float64 [2]: of all its tokens; -inf where one is barred or a logit is NaN
    greedy: np.ndarray  # bool [2]: whether each of its tokens is the model's first choice
    kld: float  # of the child from the parent, summed over its tokens
    leading: np.ndarray  # int [2]: how many of its tokens are the model's first choice, before one is not


def rate(
    parent: Network | None,
    child: Network,
    prompts: Sequence[RatedPrompt],
    ctx: int,
    description: str,
    variant: Variant = UNCUT,
) -> list[Rating]:
    """Every answer of every prompt, in order. The child runs as `variant`. With no parent it is both models."""
    ratings = []
    with progress(description, sum(len(prompt.ids) for prompt in prompts)) as advance:
        for batch in _batches(prompts):
            ratings += _rate_batch(parent, child, batch, ctx, variant)
            advance(sum(len(prompt.ids) for prompt in batch))
    return ratings


def _batches(prompts: Sequence[RatedPrompt]) -> Iterator[list[RatedPrompt]]:
    batch: list[RatedPrompt] = []
    rows = 0
    for prompt in prompts:
        if batch and rows + len(prompt.ids) > BATCH_ROWS:
            yield batch
            batch, rows = [], 0
        batch.append(prompt)
        rows += len(prompt.ids)
    yield batch


def _rate_batch(
    parent: Network | None, child: Network, prompts: list[RatedPrompt], ctx: int, variant: Variant
) -> list[Rating]:
    ops, sequences = child.ops, [np.asarray(prompt.ids, np.int32) for prompt in prompts]
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    answers = [start + np.array(run) for start, prompt in zip(starts, prompts, strict=True) for run in prompt.answers]
    rows = np.concatenate(answers)
    targets = np.concatenate(sequences)[rows]
    models = [(parent, UNCUT), (child, variant)] if parent else [(child, variant)]
    states = [
        ops.download(network.forward(network.batch(sequences, ctx), how, {}).x)[rows - 1] for network, how in models
    ]
    heads = [network.head_of(how) for network, how in models]
    logprobs, greedy = np.empty((len(rows), 2)), np.empty((len(rows), 2), bool)
    kld = np.empty(len(rows))
    for start in range(0, len(rows), _TILE_ROWS):
        tile = slice(start, start + _TILE_ROWS)
        logits = [head(ops, ops.upload(x[tile])) for head, x in zip(heads, states, strict=True)]
        comparison = ops.compare(logits[0], logits[-1], ops.upload(targets[tile]))
        finite = np.isfinite(comparison.target_logprobs)
        logprobs[tile] = np.where(finite, comparison.target_logprobs, -np.inf)
        greedy[tile] = finite & (comparison.top_ids[:, :, 0] == targets[tile, None])
        kld[tile] = comparison.kld
    ends = np.cumsum([len(answer) for answer in answers])[:-1]
    return [
        Rating(
            logprobs[part].sum(0), np.all(greedy[part], axis=0), float(kld[part].sum()), greedy[part].cumprod(0).sum(0)
        )
        for part in np.split(np.arange(len(rows)), ends)
    ]


def paired_accuracy(right: np.ndarray) -> PairedAccuracy:
    """From bool [trials, 2], the parent first."""
    parent, child = right.T
    only_parent, only_child = int((parent & ~child).sum()), int((child & ~parent).sum())
    return {
        "accuracy": float(child.mean()),
        "parent_accuracy": float(parent.mean()),
        "only_parent_right": only_parent,
        "only_child_right": only_child,
        "p_value": mcnemar(only_parent, only_child),
    }


def mcnemar(only_parent: int, only_child: int) -> float:
    """The exact two-sided p-value, from the trials that just one of the models gets right."""
    return min(1.0, 2 * float(bdtr(min(only_parent, only_child), only_parent + only_child, 0.5)))
