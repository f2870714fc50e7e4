"""The operations that rank: choosing experts, and comparing two sets of logits."""

import math

import numpy as np
import torch
from torch import Tensor

from engine.backend import LEAST_WEIGHT, NO_MASS_NATS, TOP_TOKENS, Comparison, Gating, Routing
from engine.torch.device import download


def _best_first(scores: Tensor) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


def route(scores: Tensor, used: int, expert_scales: Tensor | None, gating: Gating | None) -> Routing:
    if gating:
        chosen, weights = _gated(scores, used, gating)
    else:
        chosen = _best_first(scores)[:, :used]
        weights = scores.gather(1, chosen).softmax(1)
    experts, choice_in_slot = chosen.flatten().sort(stable=True)
    return Routing(
        slots=choice_in_slot.argsort().view(-1, used).int(),
        weights=weights if expert_scales is None else weights * expert_scales[chosen],
        sources=(choice_in_slot // used).int(),
        experts=experts.int(),
        starts=torch.searchsorted(experts, torch.arange(scores.shape[1] + 1, device=scores.device)).int(),
    )


def _gated(scores: Tensor, used: int, gating: Gating) -> tuple[Tensor, Tensor]:
    probabilities = scores.sigmoid() if gating.sigmoid else scores.softmax(1)
    wanted = probabilities.detach() + (0 if gating.bias is None else gating.bias)
    wanted = wanted.masked_fill(scores == -math.inf, -math.inf)
    if gating.groups > gating.groups_used:
        grouped = wanted.unflatten(1, (gating.groups, -1))
        places = _best_first(grouped.topk(2).values.sum(2)).argsort(1)
        wanted = grouped.masked_fill(places[..., None] >= gating.groups_used, -math.inf).flatten(1)
    chosen = _best_first(wanted)[:, :used]
    weights = probabilities.gather(1, chosen)
    return chosen, weights / weights.sum(1, keepdim=True).clamp(min=LEAST_WEIGHT) if gating.normalised else weights


def compare(parent: Tensor, variant: Tensor, targets: Tensor, at_once: int) -> Comparison:
    """`at_once` is in rows. The log-probabilities are finished on the host, in float64."""
    tiles = [_reduced(*tile) for tile in zip(*(x.split(at_once) for x in (parent, variant, targets)), strict=True)]
    kld, ids, logits, peaks, totals = (download(torch.cat(parts)) for parts in zip(*tiles, strict=True))
    with np.errstate(invalid="ignore"):
        logprobs = logits.astype(np.float64) - peaks - np.log(totals, dtype=np.float64)  # [rows, side, tokens]
    top = logprobs[..., :-1].reshape(-1, 2, 2, TOP_TOKENS).swapaxes(1, 2)
    order = np.lexsort((ids, -top[:, [0, 1], [0, 1]]))
    return Comparison(
        kld=np.where(np.isnan(totals).any((1, 2)), np.nan, kld.astype(np.float64)),
        top_ids=np.take_along_axis(ids, order, 2).astype(np.int32),
        top_logprobs=np.take_along_axis(top, order[:, :, None], 3),
        target_logprobs=logprobs[..., -1],
    )


def _reduced(parent: Tensor, variant: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    logits = torch.stack([parent, variant], 1)
    ids, peaks = _top_tokens(logits), logits.amax(2, keepdim=True)
    wanted = torch.cat([ids.flatten(1), targets.long()[:, None]], 1)
    shifted = logits - peaks
    totals = shifted.exp().sum(2, keepdim=True)
    log_p, log_q = (shifted - totals.log()).unbind(1)
    kld = _kld(log_p, log_q, shifted[:, 0] < -NO_MASS_NATS)
    return kld, ids, logits.gather(2, wanted[:, None].expand(-1, 2, -1)), peaks, totals


def _kld(log_p: Tensor, log_q: Tensor, massless: Tensor) -> Tensor:
    """The sum of p log(p / q) + q - p. No term is negative, so nothing cancels and float32 is enough."""
    p, ratio = log_p.exp(), log_p - log_q
    excess = log_q.exp() - p
    terms = torch.where(ratio.abs() < 1, p * (ratio + (-ratio).expm1()), p * ratio + excess)
    return torch.where(massless, excess, terms.masked_fill(ratio == math.inf, math.inf)).sum(1)


def _top_tokens(logits: Tensor) -> Tensor:
    """In no order. `topk` settles a tie for the last place anyhow, so it is asked again, with the lower id ahead."""
    least = logits.topk(TOP_TOKENS).values[..., -1:]
    earliness = -torch.arange(logits.shape[2], dtype=torch.float32, device=logits.device)
    merits = torch.where(logits == least, earliness, torch.where(logits > least, 1, -math.inf))
    return merits.topk(TOP_TOKENS).indices
