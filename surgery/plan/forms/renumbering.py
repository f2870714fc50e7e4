"""Delete blocks outright: which ones can go without changing the others, and the edits that close the gaps."""

from collections.abc import Collection
from dataclasses import replace

from gguf import GGML_QUANT_SIZES

from surgery.anatomy import gemma3_slides
from surgery.anatomy.families import UNKNOWN, Role, role_of, split_name
from surgery.model_file.header import Field
from surgery.plan.draft import Draft
from surgery.plan.pieces import shares_of
from surgery.support.errors import SurgeryError

# Gemma 4 tensors that hold one share for each block, and the NumPy axis along which the shares lie.
_PER_LAYER_AXES = {"per_layer_token_embd.weight": 1, "per_layer_model_proj.weight": 0}
# Arrays under the architecture's prefix whose length equals the block count only by chance.
_NOT_PER_BLOCK = ("vision.", "audio.", "mm.", "classifier.", "rope.dimension_sections", "rope.mrope_section")
_MLP_KEYS = ("feed_forward", "expert", "xielu.")


def undeletable(draft: Draft, idle: Collection[int], attending: Collection[int]) -> dict[int, str]:
    """Those of the `idle` blocks that must stay for llama.cpp to run the others as before, each with the reason."""
    if draft.family is UNKNOWN:
        return dict.fromkeys(idle, f"blocks of {draft.architecture} may depend on their number")
    if draft.family.windows == "period":
        reason = (
            f"llama.cpp takes {draft.architecture}'s windows and attention scale from block numbers, which deleting "
            "would change"
        )
        return dict.fromkeys(set(idle) - _periodic_deletions(draft, idle, attending), reason)
    return _needed_blocks(draft, idle) if draft.family.windows == "array" else {}


def _periodic_deletions(draft: Draft, idle: Collection[int], attending: Collection[int]) -> set[int]:
    """The most blocks that can go while every live attention lands on a number of its own kind."""
    blocks = draft.anatomy.blocks
    slides = gemma3_slides(draft.get(draft.key("attention.sliding_window_pattern")), len(blocks))
    windowed = bool(draft.get(draft.key("attention.sliding_window")))
    ways: dict[int, set[int]] = {0: set()}  # by the number of blocks deleted so far
    for index in range(len(blocks)):
        deleting = {gone + 1: way | {index} for gone, way in ways.items()} if index in idle else {}
        matters = windowed and index in attending
        ways = deleting | {
            gone: way for gone, way in ways.items() if not matters or slides[index - gone] == slides[index]
        }

    def traits(count: int) -> tuple[bool, set[bool]]:
        # The attention scale may go by the block count, and llama.cpp aborts when one kind of block runs out.
        return count == draft.family.width_scaled_at, set(slides[:count]) if windowed else set()

    return ways[max(gone for gone in ways if traits(len(blocks) - gone) == traits(len(blocks)))]


def _needed_blocks(draft: Draft, idle: Collection[int]) -> dict[int, str]:
    anatomy = draft.anatomy
    for name, axis in _PER_LAYER_AXES.items() if anatomy.per_layer_width else ():
        table = draft.pieces[name].info if name in draft.pieces else None
        if not table or len(table.shape) != 2 or table.shape[axis] != len(anatomy.blocks) * anatomy.per_layer_width:
            raise SurgeryError(
                f"{name} is missing, or does not hold one share for each block. Convert the model again."
            )
        if axis and anatomy.per_layer_width % GGML_QUANT_SIZES[table.type][0]:
            return dict.fromkeys(idle, f"its per-layer embedding does not end on a {table.type.name} group")
    owners = [block for block in anatomy.blocks if block.kv_donor is None]
    sharing = any(block.kv_donor is not None and block.index not in idle for block in anatomy.blocks)
    needed = {}
    for window in {block.window for block in owners}:
        kind = [block.index for block in owners if block.window == window]
        if sharing and kind[-1] in idle:  # llama.cpp takes the last two owners as the donors, whatever they are
            needed[kind[-1]] = "later blocks take their keys and values from it"
        elif all(index in idle for index in kind):
            needed[kind[-1]] = f"llama.cpp needs one {'sliding' if window else 'global'} block"
    return needed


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
    for name, axis in _PER_LAYER_AXES.items():
        if draft.anatomy.per_layer_width and name in draft.pieces:
            draft.pieces[name] = shares_of(draft.pieces[name], axis, before, kept)


def _rename_tensors(draft: Draft) -> None:
    by_attention = {attention: number for number, (attention, _) in enumerate(draft.origins)}
    by_mlp = {mlp: number for number, (_, mlp) in enumerate(draft.origins)}
    pieces = {}
    for name, piece in draft.pieces.items():
        if not (parts := split_name(name)):
            pieces[name] = piece
            continue
        numbers = by_mlp if role_of(parts[1]) in (Role.MLP, Role.MLP_NORM) else by_attention
        if parts[0] in numbers:
            new_name = f"blk.{numbers[parts[0]]}.{parts[1]}"
            pieces[new_name] = piece if new_name == name else replace(piece, info=replace(piece.info, name=new_name))
    draft.pieces = pieces


def _is_per_block(draft: Draft, key: str) -> bool:
    prefix = draft.key("")
    return key.startswith("xielu.") or (
        key.startswith(prefix) and not key.removeprefix(prefix).startswith(_NOT_PER_BLOCK)
    )
