"""Measures many variants on one batch of windows, sublayer by sublayer, sharing all that they have in common."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ablation.sweep.metrics import Tally, position_values, tally
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step
from engine.backend import Array
from engine.network import UNCUT, Network, Variant, guard_files
from engine.options import FASTEST
from surgery.support.errors import SurgeryError


@dataclass(frozen=True, eq=False)
class SweepJob:
    """Groups go through the model one after another, each with all its streams alive at once."""

    windows: Sequence[np.ndarray]  # int32 token ids
    groups: Sequence[Mapping[str, Variant]]  # in order of their first cuts
    ctx: int
    tile_rows: int  # positions whose logits exist at once
    screened: Container[str] = ()  # the rows that take the fast path, from where they leave the uncut model
    reference_state: np.ndarray | None = None  # the final x, if it is known
    first_scored: int = 0  # as `Windows` has it


@dataclass(frozen=True, eq=False)
class Outcome:
    row: str
    window: int  # its index in the job
    tally: Tally
    kld: np.ndarray  # float32, by position


def branch_point(network: Network, variant: Variant) -> int:
    """The index of the first step at which the variant leaves the uncut model."""
    if variant.with_types(network.embedding) is not network.embedding:
        return 0
    return next((i for i, step in enumerate(network.steps) if variant.alters(step)), len(network.steps))


def final_states(
    network: Network, stream: Stream, steps: Sequence[Step], variants: Sequence[Variant], screened: Container[int] = ()
) -> list[Array]:
    """Each variant's x after the last steps. Variants share one stream for as long as they have been treated alike."""
    fast, never = network.ops.with_activations(FASTEST), len(network.steps)
    fast_from = [branch_point(network, v) if member in screened else never for member, v in enumerate(variants)]
    by_embedding = defaultdict(list)  # a variant with one of its own branches at 0, so it is given every step
    for member, variant in enumerate(variants):
        by_embedding[variant.with_types(network.embedding)].append(member)
    live = [
        (stream if embedding is network.embedding else network.start(stream.batch, variant=variants[group[0]]), group)
        for embedding, group in by_embedding.items()
    ]
    for index, step in enumerate(steps, len(network.steps) - len(steps)):
        for _ in range(len(live)):  # a queue, so that each old stream is freed as soon as it has been advanced
            stream, members = live.pop(0)
            alike = defaultdict(list)
            for member in members:
                alike[variants[member].edited(step), index >= fast_from[member]].append(member)
            for (_, is_fast), group in alike.items():
                live.append((network.advance(stream, step, variants[group[0]], fast if is_fast else None), group))
    finals = {member: stream.x for stream, members in live for member in members}
    return [finals[member] for member in range(len(variants))]


def run_job(network: Network, reference: Network | None, job: SweepJob) -> Iterator[list[Outcome]]:
    """The outcomes of each group, as it finishes. The parent is `reference`, or else the uncut network."""
    groups = _run_groups(network, reference, job)
    for _ in job.groups:
        with guard_files(network, reference):
            outcomes = next(groups)
        yield outcomes


def _run_groups(network: Network, reference: Network | None, job: SweepJob) -> Iterator[list[Outcome]]:
    parent_state = None
    if job.reference_state is not None:
        parent_state = network.ops.upload(job.reference_state)
    elif reference:
        parent_state = reference.forward(reference.batch(job.windows, job.ctx), UNCUT, {}).x
    trunk, reached = network.start(network.batch(job.windows, job.ctx)), 0
    for group in job.groups:
        variants = list(group.values())
        first = min(branch_point(network, variant) for variant in variants)
        for step in network.steps[reached:first]:
            trunk = network.advance(trunk, step, UNCUT)
        reached = first
        if parent_state is None:
            variants.append(UNCUT)
        screened = {member for member, name in enumerate(group) if name in job.screened}
        states = final_states(network, trunk, network.steps[first:], variants, screened)
        if parent_state is None:
            parent_state = states.pop()
        finals = {name: (network, state) for name, state in zip(group, states, strict=True)}
        outcomes = compare_states(reference or network, parent_state, finals, job)
        del states, finals
        yield outcomes


def compare_states(
    parent: Network, parent_state: Array, states: Mapping[str, tuple[Network, Array]], job: SweepJob
) -> list[Outcome]:
    """Each row's final state goes through its own network's head. The parent's logits are made once for all."""
    ops, targets = parent.ops, np.concatenate([np.append(ids[1:], -1) for ids in job.windows])
    tiles, variants = defaultdict(list), {name: group[name] for group in job.groups for name in group}
    for start in range(0, len(targets), job.tile_rows):
        rows = slice(start, start + job.tile_rows)
        parent_logits = parent.head(ops, parent_state[rows])
        valid_targets = ops.upload(np.maximum(targets[rows], 0).astype(np.int32))
        for name, (network, state) in states.items():
            head, own = network.head_of(variants[name]), ops.with_activations(FASTEST) if name in job.screened else ops
            comparison = ops.compare(parent_logits, head(own, state[rows]), valid_targets)
            if not np.isfinite(comparison.top_logprobs[:, 0, 0, 0]).all():
                raise SurgeryError(
                    f"{parent.file.path.name} gives logits that are not finite, so nothing can be measured against it."
                )
            tiles[name].append(position_values(comparison, targets[rows]))
        del parent_logits
    ends, outcomes = np.cumsum([len(ids) for ids in job.windows]), []
    scored = slice(job.first_scored, -1) if job.first_scored else slice(None)
    for name, parts in tiles.items():
        columns = {key: np.split(np.concatenate([part[key] for part in parts]), ends[:-1]) for key in parts[0]}
        for window in range(len(job.windows)):
            values = {key: column[window][scored] for key, column in columns.items()}
            outcomes.append(
                Outcome(name, window, tally(values, name in job.screened), values["kld"].astype(np.float32))
            )
    return outcomes
