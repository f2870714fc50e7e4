"""Delete blocks outright: the edits that close the gaps."""

from dataclasses import replace

from surgery.anatomy.roles import Role, split_name
from surgery.loading.hybrids import PREDICTORS
from surgery.model_file.header import Field
from surgery.plan.draft import Draft
from surgery.plan.forms.numbered import PER_LAYER_AXES, restate
from surgery.plan.pieces import shares_of

# Arrays under the architecture's prefix whose length equals the block count only by chance.
_NOT_PER_BLOCK = ("vision.", "audio.", "mm.", "classifier.", "rope.dimension_sections", "rope.mrope_", "mrope_")
_MLP_KEYS = ("feed_forward", "expert", "xielu.")


def renumber(draft: Draft) -> None:
    """Keep only the blocks in `draft.origins`: rename their tensors, and shorten every per-block array and slice."""
    before, kept = len(draft.anatomy.blocks), [attention for attention, _ in draft.origins]
    if len(kept) == before:
        return
    _rename_tensors(draft)
    for key, field in draft.fields.items():
        if field.count == before and _is_per_block(draft, key):
            side = int(any(word in key for word in _MLP_KEYS))
            draft.fields[key] = field.select([origin[side] for origin in draft.origins])
    shared = sum(draft.anatomy.blocks[index].kv_donor is not None for index in kept)
    for name, value in (("block_count", len(kept)), ("attention.shared_kv_layers", shared)):
        if old := draft.fields.get(draft.key(name)):
            draft.fields[draft.key(name)] = Field.number(old.type, value)
    for name, axis in PER_LAYER_AXES.items():
        if draft.anatomy.per_layer_width and name in draft.pieces:
            draft.pieces[name] = shares_of(draft.pieces[name], axis, before, kept)
    restate(draft)


def drop_prediction(draft: Draft) -> None:
    """After any form. The multi-token-prediction heads are the last blocks, so no other is renumbered."""
    cuts, before = draft.anatomy.prediction_cuts, len(draft.origins)
    del draft.origins[-len(cuts) :]
    count = len(draft.origins)
    draft.pieces = {name: piece for name, piece in draft.pieces.items() if (split_name(name) or [0])[0] < count}
    for key, field in draft.fields.items():
        if field.count == before and _is_per_block(draft, key):
            draft.fields[key] = field.select(range(count))
    for key, value in ((draft.key("block_count"), count), (draft.key(PREDICTORS), 0)):
        draft.fields[key] = Field.number(draft.fields[key].type, value)
    draft.methods |= dict.fromkeys(cuts, ("deleted", "multi-token-prediction head dropped, which changes no logit"))


def _rename_tensors(draft: Draft) -> None:
    by_attention = {attention: number for number, (attention, _) in enumerate(draft.origins)}
    by_mlp = {mlp: number for number, (_, mlp) in enumerate(draft.origins)}
    pieces = {}
    for name, piece in draft.pieces.items():
        if not (parts := split_name(name)):
            pieces[name] = piece
            continue
        numbers = by_mlp if draft.anatomy.blocks[parts[0]].role(parts[1]) in (Role.MLP, Role.MLP_NORM) else by_attention
        if parts[0] in numbers:
            new_name = f"blk.{numbers[parts[0]]}.{parts[1]}"
            pieces[new_name] = piece if new_name == name else replace(piece, info=replace(piece.info, name=new_name))
    draft.pieces = pieces


def _is_per_block(draft: Draft, key: str) -> bool:
    prefix = draft.key("")
    return key.startswith("xielu.") or (
        key.startswith(prefix) and not key.removeprefix(prefix).startswith(_NOT_PER_BLOCK)
    )
