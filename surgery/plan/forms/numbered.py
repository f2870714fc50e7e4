"""What llama.cpp infers from the number of a block, or of blocks: which can go, and which keys must then be stated."""

from collections.abc import Collection, Iterable, Sequence

from gguf import GGML_QUANT_SIZES, GGUFValueType

from surgery.anatomy import gemma3_slides
from surgery.anatomy.families import UNKNOWN
from surgery.anatomy.recurrence import LISTED, PERIOD, USUAL_PERIOD, recurs_by_number
from surgery.loading.builds import NEWER_BUILD, WINDOW_PATTERN
from surgery.loading.experts import GATING, unstated_gating
from surgery.loading.latent import QUERY_RANK, has_low_rank_queries, is_taken_for_lite
from surgery.model_file.header import Field
from surgery.plan.draft import HEADS, KV_HEADS, Draft
from surgery.support.errors import SurgeryError

# Gemma 4 tensors that hold one share for each block, and the NumPy axis along which the shares lie.
PER_LAYER_AXES = {"per_layer_token_embd.weight": 1, "per_layer_model_proj.weight": 0}


def undeletable(draft: Draft, removable: Collection[int], attending: Collection[int]) -> dict[int, str]:
    """Those of the `removable` blocks that llama.cpp needs, to run the others as before, each with the reason."""
    if draft.family is UNKNOWN:
        return dict.fromkeys(removable, f"blocks of {draft.architecture} may depend on their number")
    if draft.family.recurrence:
        return _last_mixers(draft, removable)
    if period := draft.family.nope_period:
        has_rope = [draft.family.has_rope(block.index) for block in draft.anatomy.blocks]
        ways = kind_keeping_deletions(has_rope, removable, attending)
        reason = f"llama.cpp leaves RoPE out of every {period}th block, so blocks go only {period} at a time"
        return dict.fromkeys(set(removable) - ways[max(ways)], reason)
    if draft.family.latent_attention:
        return _for_the_queries(draft, removable)
    if draft.family.windows == "period":
        return _for_the_windows(draft, removable, attending)
    return _needed_blocks(draft, removable) if draft.family.windows == "array" else {}


def restate(draft: Draft) -> None:
    """Once blocks are deleted, write what llama.cpp would otherwise infer wrongly."""
    blocks = draft.anatomy.blocks
    if draft.family.recurrence:
        _restate_mixers(draft)
    if draft.family.mixture.leading_dense:
        _restate_experts(draft)
    if draft.family.latent_attention and not has_low_rank_queries(draft.anatomy):
        draft.set_numbers(QUERY_RANK, 0)  # which llama.cpp goes without only at some numbers of blocks
    if draft.family.windows == "period" and _may_list_windows(draft):
        slides, usual = [bool(blocks[index].window) for index, _ in draft.origins], _slides_by_number(draft)
        live = [number for number, (index, _) in enumerate(draft.origins) if index not in draft.silenced]
        if isinstance(draft.get(draft.key(WINDOW_PATTERN)), list) or any(slides[n] != usual[n] for n in live):
            draft.fields[draft.key(WINDOW_PATTERN)] = Field.array(GGUFValueType.BOOL, slides)


def kind_keeping_deletions(
    kinds: Sequence[object], removable: Collection[int], attending: Collection[int]
) -> dict[int, set[int]]:
    """By how many go, blocks whose deletion leaves each of the `attending` on a number of its own kind."""
    ways: dict[int, set[int]] = {0: set()}
    for index, kind in enumerate(kinds):
        deleting = {gone + 1: way | {index} for gone, way in ways.items()} if index in removable else {}
        ways = deleting | {
            gone: way for gone, way in ways.items() if index not in attending or kinds[index - gone] == kind
        }
    return ways


def _last_mixers(draft: Draft, removable: Collection[int]) -> dict[int, str]:
    """llama.cpp aborts on a hybrid that has lost either kind."""
    blocks = [block for block in draft.anatomy.trunk if block.attends or block.recurrence]
    kinds = {kind: [b.index for b in blocks if b.mixer == kind] for kind in {b.mixer for b in blocks}}
    return {kept[0]: f"llama.cpp needs one {kind}" for kind, kept in kinds.items() if set(kept) <= set(removable)}


def _restate_mixers(draft: Draft) -> None:
    """A period where one fits, since every build reads that. An older build refuses a file that needs the list."""
    kept = [draft.anatomy.blocks[index] for index, _ in draft.origins]
    for name in (HEADS, KV_HEADS) if draft.family.recurs_by_number else (HEADS,):
        counts = draft.get(draft.key(name))
        if isinstance(counts, list) and len(set(counts) - {0}) == 1:  # left by an earlier declaration
            draft.set_numbers(name, max(counts))
    if not draft.family.recurs_by_number:
        return
    kinds = [block.is_recurrent for block in kept if not block.is_prediction]
    period = kinds.index(False) + 1 if False in kinds else USUAL_PERIOD
    if kinds == recurs_by_number(period, len(kinds)):
        draft.fields.pop(draft.key(LISTED), None)
        draft.set_numbers(PERIOD, period)
    else:
        draft.fields[draft.key(LISTED)] = Field.array(GGUFValueType.BOOL, [block.is_recurrent for block in kept])


