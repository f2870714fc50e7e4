"""The two forms that keep every block's number: `declared` drops tensors, `zeroed` keeps their shapes."""

from collections.abc import Sequence
from typing import assert_never

from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import Cut
from surgery.anatomy.roles import KV_STEMS, Role, stem_of
from surgery.model_file import SPLIT_KEYS
from surgery.plan.draft import HEADS, KV_HEADS, MLP_WIDTH, Draft
from surgery.plan.edits import CutEdit, Remove, Replace
from surgery.support.errors import SurgeryError


def declare(draft: Draft, edits: Sequence[CutEdit]) -> None:
    """Drop the tensors and put 0 in the per-block arrays."""
    anatomy = draft.anatomy
    cuts = [edit.cut if edit.repaired else anatomy.extent(edit.cut) for edit in edits]
    for edit in edits:
        match edit:
            case Remove(cut):
                readers = surviving_readers(anatomy, cut.block, cuts)
                draft.methods[cut] = ("declared", _drop(draft, anatomy.extent(cut), readers))
            case Replace():
                draft.repair(edit)
            case _:
                assert_never(edit)
    _write_declaration(draft, cuts)


def _drop(draft: Draft, cut: Cut, readers: list[int]) -> str:
    block, explanation = draft.anatomy.blocks[cut.block], "tensors dropped, absence declared in the header"
    if cut.kind == "block":
        if readers:
            raise SurgeryError(
                f"cannot remove {cut}: {reading(readers)} its keys and values. Remove their attention too, cut "
                f"attn:{cut.block},mlp:{cut.block} instead, or use --form stock."
            )
        draft.drop(block, block.tensors)
    if cut.covers("mlp"):
        draft.drop(block, block.named(Role.MLP))
        draft.counts[MLP_WIDTH][cut.block] = 0
    if cut.covers("attn"):
        kept = KV_STEMS if readers else ()
        draft.drop(block, [name for name in block.named(Role.ATTENTION) if stem_of(name) not in kept])
        draft.set_heads(block, 0, block.kv_heads if readers else 0)
        explanation += f"; K and V stay, since {reading(readers)} them" if readers else ""
    return explanation


def zero(draft: Draft, edits: Sequence[CutEdit]) -> None:
    """Zero each cut's output matrix, so that it adds nothing to the stream."""
    for edit in edits:
        match edit:
            case Remove(cut):
                block = draft.anatomy.blocks[cut.block]
                if cut.covers("attn"):
                    draft.zero_attention(block)
                if cut.covers("mlp"):
                    draft.zero_mlp(block)
                if cut.covers("tail"):
                    draft.neutralise_extras(block)
                kept = "state" if block.recurrence and cut.covers("attn") else "KV cache"
                draft.methods[cut] = ("zeroed", f"output zeroed; it keeps its size and its {kept}")
            case Replace():
                raise SurgeryError(
                    "the zeroed form keeps every shape, so it cannot hold a repair. Use --form declared or stock."
                )
            case _:
                assert_never(edit)


def surviving_readers(anatomy: Anatomy, donor: int, cuts: Sequence[Cut]) -> list[int]:
    """The blocks that still read a donor's keys and values after these cuts."""
    silenced = {cut.block for cut in cuts if cut.covers("attn")}
    return [reader for reader in anatomy.kv_readers(donor) if reader not in silenced]


def reading(readers: Sequence[int]) -> str:
    """`block 8 reads`, or `blocks 19, 24 and 29 read`."""
    *others, last = readers
    return f"blocks {', '.join(map(str, others))} and {last} read" if others else f"block {last} reads"


def _write_declaration(draft: Draft, cuts: Sequence[Cut]) -> None:
    # Other writers of this form put the changed keys last, in this order, and then general.file_type.
    sublayers = {HEADS: "attn", KV_HEADS: "attn", MLP_WIDTH: "mlp"}
    names = [name for name, sublayer in sublayers.items() if any(cut.covers(sublayer) for cut in cuts)]
    if HEADS in names:
        draft.state_head_size()
    for key in (*SPLIT_KEYS, *map(draft.key, names)):
        draft.fields.pop(key, None)
    for name in names:
        draft.set_numbers(name, draft.counts[name])
    if "general.file_type" in draft.fields:
        draft.fields["general.file_type"] = draft.fields.pop("general.file_type")
