"""What a measurement earns: the checks of the bar, and the verdict with its reasons."""

from ablation.probes import recall
from ablation.probes.overflow import overflow_sentence
from ablation.settings import Bar
from ablation.study import Study, unexercised_blocks
from ablation.study.soundness import empty_comparison, is_zeroed
from ablation.sweep.metrics import INFINITE_KLD
from engine.network import Network
from surgery.anatomy.cuts import Cut
from surgery.provenance.results import Measurement, Metrics, Verdict

CERTIFYING_POSITIONS = 20_000


def _ways(measurement: Measurement) -> dict[str, Metrics]:
    """Its figures in each arithmetic, by the words that name that one in a reason."""
    if "exact" not in measurement:
        return {"": measurement}
    return {" in exact arithmetic": measurement["exact"], " as llama.cpp rounds activations": measurement["llama_cpp"]}


def checks_of(measurement: Measurement) -> dict[str, bool]:
    """An envelope's `quality.checks`. A measurement passes if all do."""
    figures = [(row["kld"], row["margin_top1"]) for row in _ways(measurement).values()]
    known = [(kld, margin) for kld, margin in figures if kld is not None and margin is not None]
    if len(known) < len(figures):
        return {"finite_logits" if measurement["verdict"] == "outside-envelope" else "kld": False}
    checks = Bar(**measurement["bar"]).checks(max(kld for kld, _ in known), min(margin for _, margin in known))
    if measurement.get("overflows"):
        checks["float16_range"] = False
    if measurement.get("stands_in_for_original"):
        checks["original_reference"] = False
    return checks


def verdict_of(study: Study, measurement: Measurement, not_held_out: str | None) -> tuple[Verdict, list[str]]:
    has_quantised_cache = "kv_type" in measurement["protocol"]
    if measurement["kld"] is None:
        # Runtimes refuse a file on that word, whichever cache they are about to use.
        may_run = measurement["failure"] == INFINITE_KLD or has_quantised_cache
        return "experimental" if may_run else "outside-envelope", [measurement["failure"]]
    reasons = [f"the text is not held out: {not_held_out}"] if not_held_out else []
    reasons += _shortfalls(study.bar, _ways(measurement))
    if measurement.get("overflows"):
        reasons.append(overflow_sentence(measurement["overflows"]))
    if measurement.get("stands_in_for_original"):
        reasons.append("it was measured against a quantised parent, and is further than that from the original")
    assert study.reference
    reasons += empty_comparison(study.network, study.reference, measurement, is_rounded=has_quantised_cache)
    if measurement["positions"] < CERTIFYING_POSITIONS:
        reasons.append(f"it was scored on fewer than {CERTIFYING_POSITIONS:,} positions")
    if lost_unexercised_attention(study):
        reasons.append("a global attention was cut, and the windows lie within the model's sliding window")
    if "recall" in measurement and recall.is_lost(measurement["recall"]):
        reasons.append("it recalls less than its parent")
    return "experimental" if reasons else "certified", reasons


def _shortfalls(bar: Bar, ways: dict[str, Metrics]) -> list[str]:
    """The arithmetic is named only where it makes the difference."""

    def clears(row: Metrics) -> bool:
        return row["kld_high"] is not None and all(bar.checks(row["kld_high"], row["margin_top1_low"]).values())

    missing = [way for way, row in ways.items() if not row["passes"]]
    short = missing or [way for way, row in ways.items() if not clears(row)]
    if not short:
        return []
    reason = "it misses the bar" if missing else "its 95% intervals do not clear the bar"
    return [reason if len(short) == len(ways) else reason + short[0]]


def lost_unexercised_attention(study: Study) -> bool:
    """Whether the model has fewer live global attentions than the reference, with too short a window to show it."""
    assert study.reference
    if not unexercised_blocks(study.reference, study.ctx):
        return False

    def live(network: Network) -> int:
        blocks = [block for block in network.anatomy.trunk if block.window is None and block.attends]
        # The zeroed and stock forms may leave an attention in place with an output matrix of zeros.
        return sum(not is_zeroed(network, Cut("attn", block.index)) for block in blocks)

    return live(study.network) < live(study.reference)