def _trunk(draft: Draft, indices: Iterable[int]) -> int:
    return sum(not draft.anatomy.blocks[index].is_prediction for index in indices)


def _restate_experts(draft: Draft) -> None:
    anatomy, mlps = draft.anatomy, [mlp for _, mlp in draft.origins]
    if dense := draft.get(draft.key(name := "leading_dense_block_count")):
        draft.set_numbers(name, sum(index < dense for index in mlps))
    before, after = (unstated_gating(anatomy, _trunk(draft, kept)) for kept in (range(len(anatomy.blocks)), mlps))
    if before != after and not draft.get(draft.key(GATING)):
        draft.set_numbers(GATING, before)


def _for_the_queries(draft: Draft, removable: Collection[int]) -> dict[int, str]:
    anatomy, spare, needed = draft.anatomy, sorted(removable), {}
    left = _trunk(draft, set(range(len(anatomy.blocks))) - set(removable))
    while spare and has_low_rank_queries(anatomy) and is_taken_for_lite(anatomy, left):
        needed[spare.pop()] = f"at {left} blocks llama.cpp takes the model for one without low-rank queries"
        left += 1
    return needed


def _may_list_windows(draft: Draft) -> bool:
    return draft.min_build >= NEWER_BUILD and bool(draft.get(draft.key("attention.sliding_window")))


def _slides_by_number(draft: Draft) -> list[bool]:
    pattern = draft.get(draft.key(WINDOW_PATTERN))
    return gemma3_slides(pattern, len(draft.anatomy.blocks), draft.family.window_period)


def _for_the_windows(draft: Draft, removable: Collection[int], attending: Collection[int]) -> dict[int, str]:
    blocks, slides, scaled_at = draft.anatomy.blocks, _slides_by_number(draft), draft.family.width_scaled_at
    windowed = bool(draft.get(draft.key("attention.sliding_window")))

    def traits(kinds: Iterable[bool], count: int) -> tuple[bool, set[bool]]:
        # The attention scale may go by the block count, and llama.cpp aborts when one kind of block runs out.
        return count == scaled_at, set(kinds) if windowed else set()

    ways, before = kind_keeping_deletions(slides, removable, attending if windowed else ()), traits(slides, len(blocks))
    gone = ways[max(n for n in ways if traits(slides[: len(blocks) - n], len(blocks) - n) == before)]
    listed = set(removable) - _last_of_their_kind(draft, removable).keys()
    if listed and len(blocks) - len(listed) == scaled_at:
        listed.remove(max(listed))
    could_list = windowed and len(blocks) != scaled_at and len(listed) > len(gone)
    if could_list and _may_list_windows(draft):
        gone = listed
    inferred = "windows and attention scale" if scaled_at else "windows"
    reason = f"llama.cpp takes {draft.architecture}'s {inferred} from block numbers, which deleting would change"
    if could_list and not _may_list_windows(draft):
        reason += f" (--min-build {NEWER_BUILD} lists the windows instead, which older builds silently ignore)"
    return dict.fromkeys(set(removable) - gone, reason)


def _last_of_their_kind(draft: Draft, removable: Collection[int]) -> dict[int, str]:
    owners = [block for block in draft.anatomy.blocks if block.kv_donor is None]
    kinds = {window: [b.index for b in owners if b.window == window] for window in {b.window for b in owners}}
    return {
        kind[-1]: f"llama.cpp needs one {'sliding' if window else 'global'} block"
        for window, kind in kinds.items()
        if all(index in removable for index in kind)
    }


def _needed_blocks(draft: Draft, idle: Collection[int]) -> dict[int, str]:
    anatomy = draft.anatomy
    for name, axis in PER_LAYER_AXES.items() if anatomy.per_layer_width else ():
        table = draft.pieces[name].info if name in draft.pieces else None
        if not table or len(table.shape) != 2 or table.shape[axis] != len(anatomy.blocks) * anatomy.per_layer_width:
            raise SurgeryError(
                f"{name} is missing, or does not hold one share for each block. Convert the model again."
            )
        if axis and anatomy.per_layer_width % GGML_QUANT_SIZES[table.type][0]:
            return dict.fromkeys(idle, f"its per-layer embedding does not end on a {table.type.name} group")
    needed = _last_of_their_kind(draft, idle)
    if any(block.kv_donor is not None and block.index not in idle for block in anatomy.blocks):
        # llama.cpp takes the last two owners as the donors, whatever they are.
        donors = {block.window: block.index for block in anatomy.blocks if block.kv_donor is None}.values()
        needed |= {index: "later blocks take their keys and values from it" for index in donors if index in idle}
    return needed
