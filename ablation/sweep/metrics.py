"""How far a variant is from its parent: sums for each window, and a row's estimates and intervals from those."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, ndtri, stdtrit

from ablation.settings import Bar
from ablation.windows import Window, Windows
from engine.backend import Comparison
from surgery.provenance.results import Estimates, KldSpread, Metrics, SourceKld

MARGIN_NATS = 0.5
INFINITE_KLD = "it rules out a token that the parent does not, so its KLD is infinite"
_BARRED_NATS = -1e4  # stands for -inf among the top tokens, where differences of it are taken
_RESAMPLES = 2000
_ENOUGH_DOCUMENTS = 20
_RUNS_OF_A_LONE_WINDOW = 8

# What one position adds to each sum. The last position of a window has no next token, so it is not a target.
SUMS = (
    *("positions", "kld", "top20_kld", "top1", "margin_top1", "top8_overlap", "decisive", "decisive_top1"),
    *("targets", "parent_nll", "nll", "parent_correct", "correct"),
)


@dataclass(frozen=True)
class Tally:
    """One variant on one window."""

    sums: dict[str, float]  # by the names in SUMS; in a failed one, `positions`, and `infinite` if the model ran
    worst: tuple[int, float, int, int] | None  # the position of the largest KLD, that KLD, and both best tokens
    screened: bool = False  # whether the variant took the fast path

    @property
    def failed(self) -> bool:
        return self.worst is None


def position_values(comparison: Comparison, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Each of SUMS, and both best tokens, for each position. `targets` is -1 where there is no next token."""
    ids, rated = comparison.top_ids, np.maximum(comparison.top_logprobs, _BARRED_NATS)
    # A token that the parent bars is no target either: it would make both perplexities infinite.
    same, has_target = ids[:, 0, 0] == ids[:, 1, 0], (targets >= 0) & (comparison.target_logprobs[:, 0] > -np.inf)
    with np.errstate(invalid="ignore"):  # the values of a failed position are never used
        decisive = rated[:, 0, 0, 0] - rated[:, 0, 0, 1] > MARGIN_NATS
        return {
            "positions": np.ones(len(ids)),
            "kld": np.maximum(comparison.kld, 0),  # rounding can leave -1e-9
            "top20_kld": _top20_kld(ids, rated),
            "top1": same,
            "margin_top1": rated[:, 0, 0, 0] - rated[:, 1, 0, 0] <= MARGIN_NATS,
            "top8_overlap": (ids[:, 0, :8, None] == ids[:, 1, None, :8]).sum((1, 2)) / 8,
            "decisive": decisive,
            "decisive_top1": decisive & same,
            "targets": has_target,
            "parent_nll": np.where(has_target, -comparison.target_logprobs[:, 0], 0),
            "nll": np.where(has_target, -comparison.target_logprobs[:, 1], 0),
            "parent_correct": ids[:, 0, 0] == targets,
            "correct": (ids[:, 1, 0] == targets) & has_target,
            "best": ids[:, :, 0],
        }


def _top20_kld(ids: np.ndarray, rated: np.ndarray) -> np.ndarray:
    """Over the union of both top 20s, renormalised; a token outside a side's own gets that side's lowest, less 1."""
    matches = ids[:, 0, :, None] == ids[:, 1, None, :]
    in_variant, in_parent = matches.any(2), matches.any(1)
    parent_floor, variant_floor = rated[:, 0, 0, -1:] - 1, rated[:, 1, 1, -1:] - 1
    counted = np.hstack([np.ones_like(in_parent), ~in_parent])
    parent = np.hstack([rated[:, 0, 0], np.broadcast_to(parent_floor, in_parent.shape)])
    variant = np.hstack([np.where(in_variant, rated[:, 0, 1], variant_floor), rated[:, 1, 1]])
    parent, variant = (side - logsumexp(side, 1, counted, keepdims=True) for side in (parent, variant))
    return np.maximum((counted * np.exp(parent) * (parent - variant)).sum(1), 0)


def tally(values: dict[str, np.ndarray], screened: bool = False) -> Tally:
    """From the `position_values` of one window."""
    kld = values["kld"]
    if not np.isfinite(kld).all():
        ran = {} if np.isnan(kld).any() else {"infinite": 1.0}
        return Tally({"positions": float(len(kld))} | ran, None, screened)
    worst = int(kld.argmax())
    parent_token, variant_token = values["best"][worst].tolist()
    sums = {name: math.fsum(values[name].tolist()) for name in SUMS}
    return Tally(sums, (worst, float(kld[worst]), parent_token, variant_token), screened)


def row_of(tallies: Sequence[Tally], klds: Sequence[np.ndarray], windows: Sequence[Window], bar: Bar) -> Metrics:
    """From the tallies of the first windows, and their KLD by position."""
    metrics = summarise(tallies, [window.document for window in windows[: len(tallies)]], klds[0], bar)
    if any(tally.failed for tally in tallies):
        return {**metrics, "status": "failed"}
    row: Metrics = {**metrics, "status": "complete"}
    if isinstance(windows, Windows) and len(windows.sources) > 1:
        row["by_source"] = summarise_sources(windows.sources, windows, klds)
    return row


