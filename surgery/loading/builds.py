"""The builds of llama.cpp that the tests run, and what in a file calls for the later one."""

from collections.abc import Iterator
from typing import NamedTuple

from surgery.anatomy import Anatomy, gemma3_slides
from surgery.anatomy.recurrence import LISTED, PERIOD, USUAL_PERIOD, GroupedDeltaNet, Mamba2, recurs_by_number
from surgery.loading import vocabulary

OLDER_BUILD, NEWER_BUILD = 9222, 11549
WINDOW_PATTERN = "attention.sliding_window_pattern"


class Need(NamedTuple):
    build: int  # the oldest known to meet it
    reason: str  # what the older build does instead, as a clause
    silent: bool  # the older build loads the file, and computes another model


def needs(anatomy: Anatomy) -> Iterator[Need]:
    family, blocks = anatomy.family, anatomy.blocks
    if vocabulary.PRE_TOKENIZERS.get(name := vocabulary.pre_tokenizer(anatomy)) == NEWER_BUILD:
        yield Need(NEWER_BUILD, f"build {OLDER_BUILD} lacks the pre-tokenizer {name!r}", silent=False)
    if family.windows == "period" and anatomy.get(f"{anatomy.architecture}.attention.sliding_window"):
        pattern = anatomy.get(f"{anatomy.architecture}.{WINDOW_PATTERN}")
        if [bool(block.window) for block in blocks] != gemma3_slides(pattern, len(blocks), family.window_period):
            yield Need(NEWER_BUILD, f"build {OLDER_BUILD} ignores an array in {WINDOW_PATTERN}", silent=True)
    yield from _of_hybrids(anatomy)
    if anatomy.prediction_cuts and family.llama_cpp.skips_prediction_from == NEWER_BUILD:
        reason = f"build {OLDER_BUILD} does not know its multi-token-prediction head, which --drop-prediction removes"
        yield Need(NEWER_BUILD, reason, silent=False)


def _of_hybrids(anatomy: Anatomy) -> Iterator[Need]:
    family, blocks = anatomy.family, anatomy.trunk
    if family.recurs_by_number and anatomy.get(f"{anatomy.architecture}.{LISTED}") is not None:
        period, kinds = anatomy.get(f"{anatomy.architecture}.{PERIOD}"), [b.is_recurrent for b in blocks]
        if kinds != recurs_by_number(period if type(period) is int and period else USUAL_PERIOD, len(kinds)):
            yield Need(NEWER_BUILD, f"build {OLDER_BUILD} does not read {LISTED}", silent=False)
    if any(isinstance(b.recurrence, Mamba2) and b.recurrence.inner % (b.recurrence.key_size or 1) for b in blocks):
        yield Need(NEWER_BUILD, f"build {OLDER_BUILD} wants ssm.state_size to divide ssm.inner_size", silent=False)
    key = f"{anatomy.architecture}.attention.layer_norm_rms_epsilon"
    if family.plain_epsilon and key not in anatomy.fields:
        yield Need(NEWER_BUILD, f"build {OLDER_BUILD} wants {key}", silent=False)
    ignored = ["attn_q.bias", "attn_k.bias", "attn_v.bias"]
    if family.recurrence is GroupedDeltaNet:
        ignored += ["attn_q.scale", "attn_k.scale", "attn_v.scale"]
    gated = [block.tensors for block in blocks if block.attends and family.gated_attention]
    if found := [tensors[name].name for tensors in gated for name in ignored if name in tensors]:
        yield Need(NEWER_BUILD, f"build {OLDER_BUILD} ignores {found[0]}", silent=True)
    if any("attn_qkv.weight" in tensors for tensors in gated):
        yield Need(NEWER_BUILD, f"build {OLDER_BUILD} aborts on a gated attention with attn_qkv", silent=False)


def oldest_build(anatomy: Anatomy) -> int:
    """Of a file that llama.cpp runs at all."""
    return max((need.build for need in needs(anatomy)), default=OLDER_BUILD)
