"""The records of what was measured, on what, and where it differs most."""

import platform
from collections.abc import Sequence
from importlib import metadata

from ablation.settings import Bar
from ablation.study.text import Text
from ablation.sweep import Sweep
from ablation.sweep.metrics import MARGIN_NATS
from ablation.windows import Windows
from engine.network import Network
from engine.tokenizer import Tokenizer
from surgery.anatomy.cuts import Cut
from surgery.provenance.results import Conditions, ModelRecord, Passage, ProtocolRecord, RuntimeRecord

LIMITS = "Agreement with the parent on this text is not a capability benchmark."


def describe_model(network: Network) -> ModelRecord:
    file = network.file
    file.check_unchanged()  # every document names its models, so none is written of a file that has changed
    anatomy = network.anatomy
    record: ModelRecord = {
        "name": file.path.name,
        "sha256": file.sha256(show_progress=True),
        "bytes": file.size,
        "architecture": file.architecture,
        "blocks": len(anatomy.blocks),
    }
    if anatomy.family.recurrence:
        record["mixers"] = [anatomy.mixer_of(Cut("attn", block.index)) for block in anatomy.blocks]
    return record


def describe_conditions(text: Text, used: Windows, bar: Bar, kernel_sets: Sequence[dict[str, str]]) -> Conditions:
    """`kernel_sets` describes each back end that has contributed."""
    first, *others = kernel_sets
    runtime: RuntimeRecord = {
        "name": "gguf-surgery",
        "version": metadata.version("gguf-surgery"),
        "kernel_set": first | {"os": platform.system().lower(), "arch": platform.machine()},
    }
    if others:
        runtime["other_kernel_sets"] = others
    protocol: ProtocolRecord = {
        "ctx": used.ctx,
        "seed": used.seed,
        "positions": used.scored_positions,
        "windows": len(used),
        "margin_nats": MARGIN_NATS,
    }
    if used.parse_special:
        protocol["parse_special"] = True
    if used.first_scored:
        protocol["first_scored"] = used.first_scored
    return {
        "corpus": {
            "name": text.corpus.name,
            "sha256": text.corpus.sha256,
            "model_written": text.corpus.model_written,
            "tokens": text.windows.positions,
            "repeated_windows_dropped": text.windows.repeats_dropped,
            "repeated_documents_dropped": text.windows.repeated_documents,
            "fingerprint": used.fingerprint(),
        },
        "protocol": protocol,
        "runtime": runtime,
        "bar": {"max_kld": bar.max_kld, "min_margin_top1": bar.min_margin_top1},
    }


def worst_passages(sweep: Sweep, name: str, tokenizer: Tokenizer, count: int) -> list[Passage]:
    """Where a row differs most from the parent, at most once a window, with both models' choices."""
    worst = zip((tally.worst for tally in sweep.tallies(name)), sweep.windows, strict=False)
    found = [((sweep.sizer.first_scored + one[0], *one[1:]), window) for one, window in worst if one]
    found.sort(key=lambda item: -item[0][1])
    decode = tokenizer.decode
    return [
        {
            "kld": kld,
            "position": position,
            "context": decode(window.ids[max(0, position - 39) : position + 1].tolist()),
            "actual": decode(window.ids[position + 1 : position + 2].tolist()),
            "parent_choice": decode([parent_token]),
            "choice": decode([token]),
        }
        for (position, kld, parent_token, token), window in found[:count]
    ]
