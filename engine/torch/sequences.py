"""The operations that mix a sequence's positions: attention, convolution and the recurrent scan."""

import math
from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from engine.backend import Batch, Heads, Past, ScanRule, State
from engine.torch.decoding import decode
from engine.torch.device import take
from engine.torch.rounding import for_cache

_QUERIES_AT_ONCE = 512  # bounds the masks, and the scores where a device has no fused attention
_CHUNK = 64  # tokens that a scan takes in one step


def _by_length(function: Callable[..., Tensor], batch: Batch, *arrays: Tensor) -> Tensor:
    """`function` takes each run of equally long sequences at once, as [sequences, length, width]."""
    runs = [(len(list(same)), length) for length, same in groupby(batch.lengths)]
    parts = (x.split([count * length for count, length in runs]) for x in arrays)
    results = [
        function(*(x.unflatten(0, run) for x in inputs)).flatten(0, 1)
        for run, *inputs in zip(runs, *parts, strict=True)
    ]
    return results[0].contiguous() if len(results) == 1 else torch.cat(results)


def _by_head(x: Tensor, size: int) -> Tensor:
    """[sequences, length, width] as [sequences, heads, length, size]."""
    return x.unflatten(2, (-1, size)).transpose(1, 2)


def _by_token(parts: list[Tensor]) -> Tensor:
    """The way back, for consecutive parts of the length."""
    return torch.cat([part.transpose(1, 2) for part in parts], 1).flatten(2)


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, heads: Heads, past: Past | None) -> Tensor:
    def of_run(*arrays: Tensor) -> Tensor:
        q, k, v = (_by_head(x, heads.size) for x in arrays)
        if past is not None and (first := int(batch.positions[0])):
            places = torch.arange(max(0, first - heads.reach + 1), first, device=q.device) % past.keys.shape[1]
            k = torch.cat([decode(past.keys.index_select(1, places), past.type_name)[None], k], 2)
            v = torch.cat([decode(past.values.index_select(1, places), past.type_name)[None], v], 2)
        earlier, parts = k.shape[2] - q.shape[2], []
        for start in range(0, q.shape[2], _QUERIES_AT_ONCE):
            seen = slice(max(0, earlier + start - heads.reach + 1), earlier + start + _QUERIES_AT_ONCE)
            parts.append(_attention(q[:, :, start : start + _QUERIES_AT_ONCE], k[:, :, seen], v[:, :, seen], heads))
        return _by_token(parts)

    return _by_length(of_run, batch, q, k, v)


def _attention(q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
    """The queries are those of the last keys. Heads are repeated, as the fused float32 kernels need."""
    k, v = (x[:, :, None].expand(-1, -1, heads.count // heads.kv_count, -1, -1).flatten(1, 2) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    if queries == keys <= heads.reach and heads.sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=heads.scale)
    places = torch.arange(keys, device=q.device)
    age = places[keys - queries :, None] - places
    mask = q.new_zeros((1, 1, queries, keys)).masked_fill((age < 0) | (age >= heads.reach), -math.inf)
    if heads.sinks is not None:  # one more key and value of zeros, whose score comes from the mask
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        sinks = heads.sinks.view(1, -1, 1, 1).expand(-1, -1, queries, -1)
        mask = torch.cat([mask.expand(-1, heads.count, -1, -1), sinks], 3)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=heads.scale)


def remember(past: Past, k: Tensor, v: Tensor, batch: Batch) -> None:
    kv_heads, capacity, _ = past.keys.shape
    places = batch.positions[-capacity:].long() % capacity
    for held, x in ((past.keys, k), (past.values, v)):
        held[:, places] = for_cache(x[-capacity:].unflatten(1, (kv_heads, -1)), past.type_name).transpose(0, 1)


def _carried(held: Tensor, batch: Batch) -> Tensor:
    """What a state holds of its lone sequence, which at position 0 is nothing."""
    return torch.where(batch.positions[0] > 0, held, 0)[None]


def convolve(x: Tensor, batch: Batch, taps: Tensor, bias: Tensor | None, state: State | None) -> Tensor:
    def of_run(x: Tensor) -> Tensor:
        count, length, channels = x.shape
        before = _carried(state.inputs, batch) if state else x.new_zeros((count, len(taps) - 1, channels))
        seen = torch.cat([before, x], 1)
        out = x * taps[-1] if bias is None else torch.addcmul(bias, x, taps[-1])
        for j, tap in enumerate(taps[:-1]):
            out = torch.addcmul(out, seen[:, j : j + length], tap)
        if state:
            state.inputs.copy_(seen[0, length:])
        return out

    return _by_length(of_run, batch, x)


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    steps: Tensor,
    betas: Tensor | None,
    batch: Batch,
    rule: ScanRule,
    state: State | None,
) -> Tensor:
    groups = torch.arange(rule.heads, device=q.device) // rule.run % rule.groups
    shares = functional.softplus(steps + rule.step_bias)

    def of_run(q: Tensor, k: Tensor, v: Tensor, logs: Tensor, shares: Tensor) -> Tensor:
        q, k = (_of_groups(_by_head(x, rule.key_size), groups) for x in (q, k))
        inputs, parts = (q, k, _by_head(v, rule.value_size), _by_head(logs, 1), _by_head(shares, 1)), []
        if state and state.matrix is not None:
            matrix = _carried(state.matrix, batch)
        else:
            matrix = q.new_zeros((len(q), rule.heads, rule.key_size, rule.value_size))
        for chunk in zip(*(x.split(_CHUNK, 2) for x in inputs), strict=True):
            out, matrix = _scan_chunk(matrix, *chunk, is_delta=betas is not None)
            parts.append(out)
        if state and state.matrix is not None:
            state.matrix.copy_(matrix[0])
        return _by_token(parts)

    out = _by_length(of_run, batch, q, k, v, shares * rule.rates, shares if betas is None else betas.sigmoid())
    if rule.skip is None:
        return out
    return out + (v.unflatten(1, (rule.heads, -1)) * rule.skip[:, None]).flatten(1)


def _of_groups(x: Tensor, groups: Tensor) -> Tensor:
    """[sequences, groups, length, size] as [sequences, heads, length, size]."""
    by_group = x.transpose(0, 1)
    return take(by_group.flatten(1), groups).unflatten(1, by_group.shape[1:]).transpose(0, 1)


def _scan_chunk(
    matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, logs: Tensor, shares: Tensor, *, is_delta: bool
) -> tuple[Tensor, Tensor]:
    """The results of a chunk's tokens, and the state after them, by the chunked form of arxiv.org/abs/2412.06464.

    `logs` are those of each token's decay, and `shares` its beta or its step. Both are [..., tokens, 1].
    """
    count = q.shape[2]
    # Each span is summed by itself: a difference of two running sums would lose the short ones.
    between = logs.expand(-1, -1, -1, count).tril(-1).cumsum(2).exp().tril()  # [to, from]
    from_start = logs.cumsum(2).exp()
    if is_delta:  # what a token writes depends on what earlier ones wrote, which is a triangular system
        system = (shares * between * (k @ k.mT)).tril(-1) + torch.eye(count, device=q.device)
        written = torch.linalg.solve_triangular(system, shares * (v - from_start * (k @ matrix)), upper=False)
    else:
        written = shares * v
    out = from_start * (q @ matrix) + (between * (q @ k.mT)) @ written
    return out, from_start[:, :, -1:] * matrix + (k.mT * between[:, :, -1:]) @ written