def summarise(tallies: Sequence[Tally], documents: Sequence[int], first_kld: np.ndarray, bar: Bar) -> Estimates:
    """A row's metrics. `documents` says where each window starts, and `first_kld` is the first one's, by position."""
    positions = int(sum(tally.sums["positions"] for tally in tallies))
    if failed := [tally for tally in tallies if tally.failed]:
        return {
            "kld": None,
            "kld_low": None,
            "kld_high": None,
            "margin_top1": None,
            "top1": None,
            "top8_overlap": None,
            "positions": positions,
            "passes": False,
            "failure": INFINITE_KLD
            if all("infinite" in tally.sums for tally in failed)
            else "its logits are not finite",
        }
    columns = {name: np.array([tally.sums[name] for tally in tallies]) for name in SUMS}
    total = {name: math.fsum(values) for name, values in columns.items()}

    def mean(name: str, among: str = "positions") -> float | None:
        return total[name] / total[among] if total[among] else None

    def perplexity(name: str) -> float | None:
        return math.exp(min(total[name] / total["targets"], 700)) if total["targets"] else None

    units = resampling_units(documents)
    sizes, klds, agreed = (np.bincount(units, columns[name]) for name in ("positions", "kld", "margin_top1"))
    misses = _interval(sizes - agreed, sizes)
    if len(tallies) == 1:
        runs = np.array_split(first_kld, min(_RUNS_OF_A_LONE_WINDOW, positions))
        sizes, misses = np.array([len(run) for run in runs]), (0.0, 1.0)
        klds = np.array([run.sum(dtype=np.float64) for run in runs])
    kld, (low, high) = total["kld"] / positions, _interval(klds, sizes)
    return {
        "kld": kld,
        "kld_low": min(low, kld),
        "kld_high": max(high, kld),
        "margin_top1": mean("margin_top1"),
        "margin_top1_low": max(0.0, 1 - misses[1]),
        "margin_top1_high": 1 - misses[0],
        "top1": mean("top1"),
        "top8_overlap": mean("top8_overlap"),
        "strict_top1": mean("decisive_top1", "decisive"),
        "top20_kld": mean("top20_kld"),
        "perplexity": perplexity("nll"),
        "parent_perplexity": perplexity("parent_nll"),
        "accuracy": mean("correct", "targets"),
        "parent_accuracy": mean("parent_correct", "targets"),
        "positions": positions,
        "passes": all(bar.checks(kld, total["margin_top1"] / positions).values()),
    }


def summarise_sources(names: Sequence[str], windows: Sequence[Window], klds: Iterable[np.ndarray]) -> list[SourceKld]:
    """`klds` holds the first windows' KLD by position. Each position counts for the path that its token came from."""
    pieces: list[list[tuple[int, float, int]]] = [[] for _ in names]
    for window, kld in zip(windows, klds, strict=False):
        for source, part in window.stretches():
            pieces[source].append((window.document, kld[part].sum(dtype=np.float64), len(kld[part])))

    def summary(name: str, found: list[tuple[int, float, int]]) -> SourceKld:
        if not found:
            return {"name": name, "positions": 0, "kld": None, "kld_low": None, "kld_high": None}
        documents, *columns = zip(*found, strict=True)
        sums, sizes = (np.bincount(resampling_units(documents), column) for column in columns)
        low, high = _interval(sums, sizes) if len(sums) > 1 else (None, None)
        kld = float(sums.sum() / sizes.sum())
        return {"name": name, "positions": int(sizes.sum()), "kld": kld, "kld_low": low, "kld_high": high}

    return list(map(summary, names, pieces))


def spread_of(kld: np.ndarray) -> KldSpread:
    median, p99, p999, largest = np.quantile(kld, [0.5, 0.99, 0.999, 1]).tolist()
    return {"kld_median": median, "kld_p99": p99, "kld_p999": p999, "kld_max": largest}


def paired_difference(gaps: np.ndarray, sizes: np.ndarray) -> tuple[float, float | None, float | None]:
    """The mean by which one row's KLD exceeds another's, and its 95% interval, from each unit's total and positions.

    A hard passage is hard for both rows, so this is far narrower than their own intervals suggest. It is Student's
    interval for a ratio of sums; resampling would cost too much for hundreds of pairs.
    """
    count, estimate = len(gaps), float(gaps.sum() / sizes.sum())
    if count < 2:
        return estimate, None, None
    error = math.sqrt(np.square(gaps - estimate * sizes).sum() * count / (count - 1)) / sizes.sum()
    reach = float(stdtrit(count - 1, 0.975) * error)
    return estimate, estimate - reach, estimate + reach


def resampling_units(documents: Sequence[int]) -> np.ndarray:
    """For each window, the number of the unit that it is drawn with: its document, where there are enough."""
    _, units = np.unique(documents, return_inverse=True)
    return units if units.max() + 1 >= _ENOUGH_DOCUMENTS else np.arange(len(documents))


def is_at_chance(perplexity: float, vocabulary: int) -> bool:
    return perplexity >= 0.99 * vocabulary  # logits that are all equal give the vocabulary's size, less rounding


def _interval(sums: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """95% for sum(sums) / sum(sizes), by resampling units.

    Percentiles of resamples are too close together when units are few, so their distances from the estimate are
    stretched as Student's t is against the normal. The lower one is stretched in proportion, and so stays above 0.
    """
    count, estimate = len(sums), float(sums.sum() / sizes.sum())
    if count < 2 or estimate == 0:
        return estimate, estimate
    random = np.random.default_rng(0)
    batches = np.array_split(np.arange(_RESAMPLES), 1 + count // 256)  # keeps memory flat however many units there are
    draws = (random.integers(0, count, (len(batch), count)) for batch in batches)
    low, high = np.quantile(np.concatenate([sums[d].sum(1) / sizes[d].sum(1) for d in draws]), [0.025, 0.975])
    stretch = math.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.975) / ndtri(0.975)
    return float(estimate * min(1, low / estimate) ** stretch), float(estimate + max(0, high - estimate) * stretch)
